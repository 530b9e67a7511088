import numpy as np
import pytest
from numpy.random import default_rng
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from pr2l.prompts.auroc import compute_auroc_p_value, estimate_auroc
from pr2l.prompts.probes import compute_balanced_accuracy, compute_chance_p_value, create_folds
from pr2l.prompts.runner import Candidate, CandidateOutputs
from pr2l.prompts.scoring import Score, rank_scores, select_winner
from pr2l.prompts.search import order_held_out_last
from tests.support.labeled_frames import create_samples


def compute_score(features, samples, answers=None, yes_probabilities=()):
    outputs = CandidateOutputs(
        answers or [""] * len(samples),
        group_means=list(features[:, None]),
        yes_probabilities=list(yes_probabilities),
    )
    candidate = Candidate("Is it?", max_new_tokens=6 if answers else 0)
    return Score.from_outputs(candidate, outputs, samples)


def test_answer_rates_equal_known_values():
    answers = ["Yes.", "yes, no doubt", "No", "I know not. Eyes!", "No, yes", " NO."]
    score = compute_score(np.zeros((6, 2)), create_samples(["yes"] * 4 + ["no"] * 2), answers)
    assert score.true_positive_rate == 0.5
    assert score.true_negative_rate == 1
    assert score.unanswered_fraction == 1 / 6
    assert score.answer_accuracy.value == 0.75
    assert score.find_mistakes() == [2, 3]


def test_perfect_accuracy_has_wilson_interval():
    accuracy = compute_balanced_accuracy(np.ones(10), labels=np.arange(10) % 2, groups=np.arange(10))
    assert accuracy.interval == pytest.approx((0.722, 1), abs=1e-3)


@pytest.mark.parametrize("label_count", [2, 4])
def test_probe_predicts_true_labels_and_is_at_chance_on_shuffled_labels(label_count):
    labels = np.arange(200) % label_count
    label_means = 0.5 * default_rng(1).normal(size=(label_count, 300))
    features = default_rng(0).normal(size=(200, 300)) + label_means[labels]
    assert compute_score(features, create_samples(labels)).probe_accuracy.value > 0.95

    chance = 1 / label_count
    shuffled_labels = [default_rng(seed).permutation(labels) for seed in range(6)]
    accuracies = [
        compute_score(features, create_samples(shuffled)).probe_accuracy for shuffled in shuffled_labels
    ]
    assert np.mean([accuracy.value for accuracy in accuracies]) == pytest.approx(chance, abs=0.04)
    assert sum(accuracy.interval[0] < chance < accuracy.interval[1] for accuracy in accuracies) >= 5


def test_group_identity_does_not_leak_into_probe_accuracy():
    groups = np.arange(40).repeat(5)
    labels = groups % 2
    features = default_rng(0).normal(size=(40, 300))[groups] + 0.1 * default_rng(1).normal(size=(200, 300))
    assert compute_score(features, create_samples(labels)).probe_accuracy.value > 0.95
    assert compute_score(features, create_samples(labels, groups)).probe_accuracy.value < 0.65


def test_folds_and_held_out_split_keep_groups_on_one_side():
    groups = np.arange(40).repeat(5)
    samples = create_samples(groups % 2, groups)
    folds = create_folds(samples, 5)
    assert len(folds) == 5
    for train_indices, test_indices in folds:
        assert set(groups[train_indices]).isdisjoint(groups[test_indices])
    ordered, held_out_start = order_held_out_last(samples)
    ordered_groups = [sample.group for sample in ordered]
    assert set(ordered_groups[:held_out_start]).isdisjoint(ordered_groups[held_out_start:])
    assert [sample.label for sample in ordered[:24]].count("1") == 12


def test_probe_has_separate_weights_for_each_target():
    visible_objects, targets = default_rng(0).integers(2, size=(2, 120))
    features = np.eye(2)[visible_objects] + 0.1 * default_rng(1).normal(size=(120, 2))
    samples = create_samples(visible_objects == targets, targets=targets)
    assert compute_score(features, samples).probe_accuracy.value > 0.95


def test_balanced_accuracy_equals_scikit_learn_and_its_interval_equals_scipy():
    labels = (default_rng(0).random(150) < 0.3).astype(int)
    predictions = np.where(default_rng(1).random(150) < 0.8, labels, 1 - labels)
    actual = compute_balanced_accuracy(predictions == labels, labels, np.arange(150))
    assert actual.value == pytest.approx(balanced_accuracy_score(labels, predictions))

    def compute_statistic(labels, predictions, axis):
        recalls = [
            ((labels == label) & (predictions == label)).sum(axis) / (labels == label).sum(axis)
            for label in (0, 1)
        ]
        return np.mean(recalls, axis=0)

    expected = stats.bootstrap(
        (labels, predictions), compute_statistic, paired=True, method="percentile", random_state=0
    )
    assert actual.interval == pytest.approx(expected.confidence_interval, abs=0.005)


