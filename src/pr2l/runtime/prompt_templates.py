"""Fills the `{name}` fields of a prompt template.

This is not `str.format`, which would let a template reach attributes and would reject JSON in a prompt.
`{{` stands for one brace, and so does the `}}` that closes it. All other braces stay as they are typed.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from pr2l.errors import require

_TOKEN = re.compile(r"\{\{|\{(?P<field>[^\W\d][\w.]*)\}|[{}]|[^{}]+")


class _Token(NamedTuple):
    source: str  # The characters in the template.
    text: str  # The characters in the prompt, unless the token is a field.
    field: str | None = None


def _tokenize(template: str) -> Iterator[_Token]:
    open_braces: list[str] = []
    position = 0
    while match := _TOKEN.match(template, position):
        source = match[0]
        if source in ("{", "{{"):
            open_braces.append(source)
        elif source == "}" and open_braces and open_braces.pop() == "{{":
            source = "}}" if template.startswith("}}", position) else "}"
        position += len(source)
        text = source[0] if source in ("{{", "}}") else source
        yield _Token(source, text, match["field"])


class Prompt(str):
    """A filled prompt template that records where the value of each field is.

    It compares and hashes as its text. The results of `str` methods are plain strings, without spans.

    Args:
        text: Text of the prompt.
        field_spans: (start, end) character offsets in `text` of each field's first occurrence, by name.
    """

    field_spans: Mapping[str, tuple[int, int]]

    def __new__(cls, text: str, field_spans: Mapping[str, tuple[int, int]] | None = None) -> "Prompt":
        prompt = super().__new__(cls, text)
        prompt.field_spans = dict(field_spans or {})
        return prompt

    @classmethod
    def from_template(
        cls, template: str, fields: Mapping[str, str], phrases: Mapping[str, str] | None = None
    ) -> "Prompt":
        """Fill `template` from `phrases`, which may contain fields, and then from `fields`."""
        phrases = phrases or {}
        expanded_template = insert_phrases(template, phrases)
        text, field_spans = _fill_fields(expanded_template, fields)
        prefix = ""
        for token in _tokenize(template) if phrases else ():
            source = phrases.get(token.field or "", token.source)
            if token.field is not None and token.field in phrases:
                start = len(fill_template(prefix, fields))
                end = len(fill_template(prefix + source, fields))
                field_spans.setdefault(token.field, (start, end))
            prefix += source
        return cls(text, field_spans)


def _fill_fields(template: str, fields: Mapping[str, str]) -> tuple[str, dict[str, tuple[int, int]]]:
    """Return the filled template, and the character offsets of each field's first occurrence in it."""
    text = ""
    field_spans: dict[str, tuple[int, int]] = {}
    for token in _tokenize(template):
        if token.field is None:
            text += token.text
            continue
        require(
            token.field in fields,
            f"the prompt needs {token.source}, but the environment gives {sorted(fields)}",
        )
        value = fields[token.field]
        field_spans.setdefault(token.field, (len(text), len(text) + len(value)))
        text += value
    return text, field_spans


def fill_template(template: str, fields: Mapping[str, str]) -> str:
    """Return the prompt in which each field is replaced by its value in `fields`."""
    return _fill_fields(template, fields)[0]


def list_field_names(template: str) -> list[str]:
    """Return the name of each field in `template`, in order."""
    return [token.field for token in _tokenize(template) if token.field is not None]


def list_distinct_field_names(templates: Iterable[str]) -> list[str]:
    """Return the name of each field in any of `templates` once, in order of first occurrence."""
    return list(dict.fromkeys(name for template in templates for name in list_field_names(template)))


def insert_phrases(template: str, phrases: Mapping[str, str]) -> str:
    """Return the template in which the fields that `phrases` names are replaced, and all else is kept."""
    return "".join(phrases.get(token.field or "", token.source) for token in _tokenize(template))


def migrate_template(template: str) -> str:
    """Return a template with the meaning that `template` had in format version 1, where `}}` was `}`."""
    parts = []
    follows_single_brace = False
    for token in _tokenize(template):
        if token.source != "}" or not follows_single_brace:
            parts.append(token.source)
        follows_single_brace = token.source == "}" and not follows_single_brace
    return "".join(parts)
