"""Keeps credentials out of stored files, and reads them from environment variables.

A `${env:NAME}` reference stays a string in every config and stored file. It is resolved only in the copy of
the settings that a constructor receives.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pr2l.errors import require

REDACTED = "<redacted>"
VARIABLE_REFERENCE = re.compile(r"\$\{env:(\w+)\}")
# The keys of the mappings that hold an environment's arguments.
ARGUMENT_KEYS = frozenset({"kwargs", "split_kwargs", "env_kwargs", "wrappers"})

type KeyPath = tuple[Any, ...]

# These match the end of a key in snake case. `key` and `tokens` are ordinary settings, as in `image_key`.
_PASSWORD_KEY = re.compile(
    r"(^|_)(pass(word|wd|phrase)|authorization"
    r"|(api|access|account|auth|licen[cs]e|private|secret|subscription)_?key)$"
)
_TOKEN_KEY = re.compile(r"(^|_)((access|api|auth)?token|secret|credentials?|auth)$")
# A short word or a sentence under such a key belongs to a task, as in `secret: left`.
_TOKEN_VALUE = re.compile(r"\S{8,}")
_VOCABULARY_TOKEN_KEY = re.compile(
    r"(^|_)(bos|eos|pad|unk|sep|cls|mask|image|video|start|end|stop|goal|target|answer|action)_token$"
)
# Each has one group: the text that precedes the credential.
_CREDENTIALS_IN_TEXT = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"(://[^\s/:@]*:)[^\s/]+(?=@)",
        r"(?i)((?:[?&;]|--)(?:[a-z]{1,20}[_-])?(?:api_?key|token|secret|password|signature|sig)=)[^\s&;#]+",
        r"(\bBearer )[\w.~+/=-]{16,}",
        r"()\b(?:hf_|gh[opsu]_|github_pat_|sk-)[A-Za-z0-9_-]{0,20}[A-Za-z0-9]{20}[\w-]*",
        r"()-----BEGIN [A-Z ]*PRIVATE KEY-----.*",
    )
]


def _is_credential(key: Any, value: Any) -> bool:
    """Return whether `key` names a credential, and `value` can be one."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", str(key)).lower()
    if isinstance(value, bool) or not value:
        return False
    if _PASSWORD_KEY.search(name):
        return True
    is_token_key = _TOKEN_KEY.search(name) and not _VOCABULARY_TOKEN_KEY.search(name)
    return bool(is_token_key and isinstance(value, str) and _TOKEN_VALUE.fullmatch(value))


