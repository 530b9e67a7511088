"""The token vocabulary of plans, and the grammar that constrains decoding to valid plans.

A plan is a sequence of (verb, target) token pairs, followed by the end token.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pr2l.envs.alfred.vocabulary import OBJECT_TYPES
from pr2l.lebp.language.plans import Plan, Step, Verb, get_held_type_after, get_valid_targets

TOKENS: tuple[str, ...] = ("end", *Verb, *OBJECT_TYPES)
TOKEN_IDS = {token: token_id for token_id, token in enumerate(TOKENS)}
END_ID = 0
FIRST_OBJECT_ID = 1 + len(Verb)
# ALFRED's longest plan has 19 steps.
MAX_STEPS = 24


def encode_step(step: Step) -> list[int]:
    """Return the token IDs of the verb and the target."""
    return [TOKEN_IDS[step.verb], TOKEN_IDS[step.target]]


def encode_plan(plan: Plan) -> list[int]:
    """Return the token IDs of `plan`, followed by `END_ID`."""
    return [*(token_id for step in plan for token_id in encode_step(step)), END_ID]


def decode_plan(token_ids: Sequence[int]) -> list[Step]:
    """Return the plan that the IDs before the first `END_ID` encode."""
    tokens = [TOKENS[token_id] for token_id in token_ids[: token_ids.index(END_ID)]]
    return [Step(Verb(verb), target) for verb, target in zip(tokens[::2], tokens[1::2], strict=True)]


@lru_cache(maxsize=1 << 16)
def _compute_token_mask(
    room_types: frozenset[str], held_type: str | None, last_verb: Verb | None, is_step_complete: bool
) -> np.ndarray:
    """Return a mask of the targets of `last_verb` or, after a complete step, of the next verbs."""
    if last_verb and not is_step_complete:
        tokens: list[str] = list(get_valid_targets(last_verb, held_type, room_types))
    else:
        tokens = [verb for verb in Verb if get_valid_targets(verb, held_type, room_types)]
        if last_verb == Verb.GO:
            tokens.remove(Verb.GO)
        elif last_verb is not None:
            tokens.append(TOKENS[END_ID])
    mask = np.zeros(len(TOKENS), bool)
    mask[[TOKEN_IDS[token] for token in tokens]] = True
    return mask


class PartialPlan:
    """The state of constrained decoding.

    A plan whose tokens all obey `get_token_mask` is executable, and contains at least one manipulation.
    """

    def __init__(self, room_types: frozenset[str]) -> None:
        self.token_ids: list[int] = []
        self._room_types = room_types
        self._held_type: str | None = None
        self._last_verb: Verb | None = None

    @property
    def is_finished(self) -> bool:
        return self.token_ids[-1:] == [END_ID]

    def get_token_mask(self) -> np.ndarray:
        """Return a mask over `TOKENS` that is True at the valid next tokens."""
        is_step_complete = len(self.token_ids) % 2 == 0
        mask = _compute_token_mask(self._room_types, self._held_type, self._last_verb, is_step_complete)
        is_at_length_limit = len(self.token_ids) >= 2 * MAX_STEPS and mask[END_ID]
        if self.is_finished or is_at_length_limit or not mask.any():
            return np.arange(len(TOKENS)) == END_ID
        return mask

    def append_token(self, token_id: int) -> None:
        """Append a token, and update the held object and the last verb."""
        self.token_ids.append(token_id)
        if token_id >= FIRST_OBJECT_ID:
            assert self._last_verb
            self._held_type = get_held_type_after(Step(self._last_verb, TOKENS[token_id]), self._held_type)
        elif token_id != END_ID:
            self._last_verb = Verb(TOKENS[token_id])


def compute_token_masks(token_ids: Sequence[int], room_types: frozenset[str]) -> np.ndarray:
    """Return a [positions, tokens] mask of the tokens that are valid at each position of a plan."""
    partial_plan = PartialPlan(room_types)
    masks = []
    for token_id in token_ids:
        masks.append(partial_plan.get_token_mask())
        partial_plan.append_token(token_id)
    return np.stack(masks)
