"""The data module of `LanguageExpectation`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

from pr2l.data.examples import Examples
from pr2l.errors import require_between
from pr2l.lebp.language.annotations import Annotation, read_annotations
from pr2l.lebp.language.baseline import find_nearest_plans
from pr2l.lebp.language.plans import Plan, Step, Verb
from pr2l.runtime.seeding import Split

# The number of consecutive batches whose examples are sorted by length together.
_BATCHES_PER_BUCKET = 16


class InstructionExample(NamedTuple):
    """One input of the language model, with its labels where they are known."""

    sentences: Sequence[str]
    room_types: frozenset[str] | None = None  # the prior: the object types in the room
    plan: Plan = ()
    sentence_steps: Sequence[Step] = ()  # the step that each sentence describes
    baseline_plan: Plan = ()  # the prediction of the nearest-neighbor baseline


def _count_characters(example: Annotation | InstructionExample) -> int:
    return sum(map(len, example.sentences))


class AlfredInstructions(Examples):
    """ALFRED's step-by-step instructions. The prior is the list of the room's objects, from `layouts`.

    Args:
        root: Directory of a clone of ALFRED, or any directory that contains its splits and `layouts`.
        validation: Name of the ALFRED split for validation, which selects `best.ckpt`.
        test: Name of the ALFRED split for `lightning test`.
        goal_share: Fraction of training annotations that add an example with only their one-line goal.
        terse_share: Fraction of training annotations that add an example without navigation sentences.
        roomless_share: Fraction of training annotations whose list of objects is omitted, so that the model
            can also plan without one.
    """

    # `LanguageExpectation` sets this once it has its tokenizer.
    encode_batch: Callable[[Sequence[InstructionExample]], TensorDict]

    def __init__(
        self,
        root: str = "data/alfred",
        validation: str = "valid_seen",
        test: str = "valid_unseen",
        goal_share: float = 0.0,
        terse_share: float = 0.0,
        roomless_share: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_between(0, 1, goal_share=goal_share, terse_share=terse_share, roomless_share=roomless_share)
        self._root = root
        self._alfred_splits = {"train": "train", "validation": validation, "test": test}
        self._augmentation_probabilities = (goal_share, terse_share, roomless_share)

    def _read_split(self, split: Split) -> list[Annotation]:
        trainer = self.trainer
        show_progress = bool(trainer and trainer.progress_bar_callback and trainer.is_global_zero)
        return list(read_annotations(self._root, self._alfred_splits[split], show_progress))

    def _iterate_training_examples(self) -> Iterator[InstructionExample]:
        rng = np.random.default_rng(0)
        for sentences, goal, plan, room_types in self._read_split("train"):
            adds_goal, adds_terse, omits_room = rng.random(3) < self._augmentation_probabilities
            prior = None if omits_room else room_types
            yield InstructionExample(sentences, prior, plan, plan[: len(sentences)])
            if adds_goal:
                yield InstructionExample([goal], prior, plan)
            if adds_terse:
                pairs = zip(sentences, plan, strict=False)
                manipulations = [(sentence, step) for sentence, step in pairs if step.verb != Verb.GO]
                terse_sentences, steps = zip(*manipulations, strict=True)
                yield InstructionExample(terse_sentences, prior, plan, steps)

    def examples(self, split: Split) -> list[InstructionExample]:
        if split == "train":
            return list(self._iterate_training_examples())
        # Sorting by length minimizes padding.
        annotations = sorted(self._read_split(split), key=_count_characters)
        baseline_plans: list[Plan] = [()] * len(annotations)
        if split == "test":
            baseline_plans = find_nearest_plans(self._read_split("train"), annotations)
        return [
            InstructionExample(sentences, room_types, plan, baseline_plan=baseline_plan)
            for (sentences, _, plan, room_types), baseline_plan in zip(
                annotations, baseline_plans, strict=True
            )
        ]

    def shuffle_indices(self, batch_size: int, rng: np.random.Generator) -> np.ndarray:
        """Return a permutation in which each batch has examples of similar length."""
        indices = super().shuffle_indices(batch_size, rng)
        lengths = np.array([_count_characters(example) for example in self.get_split("train")])
        buckets = np.arange(len(indices)) // (batch_size * _BATCHES_PER_BUCKET)
        indices = indices[np.lexsort((lengths[indices], buckets))]
        full_batches_end = len(indices) - len(indices) % batch_size
        full_batches = rng.permutation(indices[:full_batches_end].reshape(-1, batch_size))
        return np.concatenate([full_batches.ravel(), indices[full_batches_end:]])

    def collate(self, examples: list[InstructionExample]) -> TensorDict:
        return self.encode_batch(examples)
