"""Encoders that are built on a vision-language model (VLM) of transformers."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
import transformers
from torch import Tensor

from pr2l.encoders.base import Frames
from pr2l.encoders.cache import FeatureCache
from pr2l.encoders.encoding import Features
from pr2l.encoders.loading.source import silence_transformers
from pr2l.encoders.vlm.answers import AnswerSet
from pr2l.encoders.vlm.backends.base import VLMBackend
from pr2l.encoders.vlm.backends.generic import GenericBackend
from pr2l.encoders.vlm.backends.instructblip import InstructBlip
from pr2l.encoders.vlm.backends.prismatic import PrismaticSource
from pr2l.encoders.vlm.base import VLMEncoder
from pr2l.encoders.vlm.chat_templates import opens_thinking_block, templates_differ
from pr2l.encoders.vlm.decoding import Decoding
from pr2l.encoders.vlm.extra_tokens import (
    GROUNDING_EXTRA_CHANNEL_COUNT,
    append_answer_tokens,
    append_grounding_tokens,
)
from pr2l.encoders.vlm.generation import GenerationSettings
from pr2l.encoders.vlm.grounding import FieldLocator, GroundingRequest, Head, parse_heads
from pr2l.encoders.vlm.layer_selection import LayerSelection, parse_layers
from pr2l.encoders.vlm.verification import verify_against_generate
from pr2l.errors import require

# The preprocessing arguments with which a processor splits a frame into several images.
_TILING_ARGUMENTS = ("do_image_splitting", "do_pan_and_scan")
_NO_DECODING = Decoding(min_new_tokens=0, max_new_tokens=0, temperature=0.0, seed=0)


class PromptedVLM(VLMEncoder):
    """A VLM's hidden states for a frame, a prompt and the generated answer: promptable representations.

    Args:
        model: Name of the model on the Hugging Face Hub, or its directory.
        layers: Number of the language model's last layers whose hidden states are returned, or a list of
            indices into transformers' `hidden_states`, where 0 is the embeddings. Without generation or
            `answers`, the model stops after the deepest layer that is needed.
        min_new_tokens: Minimum number of tokens in the answer.
        max_new_tokens: Maximum number of tokens in the answer. With 0, no answer is generated.
        temperature: Sampling temperature. 0 selects greedy decoding. All frames are sampled with the same
            noise, so the features do not depend on the batch.
        seed: Seed of the sampling noise.
        enable_thinking: Let a reasoning model, such as Qwen3.5, start its answer with a thinking block.
            With null, the chat template's own default applies.
        generation: Replaces entries of the model's generation config, such as `top_k` or `top_p`.
        answers: Possible answers to the prompt, such as `["Yes", "No"]`. Their probabilities, normalized
            over the list, are added as one token of the group `answers`. With null, there is no such token.
        grounding_field: Name of a field of the prompt, such as `goal`. The attention from its tokens to each
            cell of the image grid is added as one token of the group `grounding`. With null, there are none.
        grounding_heads: The `[layer, head]` pairs, counted from 0, whose attention the grounding tokens
            hold. With null, they hold that of all heads.
        draft_answers: Verify earlier answers as drafts, which saves passes of a language model that is built
            on Llama. With null, drafts are used only where they change no bit of the features, which is on
            a CPU in float32. With true, they are always used, and rounding depends on the earlier frames.
    """

    reads_prompt = True

    def __init__(
        self,
        model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
        layers: int | list[int] = 2,
        min_new_tokens: int = 0,
        max_new_tokens: int = 6,
        temperature: float = 0.0,
        seed: int = 0,
        enable_thinking: bool | None = False,
        generation: dict[str, Any] | None = None,
        answers: list[str] | None = None,
        grounding_field: str | None = None,
        grounding_heads: list[list[int]] | None = None,
        draft_answers: bool | None = None,
        **kwargs: Any,
    ) -> None:
        self.decoding = Decoding(min_new_tokens, max_new_tokens, float(temperature), seed)
        super().__init__(model=model, **kwargs)
        self.draft_answers = draft_answers
        self.enable_thinking = enable_thinking
        require(
            not enable_thinking or templates_differ(self.processor, True, False),
            f"enable_thinking is true, but the chat template of {model!r} has no thinking mode",
        )
        self._generation = GenerationSettings.from_config(
            self._load_generation_config(), generation or {}, self.decoding
        )
        require(
            not (self._generation.unbatched and isinstance(self.source, PrismaticSource)),
            f"Prismatic does not support the generation settings {sorted(self._generation.unbatched)}",
        )
        self._set_layers(layers)
        self._set_answers(answers)
        self._set_grounding(grounding_field, grounding_heads)

    def _set_layers(self, layers: int | list[int]) -> None:
        text_config = self.config.get_text_config()
        block_count = text_config.num_hidden_layers
        self._state_indices = parse_layers(layers, block_count)
        require(
            isinstance(layers, int) or getattr(text_config, "num_decoder_layers", block_count) == block_count,
            f"layers must be a number if the model's encoder and decoder differ in depth; got {layers}",
        )
        self.layers = layers
        self.layer_indices = LayerSelection(self._state_indices).resolve_state_indices(block_count)

    def _set_answers(self, answers: list[str] | None) -> None:
        self._answer_set = None if answers is None else self._tokenize_answers(answers)
        self.answers = list(self._answer_set.texts) if self._answer_set else None
        if self.answers:
            require(
                len(self.answers) <= self._hidden_size,
                f"answers has {len(self.answers)} entries, but a token has {self._hidden_size} channels",
            )

    def check_answers(self, answers: Sequence[str]) -> None:
        """Raise an `InputError` if `score_answers` would reject `answers`. It does not load the weights."""
        self._tokenize_answers(answers)

    def _tokenize_answers(self, answers: Sequence[str]) -> AnswerSet:
        # An encoder-decoder model starts its answer in a new sequence.
        context = "" if self.config.get_text_config().is_encoder_decoder else self._render_input("?")
        require(
            not opens_thinking_block(context),
            "answers cannot be scored at the start of a thinking block: set enable_thinking to false",
        )
        return AnswerSet.from_texts(answers, self.processor.tokenizer, context)

    def _set_grounding(self, field_name: str | None, heads: Sequence[Sequence[int]] | None) -> None:
        self.grounding_field = field_name
        self.grounding_heads: list[Head] = []
        self._uses_all_heads = heads is None
        self._field_locator: FieldLocator | None = None
        if field_name is None:
            require(heads is None, "grounding_heads is set, but grounding_field is null")
            return
        require(field_name, "grounding_field must be null or the name of a field of the prompt; got ''")
        require(
            self._backend_class.has_image_grid,
            f"the image tokens of the model type {self.config.model_type!r} do not form a grid: "
            "set grounding_field to null",
        )
        require(
            self.supports_grounding,
            f"a frame that is split into tiles has no single grid: disable {' and '.join(_TILING_ARGUMENTS)} "
            "in preprocessing, or set grounding_field to null",
        )
        self.grounding_heads = parse_heads(heads, self.config.get_text_config())
        max_head_count = self._hidden_size - GROUNDING_EXTRA_CHANNEL_COUNT
        require(
            len(self.grounding_heads) <= max_head_count,
            f"a grounding token holds {max_head_count} heads at most, but grounding_heads selects "
            f"{len(self.grounding_heads)}",
        )
        self._field_locator = FieldLocator(field_name, self.processor.tokenizer, self._render_input)

    @property
    def supports_grounding(self) -> bool:
        """Whether the image tokens form a grid, which `grounding_field` needs."""
        is_tiled = any(self.preprocessing.get(name) for name in _TILING_ARGUMENTS)
        return self._backend_class.has_image_grid and not is_tiled

    @property
    def extra_groups(self) -> list[str]:
        settings_by_group = {"answers": self.answers, "grounding": self.grounding_field}
        return [name for name, setting in settings_by_group.items() if setting]

    @property
    def _hidden_size(self) -> int:
        return self.config.get_text_config().hidden_size

    @property
    def _render_input(self) -> Callable[[str], str]:
        # A bound method would form a reference cycle, which delays freeing the weights.
        return partial(self._backend_class.render_input, self.processor, enable_thinking=self.enable_thinking)

    def _load_generation_config(self) -> Any:
        if self._backend_class.reads_generation_config_file:
            return self.source.load_generation_config()
        with silence_transformers():
            return transformers.GenerationConfig.from_model_config(self.config.get_text_config())

    @cached_property
    def _overrides_thinking_default(self) -> bool:
        return templates_differ(self.processor, self.enable_thinking, None)

    def settings(self) -> dict[str, Any]:
        # A list of the last layers gives the same features as their number, and so the same fingerprint.
        end = self.config.get_text_config().num_hidden_layers + 1
        selects_last_layers = self.layer_indices == list(range(end - self.layer_count, end))
        layers = self.layer_count if selects_last_layers else self.layer_indices
        settings = super().settings() | {"layers": layers} | asdict(self.decoding)
        # These keys appear only when they change the features, so that other fingerprints stay valid.
        if self._overrides_thinking_default:
            settings["enable_thinking"] = self.enable_thinking
        if self.decoding.max_new_tokens and (entries := self._generation.get_fingerprint_entries()):
            settings["generation"] = entries
        if self.answers:
            settings["answers"] = self.answers
        if self.grounding_field:
            settings["grounding_field"] = self.grounding_field
            settings["grounding_heads"] = None if self._uses_all_heads else self.grounding_heads
        return settings

    def check_prompt(self, prompt: str) -> None:
        super().check_prompt(prompt)
        self._backend_class.check_prompt(self.processor, self.config, prompt)

    def _get_prompt_key(self, prompt: str) -> str:
        return f"{self._field_locator.get_span(prompt)} {prompt}" if self._field_locator else prompt

    def _configure_backend(self, backend: VLMBackend) -> None:
        backend.enable_thinking = self.enable_thinking
        backend.uses_transformers_generate = bool(self._generation.unbatched)
        vars(backend.generation_config).update(self._generation.overrides)

    def load(self) -> None:
        super().load()
        self.backend.configure_drafts(self.draft_answers)
        self._verify_backend()

    def _verify_backend(self) -> None:
        if isinstance(self.backend, GenericBackend):
            verify_against_generate(self.backend, self._state_indices)

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        features, probabilities, maps = self.backend.generate(
            frames,
            prompts,
            self._state_indices,
            self.decoding,
            self._answer_set,
            self._build_grounding_request(prompts),
        )
        if probabilities is not None:
            features = append_answer_tokens(features, probabilities)
        if maps is not None:
            features = append_grounding_tokens(features, maps, self.compute_grid_extent(*frames.shape[2:]))
        return features

    def compute_grid_extent(self, height: int, width: int) -> tuple[float, float]:
        """Return the height and width that the image grid covers, relative to those of a frame."""
        return self._backend_class.compute_grid_extent(self.processor, self.preprocessing, (height, width))

    def _build_grounding_request(self, prompts: Sequence[str]) -> GroundingRequest | None:
        if not self._field_locator:
            return None
        fields = [self._field_locator.find_tokens(prompt) for prompt in prompts]
        return GroundingRequest(self.grounding_heads, fields)

    def score_answers(self, frames: Frames, prompts: str | Sequence[str], answers: Sequence[str]) -> Tensor:
        """Return the float32 [batch, answers] probabilities that the model's answer starts with each text.

        They are normalized over `answers`, and do not depend on the generation settings. Whitespace around
        an answer is replaced by what the chat template needs, so "Yes" and " Yes" are the same answer.
        """
        arrays, prompts = self._validate_inputs(frames, prompts)
        answer_set = self._tokenize_answers(answers)

        def compute_probabilities(batch: Tensor, batch_prompts: list[str]) -> Tensor | None:
            output = self.backend.generate(batch, batch_prompts, (-1,), _NO_DECODING, answer_set)
            return output.answer_probabilities

        output_name = ["answer_probabilities", answer_set.texts]
        return self._compute_with_cache(arrays, prompts, prompts, output_name, compute_probabilities)

    def compute_grounding_maps(self, frames: Frames, prompts: str | Sequence[str]) -> Tensor:
        """Return the float32 [batch, heads, rows, columns] attention from `grounding_field` to the image.

        A map is one of `grounding_heads`, averaged over the field's tokens. It sums to less than 1, because
        the tokens also attend to text. Each prompt must be a `Prompt` that has the field.
        """
        require(self.grounding_field, "compute_grounding_maps needs an encoder with a grounding_field")
        arrays, prompts = self._validate_inputs(frames, prompts)

        def compute_maps(batch: Tensor, batch_prompts: list[str]) -> Tensor | None:
            grounding = self._build_grounding_request(batch_prompts)
            return self.backend.generate(
                batch, batch_prompts, (0,), _NO_DECODING, grounding=grounding
            ).grounding_maps

        prompt_keys = [self._get_prompt_key(prompt) for prompt in prompts]
        return self._compute_with_cache(arrays, prompts, prompt_keys, "grounding_maps", compute_maps)

    def _compute_with_cache(
        self,
        arrays: list[np.ndarray],
        prompts: list[str],
        prompt_keys: Sequence[str],
        output_name: Any,
        compute_output: Callable[[Tensor, list[str]], Tensor | None],
    ) -> Tensor:
        """Return the stacked `compute_output` of all frames. `output_name` distinguishes it in the cache."""

        def run_model(batch: Tensor, batch_prompts: list[str]) -> list[Features]:
            with self._inference_context():
                output = compute_output(batch, batch_prompts)
            assert output is not None
            # The caches store `Features`, so each row is wrapped as one token, and a map keeps its grid.
            grid = (output.shape[2], output.shape[3]) if output.ndim == 4 else None
            batch_features = [Features.of_image(row.reshape(1, -1), grid) for row in output]
            self._check_finite(batch_features)
            self.frames_encoded += len(batch_features)
            return batch_features

        entries = self._encode_with_cache(
            arrays, prompts, prompt_keys, [self.fingerprint(), output_name], run_model
        )
        grids = {entry.grid for entry in entries}
        require(len(grids) == 1, f"the frames have different image grids, {grids}: pass frames of one size")
        return torch.stack([entry.tokens.view(-1, *(entry.grid or ())) for entry in entries])

    def with_outputs(
        self,
        layers: int | list[int] | None = None,
        answers: list[str] | None = None,
        grounding_field: str | None = None,
        grounding_heads: Sequence[Sequence[int]] | None = None,
        cache_features: bool = True,
    ) -> Self:
        """Return an encoder with other outputs, which shares weights and caches.

        The arguments replace the constructor's, except that `layers=None` keeps this encoder's layers.
        With `cache_features=False`, the new encoder shares only the tower cache, and caches no features.
        """
        self.ensure_loaded()
        encoder = copy.copy(self)
        if not cache_features:
            encoder._cache = FeatureCache(0, None, 0)
        encoder._set_answers(answers)
        encoder._set_grounding(grounding_field, grounding_heads)
        if layers is not None:
            encoder._set_layers(layers)
            with self._inference_context():
                encoder._verify_backend()
        return encoder

    def with_answer_length(self, max_new_tokens: int, min_new_tokens: int | None = None) -> Self:
        """Return an encoder with other limits on the answer's length, which shares weights and caches.

        `min_new_tokens` defaults to this encoder's value, limited to `max_new_tokens`.
        """
        self.ensure_loaded()
        if min_new_tokens is None:
            min_new_tokens = min(self.decoding.min_new_tokens, max_new_tokens)
        encoder = copy.copy(self)
        encoder.decoding = replace(
            self.decoding, min_new_tokens=min_new_tokens, max_new_tokens=max_new_tokens
        )
        return encoder

    @property
    def has_image_encoder(self) -> bool:
        return self._backend_class is not GenericBackend

    def get_image_encoder(self) -> "VisionTower":
        """Return the model's vision tower as an encoder that shares this encoder's weights and caches."""
        self.ensure_loaded()
        tower = VisionTower.__new__(VisionTower)
        vars(tower).update(vars(self), layers=1)
        return tower


class VisionTower(VLMEncoder):
    """A VLM's image encoder alone, which takes no prompt. It is the paper's baseline (a)."""

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        tokens, grid = self.backend.compute_tower_tokens(frames)
        return [Features.of_image(frame_tokens, grid) for frame_tokens in tokens]


class QFormer(VLMEncoder):
    """The 32 query tokens of InstructBLIP's Q-Former, without a prompt. It is the baseline of Appendix D.

    Args:
        model: Name of an InstructBLIP model on the Hugging Face Hub, or its directory.
    """

    backend: InstructBlip

    def __init__(self, model: str = "Salesforce/instructblip-vicuna-7b", **kwargs: Any) -> None:
        super().__init__(model=model, **kwargs)
        require(
            self._backend_class is InstructBlip,
            f"QFormer needs InstructBLIP, but {model!r} is {self.config.model_type!r}",
        )

    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        vision_features, frame_indices = self.backend.get_vision_features(frames)
        queries = self.backend.compute_queries(vision_features, frame_indices, prompts)
        return [Features.of_image(frame_queries) for frame_queries in queries]
