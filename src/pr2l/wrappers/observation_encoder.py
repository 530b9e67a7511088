"""Turns raw observations into arrays of a fixed shape, which other libraries' policies need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from pr2l.encoders import Encoder, EpisodeMemory, FeatureExtractor, Features, Group, Readout
from pr2l.envs.spec import EnvSpec, list_images
from pr2l.errors import require, require_between

_EXAMPLE_IMAGE = np.zeros((64, 64, 3), np.uint8)


@dataclass
class EpisodeState:
    """The prompt fields that an episode has reported so far, and the encoder's memory of it."""

    fields: dict[str, str] = field(default_factory=dict)
    encoder_memory: EpisodeMemory = field(default_factory=EpisodeMemory)


class RawObservation(NamedTuple):
    """One environment's observation before encoding, with the state of the episode that it belongs to."""

    episode: EpisodeState
    observation: Any
    info: Mapping[str, Any]
    rendered_frame: Any = None


class ObservationEncoder:
    """Encodes batches of raw observations for all wrappers, whose keyword arguments are those of this class.

    Args:
        observation_space: The space of one environment's observations.
        encoder: The frozen model. Wrappers that share one instance share its weights and its cache.
        prompt: The prompt template for each image. `{name}` is filled from the observation or `info`.
            With a list, each pair of an image and a prompt counts as one image in the result.
        readout: Selects the tokens to keep. By default all are kept.
        max_tokens: By default, an encoded observation is one vector: the mean of each group of tokens for
            each image, followed by the extras. With this, it is a dict of `tokens`, `mask` and `extras`, in
            which each image's tokens are padded to this length.
        normalize_tokens: Whether to standardize each token, because a VLM's layers differ greatly in scale.
        settings: `image_key`, `image_layout`, `extras`, `info_extras`, `scales` and `angles`, as in `env`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        encoder: Encoder,
        prompt: str | list[str] | None = None,
        readout: Readout | None = None,
        max_tokens: int | None = None,
        normalize_tokens: bool = True,
        **settings: Any,
    ) -> None:
        require_between(1, 100_000, max_tokens=max_tokens)
        # Actions pass through unchanged, so the environment's own action space may be of any kind.
        self.env_spec = EnvSpec.from_spaces(observation_space, spaces.Discrete(1), **settings)
        self._feature_extractor = FeatureExtractor(encoder, prompt, readout)
        self._feature_extractor.check_image_count(self.env_spec.image_count)
        self._max_tokens = max_tokens
        self._normalize_tokens = normalize_tokens
        readout = self._feature_extractor.readout
        require(
            not readout.pca_width,
            "wrappers do not support readout.pca_width, because a PCA is fitted on stored trajectories",
        )
        example_prompt = self._feature_extractor.format_example_prompts()[0]
        example = encoder.encode([_EXAMPLE_IMAGE], example_prompt, readout)[0]
        # An answer may end before it has a state, so one example does not show every group of a VLM.
        has_text = bool((example.groups != Group.IMAGE).any()) or "image" not in readout.keep
        if has_text:
            self._groups = readout.get_kept_groups(encoder.extra_groups)
        else:
            self._groups = [Group.IMAGE]
        self.observation_space = self._create_space(example.tokens.shape[-1])

    def _create_space(self, width: int) -> spaces.Space:
        image_count = self.env_spec.image_count * self._feature_extractor.prompt_count
        extras_size = self.env_spec.extras_size
        if self._max_tokens is None:
            return spaces.Box(-np.inf, np.inf, (image_count * len(self._groups) * width + extras_size,))
        token_count = image_count * self._max_tokens
        entries: dict[str, spaces.Space] = {
            "tokens": spaces.Box(-np.inf, np.inf, (token_count, width)),
            "mask": spaces.MultiBinary(token_count),
        }
        if extras_size:
            entries["extras"] = spaces.Box(-np.inf, np.inf, (extras_size,))
        return spaces.Dict(entries)

    def require_no_render(self) -> None:
        """Reject an observation space without an image, for a wrapper that cannot call `render()`."""
        require(
            not self.env_spec.needs_render,
            "the observation holds no image: wrap each env in gymnasium.wrappers.AddRenderObservation",
        )

    def encode(self, batch: Sequence[RawObservation]) -> list[Any]:
        """Return an element of `observation_space` for each observation, from one call of the encoder."""
        observations = []
        for episode, raw_observation, info, rendered_frame in batch:
            observation = self.env_spec.convert_observation(raw_observation, info, rendered_frame)
            # A field that only `reset` reports stays valid for the whole episode.
            episode.fields = episode.fields | observation.fields
            observation.fields = episode.fields
            observations.append(observation)
        memories = [item.episode.encoder_memory for item in batch]
        features = self._feature_extractor(*list_images(observations), memories=memories)
        extras = [observation.extras for observation in observations]
        if self._max_tokens is None:
            means = torch.stack([self._average_groups(image_features) for image_features in features])
            vectors = means.reshape(len(batch), -1).cpu().numpy()
            return list(np.hstack([vectors, np.stack(extras)]))
        return self._pad_tokens(features, extras, self._max_tokens)

    def _get_tokens(self, features: Features) -> Tensor:
        """Return the [token_count, width] tokens as float32, standardized if `normalize_tokens` is set."""
        tokens = features.tokens[:, 0].float()
        return layer_norm(tokens, tokens.shape[-1:]) if self._normalize_tokens else tokens

    def _average_groups(self, features: Features) -> Tensor:
        """Return the [groups, width] means. A group without tokens gives zeros."""
        tokens = self._get_tokens(features)
        weights = (features.groups == torch.tensor(self._groups)[:, None]).to(tokens)
        return weights @ tokens / weights.sum(dim=1, keepdim=True).clamp_min(1)

    def _pad_tokens(
        self, features: Sequence[Features], extras: Sequence[np.ndarray], max_tokens: int
    ) -> list[dict[str, np.ndarray]]:
        """Return a dict for each observation, in which each image's tokens are padded to `max_tokens`."""
        lengths = np.array([len(image_features.tokens) for image_features in features])
        require(
            lengths.max() <= max_tokens,
            f"an image gave {lengths.max()} tokens, but max_tokens is {max_tokens}: raise it, or keep fewer "
            "with the readout's image_grid and last_text_tokens",
        )
        batch_size = len(extras)
        padded = [
            pad(self._get_tokens(image_features), (0, 0, 0, max_tokens - len(image_features.tokens)))
            for image_features in features
        ]
        # [batch_size, image_count * max_tokens, width]
        batch_tokens = torch.cat(padded).unflatten(0, (batch_size, -1)).cpu().numpy()
        masks = (np.arange(max_tokens) < lengths[:, None]).reshape(batch_size, -1).astype(np.int8)
        encoded = [{"tokens": tokens, "mask": mask} for tokens, mask in zip(batch_tokens, masks, strict=True)]
        if self.env_spec.extras_size:
            for entries, vector in zip(encoded, extras, strict=True):
                entries["extras"] = vector
        return encoded
