"""The transform for TorchRL environments and replay buffers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform

from pr2l.encoders import Encoder, RememberingEncoder
from pr2l.errors import require
from pr2l.wrappers.observation_encoder import EpisodeState, ObservationEncoder, RawObservation

# The size is a placeholder: an image of any size is read, with channels first or last.
_IMAGE_SPACE = spaces.Box(0, 255, (64, 64, 3), np.uint8)


class EncoderTransform(Transform):
    """Adds the encoder's features of the image at `in_key`, for any batch shape, in one call.

    Args:
        encoder: The frozen model.
        prompt: The prompt template for each image, or a list of them.
        in_key: The entry with uint8 images, or floating-point ones between 0 and 1.
        out_key: The entry to write. With `max_tokens`, it holds the nested entries `tokens` and `mask`.
        field_keys: The entries whose values fill the prompt's fields of the same names.
        options: `readout`, `max_tokens` and `normalize_tokens`, as in `ObservationEncoder`.
    """

    def __init__(
        self,
        encoder: Encoder,
        prompt: str | list[str] | None = None,
        in_key: str | tuple[str, ...] = "pixels",
        out_key: str = "features",
        field_keys: Sequence[str] = (),
        **options: Any,
    ) -> None:
        require(
            not isinstance(encoder, RememberingEncoder),
            f"{type(encoder).__name__} remembers earlier frames, so it needs EncodeObservation around the "
            "Gymnasium environment",
        )
        super().__init__(in_keys=[in_key], out_keys=[out_key])
        self._observation_encoder = ObservationEncoder(_IMAGE_SPACE, encoder, prompt, **options)
        self._field_keys = field_keys

    def _call(self, tensordict: TensorDictBase) -> TensorDictBase:
        images = tensordict[self.in_keys[0]]
        batch_shape = images.shape[:-3]
        require(
            batch_shape == tensordict.batch_size,
            f"expected one image of 3 dimensions in {self.in_keys[0]!r} for each element of the batch "
            f"{list(tensordict.batch_size)}; got shape {list(images.shape)}",
        )
        flat_images = images.reshape(-1, *images.shape[-3:]).cpu().numpy()
        batch = [
            RawObservation(EpisodeState(), image, self._read_fields(tensordict, index))
            for image, index in zip(flat_images, np.ndindex(*batch_shape), strict=True)
        ]
        encoded = self._observation_encoder.encode(batch)

        def stack_arrays(arrays: Sequence[np.ndarray]) -> torch.Tensor:
            stacked = torch.from_numpy(np.stack(arrays))
            return stacked.reshape(*batch_shape, *arrays[0].shape).to(images.device)

        if isinstance(encoded[0], dict):
            tensordict[self.out_keys[0], "tokens"] = stack_arrays([entries["tokens"] for entries in encoded])
            tensordict[self.out_keys[0], "mask"] = stack_arrays(
                [entries["mask"] for entries in encoded]
            ).bool()
        else:
            tensordict[self.out_keys[0]] = stack_arrays(encoded)
        return tensordict

    forward = _call

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._call(tensordict_reset)

    def _read_fields(self, tensordict: TensorDictBase, index: tuple[int, ...]) -> dict[str, Any]:
        """Return the prompt fields of the batch element at `index`, which is empty without a batch axis."""
        if not self._field_keys:
            return {}
        element = tensordict[index] if index else tensordict
        values = {key: element[key] for key in self._field_keys}
        return {key: value.item() if torch.is_tensor(value) else value for key, value in values.items()}

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        def create_spec(space: spaces.Space, dtype: torch.dtype = torch.float32) -> Unbounded:
            shape = (*observation_spec.shape, *(space.shape or ()))
            return Unbounded(shape, dtype=dtype, device=observation_spec.device)

        space = self._observation_encoder.observation_space
        if isinstance(space, spaces.Dict):
            observation_spec[self.out_keys[0], "tokens"] = create_spec(space["tokens"])
            observation_spec[self.out_keys[0], "mask"] = create_spec(space["mask"], torch.bool)
        else:
            observation_spec[self.out_keys[0]] = create_spec(space)
        return observation_spec
