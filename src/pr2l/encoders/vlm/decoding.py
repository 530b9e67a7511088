"""Batched decoding that selects the same tokens as transformers' `generate` does for each frame alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from cachetools import LRUCache
from torch import Tensor

from pr2l.encoders.vlm.decode_state import DecodeState
from pr2l.errors import require, require_between

MAX_NEW_TOKENS = 4096
_GENERATE_DEFAULT_TOP_K = 50
_NO_TOKEN = -1
_MAX_CACHED_NOISE_STEPS = 128


@dataclass(frozen=True)
class Decoding:
    """The decoding settings of `PromptedVLM`, and the decoding loop. The fields are fingerprint keys."""

    min_new_tokens: int
    max_new_tokens: int
    temperature: float
    seed: int

    def __post_init__(self) -> None:
        require_between(
            0, MAX_NEW_TOKENS, min_new_tokens=self.min_new_tokens, max_new_tokens=self.max_new_tokens
        )
        require_between(0, 100, temperature=self.temperature)
        require(
            self.min_new_tokens <= self.max_new_tokens,
            f"min_new_tokens ({self.min_new_tokens}) exceeds max_new_tokens ({self.max_new_tokens})",
        )

    def build_logits_processors(self, config: Any, device: torch.device) -> list[Any]:
        """Return the logits processors that `generate` would apply with the generation `config`."""
        processors = []
        if config.repetition_penalty not in (None, 1):
            processors.append(transformers.RepetitionPenaltyLogitsProcessor(config.repetition_penalty))
        if config.suppress_tokens:
            processors.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
        if self.temperature:
            processors.append(transformers.TemperatureLogitsWarper(float(self.temperature)))
            top_k = _GENERATE_DEFAULT_TOP_K if config.top_k is None else config.top_k
            if top_k:
                processors.append(transformers.TopKLogitsWarper(top_k))
            if config.top_p not in (None, 1):
                processors.append(transformers.TopPLogitsWarper(config.top_p))
        return processors

    def allocate_answer_states(self, state: DecodeState) -> Tensor:
        """Return zeros for the [batch, max_new_tokens - 1, layers, width] hidden states of the answers."""
        batch_size, _, layer_count, width = state.input_states.shape
        return state.input_states.new_zeros(batch_size, max(self.max_new_tokens - 1, 0), layer_count, width)

    def generate_answers(self, state: DecodeState, config: Any) -> tuple[list[list[int]], Tensor]:
        """Return each row's generated token ids, and [batch, max_new_tokens - 1, layers, width] states.

        A row with N tokens fills N - 1 hidden states, because its last token is never an input.
        """
        batch_size = len(state.input_states)
        device = state.input_states.device
        answers = torch.full((batch_size, self.max_new_tokens), _NO_TOKEN, device=device)
        answer_states = self.allocate_answer_states(state)
        selector = TokenSelector(self, config, device)
        # The batch index, and the previous tokens, of each unfinished row.
        batch_indices = torch.arange(batch_size, device=device)
        previous_ids = state.initial_token_ids

        for step in range(self.max_new_tokens):
            token_ids = selector.select_tokens(state.logits, [step] * len(previous_ids), previous_ids)
            answers[batch_indices, step] = token_ids
            if step + 1 == self.max_new_tokens:
                break
            previous_ids = torch.cat([previous_ids, token_ids[:, None]], dim=1)
            if step >= self.min_new_tokens:
                # This is the only point of the loop at which the host synchronizes with the device.
                unfinished = find_unfinished_rows(
                    [token_id in selector.eos_ids for token_id in token_ids.tolist()]
                )
                if not unfinished:
                    break
                if len(unfinished) < len(batch_indices):
                    state.select_rows(unfinished)
                    batch_indices = batch_indices[unfinished]
                    token_ids = token_ids[unfinished]
                    previous_ids = previous_ids[unfinished]
            answer_states[batch_indices, step] = state.decode_step(token_ids)
        answer_ids = [[token_id for token_id in row if token_id != _NO_TOKEN] for row in answers.tolist()]
        return answer_ids, answer_states


class TokenSelector:
    """Selects tokens from logits as `generate` does with `decoding` and the generation `config`."""

    def __init__(self, decoding: Decoding, config: Any, device: torch.device) -> None:
        self._decoding = decoding
        self._device = device
        eos_ids = torch.tensor([] if config.eos_token_id is None else config.eos_token_id).long().view(-1)
        self.eos_ids = set(eos_ids.tolist())
        self._eos_indices = eos_ids.to(device, non_blocking=True)
        self._processors = decoding.build_logits_processors(config, device)
        self.reads_previous_ids = any(
            isinstance(processor, transformers.RepetitionPenaltyLogitsProcessor)
            for processor in self._processors
        )
        # It is on the CPU, so that the answers are the same on every device.
        self._generator = torch.Generator().manual_seed(decoding.seed)
        # With drafts, rows reach a step at different times. Its noise is redrawn from the generator's state.
        self._generator_states = [self._generator.get_state()]
        self._noise_by_step: LRUCache[int, Tensor] = LRUCache(_MAX_CACHED_NOISE_STEPS)

    def select_tokens(self, logits: Tensor, steps: Sequence[int], previous_ids: Tensor | None) -> Tensor:
        """Return the token that follows each row of `logits`.

        Args:
            logits: [rows, vocabulary] logits.
            steps: For each row, the number of tokens that its answer already has.
            previous_ids: [rows, tokens] ids of the input and the answer. Only `reads_previous_ids` needs it.
        """
        scores = logits.float()
        forbids_eos = [step < self._decoding.min_new_tokens for step in steps]
        if all(forbids_eos):
            scores = scores.index_fill(1, self._eos_indices, -torch.inf)
        elif any(forbids_eos):
            row_mask = copy_to_device(forbids_eos, self._device)[:, None]
            scores = scores.index_fill(1, self._eos_indices, -torch.inf).where(row_mask, scores)
        for processor in self._processors:
            scores = processor(previous_ids, scores)
        if not self._decoding.temperature:
            return scores.argmax(dim=1)
        # This samples each row as `torch.multinomial` does for a batch of one.
        noise_steps = steps if len(set(steps)) > 1 else steps[:1]
        noise = torch.stack([self._get_noise(step, scores.shape[1]) for step in noise_steps])
        return (scores.softmax(dim=1) / noise).argmax(dim=1)

    def _get_noise(self, step: int, vocabulary_size: int) -> Tensor:
        """Return the noise of `step`, which all rows share. That of `step - 1` must have been drawn."""
        if step not in self._noise_by_step:
            self._generator.set_state(self._generator_states[step])
            noise = torch.empty(vocabulary_size, pin_memory=self._device.type == "cuda")
            noise.exponential_(generator=self._generator)
            self._noise_by_step[step] = noise.to(self._device, non_blocking=True)
            if step + 1 == len(self._generator_states):
                self._generator_states.append(self._generator.get_state())
        return self._noise_by_step[step]


def copy_to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`, without synchronizing with the device."""
    return torch.tensor(values).to(device, non_blocking=True)


def find_unfinished_rows(is_finished: Sequence[bool]) -> list[int]:
    """Return the indices at which `is_finished` is false.

    The last unfinished rows take the positions of the finished ones, so that the keys and values of all
    other rows need not be copied.
    """
    unfinished = [index for index, has_finished in enumerate(is_finished) if not has_finished]
    replacements = reversed(unfinished)
    return [next(replacements) if is_finished[index] else index for index in range(len(unfinished))]
