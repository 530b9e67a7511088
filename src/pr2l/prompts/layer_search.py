"""Selects the layers and the token groups from which a ridge probe best predicts the label."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from pr2l.encoders import Features
from pr2l.prompts.held_out import HeldOutScore, HeldOutSplits, Measurement, Split
from pr2l.prompts.probes import compute_balanced_accuracy, compute_chance_p_value, standardize_features
from pr2l.prompts.runner import average_tokens, create_group_masks

# For features whose mean squared norm is 1.
_RIDGE_PENALTY = 1.0
# More tokens, a deeper layer or a second layer must lower the validation loss by this factor.
_LOSS_TOLERANCE = 1.1
_METRIC = "probe accuracy"


class TokenSummary(IntEnum):
    """The vectors to which each layer of a frame is reduced."""

    MEAN_IMAGE = 0
    MEAN_PROMPT = 1
    MEAN_GENERATED = 2
    LAST_PROMPT = 3


def summarize_tokens(features: Features) -> np.ndarray:
    """Return the float16 [layer_count, len(TokenSummary), width] summaries of one frame."""
    group_masks = create_group_masks(features)
    last_prompt_index = group_masks[TokenSummary.MEAN_PROMPT].nonzero()[-1]
    last_prompt_mask = torch.arange(len(features.groups)) == last_prompt_index
    summaries = average_tokens(features.tokens, torch.cat([group_masks, last_prompt_mask[None]]))
    return summaries.swapaxes(0, 1).astype(np.float16)


class TokenSelection(NamedTuple):
    """Settings of a `Readout`, and the summaries that represent its tokens in a probe."""

    name: str
    keep: tuple[str, ...]
    summaries: tuple[TokenSummary, ...]
    last_text_tokens: int | None = None


_PROMPT_SUMMARIES = (TokenSummary.LAST_PROMPT, TokenSummary.MEAN_PROMPT)
# In increasing order of cost.
_TOKEN_SELECTIONS = (
    TokenSelection("last prompt token", ("prompt",), (TokenSummary.LAST_PROMPT,), last_text_tokens=1),
    TokenSelection("prompt tokens", ("prompt",), _PROMPT_SUMMARIES),
    TokenSelection(
        "image and prompt tokens", ("image", "prompt"), (*_PROMPT_SUMMARIES, TokenSummary.MEAN_IMAGE)
    ),
    TokenSelection(
        "prompt and generated tokens",
        ("prompt", "generated"),
        (*_PROMPT_SUMMARIES, TokenSummary.MEAN_GENERATED),
    ),
    TokenSelection("all tokens", ("image", "prompt", "generated"), tuple(TokenSummary)),
)


class LayerChoice(NamedTuple):
    layers: tuple[int, ...]  # indices into transformers' `hidden_states`
    tokens: TokenSelection

    @property
    def name(self) -> str:
        noun = "layers" if len(self.layers) > 1 else "layer"
        return f"{self.tokens.name}, {noun} {' and '.join(map(str, self.layers))}"


@dataclass(frozen=True)
class LayerSearchResult:
    choice: LayerChoice
    score: HeldOutScore
    rotation_choices: list[LayerChoice]  # the choice without each rotation's goals
    reference: LayerChoice  # all tokens of the last layer
    reference_score: HeldOutScore
    validation_losses: dict[LayerChoice, float]  # of each single layer, on the training frames


class _RidgeProbes:
    """Class-balanced kernel ridge probes for one split. Its test frames affect only `predict_labels`."""

    def __init__(
        self, summaries: np.ndarray, layers: Sequence[int], splits: HeldOutSplits, split: Split
    ) -> None:
        self._summaries = summaries
        self._layers = list(layers)
        self._split = split
        self._folds = splits.create_validation_folds(split)
        self._label_names = np.unique(splits.labels[split.train_indices])
        is_label = splits.labels[:, None] == self._label_names
        self._targets = is_label - 1 / len(self._label_names)
        # The weights of the training frames have a mean of 1, and the same sum for each label.
        label_weights = 1 / (len(self._label_names) * is_label[split.train_indices].mean(axis=0))
        self._weights = is_label @ label_weights

    def _compute_kernel(self, choice: LayerChoice) -> np.ndarray:
        layer_indices = [self._layers.index(layer) for layer in choice.layers]
        features = self._summaries[:, layer_indices][:, :, list(choice.tokens.summaries)]
        features = standardize_features(features.reshape(len(features), -1), self._split.train_indices)
        return 1 + features @ features.T / max(features.shape[1], 1)

    def _fit_predict(self, kernel: np.ndarray, split: Split) -> np.ndarray:
        """Return the [test_frame_count, label_count] regression outputs."""
        train_indices, test_indices = split
        penalties = np.diag(_RIDGE_PENALTY / self._weights[train_indices])
        coefficients = np.linalg.solve(
            kernel[np.ix_(train_indices, train_indices)] + penalties, self._targets[train_indices]
        )
        return kernel[np.ix_(test_indices, train_indices)] @ coefficients

    def compute_validation_loss(self, choice: LayerChoice) -> float:
        """Return the cross-validated squared error, relative to that of a constant prediction."""
        kernel = self._compute_kernel(choice)
        predictions = np.concatenate([self._fit_predict(kernel, fold) for fold in self._folds])
        indices = np.concatenate([fold.test_indices for fold in self._folds])
        weights = self._weights[indices, None]
        targets = self._targets[indices]
        return float((weights * (predictions - targets) ** 2).sum() / (weights * targets**2).sum())

    def select_layers(self, losses: dict[LayerChoice, float]) -> LayerChoice:
        """Return the first choice in `losses` that is nearly the best, with a second layer if that helps."""
        max_loss = _LOSS_TOLERANCE * min(losses.values())
        single = next(choice for choice, loss in losses.items() if loss <= max_loss)
        pairs = [single._replace(layers=tuple(sorted({*single.layers, layer}))) for layer in self._layers]
        best_pair = min(pairs, key=self.compute_validation_loss)
        is_better = _LOSS_TOLERANCE * self.compute_validation_loss(best_pair) < losses[single]
        return best_pair if is_better else single

    def predict_labels(self, choice: LayerChoice) -> np.ndarray:
        """Return the labels that a probe, fitted on the training frames, predicts for the test frames."""
        outputs = self._fit_predict(self._compute_kernel(choice), self._split)
        return self._label_names[outputs.argmax(axis=1)]


def _measure_accuracy(
    splits: HeldOutSplits, test_splits: Sequence[Split], predictions: Sequence[np.ndarray]
) -> Measurement:
    """Return the balanced accuracy of the `predictions` for each of `test_splits`, pooled."""
    indices = np.concatenate([split.test_indices for split in test_splits])
    labels = splits.labels[indices].tolist()
    groups = splits.groups[indices].tolist()
    is_correct = np.concatenate(predictions) == labels
    return Measurement(
        compute_balanced_accuracy(is_correct, labels, groups),
        chance=1 / len(set(labels)),
        p_value=compute_chance_p_value(is_correct, labels, groups),
    )


def search_layers(summaries: np.ndarray, layers: Sequence[int], splits: HeldOutSplits) -> LayerSearchResult:
    """Select layers and tokens on the training frames, and repeat that in each rotation to score it.

    Args:
        summaries: [frame_count, layer_count, len(TokenSummary), width]. A group without tokens has zeros.
        layers: The increasing indices into `hidden_states` of the layers in `summaries`.
        splits: The splits of the frames. `splits.can_fit(splits.main)` must hold.
    """
    has_generated_tokens = summaries[splits.main.train_indices, 0, TokenSummary.MEAN_GENERATED].any()
    choices = [
        LayerChoice((layer,), tokens)
        for tokens in _TOKEN_SELECTIONS
        for layer in layers
        if has_generated_tokens or "generated" not in tokens.keep
    ]
    probes = [_RidgeProbes(summaries, layers, splits, split) for split in (splits.main, *splits.rotations)]

    def score_choices(split_choices: Sequence[LayerChoice]) -> HeldOutScore:
        main_predictions, *rotation_predictions = map(_RidgeProbes.predict_labels, probes, split_choices)
        return HeldOutScore(
            _METRIC,
            _measure_accuracy(splits, [splits.main], [main_predictions]),
            _measure_accuracy(splits, splits.rotations, rotation_predictions) if splits.rotations else None,
        )

    losses = [{choice: probe.compute_validation_loss(choice) for choice in choices} for probe in probes]
    selected = list(map(_RidgeProbes.select_layers, probes, losses))
    reference = LayerChoice((layers[-1],), _TOKEN_SELECTIONS[-1])
    return LayerSearchResult(
        choice=selected[0],
        score=score_choices(selected),
        rotation_choices=selected[1:],
        reference=reference,
        reference_score=score_choices([reference] * len(probes)),
        validation_losses=losses[0],
    )
