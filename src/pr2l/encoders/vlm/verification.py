"""Compares `GenericBackend` with transformers' `generate`, when a model without its own backend is loaded."""

import torch
from torch import Tensor

from pr2l.encoders.cache import FeatureCache
from pr2l.encoders.vlm.backends import BACKENDS
from pr2l.encoders.vlm.backends.base import VLMBackend, patch_attribute
from pr2l.encoders.vlm.backends.generic import GenericBackend
from pr2l.encoders.vlm.decoding import Decoding
from pr2l.encoders.vlm.generation import generate_states
from pr2l.encoders.vlm.tower_cache import TowerCache
from pr2l.errors import InputError

_PROMPTS = ("What is this?", "Describe the colours and the shapes in this picture.", "Where is this?")
# One frame is used twice, to detect a tower whose output depends on the prompt.
_FRAME_INDICES = [0, 1, 0]
_FLOAT32_TOLERANCE = 1e-4
_HALF_TOLERANCE = 0.1


def verify_against_generate(backend: GenericBackend, state_indices: tuple[int, ...]) -> None:
    """Raise an `InputError` unless a padded batch has the states that `generate` returns for each frame.

    If the states match only without the tower cache, that cache is disabled.
    """
    # The tower must run here, even if previous runs have cached its output.
    empty_cache = TowerCache(FeatureCache(0, None, 0), None, backend.device)
    # If `generate` produces the answers anyway, only the states of the input come from the batched path.
    new_token_count = 1 if backend.uses_transformers_generate else 3
    with (
        patch_attribute(backend, "tower_cache", empty_cache),
        patch_attribute(backend, "uses_transformers_generate", False),
    ):
        try:
            _check_states(backend, state_indices, new_token_count)
        except InputError:
            backend.uses_tower_cache = False
            _check_states(backend, state_indices, new_token_count)


def _check_states(backend: VLMBackend, state_indices: tuple[int, ...], new_token_count: int) -> None:
    try:
        errors = _compute_relative_errors(backend, state_indices, new_token_count)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise _build_rejection(backend, f"{type(error).__name__} on the general path") from error
    if backend.model.dtype == torch.float32:
        matches = torch.cat(errors).max() <= _FLOAT32_TOLERANCE
    else:
        # Rounding may change which of two close tokens is selected, so only the best frame's first
        # generated state must match.
        best_answer_error = min(frame_errors[1 - new_token_count].max() for frame_errors in errors)
        matches = max(torch.cat(errors).median(), best_answer_error) <= _HALF_TOLERANCE
    if not matches:
        raise _build_rejection(backend, "its states on the general path differ from those of `generate`")


def _compute_relative_errors(
    backend: VLMBackend, state_indices: tuple[int, ...], new_token_count: int
) -> list[Tensor]:
    """Return the [tokens, layers] errors of each test frame's states, relative to those of `generate`."""
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (2, 3, 96, 128), generator=generator, dtype=torch.uint8)[_FRAME_INDICES]
    decoding = Decoding(new_token_count, new_token_count, temperature=0, seed=0)
    batch_features = backend.generate(frames, _PROMPTS, state_indices, decoding).features
    errors = []
    for frame, prompt, features in zip(frames, _PROMPTS, batch_features, strict=True):
        inputs = backend.prepare_inputs(frame[None], [prompt])
        expected = generate_states(backend.model, inputs, state_indices, decoding)[0].float()
        errors.append((features.tokens.float() - expected).norm(dim=-1) / expected.norm(dim=-1))
    return errors


def _build_rejection(backend: VLMBackend, reason: str) -> InputError:
    return InputError(
        f"the model type {backend.model.config.model_type!r} is not supported: {reason}. "
        f"The supported types are: {', '.join(BACKENDS)}"
    )
