"""Compares encoders with a reference on the same frames: speed, answers, features and probes."""

import gc
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import cosine_similarity

from pr2l.encoders import Encoder, Features, Group
from pr2l.errors import require
from pr2l.prompts.probes import compute_balanced_accuracy, parse_yes_or_no
from pr2l.prompts.runner import Candidate, CandidateOutputs
from pr2l.prompts.samples import YES, Sample
from pr2l.prompts.scoring import Score, format_number
from pr2l.reports.pages import Table
from pr2l.reports.statistics import Estimate
from pr2l.runtime.progress import create_progress_bar


@dataclass
class Fidelity:
    """One encoder's metrics relative to the reference. A metric is None if it does not apply."""

    frames_per_second: float
    speedup: float
    answer_agreement: Estimate | None  # balanced accuracy, with the reference's yes or no as the label
    text_agreement: float | None  # the fraction of answers that equal the reference's
    median_cosine: float  # over tokens
    first_percentile_cosine: float
    probe_accuracy: Estimate | None
    yes_fraction: float | None


class _EncoderRun(NamedTuple):
    features: list[Features]  # on the CPU
    frames_per_second: float


def _run_encoder(
    encoder: Encoder, samples: Sequence[Sample], prompts: Sequence[str], name: str
) -> _EncoderRun:
    encoder.ensure_loaded()
    frames = [sample.rgb for sample in samples]
    batch_size = encoder.batch_size
    # On a GPU, the first call warms up the kernels and the second records the CUDA graphs.
    warm_up_sizes = [1] if encoder.device.type == "cpu" else [batch_size, batch_size]
    for size in warm_up_sizes:
        encoder.encode(frames[:size], prompts[:size])
    all_features = []
    elapsed_seconds = 0.0
    with create_progress_bar(name, len(frames), "frames") as bar:
        for start in range(0, len(frames), batch_size):
            start_time = time.perf_counter()
            batch = encoder.encode(frames[start : start + batch_size], prompts[start : start + batch_size])
            elapsed_seconds += time.perf_counter() - start_time
            all_features += [replace(features, tokens=features.tokens.cpu()) for features in batch]
            bar.update(len(batch))
    return _EncoderRun(all_features, len(frames) / elapsed_seconds)


def _compute_token_cosines(expected: Features, actual: Features) -> torch.Tensor:
    """Return the cosine similarities of corresponding tokens. Those of differing answers are omitted."""
    if expected.text == actual.text and len(expected.tokens) == len(actual.tokens):
        count = len(expected.tokens)
    else:
        count = int((expected.groups != Group.GENERATED).sum())
    require(
        expected.tokens.shape[1:] == actual.tokens.shape[1:]
        and torch.equal(expected.groups[:count], actual.groups[:count]),
        "a setting changes the number of tokens or layers, so its features cannot be compared",
    )
    return cosine_similarity(expected.tokens[:count].float(), actual.tokens[:count].float(), dim=-1).flatten()


def _compare_answers(
    pairs: Sequence[tuple[Features, Features]], samples: Sequence[Sample]
) -> tuple[Estimate | None, float | None]:
    """Return `answer_agreement` and `yes_fraction`, over the frames where the reference says yes or no."""
    expected_answers = []
    actual_answers = []
    groups = []
    for (expected, actual), sample in zip(pairs, samples, strict=True):
        if expected_answer := parse_yes_or_no(expected.text):
            expected_answers.append(expected_answer)
            actual_answers.append(parse_yes_or_no(actual.text))
            groups.append(sample.group)
    if not expected_answers:
        return None, None
    is_equal = np.array(actual_answers, dtype=object) == expected_answers
    agreement = compute_balanced_accuracy(is_equal, expected_answers, groups)
    return agreement, actual_answers.count(YES) / len(actual_answers)


def _compare_runs(name: str, run: _EncoderRun, reference: _EncoderRun, samples: Sequence[Sample]) -> Fidelity:
    pairs = list(zip(reference.features, run.features, strict=True))
    cosines = torch.cat([_compute_token_cosines(*pair) for pair in pairs]).numpy()
    answer_agreement, yes_fraction = _compare_answers(pairs, samples)
    text_agreement = None
    if any(features.text for features in reference.features):
        text_agreement = float(np.mean([expected.text == actual.text for expected, actual in pairs]))
    outputs = CandidateOutputs()
    for features in run.features:
        outputs.add_features(features)
    return Fidelity(
        frames_per_second=run.frames_per_second,
        speedup=run.frames_per_second / reference.frames_per_second,
        answer_agreement=answer_agreement,
        text_agreement=text_agreement,
        median_cosine=float(np.median(cosines)),
        first_percentile_cosine=float(np.quantile(cosines, 0.01)),
        probe_accuracy=Score.from_outputs(Candidate(name), outputs, samples).probe_accuracy,
        yes_fraction=yes_fraction,
    )


def compare_encoders(
    encoders: dict[str, Encoder], samples: Sequence[Sample], prompts: Sequence[str]
) -> dict[str, Fidelity]:
    """Return each encoder's fidelity to the first, by name.

    Each encoder is removed from `encoders` when it has run, so that only one model is in memory at a time.
    """
    results = {}
    reference = None
    for name in list(encoders):
        run = _run_encoder(encoders.pop(name), samples, prompts, name)
        gc.collect()
        if reference is None:
            reference = run
        results[name] = _compare_runs(name, run, reference, samples)
    return results


def create_fidelity_table(results: Mapping[str, Fidelity], title: str) -> Table:
    """Return a row for each encoder. The first is the reference, so its comparison cells are empty."""
    rows = []
    for index, (name, result) in enumerate(results.items()):
        cosines = f"{result.median_cosine:.4f}, {result.first_percentile_cosine:.4f}"
        comparison_cells = {
            "Speed-up": format_number(result.speedup),
            "Same yes or no": result.answer_agreement.format_value() if result.answer_agreement else "",
            "Same text": format_number(result.text_agreement),
            "Cosine: median, 1st percentile": cosines,
        }
        if index == 0:
            comparison_cells = dict.fromkeys(comparison_cells, "")
        rows.append(
            {
                "Setting": name,
                "Frames/s": f"{result.frames_per_second:.3g}",
                **comparison_cells,
                "Says yes": format_number(result.yes_fraction),
                "Probe accuracy": result.probe_accuracy.format_value(3) if result.probe_accuracy else "",
            }
        )
    return Table.from_rows(title, rows)
