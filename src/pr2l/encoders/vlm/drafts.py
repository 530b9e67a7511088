"""Predicts answers from earlier ones, and decides how many of the predicted tokens a pass verifies.

Costs are counts, in units of one token's computation. They never depend on a clock.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, zip_longest

from cachetools import LRUCache

MAX_TREE_SIZE = 64
# Each draft token has logits, so this limit on a whole batch bounds their memory.
_MAX_DRAFT_TOKENS_PER_PASS = 1024
# A draft token costs more than another token, because it also needs logits and a copy of keys and values.
DRAFT_TOKEN_COST = 1.5
# The fraction of the cost of decoding without drafts that rejected drafts may add.
MAX_OVERHEAD = 0.02
# The budget at the start, and the lower bound of its maximum, in units of `pass_cost`.
INITIAL_BUDGET_PASSES = 8
# After this many consecutive batches without a saving, the next batches are decoded without drafts.
_MAX_FAILED_BATCHES = 3
_MAX_PAUSED_BATCHES = 16

# The numbers of previous tokens on which predictions are conditioned, in increasing order.
_CONTEXT_LENGTHS = (1, 3, 8)
_MAX_CONTEXTS = 50_000
# Above this total, a context's counts are halved, so that recent answers weigh more.
_MAX_CONTEXT_COUNT = 128
_MAX_RECORDED_ANSWERS_PER_BATCH = 32
# It marks the start of an answer in a context, and its last token in the counts.
_BOUNDARY_ID = -1


@dataclass
class DraftTree:
    """Possible continuations of one row, as nodes in order of decreasing probability.

    The root is the row's last token, and is not a node. A node's ancestors precede it.
    """

    token_ids: list[int] = field(default_factory=list)
    # For each node, the indices of its ancestors, followed by its own.
    paths: list[tuple[int, ...]] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)

    def truncate(self, size: int) -> "DraftTree":
        """Return the tree of the `size` most probable nodes."""
        return DraftTree(self.token_ids[:size], self.paths[:size], self.probabilities[:size])

    def find_accepted_path(self, selected_ids: Sequence[int]) -> tuple[int, ...]:
        """Return the longest path whose tokens decoding selects.

        `selected_ids` has the token that decoding selects after the root, and then that after each node.
        """
        accepted_path: tuple[int, ...] = ()
        next_id = selected_ids[0]
        for token_id, path in zip(self.token_ids, self.paths, strict=True):
            if token_id == next_id and path[:-1] == accepted_path:
                accepted_path = path
                next_id = selected_ids[1 + path[-1]]
        return accepted_path


class NgramModel:
    """An n-gram model of recent answers, with Witten-Bell interpolation and bounded memory."""

    def __init__(self) -> None:
        self._counts_by_context: LRUCache[Hashable, Counter[int]] = LRUCache(_MAX_CONTEXTS)

    @staticmethod
    def _list_contexts(prompt: str, previous_ids: Sequence[int]) -> list[Hashable]:
        """Return the contexts from the most general to the most specific, which includes `prompt`."""
        history = (_BOUNDARY_ID, *previous_ids[-_CONTEXT_LENGTHS[-1] :])
        suffixes = list(dict.fromkeys(history[-length:] for length in _CONTEXT_LENGTHS))
        return [*suffixes, (hash(prompt), suffixes[-1])]

    def record_answer(self, prompt: str, answer: Sequence[int]) -> None:
        """Count the tokens of `answer`. Its last token is never an input, so it is never drafted."""
        for index, token_id in enumerate([*answer[:-1], _BOUNDARY_ID]):
            previous_ids = answer[max(index - _CONTEXT_LENGTHS[-1], 0) : index]
            for context in self._list_contexts(prompt, previous_ids):
                counts = self._counts_by_context.setdefault(context, Counter())
                if counts.total() >= _MAX_CONTEXT_COUNT:
                    counts = Counter({key: count // 2 for key, count in counts.items() if count > 1})
                    self._counts_by_context[context] = counts
                counts[token_id] += 1

    def predict_tokens(self, prompt: str, previous_ids: Sequence[int]) -> dict[int, float]:
        """Return the probability that each token follows `previous_ids` without ending the answer."""
        probabilities: dict[int, float] = {}
        remaining_mass = 1.0
        for context in reversed(self._list_contexts(prompt, previous_ids)):
            if counts := self._counts_by_context.get(context):
                # A context with many distinct successors leaves more probability to the shorter contexts.
                weight = remaining_mass / (counts.total() + len(counts))
                for token_id, count in counts.items():
                    probabilities[token_id] = probabilities.get(token_id, 0.0) + weight * count
                remaining_mass = weight * len(counts)
        probabilities.pop(_BOUNDARY_ID, None)
        return probabilities

    def build_tree(
        self, prompt: str, answer: Sequence[int], max_depth: int, max_size: int, min_probability: float
    ) -> DraftTree:
        """Return the most probable continuations of the unfinished `answer`, by best-first search."""
        tree = DraftTree()
        # The negated probability, the token and the parent's path of each candidate node.
        candidates: list[tuple[float, int, tuple[int, ...]]] = []
        context_ids = list(answer[-_CONTEXT_LENGTHS[-1] :])
        path: tuple[int, ...] = ()
        probability = 1.0
        while len(tree.paths) < max_size:
            if len(path) < max_depth:
                previous_ids = context_ids + [tree.token_ids[index] for index in path]
                for token_id, conditional in self.predict_tokens(prompt, previous_ids).items():
                    if probability * conditional >= min_probability:
                        heapq.heappush(candidates, (-probability * conditional, token_id, path))
            if not candidates:
                break
            negated_probability, token_id, parent_path = heapq.heappop(candidates)
            probability = -negated_probability
            path = (*parent_path, len(tree.paths))
            tree.token_ids.append(token_id)
            tree.paths.append(path)
            tree.probabilities.append(probability)
        return tree


class Drafter:
    """Proposes the drafts of each batch, within a budget to which accepted drafts add their savings.

    Decoding with its drafts costs at most `1 + MAX_OVERHEAD` times as much as decoding without them, plus
    the initial budget.

    Args:
        max_new_tokens: Maximum number of tokens in an answer.
        pass_cost: Cost of a language-model pass apart from its tokens, which is that of reading the weights.
        tree_sizes: The numbers of draft tokens per row that a pass may have, in increasing order.
    """

    def __init__(self, max_new_tokens: int, pass_cost: int, tree_sizes: Sequence[int]) -> None:
        self._max_new_tokens = max_new_tokens
        self._pass_cost = pass_cost
        self._tree_sizes = tree_sizes
        self._ngram_model = NgramModel()
        self._budget = float(INITIAL_BUDGET_PASSES * pass_cost)
        self._failed_batch_count = 0
        self._paused_batch_count = 0
        # These describe the current batch. The saving excludes that of passes, and may be negative.
        self._pass_count = 0
        self._token_saving = 0.0

    @property
    def is_paused(self) -> bool:
        """Whether the current batch is decoded without drafts, so that none need to be proposed."""
        return self._paused_batch_count > 0

    def start_batch(self) -> None:
        """Reset the counts of the current batch."""
        self._pass_count = 0
        self._token_saving = 0.0

    def propose_trees(
        self, prompts: Sequence[str], answers: Sequence[Sequence[int]]
    ) -> tuple[list[DraftTree], int]:
        """Return a tree for each unfinished row, and the size to which the next pass pads the trees."""
        row_count = len(prompts)
        # The row with the fewest tokens gives a lower bound of the passes that this batch saves.
        budget = self._budget + self._compute_saving(min(map(len, answers)))
        max_size = min(budget / DRAFT_TOKEN_COST, _MAX_DRAFT_TOKENS_PER_PASS) // row_count
        sizes = [0, *(size for size in self._tree_sizes if size <= max_size)]
        # An accepted token need not be processed later, and it saves its row's fraction of a pass.
        token_value = 1 + self._pass_cost / row_count
        keys = [(prompt, tuple(answer)) for prompt, answer in zip(prompts, answers, strict=True)]
        tree_by_key = {
            (prompt, answer): self._ngram_model.build_tree(
                prompt,
                answer,
                max_depth=self._max_new_tokens - 1 - len(answer),
                max_size=sizes[-1],
                # Less probable nodes still replace the padding up to the size of the other trees.
                min_probability=DRAFT_TOKEN_COST / token_value / 4,
            )
            for prompt, answer in dict.fromkeys(keys)
        }
        trees = [tree_by_key[key] for key in keys]
        node_probabilities = zip_longest(*(tree.probabilities for tree in trees), fillvalue=0.0)
        accepted_counts = list(accumulate(map(sum, node_probabilities), initial=0.0))

        def estimate_saving(size: int) -> float:
            accepted_count = accepted_counts[min(size, len(accepted_counts) - 1)]
            return accepted_count * token_value - size * row_count * DRAFT_TOKEN_COST

        tree_size = max(sizes, key=estimate_saving)
        return [tree.truncate(tree_size) for tree in trees], tree_size

    def record_pass(self, draft_token_count: int, accepted_count: int) -> None:
        """Count a pass with `draft_token_count` draft tokens, including padding, over all of its rows."""
        self._pass_count += 1
        self._token_saving += accepted_count - draft_token_count * DRAFT_TOKEN_COST

    def _compute_saving(self, answer_length: int) -> float:
        """Return the current batch's saving, if it would have taken `answer_length` passes without drafts."""
        return self._token_saving + (answer_length - self._pass_count) * self._pass_cost

    def finish_batch(
        self, prompts: Sequence[str], answers: Sequence[Sequence[int]], input_token_count: int
    ) -> None:
        """Record a batch's `answers`, and update the budget. Its input had `input_token_count` tokens."""
        max_length = max(map(len, answers))
        generated_count = sum(len(answer) - 1 for answer in answers)
        baseline_cost = input_token_count + generated_count + max_length * self._pass_cost
        saving = 0.0
        if self.is_paused:
            self._paused_batch_count -= 1
        else:
            saving = self._compute_saving(max_length)
            self._failed_batch_count = 0 if saving > 0 else self._failed_batch_count + 1
            excess_count = self._failed_batch_count - _MAX_FAILED_BATCHES + 1
            self._paused_batch_count = min(max(excess_count, 0), _MAX_PAUSED_BATCHES)
        # Old savings expire, so that they cannot pay for a long series of rejected drafts.
        max_budget = max(INITIAL_BUDGET_PASSES * self._pass_cost, baseline_cost)
        self._budget = min(self._budget + saving + MAX_OVERHEAD * baseline_cost, max_budget)
        stride = -(-len(answers) // _MAX_RECORDED_ANSWERS_PER_BATCH)
        for prompt, answer in zip(prompts[::stride], answers[::stride], strict=True):
            self._ngram_model.record_answer(prompt, answer)
