"""The YAML dialect of configs and flags. `load_yaml` returns exactly the value that `dump_yaml` was given.

It differs from PyYAML's in that `1e-4` is a float, `1e6` an integer, `None` null, and a date a string.
"""

import json
import re
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Any

import yaml

_MAX_VALUES = 100_000
_MAX_DEPTH = 100
_TAG_PREFIX = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG_PREFIX + name for name in ("null", "bool", "int", "float", "str", "seq", "map", "merge")}
_SCIENTIFIC_NUMBER = re.compile(r"\d{1,9}(\.\d{1,9})?[eE]\+?\d{1,2}")


class StructureError(yaml.YAMLError):
    """The text is valid YAML, but holds something that a config must not."""


def expand_scientific_integer(value: str) -> str:
    """Return `1000000` for `1e6`, which an integer setting would reject. Return other text unchanged."""
    is_integer = _SCIENTIFIC_NUMBER.fullmatch(value) and Decimal(value) == int(Decimal(value))
    return str(int(Decimal(value))) if is_integer else value


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    def resolve(self, kind: type, value: str, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        return _TAG_PREFIX + "str" if tag.endswith((":timestamp", ":value", ":yaml")) else tag


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _construct_float(loader: _Loader, node: yaml.ScalarNode) -> float:
    digits = expand_scientific_integer(node.value)
    return int(digits) if digits != node.value and not node.style else loader.construct_yaml_float(node)


def _represent_float(dumper: _Dumper, value: float) -> yaml.ScalarNode:
    node = dumper.represent_float(value)
    if expand_scientific_integer(node.value) != node.value:
        node.value = f"{value:.1f}"
    return node


def _represent_string(dumper: _Dumper, value: str) -> yaml.ScalarNode:
    # Only double quotes preserve every kind of line break.
    return dumper.represent_scalar(_TAG_PREFIX + "str", value, None if value.isprintable() else '"')


for _resolver in (_Loader, _Dumper):
    _resolver.add_implicit_resolver(_TAG_PREFIX + "null", re.compile(r"None$"), ["N"])
    _resolver.add_implicit_resolver(
        _TAG_PREFIX + "float", re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), [*"-+0123456789"]
    )
_Loader.add_constructor(_TAG_PREFIX + "float", _construct_float)
_Loader.add_constructor(_TAG_PREFIX + "merge", _Loader.construct_yaml_str)
_Dumper.add_representer(float, _represent_float)
_Dumper.add_representer(str, _represent_string)
# The default of a `str` parameter may be a member of a string enum, as in Lightning's `Timer`.
_Dumper.add_multi_representer(Enum, lambda dumper, member: dumper.represent_data(member.value))


def _require_at_node(node: yaml.Node, condition: bool, problem: str) -> None:
    if not condition:
        raise StructureError(f"line {node.start_mark.line + 1}: {problem}")


def _check_depth(text: str) -> None:
    """Reject deep nesting, because libyaml composes nodes recursively and would overflow the C stack."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > _MAX_DEPTH:
            raise StructureError(f"values are nested more than {_MAX_DEPTH} levels deep")


def _check_structure(loader: _Loader, root: yaml.Node) -> None:
    """Reject tags, duplicate keys, which PyYAML silently drops, and aliases that expand without bound."""
    pending = [root]
    value_count = 0
    while pending:
        node = pending.pop()
        value_count += 1
        if value_count + len(pending) > _MAX_VALUES:
            raise StructureError(f"there are more than {_MAX_VALUES:,} values")
        tag = node.tag.replace(_TAG_PREFIX, "!!")
        _require_at_node(node, node.tag in _PLAIN_TAGS, f"a config holds only plain values, so remove {tag}")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key_node, value_node in node.value:
                is_scalar = isinstance(key_node, yaml.ScalarNode) and key_node.tag in _PLAIN_TAGS
                _require_at_node(key_node, is_scalar, "put a string that starts with { in quotes")
                key = loader.construct_object(key_node)
                _require_at_node(key_node, key not in keys, f"{key_node.value!r} is given twice")
                keys.add(key)
                pending.append(value_node)


def _is_verbatim_string(root: yaml.Node | None) -> bool:
    """Return whether YAML would lose a string: `# Task` is a comment, and `Answer:` an empty mapping."""
    if isinstance(root, yaml.MappingNode):
        # A template such as `{target}` is also a mapping without values.
        return bool(root.value) and all(value.value == "" and not value.style for _, value in root.value)
    return root is None or (root.value == "" and not getattr(root, "style", None))


def load_yaml(text: str) -> Any:
    """Return the value of `text`, or raise `yaml.YAMLError`."""
    try:
        _check_depth(text)
        loader = _Loader(text)
        root = loader.get_single_node()
        if _is_verbatim_string(root):
            return text
        _check_structure(loader, root)
        return loader.construct_document(root)
    except yaml.scanner.ScannerError:
        # JSON escapes a character above U+FFFF as a surrogate pair, which YAML forbids.
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        raise
    except (ValueError, LookupError) as error:
        raise yaml.YAMLError(f"invalid scalar: {error}") from error


def dump_yaml(value: Any, flow_style: bool = False) -> str:
    """Return `value` as YAML, with its keys in order and without line wrapping."""
    return yaml.dump(
        value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9, default_flow_style=flow_style
    )


def dump_inline(value: Any) -> str:
    """Return `value` as one line of YAML, for a flag."""
    return dump_yaml([value], flow_style=True).strip()[1:-1]
