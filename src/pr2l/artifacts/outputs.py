"""Writes and deletes output files without touching a file that pr2l did not write.

JSON, images and videos are recognized by their content. A user may edit the other outputs, such as a plan or
`prompt.yaml`, so their digests are recorded in a hidden manifest, and an edited file belongs to the user.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

from pr2l.artifacts.output_signatures import has_signature
from pr2l.errors import require
from pr2l.runtime.files import append_rows, read_rows, replace_atomically, require_writable_directory

MANIFEST_NAME = ".pr2l-outputs.jsonl"
_SELF_DESCRIBING_SUFFIXES = (".json", ".png")


class OutputDirectory:
    """A directory that may also hold the user's files. Each `name` is a path relative to it.

    Args:
        option: The command-line option that selects another directory or file, for error messages.
    """

    def __init__(self, path: Path, option: str = "--out") -> None:
        self.path = path
        self._option = option

    def _read_digests(self, name: str) -> set[str]:
        rows = read_rows(self.path / MANIFEST_NAME, skip_corrupt=True)
        return {str(row.get("digest")) for row in rows if row.get("name") == name}

    def is_generated(self, name: str) -> bool:
        """Return whether `name` exists, was written by pr2l, and has not been edited since."""
        path = self.path / name
        if not path.is_file():
            return False
        if digests := self._read_digests(name):
            return xxhash.xxh3_64_hexdigest(path.read_bytes()) in digests
        return has_signature(path)

    def is_replaceable(self, name: str) -> bool:
        return not os.path.lexists(self.path / name) or self.is_generated(name)

    def require_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` unless all of `names` can be written. Call it before any long work."""
        names = list(names)
        for directory in dict.fromkeys([self.path, *((self.path / name).parent for name in names)]):
            require_writable_directory(directory)
        self.reject_external([name for name in names if not self.is_replaceable(name)])

    def reject_external(self, names: list[str]) -> None:
        """Raise `InputError` if there are any `names`: files that pr2l would replace but did not write."""
        paths = ", ".join(str(self.path / name) for name in names[:5])
        if len(names) > 5:
            paths += " and more"
        pronoun = "them" if len(names) > 1 else "it"
        require(
            not names,
            f"pr2l would replace {paths}, which it did not write or which you have edited. "
            f"Move {pronoun}, or write elsewhere with {self._option}",
        )

    def write(self, name: str, content: str | bytes, is_private: bool = False) -> None:
        """Write `name` atomically, or raise `InputError` if that would replace a user's file.

        Args:
            is_private: Make the file readable by its owner only.
        """
        self.require_replaceable([name])
        path = self.path / name
        content = content.encode() if isinstance(content, str) else content
        digest = xxhash.xxh3_64_hexdigest(content)
        if not self._is_self_describing(path, content) and digest not in self._read_digests(name):
            # The digest is recorded first, so that a kill cannot leave an unrecorded output.
            self.path.mkdir(parents=True, exist_ok=True)
            rows = [{"name": name, "digest": digest}]
            if path.exists():
                rows.insert(0, {"name": name, "digest": xxhash.xxh3_64_hexdigest(path.read_bytes())})
            append_rows(self.path / MANIFEST_NAME, rows)
        with replace_atomically(path) as partial_path:
            partial_path.touch(mode=0o600 if is_private else 0o666)
            partial_path.write_bytes(content)

    @staticmethod
    def _is_self_describing(path: Path, content: bytes) -> bool:
        # `pr2l plan --out` may give a plan any suffix.
        return path.suffix.lower() in _SELF_DESCRIBING_SUFFIXES and content.startswith((b"{", b"\x89PNG"))

    def remove(self, name: str) -> None:
        """Delete `name` if pr2l wrote it."""
        if self.is_generated(name):
            (self.path / name).unlink()
