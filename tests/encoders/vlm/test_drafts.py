"""The draft trees, the n-gram model and the budget, without a language model."""

import random

import pytest

from pr2l.encoders.vlm import drafts
from pr2l.encoders.vlm.drafts import Drafter, DraftTree, NgramModel

INPUT_LENGTH = 80


def test_accepted_path_follows_the_selected_tokens_through_branches():
    tree = DraftTree(token_ids=[5, 6, 7, 7, 8], paths=[(0,), (1,), (0, 2), (1, 3), (1, 3, 4)])
    assert tree.find_accepted_path([6, 7, 7, 0, 8, 9]) == (1, 3, 4)
    assert tree.find_accepted_path([5, 7, 7, 8, 8, 9]) == (0, 2)
    assert tree.find_accepted_path([7, 7, 7, 8, 8, 9]) == ()


def test_probabilities_equal_witten_bell_worked_by_hand():
    model = NgramModel()
    for prompt, answer in [("a", [1, 9]), ("b", [2, 9]), ("b", [2, 9])]:
        model.record_answer(prompt, answer)
    # Over all prompts, 3 answers have 2 distinct first tokens. Prompt "a" has 1 answer.
    assert model.predict_tokens("new", []) == pytest.approx({1: 1 / 5, 2: 2 / 5})
    assert model.predict_tokens("a", []) == pytest.approx({1: 1 / 2 + 1 / 10, 2: 2 / 10})
    assert model.predict_tokens("a", [1]) == {}


def test_tree_shares_prefixes_and_continues_an_unseen_start():
    model = NgramModel()
    for answer in [[1, 2, 3, 9]] * 3 + [[1, 4, 5, 9]]:
        model.record_answer("a", answer)
    tree = model.build_tree("a", [], max_depth=3, max_size=10, min_probability=0.01)
    assert tree.token_ids == [1, 2, 3, 4, 5]
    assert tree.paths == [(0,), (0, 1), (0, 1, 2), (0, 3), (0, 3, 4)]
    assert model.build_tree("a", [7, 1], max_depth=1, max_size=10, min_probability=0.01).token_ids == [2, 4]


def test_memory_is_bounded_and_recent_answers_outweigh_old_ones(monkeypatch):
    monkeypatch.setattr(drafts, "_MAX_CONTEXTS", 100)
    model = NgramModel()
    for token_id in range(2000):
        model.record_answer(str(token_id), [token_id, 0])
    assert len(model._counts_by_context) == 100
    assert len(model.predict_tokens("a", [])) <= 128
    for token_id in [1] * 1000 + [2] * 200:
        model.record_answer("a", [token_id, 0])
    assert model.predict_tokens("a", [])[2] > 0.8


def simulate_decoding(expected_answers, batch_size, pass_cost):
    """Return the passes of each batch, the total cost, and the total cost without drafts."""
    length = len(expected_answers[0])
    drafter = Drafter(length, pass_cost, range(1, drafts.MAX_TREE_SIZE + 1))
    pass_counts = []
    cost = 0
    for start in range(0, len(expected_answers), batch_size):
        batch = expected_answers[start : start + batch_size]
        drafter.start_batch()
        answers = [[] for _ in batch]
        pass_counts.append(0)
        while rows := [row for row in range(batch_size) if len(answers[row]) < length]:
            trees, size = [DraftTree()] * len(rows), 0
            if not drafter.is_paused:
                trees, size = drafter.propose_trees([""] * len(rows), [answers[row] for row in rows])
            accepted_count = 0
            for row, tree in zip(rows, trees, strict=True):
                step = len(answers[row])
                path = tree.find_accepted_path([batch[row][step + len(path)] for path in [(), *tree.paths]])
                answers[row] = batch[row][: step + len(path) + 1]
                accepted_count += len(path)
            drafter.record_pass(size * len(rows), accepted_count)
            token_count = 1 if pass_counts[-1] else INPUT_LENGTH
            cost += pass_cost + len(rows) * (token_count + size * drafts.DRAFT_TOKEN_COST)
            pass_counts[-1] += 1
        drafter.finish_batch([""] * batch_size, answers, INPUT_LENGTH * batch_size)
    baseline_cost = len(pass_counts) * (length * pass_cost + batch_size * (INPUT_LENGTH + length - 1))
    return pass_counts, cost, baseline_cost


@pytest.mark.parametrize(("batch_size", "pass_cost"), [(1, 12), (8, 12), (1, 156), (8, 156)])
@pytest.mark.parametrize("repeat_count", [1, 2])
def test_rejected_drafts_stay_within_the_budget(batch_size, pass_cost, repeat_count):
    """Half of the rows share an answer for `repeat_count` batches, but the others decide the passes."""
    rng = random.Random(0)
    answers = []
    for _ in range(200 // repeat_count):
        shared = rng.sample(range(50_000), 6)
        for _ in range(repeat_count):
            answers += [shared if row % 2 else rng.sample(range(50_000), 6) for row in range(batch_size)]
    _, cost, baseline_cost = simulate_decoding(answers, batch_size, pass_cost)
    assert cost <= (1 + drafts.MAX_OVERHEAD) * baseline_cost + drafts.INITIAL_BUDGET_PASSES * pass_cost
    assert cost <= 1.03 * baseline_cost


def test_drafts_resume_after_a_series_of_misses():
    rng = random.Random(0)
    answers = [rng.sample(range(50_000), 6) for _ in range(100)] + [[1, 2, 3, 4, 5, 6]] * 40
    pass_counts, _, _ = simulate_decoding(answers, batch_size=1, pass_cost=12)
    assert pass_counts[:100] == [6] * 100
    assert pass_counts[-20:] == [1] * 20
