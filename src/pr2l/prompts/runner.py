"""Runs a VLM with several prompts on the same frames, and keeps a summary of each frame's tokens."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from pr2l.encoders import Encoder, FeatureExtractor, Features, Group, PromptedVLM
from pr2l.prompts.answer_spellings import select_answer_spelling
from pr2l.prompts.samples import Sample
from pr2l.runtime.progress import create_progress_bar
from pr2l.runtime.prompt_templates import Prompt

# Small enough that the vision tower's outputs stay in its cache until every prompt has used them.
_FRAMES_PER_CHUNK = 16
_TOKEN_GROUPS = (Group.IMAGE, Group.PROMPT, Group.GENERATED)


@dataclass(frozen=True)
class Candidate:
    """A prompt template with its maximum answer length. A `template` of None means the image encoder."""

    template: str | None
    max_new_tokens: int = 0

    @property
    def name(self) -> str:
        if self.template is None:
            return "(image encoder)"
        return self.template or "(empty prompt)"


IMAGE_ENCODER = Candidate(None)


def create_group_masks(features: Features) -> Tensor:
    """Return the bool [3, token_count] masks of the image, prompt and generated tokens."""
    return torch.stack([features.groups == group for group in _TOKEN_GROUPS])


def average_tokens(tokens: Tensor, masks: Tensor) -> np.ndarray:
    """Return the mean of the [token_count, ..., width] `tokens` under each mask, after a layer norm."""
    weights = masks / masks.sum(dim=1, keepdim=True).clamp(min=1)
    normalized_tokens = layer_norm(tokens.float(), tokens.shape[-1:])
    return torch.tensordot(weights.to(tokens.device), normalized_tokens, dims=1).cpu().numpy()


@dataclass
class CandidateOutputs:
    """One candidate's outputs. Each list has an entry for each frame that has been encoded, in order."""

    answers: list[str] = field(default_factory=list)
    # [group_count, width]: the mean last-layer token of each token group, after the policy's layer norm.
    group_means: list[np.ndarray] = field(default_factory=list)
    token_counts: list[list[int]] = field(default_factory=list)  # for each token group
    # The probability of yes, normalized over yes and no. It is empty unless the runner scores answers.
    yes_probabilities: list[float] = field(default_factory=list)

    def add_features(self, features: Features) -> None:
        """Append the summary of one frame."""
        group_masks = create_group_masks(features)
        self.group_means.append(average_tokens(features.tokens[:, -1], group_masks))
        self.token_counts.append(group_masks.sum(dim=1).tolist())
        self.answers.append(features.text)

    def concatenate_group_means(self) -> np.ndarray:
        """Return the mean image, prompt and generated token side by side, as [frame_count, 3 * width]."""
        return np.stack(self.group_means).reshape(len(self.group_means), -1)

    def compute_mean_tokens(self, tokens: Literal["all", "generated"]) -> np.ndarray:
        """Return the [frame_count, width] mean of `tokens`, or of all tokens if none was generated."""
        group_means = np.stack(self.group_means)
        token_counts = np.array(self.token_counts)[..., None]
        if tokens == "generated" and token_counts[:, -1].any():
            return group_means[:, -1]
        return (group_means * token_counts).sum(axis=1) / token_counts.sum(axis=1)


