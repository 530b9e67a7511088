"""The base class of all encoders, which implements input validation, batching and caching."""

import json
import logging
import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import chain
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from pr2l.config.constructor_arguments import RecordsArguments
from pr2l.config.credentials import redact_credentials
from pr2l.encoders.cache import FORMAT_VERSION, FeatureCache, compute_cache_key, compute_frame_digest
from pr2l.encoders.encoding import Encoding, Features
from pr2l.encoders.readout import Readout
from pr2l.errors import InputError, Pr2lError, require, require_between
from pr2l.runtime.source_digests import compute_class_digests

Frames = np.ndarray | Tensor | Sequence[np.ndarray] | Sequence[Tensor]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]

MAX_FRAME_SIDE = 8192
MAX_PROMPT_CHARACTERS = 20_000
_DTYPE_NAMES = get_args(DtypeName)

log = logging.getLogger(__name__)


class Encoder(RecordsArguments, ABC):
    """A frozen model, used as a pure function from a frame and a prompt to tokens.

    It is not an `nn.Module`, so checkpoints, optimizers, `train()` and precision settings do not affect it.
    A subclass implements `settings` and `forward`, and loads its weights in `load`.

    Args:
        device: Device on which the encoder runs. The default is each rank's device during a run, and
            otherwise a GPU if one is available. `cuda` without an index selects each rank's GPU.
        dtype: Data type of the weights and features. `auto` selects float32 on a CPU, bfloat16 on a GPU,
            and float16 on a GPU that does not support bfloat16.
        batch_size: Maximum number of frames in one forward pass. The default is 16 on a CPU and 128 on a
            GPU. It is halved whenever the device runs out of memory.
        cache_gb: Size, in gigabytes, of the feature cache in the device's memory. A frame and prompt whose
            features are cached are not encoded again.
        cache_dir: Directory of a feature cache on disk, which ranks and runs can share.
        cache_dir_gb: Size, in gigabytes, above which the least recently used entries of `cache_dir` are
            deleted.
    """

    reads_prompt: ClassVar[bool] = False
    layers: int | list[int] = 1

    def __init__(
        self,
        device: str | None = None,
        dtype: DtypeName = "auto",
        batch_size: int | None = None,
        cache_gb: float = 1.0,
        cache_dir: str | None = None,
        cache_dir_gb: float = 10.0,
    ) -> None:
        require_between(1, 65_536, batch_size=batch_size)
        require_between(0, 1_000_000, cache_gb=cache_gb, cache_dir_gb=cache_dir_gb)
        require(dtype in _DTYPE_NAMES, f"unknown encoder dtype {dtype!r}; expected one of {_DTYPE_NAMES}")
        self._device = _resolve_device(device) if device else None
        self._dtype = dtype
        self._batch_size = batch_size
        self._cache = FeatureCache(cache_gb, cache_dir, cache_dir_gb)
        self.source_digests = compute_class_digests(type(self))
        self._is_loaded = False
        self.frames_requested = 0
        self.frames_encoded = 0

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return every setting that affects the output, as plain data, without loading the weights."""

    @abstractmethod
    def forward(self, frames: Tensor, prompts: Sequence[str]) -> list[Features]:
        """Encode uint8 [batch, 3, height, width] `frames`, which are on the CPU."""

    def load(self) -> None:
        """Load the weights onto `self.device` in `self.dtype`. It is called once, before `forward`."""

    def get_pinned_arguments(self) -> dict[str, Any]:
        """Return the constructor arguments that select the same model later, from any working directory."""
        return {}

    def release_memory(self) -> None:
        """Free the buffers that are kept between batches only for speed. It may be called before `load`."""

    def check_prompt(self, prompt: str) -> None:
        """Raise an `InputError` if the encoder does not accept `prompt`. It does not load the weights."""
        require(
            not self.reads_prompt or len(prompt) <= MAX_PROMPT_CHARACTERS,
            f"a prompt may have {MAX_PROMPT_CHARACTERS:,} characters at most; got {len(prompt):,}",
        )

    def check_readout(self, readout: Readout) -> None:
        """Raise an `InputError` if `readout` does not fit `extra_groups`. It does not load the weights."""
        readout.check_extra_groups(self.extra_groups)

    @property
    def layer_count(self) -> int:
        """The number of layers in the features, before the readout."""
        return self.layers if isinstance(self.layers, int) else len(self.layers)

    @property
    def extra_groups(self) -> list[str]:
        """The names of the groups that follow the hidden states: `answers`, `grounding`, both or neither."""
        return []

    def set_default_device(self, device: str | torch.device) -> None:
        """Run on `device`, the rank's device, unless the constructor's `device` selected another one."""
        if self._device is None:
            self._device = _resolve_device(device)
        elif self._device == torch.device("cuda"):
            is_gpu = torch.device(device).type == "cuda"
            self._device = _resolve_device(device) if is_gpu else _get_local_rank_gpu()

    @property
    def device(self) -> torch.device:
        return self._device or torch.device("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def batch_size(self) -> int:
        return self._batch_size or (16 if self.device.type == "cpu" else 128)

    @property
    def has_explicit_dtype(self) -> bool:
        return self._dtype != "auto"

    @property
    def dtype(self) -> torch.dtype:
        if self.has_explicit_dtype:
            return getattr(torch, self._dtype)
        if self.device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def fingerprint(self, readout: Readout | None = None) -> dict[str, Any]:
        """Return everything that affects the features, except the frame and the prompt, as JSON data."""
        fields = {
            "encoder": type(self).__qualname__,
            **self.settings(),
            "dtype": str(self.dtype).removeprefix("torch."),
        }
        if readout:
            fields["readout"] = asdict(readout)
        return json.loads(json.dumps(redact_credentials(fields), sort_keys=True))

    def __call__(self, frames: Frames, prompts: str | Sequence[str] = "") -> Encoding:
        """Encode uint8 [batch, height, width, 3] `frames`, with one shared prompt or one prompt per frame."""
        return Encoding.collate(self.encode(frames, prompts))

    def encode(
        self, frames: Frames, prompts: str | Sequence[str] = "", readout: Readout | None = None
    ) -> list[Features]:
        """Return the features of each frame. The model runs only on uncached pairs of frame and prompt."""
        arrays, prompts = self._validate_inputs(frames, prompts)
        if readout:
            self.check_readout(readout)
        return self._encode_with_cache(
            arrays,
            prompts,
            [self._get_prompt_key(prompt) for prompt in prompts],
            self.fingerprint(readout),
            partial(self._run_forward, readout=readout),
        )

    def _get_prompt_key(self, prompt: str) -> str:
        """Return a string that identifies everything about `prompt` that affects the features."""
        return prompt

    def _encode_with_cache(
        self,
        arrays: list[np.ndarray],
        prompts: list[str],
        prompt_keys: Sequence[str],
        fingerprint: Any,
        run_model: Callable[[Tensor, list[str]], list[Features]],
    ) -> list[Features]:
        """Return the output of `run_model` for each frame and prompt, from the cache where possible.

        Args:
            arrays: Validated frames.
            prompts: The prompt of each frame.
            prompt_keys: For each prompt, the string that represents it in the cache key.
            fingerprint: JSON data that identifies the function that `run_model` computes.
            run_model: Encodes a batch of uint8 [batch, 3, height, width] frames with their prompts.
        """
        device = self.device
        namespace = json.dumps([FORMAT_VERSION, device.type, fingerprint, self.source_digests])
        digests = [compute_frame_digest(array) for array in arrays]
        keys = [compute_cache_key(namespace, *pair) for pair in zip(digests, prompt_keys, strict=True)]
        index_by_key = {key: index for index, key in enumerate(keys)}

        features_by_key: dict[str, Features] = {}
        # Indices of cache misses by frame shape, because a batch has one shape, and then by frame digest,
        # so that the prompts of one frame are adjacent and can share the computation on that frame.
        misses: dict[tuple[int, ...], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for key, index in index_by_key.items():
            if cached := self._cache.get(key, device):
                features_by_key[key] = cached
            else:
                misses[arrays[index].shape][digests[index]].append(index)

        def encode_batch(indices: list[int]) -> list[Features]:
            batch = self._stack_frames([arrays[index] for index in indices])
            self._register_frame_digests(batch, [digests[index] for index in indices])
            return run_model(batch, [prompts[index] for index in indices])

        for indices_by_digest in misses.values():
            miss_indices = list(chain.from_iterable(indices_by_digest.values()))
            for index, features in self._encode_in_batches(miss_indices, encode_batch):
                features_by_key[keys[index]] = self._cache.put(keys[index], features)
        self.frames_requested += len(keys)
        return [features_by_key[key] for key in keys]

    def ensure_loaded(self) -> None:
        """Call `load`, unless it has been called already."""
        if self._is_loaded:
            return
        # The time of the first cache miss depends on the cache, so loading must not change the RNG state.
        with torch.random.fork_rng(devices=[]), self._inference_context():
            try:
                self.load()
            except torch.OutOfMemoryError as error:
                raise Pr2lError(
                    f"the weights of {type(self).__name__} do not fit on {self.device} in {self.dtype}"
                ) from error
        self._is_loaded = True

    def _validate_inputs(
        self, frames: Frames, prompts: str | Sequence[str]
    ) -> tuple[list[np.ndarray], list[str]]:
        """Return one array and one prompt per frame. The prompts are empty unless `reads_prompt` is set."""
        arrays = _convert_to_arrays(frames)
        prompts = [prompts] * len(arrays) if isinstance(prompts, str) else list(prompts)
        require(len(prompts) == len(arrays), f"got {len(prompts)} prompts for {len(arrays)} frames")
        require(all(isinstance(prompt, str) for prompt in prompts), "prompts must be strings")
        for prompt in dict.fromkeys(prompts):
            self.check_prompt(prompt)
        if not self.reads_prompt:
            prompts = [""] * len(arrays)
        return arrays, prompts

    @staticmethod
    def _stack_frames(arrays: list[np.ndarray]) -> Tensor:
        """Stack [height, width, 3] arrays into a [batch, 3, height, width] tensor."""
        # An inference tensor has no version counter, which `TowerCache` reads.
        with torch.inference_mode(False):
            return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)

    def _register_frame_digests(self, frames: Tensor, digests: list[str]) -> None:
        """Receive the digests of the next batch, so that a subclass's cache need not hash it again."""

    def _encode_in_batches(
        self, indices: list[int], encode_batch: Callable[[list[int]], list[Features]]
    ) -> Iterator[tuple[int, Features]]:
        """Yield each index with its features. A batch that runs out of memory is retried at half the size."""
        self.ensure_loaded()
        start = 0
        while batch_indices := indices[start : start + self.batch_size]:
            try:
                batch_features = encode_batch(batch_indices)
            except torch.OutOfMemoryError:
                batch_features = []
            # This is outside the handler, because the traceback references the failed pass's tensors.
            if not batch_features:
                self._halve_batch_size(len(batch_indices))
            yield from zip(batch_indices, batch_features, strict=False)
            start += len(batch_features)

    def _halve_batch_size(self, failed_size: int) -> None:
        if failed_size == 1:
            raise Pr2lError(
                f"{type(self).__name__} runs out of memory on {self.device} with a single frame: "
                "lower cache_gb or max_new_tokens, or choose a smaller model"
            )
        self._batch_size = failed_size // 2
        self.release_memory()
        torch.cuda.empty_cache()
        log.info(
            "The encoder ran out of memory on %d frames; batch_size is now %d.", failed_size, self._batch_size
        )

    @contextmanager
    def _inference_context(self) -> Iterator[None]:
        """Isolate the encoder from the caller's gradient mode, autocast state and current GPU."""
        with (
            # A buffer that is created in inference mode could not be written outside it.
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            ExitStack() as stack,
        ):
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                if self.dtype == torch.float32:
                    stack.enter_context(_disable_tf32())
            yield

    def _run_forward(
        self, frames: Tensor, prompts: list[str], readout: Readout | None, **forward_kwargs: Any
    ) -> list[Features]:
        """Call `forward` on one batch, apply `readout`, and validate the result."""
        with self._inference_context():
            batch_features = self.forward(frames, prompts, **forward_kwargs)
            self._check_forward_output(batch_features, len(frames))
            if readout:
                batch_features = readout(batch_features)
        self._check_finite(batch_features)
        self.frames_encoded += len(batch_features)
        return batch_features

    def _check_forward_output(self, output: object, frame_count: int) -> None:
        if not isinstance(output, Sequence) or not all(isinstance(item, Features) for item in output):
            raise InputError(
                f"{type(self).__name__}.forward must return a list with Features for each frame, "
                "such as those of Features.of_image"
            )
        if len(output) != frame_count:
            raise RuntimeError(
                f"{type(self).__name__}.forward returned {len(output)} results for {frame_count} frames"
            )

    def _check_finite(self, batch_features: Sequence[Features]) -> None:
        float_tokens = [features.tokens for features in batch_features if features.tokens.is_floating_point()]
        if float_tokens and not torch.nn.utils.get_total_norm(float_tokens, torch.inf).isfinite():
            self.release_memory()
            raise Pr2lError(
                f"{type(self).__name__} returned non-finite features in {self.dtype}; try a wider dtype"
            )


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Compute in full float32 on a GPU. By default, convolutions use TF32, which has a 10-bit mantissa."""
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def _resolve_device(name: str | torch.device) -> torch.device:
    """Return the device `name`, or raise an `InputError` if this machine does not have it."""
    message = f"the encoder device {str(name)!r} does not exist on this machine"
    try:
        device = torch.device(name)
        if device.type != "cuda":
            return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise InputError(message) from error
    # Allocating a tensor would resolve `cuda` to GPU 0, and create a context there, on every rank.
    require((device.index or 0) < torch.cuda.device_count(), message)
    return device


def _get_local_rank_gpu() -> torch.device:
    """Return the GPU of a rank whose policy trains on the CPU."""
    local_rank = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")))
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def _convert_to_arrays(frames: Frames) -> list[np.ndarray]:
    """Return each frame as a contiguous uint8 [height, width, 3] array."""
    arrays = [np.ascontiguousarray(frame.cpu() if isinstance(frame, Tensor) else frame) for frame in frames]
    require(arrays, "expected at least one frame, but got no frames")
    for array in arrays:
        if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or array.size == 0:
            raise InputError(
                "frames must be uint8 [batch, height, width, 3], "
                f"but one is {array.dtype} {list(array.shape)}"
            )
        if max(array.shape) > MAX_FRAME_SIDE:
            raise InputError(f"a frame's side may be {MAX_FRAME_SIDE} pixels at most; got {max(array.shape)}")
    return arrays
