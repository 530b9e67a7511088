"""Recurrent encoders, whose output also depends on the episode's previous frames."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pr2l.encoders.base import DtypeName, Encoder, Frames
from pr2l.encoders.encoding import Features
from pr2l.encoders.readout import Readout

RecurrentState = dict[str, Tensor]


@dataclass(eq=False)
class EpisodeMemory:
    """An encoder's recurrent state for one episode. It is empty at the start of the episode."""

    state: RecurrentState = field(default_factory=dict)
    # The state before the last frame. A checkpoint stores it, because a resumed run encodes that frame again.
    previous_state: RecurrentState = field(default_factory=dict)


class RememberingEncoder(Encoder):
    """An encoder with a recurrent state per episode, and therefore without a cache.

    A subclass implements `embed` and `remember`.

    Args:
        device: Device on which the encoder runs. The default is each rank's device during a run, and
            otherwise a GPU if one is available.
        dtype: Data type of the weights and features. `auto` selects float32 on a CPU, and half precision on
            a GPU.
        batch_size: Maximum number of frames in one forward pass. The default is 16 on a CPU and 128 on a GPU.
    """

    def __init__(
        self, device: str | None = None, dtype: DtypeName = "auto", batch_size: int | None = None
    ) -> None:
        super().__init__(device, dtype, batch_size, cache_gb=0)

    @abstractmethod
    def embed(self, frames: Tensor) -> Tensor:
        """Run the stateless part of the model on uint8 [batch, 3, height, width] `frames`."""

    @abstractmethod
    def remember(
        self, embedded: Tensor, prompts: Sequence[str], states: Sequence[RecurrentState]
    ) -> tuple[Tensor, list[RecurrentState]]:
        """Advance several episodes by one frame, and return [batch, width] tokens and the new states.

        `embedded` is the output of `embed`. `states` must not be modified.
        """

    def forward(
        self, frames: Tensor, prompts: Sequence[str], memories: Sequence[EpisodeMemory] = ()
    ) -> list[Features]:
        memories = memories or [EpisodeMemory() for _ in prompts]
        embedded = self.embed(frames)
        features_by_index = {}
        for indices in _group_by_time_step(memories):
            states = [self._move_state(memories[index].state) for index in indices]
            step_prompts = [prompts[index] for index in indices]
            tokens, next_states = self.remember(embedded[indices], step_prompts, states)
            for index, token, next_state in zip(indices, tokens, next_states, strict=True):
                memory = memories[index]
                memory.previous_state = memory.state
                memory.state = next_state
                features_by_index[index] = Features.of_image(token[None], (1, 1))
        return [features_by_index[index] for index in range(len(prompts))]

    def _move_state(self, state: RecurrentState) -> RecurrentState:
        """Return `state` on the encoder's device, with floating-point tensors in the encoder's dtype."""
        return {
            name: tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
            for name, tensor in state.items()
        }

    def encode(
        self,
        frames: Frames,
        prompts: str | Sequence[str] = "",
        readout: Readout | None = None,
        memories: Sequence[EpisodeMemory] = (),
    ) -> list[Features]:
        """Return the features of each frame, and update `memories`, which has one entry per frame.

        Frames that share a memory are consecutive frames of one episode. Without `memories`, each frame is
        the first of a separate episode.
        """
        arrays, prompts = self._validate_inputs(frames, prompts)
        if readout:
            self.check_readout(readout)
        self.frames_requested += len(arrays)

        def encode_batch(indices: list[int]) -> list[Features]:
            batch_memories = [memories[index] for index in indices] if memories else []
            snapshots = [(memory, memory.state, memory.previous_state) for memory in batch_memories]
            try:
                batch = self._stack_frames([arrays[index] for index in indices])
                batch_prompts = [prompts[index] for index in indices]
                return self._run_forward(batch, batch_prompts, readout, memories=batch_memories)
            except torch.OutOfMemoryError:
                # These frames will be encoded again in smaller batches.
                for memory, state, previous_state in snapshots:
                    memory.state = state
                    memory.previous_state = previous_state
                raise

        all_indices = list(range(len(arrays)))
        return [features for _, features in self._encode_in_batches(all_indices, encode_batch)]


def _group_by_time_step(memories: Sequence[EpisodeMemory]) -> list[list[int]]:
    """Return the batch indices of each episode's first frame, then those of its second frame, and so on."""
    indices_by_step = defaultdict(list)
    frame_counts = Counter[EpisodeMemory]()
    for index, memory in enumerate(memories):
        indices_by_step[frame_counts[memory]].append(index)
        frame_counts[memory] += 1
    return list(indices_by_step.values())