def test_chance_p_value_equals_sign_test_over_groups():
    labels = ["yes", "no"] * 6
    is_correct = np.arange(12) < 10
    groups = range(12)
    expected = stats.binomtest(10, 12, alternative="greater").pvalue
    assert compute_chance_p_value(is_correct, labels, groups) == pytest.approx(expected)
    repeated_arguments = [np.repeat(values, 20) for values in (is_correct, labels, groups)]
    assert compute_chance_p_value(*repeated_arguments) == pytest.approx(expected)


def test_winner_is_informative_candidate_and_never_best_of_random_candidates():
    labels = np.arange(20) % 2
    samples = create_samples(labels)
    random_scores = [compute_score(default_rng(seed).normal(size=(20, 4)), samples) for seed in range(6)]
    assert max(score.value for score in random_scores) > 0.8
    assert select_winner(random_scores) is None
    informative_score = compute_score(default_rng(0).normal(size=(20, 4)) + 3 * labels[:, None], samples)
    assert select_winner([*random_scores, informative_score]) is informative_score


@pytest.mark.parametrize(("answers", "expected"), [(["Yes"] * 20, False), (["Yes"] * 10 + ["No"] * 10, True)])
def test_answer_significance_counts_frames_when_each_label_has_one_group(answers, expected):
    labels = ["yes"] * 10 + ["no"] * 10
    score = compute_score(np.zeros((20, 1)), create_samples(labels, groups=labels), answers)
    assert score.is_above_chance(candidate_count=1) == expected


def test_auroc_equals_scikit_learn_and_its_interval_equals_scipy_bootstrap_of_groups():
    is_positive = default_rng(0).random(80) < 0.4
    values = (default_rng(1).normal(size=80) + is_positive).round(1)  # The rounding creates ties.

    def compute_statistic(is_positive, values, axis):
        positive_count = is_positive.sum(axis)
        rank_sum = (stats.rankdata(values, axis=axis) * is_positive).sum(axis)
        return (rank_sum / positive_count - (positive_count + 1) / 2) / (80 - positive_count)

    expected = stats.bootstrap(
        (is_positive, values), compute_statistic, paired=True, method="percentile", random_state=0
    )
    # Copies of a frame in its own group must not narrow the interval.
    actual = estimate_auroc(values.repeat(3), is_positive.repeat(3), np.arange(80).repeat(3))
    assert actual.value == pytest.approx(roc_auc_score(is_positive, values))
    assert actual.interval == pytest.approx(expected.confidence_interval, abs=0.01)


def test_auroc_p_value_is_close_to_mann_whitney_test():
    is_positive = np.arange(120) % 3 == 0
    values = default_rng(0).normal(size=120) + 0.65 * is_positive
    expected = stats.mannwhitneyu(values[is_positive], values[~is_positive], alternative="greater").pvalue
    assert 0.005 < expected < 0.3
    assert compute_auroc_p_value(values, is_positive, np.arange(120)) == pytest.approx(expected, rel=0.3)


def test_prompts_are_ranked_by_auroc_even_if_every_answer_is_no():
    is_yes = np.arange(24) % 2 == 0
    samples = create_samples(np.where(is_yes, "yes", "no"))
    noise = default_rng(0).random(24)
    accurate_probe = compute_score(is_yes[:, None] * 1.0, samples, ["No"] * 24, noise)
    accurate_ranking = compute_score(np.zeros((24, 1)), samples, ["No"] * 24, 0.1 * (noise + is_yes))
    assert accurate_ranking.value == accurate_ranking.auroc.value == 1
    assert accurate_ranking.auroc.interval[0] < 0.8
    assert select_winner(rank_scores([accurate_probe, accurate_ranking])) is accurate_ranking


def test_auroc_that_separates_only_two_clips_does_not_beat_chance():
    labels = ["yes"] * 10 + ["no"] * 10
    samples = create_samples(labels, groups=labels)
    score = compute_score(np.zeros((20, 1)), samples, yes_probabilities=np.linspace(0.3, 0.1, 20))
    assert (score.auroc.value, score.auroc.interval) == (1, None)
    assert not score.is_above_chance(candidate_count=1)
