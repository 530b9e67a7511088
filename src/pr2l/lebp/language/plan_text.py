"""The text format of plans, which a user can read and edit: one sub-step per line."""

import re
import textwrap
from pathlib import Path

from pr2l.envs.alfred.vocabulary import get_preposition, parse_object_type, split_camel_case
from pr2l.errors import InputError, require
from pr2l.lebp.language.plans import (
    Plan,
    Step,
    Verb,
    find_unmet_precondition,
    get_held_type_after,
    iterate_with_held_type,
)

_COMMENT_WIDTH = 100
_MAX_STEPS = 1000
_PHRASE_BY_VERB = {
    Verb.GO: "go to",
    Verb.PICK_UP: "pick up",
    Verb.PUT: "put",
    Verb.TOGGLE: "switch on",
    Verb.SLICE: "slice",
    Verb.CLEAN: "clean",
    Verb.HEAT: "heat",
    Verb.COOL: "cool",
}
# The parser also accepts ALFRED's names of the verbs, and one synonym.
_VERB_BY_PHRASE = {
    **{phrase: verb for verb, phrase in _PHRASE_BY_VERB.items()},
    **{verb.lower(): verb for verb in Verb},
    "turn on": Verb.TOGGLE,
}
_LINE_PATTERN = re.compile(
    r"(?:\d+[.)]? ?|[-*] ?)?"  # an optional number or bullet
    rf"(?P<verb>{'|'.join(_VERB_BY_PHRASE)}) "
    r"(?:(?:the )?(?P<held>.+) (?:in|on|into|onto) )?"
    r"(?:the )?(?P<target>.+?)\.?"
)


def format_steps(plan: Plan) -> list[str]:
    """Return one line of text for each step of `plan`."""
    lines = []
    for (verb, target), held_type in iterate_with_held_type(plan):
        objects = split_camel_case(target)
        if verb == Verb.PUT:
            objects = f"{split_camel_case(held_type or '')} {get_preposition(target)} {objects}"
        lines.append(f"{_PHRASE_BY_VERB[verb]} {objects}")
    return lines


def format_plan(plan: Plan, instructions: str | None = None) -> str:
    """Return `plan` as text, after `instructions` as a comment."""
    comments = [f"# {line}" for line in textwrap.wrap(instructions or "", _COMMENT_WIDTH)]
    return "".join(f"{line}\n" for line in (*comments, *format_steps(plan)))


def _parse_step(line: str, held_type: str | None, check_preconditions: bool) -> Step:
    match = _LINE_PATTERN.fullmatch(line)
    if not match:
        raise InputError(f"expected one of {', '.join(_PHRASE_BY_VERB.values())}, followed by an object")
    step = Step(_VERB_BY_PHRASE[match["verb"]], parse_object_type(match["target"]))
    if match["held"]:
        require(step.verb == Verb.PUT, "only `put` takes two objects")
        named_type = parse_object_type(match["held"])
        require(named_type == held_type, f"the {named_type} must be picked up first")
    if check_preconditions and (reason := find_unmet_precondition(step, held_type)):
        raise InputError(reason)
    return step


def parse_plan(text: str, source: str, check_preconditions: bool = True) -> list[Step]:
    """Parse a plan, ignoring letter case, spacing, numbering, empty lines and comments after `#`.

    Args:
        source: The name of the text's origin, for error messages.
        check_preconditions: Reject a step that cannot be executed after the previous steps.
    """
    plan: list[Step] = []
    held_type = None
    for line_number, line in enumerate(text.splitlines(), start=1):
        words = line.partition("#")[0].lower().split()
        if not words:
            continue
        require(len(plan) < _MAX_STEPS, f"{source} has more than {_MAX_STEPS:,} steps")
        try:
            step = _parse_step(" ".join(words), held_type, check_preconditions)
        except InputError as error:
            raise InputError(f"{source}, line {line_number} ({line.strip()[:60]!r}): {error}") from None
        plan.append(step)
        held_type = get_held_type_after(step, held_type)
    require(plan, f"{source} contains no steps")
    return plan


def read_plan(path: Path) -> list[Step]:
    """Read and validate the plan in a text file."""
    try:
        return parse_plan(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it with that encoding") from error