class PromptRunner:
    """Encodes `samples` for several candidates, with one pass of the vision tower per frame.

    Args:
        vlm: The encoder to run.
        samples: The frames, in the order in which they are encoded.
        phrases: Fixed values for fields of the prompt templates.
        scores_answers: Whether to compute the probability of the answer yes for each prompt and frame.
    """

    def __init__(
        self,
        vlm: PromptedVLM,
        samples: Sequence[Sample],
        phrases: Mapping[str, str] | None,
        scores_answers: bool = False,
    ) -> None:
        self.vlm = vlm
        self.samples = samples
        self.outputs: dict[Candidate, CandidateOutputs] = defaultdict(CandidateOutputs)
        self.phrases = dict(phrases or {})
        self._scores_answers = scores_answers

    @cached_property
    def answer_spelling(self) -> list[str] | None:
        """The VLM's spelling of yes and of no, or None if it cannot score answers. It loads the model."""
        return select_answer_spelling(self.vlm, self.samples[0].rgb)

    def create_candidate(self, template: str) -> Candidate:
        """Return a candidate for `template` with the VLM's configured answer length."""
        return Candidate(template, self.vlm.decoding.max_new_tokens)

    @property
    def baselines(self) -> list[Candidate]:
        """The image encoder, if the VLM has one, and the empty prompt."""
        empty_prompt = self.create_candidate("")
        return [IMAGE_ENCODER, empty_prompt] if self.vlm.has_image_encoder else [empty_prompt]

    def _create_feature_extractor(self, candidate: Candidate) -> FeatureExtractor:
        return FeatureExtractor(self.vlm, candidate.template or "", phrases=self.phrases)

    def format_prompts(self, candidate: Candidate, samples: Sequence[Sample]) -> list[Prompt]:
        """Return the candidate's prompt for each sample. Raise `InputError` if a sample lacks a field."""
        feature_extractor = self._create_feature_extractor(candidate)
        return [feature_extractor.format_prompt(sample.fields) for sample in samples]

    def substitute_phrases(self, candidate: Candidate) -> str:
        """Return the candidate's template with `phrases` filled in."""
        return self._create_feature_extractor(candidate).template

    def encode_samples(
        self, candidates: Sequence[Candidate], frame_count: int, description: str = "Encoding"
    ) -> None:
        """Extend the `outputs` of `candidates`, which must have equal lengths, to `frame_count` frames."""
        # Candidates with the same answer length share an encoder. None stands for the image encoder.
        candidates_by_length: dict[int | None, list[Candidate]] = defaultdict(list)
        for candidate in dict.fromkeys(candidates):
            self.format_prompts(candidate, self.samples)  # Rejects an unknown field before the model loads.
            length = None if candidate is IMAGE_ENCODER else candidate.max_new_tokens
            candidates_by_length[length].append(candidate)
        encoders: dict[int | None, Encoder] = {
            length: self.vlm.get_image_encoder() if length is None else self.vlm.with_answer_length(length)
            for length in candidates_by_length
        }
        encoded_count = len(self.outputs[candidates[0]].answers)
        samples = self.samples[encoded_count:frame_count]
        with create_progress_bar(description, len(samples), "frames") as bar:
            for start in range(0, len(samples), _FRAMES_PER_CHUNK):
                chunk = samples[start : start + _FRAMES_PER_CHUNK]
                for length, encoder in encoders.items():
                    self._encode_chunk(encoder, candidates_by_length[length], chunk)
                if self._scores_answers:
                    self._score_chunk_answers(candidates, chunk)
                bar.update(len(chunk))

    def _list_inputs(
        self, candidates: Sequence[Candidate], samples: Sequence[Sample]
    ) -> tuple[list[np.ndarray], list[Prompt]]:
        """Return the frame and the prompt of every pair of candidate and sample, ordered by candidate."""
        frames = [sample.rgb for sample in samples] * len(candidates)
        prompts = [prompt for candidate in candidates for prompt in self.format_prompts(candidate, samples)]
        return frames, prompts

    def _encode_chunk(self, encoder: Encoder, candidates: list[Candidate], samples: Sequence[Sample]) -> None:
        """Encode every pair of candidate and sample in one call, and append the results to `outputs`."""
        for index, features in enumerate(encoder.encode(*self._list_inputs(candidates, samples))):
            self.outputs[candidates[index // len(samples)]].add_features(features)

    def _score_chunk_answers(self, candidates: Sequence[Candidate], samples: Sequence[Sample]) -> None:
        """Append the probabilities of yes to the `outputs` of each candidate that has a non-empty prompt."""
        candidates = [candidate for candidate in dict.fromkeys(candidates) if candidate.template]
        if not candidates or not self.answer_spelling:
            return
        probabilities = self.vlm.score_answers(*self._list_inputs(candidates, samples), self.answer_spelling)
        for candidate, row in zip(candidates, probabilities[:, 0].split(len(samples)), strict=True):
            self.outputs[candidate].yes_probabilities += row.tolist()
