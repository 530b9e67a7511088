"""A cache of the vision tower's output for each frame, which does not depend on the prompt."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from pr2l.encoders.cache import FeatureCache, compute_cache_key, compute_frame_digest
from pr2l.encoders.encoding import Features


class _HashedBatch(NamedTuple):
    frames: Tensor
    version: int  # the version counter of `frames`, which an in-place operation increments
    digests: Sequence[str]


class _OutputLayout(NamedTuple):
    """What is needed to rebuild a tower's output from one flat vector per frame."""

    tree_spec: TreeSpec
    shapes: list[torch.Size]  # the shape of one frame's slice of each tensor


class TowerCache:
    """Runs the vision tower once per distinct frame.

    Args:
        cache: Stores the outputs.
        namespace: JSON data that identifies everything, except the frame, that affects the output.
        device: Device of the outputs.
    """

    def __init__(self, cache: FeatureCache, namespace: Any, device: torch.device) -> None:
        self._cache = cache
        self._namespace = json.dumps(namespace, sort_keys=True)
        self._device = device
        self._layouts_by_frame_shape: dict[torch.Size, _OutputLayout] = {}
        self._hashed_batch: _HashedBatch | None = None
        self.frames_encoded = 0

    def register_digests(self, frames: Tensor, digests: Sequence[str]) -> None:
        """Store the `digests` of the next batch, so that its `frames` are not hashed again."""
        self._hashed_batch = _HashedBatch(frames, frames._version, digests)

    def _get_digests(self, frames: Tensor) -> Sequence[str]:
        batch = self._hashed_batch
        # A subclass of the encoder may have replaced or modified the frames in its `forward`.
        if batch and batch.frames is frames and batch.version == frames._version:
            return batch.digests
        return [compute_frame_digest(frame) for frame in frames.permute(0, 2, 3, 1).numpy()]

    def get_or_compute(
        self, frames: Tensor, run_tower: Callable[[list[int]], Tensor]
    ) -> tuple[Tensor, list[int]]:
        """Return the [distinct frames, tokens, width] outputs, and each frame's index into them.

        Args:
            frames: uint8 [batch, 3, height, width] frames.
            run_tower: Runs the tower on the `frames` at the given batch indices.
        """
        keys = [compute_cache_key(self._namespace, digest, "") for digest in self._get_digests(frames)]
        batch_index_by_key = {key: index for index, key in enumerate(keys)}
        output_index_by_key = {key: index for index, key in enumerate(batch_index_by_key)}
        output_indices = [output_index_by_key[key] for key in keys]

        outputs_by_key = {}
        missing_keys = []
        for key in batch_index_by_key:
            if cached := self._cache.get(key, self._device):
                outputs_by_key[key] = cached.tokens[:, 0]
            else:
                missing_keys.append(key)
        if missing_keys:
            new_outputs = run_tower([batch_index_by_key[key] for key in missing_keys])
            self._store_outputs(missing_keys, new_outputs)
            if not outputs_by_key:
                return new_outputs, output_indices
            outputs_by_key.update(zip(missing_keys, new_outputs, strict=True))
        return torch.stack([outputs_by_key[key] for key in batch_index_by_key]), output_indices

    def _store_outputs(self, keys: Sequence[str], outputs: Tensor) -> None:
        self.frames_encoded += len(keys)
        if self._cache.is_enabled:
            for key, tokens in zip(keys, outputs, strict=True):
                self._cache.put(key, Features.of_image(tokens))

    def wrap_forward(self, forward: Callable[..., Any], frames: Tensor) -> Callable[..., Any]:
        """Return a cached version of the `forward` of a tower that the model itself calls on `frames`.

        The frames of a batch have one size, so every tensor that `forward` takes or returns divides equally
        among them along its first dimension.
        """
        frame_shape = frames.shape[1:]

        def cached_forward(*args: Any, **kwargs: Any) -> Any:
            def run_tower(indices: list[int]) -> Tensor:
                def select_frames(tensor: Tensor) -> Tensor:
                    return tensor.unflatten(0, (len(frames), -1))[indices].flatten(0, 1)

                selected_args, selected_kwargs = tree_map_only(Tensor, select_frames, (args, kwargs))
                vectors, layout = _flatten_output(forward(*selected_args, **selected_kwargs), len(indices))
                self._layouts_by_frame_shape[frame_shape] = layout
                return vectors

            vectors, output_indices = self.get_or_compute(frames, run_tower)
            # If all frames came from the disk cache, the tower must run once to reveal its layout.
            if frame_shape not in self._layouts_by_frame_shape:
                run_tower([0])
            return _unflatten_output(vectors[output_indices, 0], self._layouts_by_frame_shape[frame_shape])

        return cached_forward


def _flatten_output(output: Any, frame_count: int) -> tuple[Tensor, _OutputLayout]:
    """Concatenate the tensors of a tower's `output` into [frame_count, 1, elements]."""
    tensors, tree_spec = tree_flatten(output)
    shapes = [torch.Size((len(tensor) // frame_count, *tensor.shape[1:])) for tensor in tensors]
    vectors = torch.cat([tensor.reshape(frame_count, 1, -1) for tensor in tensors], dim=2)
    return vectors, _OutputLayout(tree_spec, shapes)


def _unflatten_output(vectors: Tensor, layout: _OutputLayout) -> Any:
    """Rebuild a tower's output from [frames, elements] `vectors`."""
    chunks = vectors.split([shape.numel() for shape in layout.shapes], dim=1)
    tensors = [chunk.reshape(-1, *shape[1:]) for chunk, shape in zip(chunks, layout.shapes, strict=True)]
    return tree_unflatten(tensors, layout.tree_spec)
