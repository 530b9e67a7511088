"""Decoding that verifies drafts, so that one pass of the language model can yield several tokens per row."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from pr2l.encoders.vlm.decoding import Decoding, TokenSelector, copy_to_device, find_unfinished_rows
from pr2l.encoders.vlm.drafts import MAX_TREE_SIZE, Drafter
from pr2l.encoders.vlm.optimized.batch_invariance import are_cpu_kernels_batch_invariant
from pr2l.encoders.vlm.optimized.cuda_graphs import GraphRunner
from pr2l.encoders.vlm.optimized.int8 import Int8Linear
from pr2l.encoders.vlm.optimized.llama import FusedLlama
from pr2l.encoders.vlm.optimized.llama_state import Drafts, LlamaDecodeState

# The number of tokens whose computation takes as long as one read of the weights. The GPU's value is the
# ratio of an A100's published arithmetic rate and memory bandwidth, 312 TFLOP/s and 2 TB/s.
CPU_PASS_COST = 12
GPU_PASS_COST = 156
# Each size needs its own CUDA graphs.
_GRAPH_TREE_SIZES = (2, 5, 10, 20, 40, MAX_TREE_SIZE)


class DraftDecoder:
    """Generates the answers of a `FusedLlama` with drafts from its earlier answers.

    Args:
        llama: The language model.
        is_exact: Use drafts only in the passes whose outputs then stay bit-identical.
        uses_graphs: Whether passes are replayed as CUDA graphs.
    """

    def __init__(self, llama: FusedLlama, is_exact: bool, uses_graphs: bool) -> None:
        self._is_exact = is_exact
        self._pass_cost = CPU_PASS_COST if llama.final_norm_weight.is_cpu else GPU_PASS_COST
        self._tree_sizes = _GRAPH_TREE_SIZES if uses_graphs else range(1, MAX_TREE_SIZE + 1)
        self._layer_probe, self._logits_probe = llama.create_probes()
        # `with_answer_length` lets several decoding settings, whose answers differ, share one model.
        self._drafters: dict[Decoding, Drafter] = {}

    @classmethod
    def from_setting(cls, draft_answers: bool | None, llama: FusedLlama, graphs: GraphRunner) -> Self | None:
        """Return the decoder for the value of `draft_answers`, or None if `llama` decodes without drafts."""
        if draft_answers is not None:
            return cls(llama, is_exact=False, uses_graphs=graphs.enabled) if draft_answers else None
        weight = llama.final_norm_weight
        # Rounding to half precision or to int8 would hide most differences from the probes.
        uses_int8 = any(isinstance(module, Int8Linear) for module in llama.modules())
        can_probe = weight.device.type == "cpu" and weight.dtype == torch.float32 and not uses_int8
        if can_probe and not graphs.enabled and are_cpu_kernels_batch_invariant():
            return cls(llama, is_exact=True, uses_graphs=False)
        return None

    def start_batch(self, prompts: Sequence[str], decoding: Decoding) -> Callable[[int], Drafts] | None:
        """Return the `propose_drafts` of a batch's `LlamaDecodeState`, or None if it gets no drafts."""
        # The last token of an answer is never an input, so a shorter answer has nothing to draft.
        if decoding.max_new_tokens < 2:
            return None
        if decoding not in self._drafters:
            self._drafters[decoding] = Drafter(decoding.max_new_tokens, self._pass_cost, self._tree_sizes)
        drafter = self._drafters[decoding]
        drafter.start_batch()
        if drafter.is_paused:
            return None
        return partial(self._propose_drafts, drafter, len(prompts), prompts, [[] for _ in prompts])

    def _propose_drafts(
        self,
        drafter: Drafter,
        batch_size: int,
        prompts: Sequence[str],
        answers: Sequence[Sequence[int]],
        token_count: int = 1,
    ) -> Drafts:
        """Return the drafts that continue `answers`, in a pass with `token_count` other tokens per row."""
        trees, size = drafter.propose_trees(prompts, answers)
        if size and self._is_exact:
            row_count = len(prompts)
            # After an accepted draft, a decoding step may have any other number of unfinished rows.
            step_counts = range(1, batch_size + 1)
            layer_counts = [*step_counts, row_count * token_count, row_count * (token_count + size)]
            logit_counts = [*step_counts, row_count * (1 + size)]
            if not self._layer_probe.is_invariant(layer_counts) or not self._logits_probe.is_invariant(
                logit_counts
            ):
                return Drafts([tree.truncate(0) for tree in trees], 0, self._is_exact)
        return Drafts(trees, size, self._is_exact)

    def generate_answers(
        self, state: LlamaDecodeState, prompts: Sequence[str], decoding: Decoding, config: Any
    ) -> tuple[list[list[int]], Tensor]:
        """Return the result of `decoding.generate_answers`, for the batch of the last `start_batch`."""
        drafter = self._drafters.get(decoding)
        if drafter and not drafter.is_paused:
            answers, answer_states = self._decode_with_drafts(state, prompts, decoding, config, drafter)
        else:
            answers, answer_states = decoding.generate_answers(state, config)
        if drafter:
            drafter.finish_batch(prompts, answers, state.input_token_count)
        return answers, answer_states

    def _decode_with_drafts(
        self,
        state: LlamaDecodeState,
        prompts: Sequence[str],
        decoding: Decoding,
        config: Any,
        drafter: Drafter,
    ) -> tuple[list[list[int]], Tensor]:
        device = state.input_states.device
        selector = TokenSelector(decoding, config, device)
        answers: list[list[int]] = [[] for _ in prompts]
        answer_states = decoding.allocate_answer_states(state)
        # The batch index of each unfinished row.
        batch_indices = list(range(len(prompts)))
        while True:
            selected_ids = _select_tree_tokens(state, selector, answers, batch_indices)
            paths = []
            # The batch index and the step of each accepted token.
            accepted_indices: list[tuple[int, int]] = []
            for batch_index, tree, row_ids in zip(
                batch_indices, state.drafts.trees, selected_ids, strict=True
            ):
                path = tree.find_accepted_path(row_ids)
                answer = answers[batch_index]
                accepted_indices += [(batch_index, len(answer) + offset) for offset in range(len(path))]
                answer += [row_ids[0], *(row_ids[1 + node] for node in path)]
                paths.append(path)
            drafter.record_pass(len(paths) * state.drafts.size, len(accepted_indices))
            if accepted_indices:
                answer_states[copy_to_device(accepted_indices, device).unbind(1)] = state.accept_drafts(paths)

            # An EOS token is never drafted, so only a row's last token can end it.
            unfinished = find_unfinished_rows(
                [
                    answers[index][-1] in selector.eos_ids or len(answers[index]) == decoding.max_new_tokens
                    for index in batch_indices
                ]
            )
            if not unfinished:
                return answers, answer_states
            if len(unfinished) < len(batch_indices):
                state.select_rows(unfinished)
                batch_indices = [batch_indices[row] for row in unfinished]
            row_prompts = [prompts[index] for index in batch_indices]
            row_answers = [answers[index] for index in batch_indices]
            drafts = self._propose_drafts(drafter, len(prompts), row_prompts, row_answers)
            last_tokens = [(index, len(answers[index]) - 1, answers[index][-1]) for index in batch_indices]
            indices, steps, token_ids = copy_to_device(last_tokens, device).T
            answer_states[indices, steps] = state.decode_step(token_ids, drafts)