def iterate_leaves(settings: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each scalar in `settings` with the keys and list indices that lead to it."""
    if isinstance(settings, Mapping | list | tuple):
        items = settings.items() if isinstance(settings, Mapping) else enumerate(settings)
        for key, value in items:
            yield from iterate_leaves(value, (*path, key))
    else:
        yield path, settings


def map_leaves(function: Callable[[KeyPath, Any], Any], settings: Any, path: KeyPath = ()) -> Any:
    """Return a copy of `settings` with each scalar replaced by `function(path, scalar)`."""
    if isinstance(settings, Mapping):
        return {key: map_leaves(function, value, (*path, key)) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        items = [map_leaves(function, value, (*path, index)) for index, value in enumerate(settings)]
        return items if isinstance(settings, list) else tuple(items)
    return function(path, settings)


def format_path(path: KeyPath) -> str:
    """Return the dotted name that a flag uses for `path`."""
    return ".".join(str(key) for key in path if key != "init_args")


def _is_at_credential_key(path: KeyPath, value: Any) -> bool:
    """Return whether `path` ends in a credential's key, or in an item of `auth` or `credentials`."""
    parent, key = (None, None, *path)[-2:]
    if parent in ("auth", "credentials"):
        return isinstance(value, str)
    if parent == "phrases":
        return False
    is_list_item = isinstance(key, int)
    return _is_credential(parent if is_list_item else key, value)


def _redact_leaf(path: KeyPath, value: Any) -> Any:
    if isinstance(value, str) and VARIABLE_REFERENCE.search(value):
        return _redact_text(value)
    if _is_at_credential_key(path, value):
        return REDACTED
    return _redact_text(value) if isinstance(value, str) else value


def _redact_text(text: str) -> str:
    for pattern in _CREDENTIALS_IN_TEXT:
        text = pattern.sub(lambda match: match[0] if "${env:" in match[0] else match[1] + REDACTED, text)
    return text


def redact_credentials(settings: Any) -> Any:
    """Return a copy of `settings` with `REDACTED` in place of each credential. References stay."""
    return map_leaves(_redact_leaf, settings)


def find_credentials(settings: Any) -> dict[KeyPath, Any]:
    """Return the values that `redact_credentials` changes, by path."""
    return {
        path: value
        for path, value in iterate_leaves(settings)
        if str(_redact_leaf(path, value)) != str(value)
    }


def restore_credentials(stored: Any, source: Any, key: Any = None) -> Any:
    """Return `stored` with the credentials of `source`, in each section that otherwise equals its source.

    A section is an environment, a collection or a class with its arguments. A credential is therefore never
    combined with another address, and never replaced by a reference.
    """
    if not (isinstance(stored, Mapping) and isinstance(source, Mapping)):
        return stored
    if repr(redact_credentials(source)) == repr(stored):
        return source
    if key in ("env", "collect"):
        return stored
    restored = dict(stored)
    for name, value in stored.items():
        if name in ("model", "data", "init_args", "env", "collect") or is_class_spec(value):
            restored[name] = restore_credentials(value, source.get(name), name)
    return restored


def is_class_spec(value: Any) -> bool:
    """Return whether `value` is a mapping that selects a class by its `class_path`."""
    return isinstance(value, Mapping) and "class_path" in value


def require_credentials(settings: Any, prefix: str = "") -> None:
    """Reject `settings` that still hold `REDACTED`. `prefix` precedes each name in the error."""
    names = [prefix + format_path(path) for path, value in iterate_leaves(settings) if REDACTED in str(value)]
    flags = " ".join(f"--{name}='${{env:VARIABLE}}'" for name in names)
    require(
        not names,
        f"checkpoints store no credentials, so {', '.join(names)} must be given again. Export each in an "
        f"environment variable, and add {flags}",
    )


def _resolve_leaf(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for variable in VARIABLE_REFERENCE.findall(value):
        require(variable in os.environ, f"{name} reads the environment variable {variable}, which is not set")
    return VARIABLE_REFERENCE.sub(lambda match: os.environ[match[1]], value)


def resolve_variables(kwargs: Mapping[str, Any], prefix: str = "env.kwargs.") -> dict[str, Any]:
    """Return a copy of `kwargs` with every reference resolved. The copy must not be stored."""
    require_credentials(kwargs, prefix)
    return map_leaves(lambda path, value: _resolve_leaf(prefix + format_path(path), value), kwargs)


def resolve_constructor_credentials(settings: Any, path: KeyPath) -> Any:
    """Resolve the references to credentials. `resolve_variables` resolves an environment's arguments.

    A constructor's argument may enter an encoder's fingerprint, which is stored, so it may read only a value
    that `redact_credentials` would remove.
    """

    def resolve_leaf(path: KeyPath, value: Any) -> Any:
        if not (ARGUMENT_KEYS | {"prompt", "prompts", "phrases"}).isdisjoint(path):
            return value
        resolved = _resolve_leaf(format_path(path), value)
        if isinstance(value, str) and resolved != value:
            require(
                _redact_leaf(path, resolved) != resolved,
                f"{format_path(path)} cannot read an environment variable. Only an environment's arguments "
                "and credentials, such as api_key, can",
            )
        return resolved

    return map_leaves(resolve_leaf, settings, path)


def mask_credentials(message: str, kwargs: Mapping[str, Any]) -> str:
    """Remove from `message` the credentials in `kwargs`, and the values of the variables that it reads."""
    secrets = {str(value) for value in find_credentials(kwargs).values()}
    for _, value in iterate_leaves(kwargs):
        secrets |= {os.environ.get(variable, "") for variable in VARIABLE_REFERENCE.findall(str(value))}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        message = message.replace(secret, REDACTED).replace(repr(secret)[1:-1], REDACTED)
    return message
