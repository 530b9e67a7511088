"""Scores candidates by their answers (the paper's Table 5) and by linear probes (its Figure 4)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pr2l.prompts.auroc import compute_auroc_p_value, estimate_auroc
from pr2l.prompts.probes import (
    SIGNIFICANCE_LEVEL,
    Probe,
    can_split,
    compute_balanced_accuracy,
    compute_chance_p_value,
    parse_yes_or_no,
)
from pr2l.prompts.runner import Candidate, CandidateOutputs
from pr2l.prompts.samples import NO, YES, Sample
from pr2l.reports.statistics import Estimate

_BINARY_CHANCE_ACCURACY = 0.5


def has_yes_or_no_labels(samples: Sequence[Sample]) -> bool:
    return {sample.label for sample in samples} == {YES, NO}


def format_number(value: float | None) -> str:
    """Return a table cell with `value` to two decimals, or an empty one for None."""
    return "" if value is None else f"{value:.2f}"


@dataclass
class Score:
    """One candidate's metrics. Accuracies are balanced over labels, and sequences parallel `samples`."""

    candidate: Candidate
    samples: Sequence[Sample]
    answers: Sequence[str]
    yes_probabilities: Sequence[float] = ()
    auroc: Estimate | None = None  # of `yes_probabilities`
    probe_accuracy: Estimate | None = None
    probe_predictions: Sequence[str] = ()
    answer_accuracy: Estimate | None = None
    true_positive_rate: float | None = None
    true_negative_rate: float | None = None
    unanswered_fraction: float | None = None  # answers with neither yes nor no, which count as incorrect
    # For "probe" and "answers": the fraction of the predictions for each frame that are correct.
    correctness: dict[str, np.ndarray] = field(default_factory=dict)
    # Cross-validated predictions share training frames, so alone they would overstate significance.
    independence_p_value: float = 0.0

    @classmethod
    def from_outputs(
        cls,
        candidate: Candidate,
        outputs: CandidateOutputs,
        samples: Sequence[Sample],
        held_out_start: int = 0,
    ) -> "Score":
        """Score `candidate` on those of `samples` that `outputs` covers.

        Only the samples from the index `held_out_start` on are scored, with a probe that is fitted on those
        before it. If it is 0, the probe is cross-validated.
        """
        samples = samples[: len(outputs.answers)]
        score = cls(candidate, samples[held_out_start:], outputs.answers[held_out_start:])
        if held_out_start or can_split(samples):
            targets = [sample.fields.get("target", "") for sample in samples]
            score._evaluate_probe(Probe(outputs.concatenate_group_means(), samples, targets), held_out_start)
        if candidate.max_new_tokens and has_yes_or_no_labels(score.samples):
            score._evaluate_answers()
        if outputs.yes_probabilities and has_yes_or_no_labels(score.samples):
            score.yes_probabilities = outputs.yes_probabilities[held_out_start:]
            score.auroc = estimate_auroc(np.array(score.yes_probabilities), score._is_yes, score._groups)
        return score

    @property
    def _labels(self) -> list[str]:
        return [sample.label for sample in self.samples]

    @property
    def _is_yes(self) -> np.ndarray:
        return np.array(self._labels) == YES

    @property
    def _groups(self) -> list[str]:
        return [sample.group for sample in self.samples]

    def _evaluate_probe(self, probe: Probe, held_out_start: int) -> None:
        if held_out_start:
            test_indices = held_out_start + np.arange(len(self.samples))
            predictions = probe.fit_predict(np.arange(held_out_start), test_indices)[None]
        else:
            predictions = probe.cross_validate()
            self.independence_p_value = probe.compute_independence_p_value()
        self.correctness["probe"] = (predictions == self._labels).mean(axis=0)
        self.probe_accuracy = compute_balanced_accuracy(self.correctness["probe"], self._labels, self._groups)
        self.probe_predictions = predictions[0].tolist()

    def _evaluate_answers(self) -> None:
        predictions = np.array([parse_yes_or_no(answer) or "" for answer in self.answers])
        labels = np.array(self._labels)
        is_correct = predictions == labels
        self.correctness["answers"] = is_correct
        self.answer_accuracy = compute_balanced_accuracy(is_correct, self._labels, self._groups)
        self.true_positive_rate = float(np.mean(is_correct[labels == YES]))
        self.true_negative_rate = float(np.mean(is_correct[labels == NO]))
        self.unanswered_fraction = float(np.mean(predictions == ""))

    @property
    def value(self) -> float:
        """The ranking criterion: the AUROC if there is one, and otherwise `mean_accuracy`."""
        return self.auroc.value if self.auroc else self.mean_accuracy

    @property
    def mean_accuracy(self) -> float:
        """The mean of the probe's and the answers' accuracy, with the latter raised to at least chance."""
        accuracies = []
        if self.probe_accuracy:
            accuracies.append(self.probe_accuracy.value)
        if self.answer_accuracy:
            accuracies.append(max(self.answer_accuracy.value, _BINARY_CHANCE_ACCURACY))
        return float(np.mean(accuracies)) if accuracies else 0.0

    def compute_auroc_p_value(self) -> float:
        """Return the one-sided p-value of `auroc`, or 1 if there is no AUROC."""
        if not self.auroc:
            return 1.0
        return compute_auroc_p_value(np.array(self.yes_probabilities), self._is_yes, self._groups)

    def is_above_chance(self, candidate_count: int) -> bool:
        """Return whether any metric beats chance, Bonferroni-corrected for metrics and `candidate_count`."""
        metric_count = len(self.correctness) + (self.auroc is not None)
        threshold = SIGNIFICANCE_LEVEL / (candidate_count * max(metric_count, 1))
        # The AUROC is always tested by group, because any difference between two clips would separate them.
        if self.compute_auroc_p_value() <= threshold:
            return True
        min_attainable_p_value = 0.5 ** len(set(self._groups))
        for source, is_correct in self.correctness.items():
            groups = self._groups
            if source == "answers" and min_attainable_p_value > threshold:
                # Answers are not fitted to the groups, so with too few groups each frame counts as one.
                groups = [str(index) for index in range(len(self.samples))]
            p_value = compute_chance_p_value(is_correct, self._labels, groups)
            if source == "probe":
                p_value = max(p_value, self.independence_p_value)
            if p_value <= threshold:
                return True
        return False

    def find_mistakes(self) -> list[int]:
        """Return the indices of the incorrect answers, or of the probe's errors if none says yes or no."""
        predictions: Sequence[str | None] = self.probe_predictions
        if self.answer_accuracy and self.unanswered_fraction != 1:
            predictions = [parse_yes_or_no(answer) for answer in self.answers]
        return [index for index, label in enumerate(predictions) if label != self.samples[index].label]

    def to_dict(self) -> dict[str, Any]:
        """Return this score's entry in `scores.json`."""
        return {
            "prompt": self.candidate.template,
            "max_new_tokens": self.candidate.max_new_tokens,
            "score": self.value,
            "probe_accuracy": self.probe_accuracy.to_dict() if self.probe_accuracy else None,
            "answer_accuracy": self.answer_accuracy.to_dict() if self.answer_accuracy else None,
            "true_positive_rate": self.true_positive_rate,
            "true_negative_rate": self.true_negative_rate,
            "unanswered": self.unanswered_fraction,
            "answers": list(self.answers),
            "auroc": self.auroc.to_dict() if self.auroc else None,
            "yes_probabilities": list(self.yes_probabilities),
        }


def rank_scores(scores: Sequence[Score]) -> list[Score]:
    """Return `scores` with the best first. Ties go to accuracy, then to a short answer and a short prompt."""

    def get_sort_key(score: Score) -> tuple[float, float, int, int]:
        candidate = score.candidate
        return -score.value, -score.mean_accuracy, candidate.max_new_tokens, len(candidate.name)

    return sorted(scores, key=get_sort_key)


def select_winner(scores: Sequence[Score]) -> Score | None:
    """Return the first of the ranked `scores` that is better than chance, if there is one."""
    return next((score for score in scores if score.is_above_chance(len(scores))), None)