def _select_tree_tokens(
    state: LlamaDecodeState, selector: TokenSelector, answers: list[list[int]], batch_indices: list[int]
) -> list[list[int]]:
    """Return the [rows, 1 + draft tokens] tokens that decoding selects after each root and each draft token.

    This is the only point of a pass at which the host synchronizes with the device.
    """
    device = state.tree_logits.device
    # The batch index, and the draft tokens after the answer, that lead to each row of the logits.
    continuations: list[tuple[int, list[int]]] = []
    for index, tree in zip(batch_indices, state.drafts.trees, strict=True):
        paths = [(), *tree.paths, *[()] * (state.drafts.size - len(tree.paths))]
        continuations += [(index, [tree.token_ids[node] for node in path]) for path in paths]
    steps = [len(answers[index]) + len(draft_ids) for index, draft_ids in continuations]
    previous_ids = None
    if selector.reads_previous_ids:
        padded_length = max(steps) + 1
        padded_ids = [
            answers[index] + draft_ids + [-1] * (padded_length - step)
            for (index, draft_ids), step in zip(continuations, steps, strict=True)
        ]
        answer_ids = copy_to_device(padded_ids, device)
        input_ids = state.initial_token_ids[copy_to_device([index for index, _ in continuations], device)]
        # Padding is replaced by a token of the input, so that a repetition penalty counts no other token.
        previous_ids = torch.cat([input_ids, answer_ids.where(answer_ids >= 0, input_ids[:, :1])], dim=1)
    token_ids = selector.select_tokens(state.tree_logits.flatten(0, 1), steps, previous_ids)
    return token_ids.view(len(batch_indices), -1).tolist()
