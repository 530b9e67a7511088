"""Compares stored source digests with the current ones, and lets a user accept one specific edit."""

import json
import os
from dataclasses import dataclass

from pr2l.errors import InputError
from pr2l.runtime.source_digests import SourceDigests, hash_text

ACCEPT_VARIABLE = "PR2L_ACCEPT_EDITS"
_MAX_LISTED_MODULES = 5


def _get_accepted_tokens() -> list[str]:
    return os.environ.get(ACCEPT_VARIABLE, "").replace(",", " ").split()


def _list_unmatched_modules(digests: SourceDigests, other: SourceDigests) -> list[str]:
    """Return the modules of `digests` that `other` lacks. A renamed module is matched by its digest."""
    return [name for name, digest in digests.items() if name not in other and digest not in other.values()]


@dataclass(frozen=True)
class SourceChange:
    """The difference between the code that produced something stored and the current code.

    Attributes:
        scope: What was stored. Accepting an edit for one scope does not accept it for another.
        stored: The stored digests. None, for a file that has no digests, matches any code.
    """

    scope: str
    stored: SourceDigests | None
    current: SourceDigests

    @property
    def changed_modules(self) -> list[str]:
        if self.stored is None:
            return []
        changed = [name for name, digest in self.current.items() if self.stored.get(name, digest) != digest]
        changed += _list_unmatched_modules(self.stored, self.current)
        changed += _list_unmatched_modules(self.current, self.stored)
        return sorted(changed)

    @property
    def _token(self) -> str:
        """An identifier of this edit alone, so that a variable that stays set accepts no later edit."""
        stored = self.stored or {}
        edits = [[name, stored.get(name), self.current.get(name)] for name in self.changed_modules]
        return hash_text(json.dumps([self.scope, edits]))[:8]

    @property
    def is_compatible(self) -> bool:
        return not self.changed_modules or self._token in _get_accepted_tokens()

    def format_modules(self) -> str:
        names = self.changed_modules
        omitted_count = len(names) - _MAX_LISTED_MODULES
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        return f"edited modules: {', '.join(names[:_MAX_LISTED_MODULES])}{suffix}"

    def format_assignment(self) -> str:
        """Return the shell assignment that accepts this edit, and those that are already accepted."""
        return f"{ACCEPT_VARIABLE}={','.join([*_get_accepted_tokens(), self._token])}"

    def require_compatible(self, problem: str, remedy: str) -> None:
        if not self.is_compatible:
            raise InputError(
                f"{problem} ({self.format_modules()}).\n  {remedy}\n"
                f"  To continue despite this edit, repeat the command with {self.format_assignment()} "
                "in its environment."
            )


def compare_env_digests(scope: str, stored: SourceDigests | None, current: SourceDigests) -> SourceChange:
    """Compare only the modules on both sides, as the set that a worker has imported grows while it runs.

    An import that was added or removed still shows, in the module that holds the import statement.
    """
    if stored is None:
        return SourceChange(scope, None, dict(current))
    return SourceChange(scope, current | stored, stored | current)


def require_same_encoder_source(
    stored: SourceDigests | None, current: SourceDigests, holder: str = "checkpoint", role: str = "encoder"
) -> None:
    """Reject a network whose encoder or embedder has been edited since it was trained."""
    SourceChange("checkpoint", stored, current).require_compatible(
        f"the {role}'s source code has changed since the {holder} was trained",
        f"Restore that code, or train a new run on the edited {role}.",
    )


def require_same_env_source(stored: SourceDigests | None, current: SourceDigests) -> None:
    """Reject a resume whose environment or expert has been edited since the checkpoint was written."""
    compare_env_digests("checkpoint", stored, current).require_compatible(
        "the environment's source code has changed since the checkpoint was written",
        "Restore that code, or start a new run from these weights: replace --ckpt_path with "
        "--model.init_from CHECKPOINT, and set a new --trainer.default_root_dir.",
    )
