"""A reward from the probability that a VLM answers a question about a frame with "yes"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from torch import Tensor

from pr2l.encoders.base import Encoder, Frames
from pr2l.errors import InputError, require, require_between
from pr2l.runtime.prompt_templates import Prompt, insert_phrases


@dataclass
class RewardConfig:
    """A question about the frame after an action. The VLM's reward is `weight * (probability - baseline)`.

    Args:
        question: Prompt template of the question. Its fields are filled like those of `model.prompt`.
        mode: With `add`, the VLM's reward is added to the environment's. With `replace`, training uses only
            the VLM's reward.
        weight: Factor of the VLM's reward. A negative one makes it a penalty.
        baseline: Probability at which the VLM's reward is zero. A reward that is always positive favors
            long episodes.
        steps: With `all`, every step gets the VLM's reward. With `terminal`, only a step that terminates
            an episode does, and not one that a time limit truncates.
        answers: Possible answers to the question. The probability is that of the first, normalized over all.
        image_key: Image entry of the observation whose newest frame the question is about. With null, it is
            the first entry.
    """

    question: str
    mode: Literal["add", "replace"] = "add"
    weight: float = 1.0
    baseline: float = 0.0
    steps: Literal["all", "terminal"] = "all"
    answers: list[str] = field(default_factory=lambda: [" Yes", " No"])
    image_key: str | None = None

    def __post_init__(self) -> None:
        require(self.question.strip(), "reward.question is empty")
        require(self.mode in ("add", "replace"), f"reward.mode must be add or replace; got {self.mode!r}")
        require(
            self.steps in ("all", "terminal"), f"reward.steps must be all or terminal; got {self.steps!r}"
        )
        require_between(-(10**6), 10**6, weight=self.weight)
        require_between(0, 1, baseline=self.baseline)
        distinct_answers = {answer.strip() for answer in self.answers} - {""}
        require(
            len(distinct_answers) == len(self.answers) >= 2,
            f"reward.answers needs at least two distinct, non-empty answers; got {self.answers}",
        )

    def scale_probabilities(self, probabilities: Tensor) -> Tensor:
        """Return the VLM's reward for each of `probabilities`."""
        return self.weight * (probabilities - self.baseline)

    def combine_rewards(self, env_rewards: Tensor, vlm_rewards: Tensor) -> Tensor:
        """Return the rewards to train on."""
        return vlm_rewards if self.mode == "replace" else env_rewards + vlm_rewards


@runtime_checkable
class _AnswerScorer(Protocol):
    def check_answers(self, answers: Sequence[str]) -> None:
        """Raise an `InputError` if `answers` cannot be scored. It does not load the weights."""

    def score_answers(self, frames: Frames, prompts: Sequence[str], answers: Sequence[str]) -> Tensor:
        """Return the [batch, answers] probabilities, normalized over `answers`."""


class RewardModel:
    """Asks an encoder the question of a `RewardConfig`.

    Args:
        encoder: An encoder with `check_answers` and `score_answers`, such as `PromptedVLM`.
        phrases: Constant text for fields of the question, by name.
    """

    def __init__(
        self, encoder: Encoder, config: RewardConfig, phrases: Mapping[str, str] | None = None
    ) -> None:
        if not isinstance(encoder, _AnswerScorer):
            raise InputError(
                f"model.reward needs an encoder that scores answers, such as PromptedVLM; "
                f"got {type(encoder).__name__}"
            )
        encoder.check_answers(config.answers)
        self._scorer: _AnswerScorer = encoder
        self.encoder: Encoder = encoder
        self.config = config
        self.template = insert_phrases(config.question, phrases or {})

    def fingerprint(self) -> dict[str, Any]:
        """Return every setting that determines the probabilities of a trajectory, as JSON data."""
        return self.encoder.fingerprint() | {
            "reward": {
                "question": self.template,
                "answers": list(self.config.answers),
                "steps": self.config.steps,
                "image_key": self.config.image_key,
            }
        }

    def format_question(self, fields: Mapping[str, str]) -> Prompt:
        """Fill the question's fields from `fields`, and validate the resulting prompt."""
        try:
            question = Prompt.from_template(self.template, fields)
            self.encoder.check_prompt(question)
        except InputError as error:
            raise InputError(f"model.reward.question: {error}") from None
        return question

    def get_image_index(self, image_counts: Mapping[str, int]) -> int:
        """Return the index of the question's frame among an observation's images.

        Args:
            image_counts: The number of frames of each image entry, in the order of the observation.
        """
        image_key = self.config.image_key
        if image_key is None:
            return 0
        keys = list(image_counts)
        require(image_key in keys, f"reward.image_key is {image_key!r}, but the image entries are {keys}")
        return sum(image_counts[key] for key in keys[: keys.index(image_key)])

    def compute_probabilities(
        self, frames: Sequence[np.ndarray], fields: Sequence[Mapping[str, str]]
    ) -> Tensor:
        """Return the float32 [batch] probabilities of the first answer, on the CPU."""
        questions = [self.format_question(values) for values in fields]
        return self._scorer.score_answers(frames, questions, self.config.answers)[:, 0].float().cpu()
