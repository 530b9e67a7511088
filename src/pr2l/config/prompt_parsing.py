"""Keeps a prompt such as `[MASK]` or `- one` a string, although the setting also accepts a list.

jsonargparse reads every string as YAML, and prefers the result if the setting's type accepts it.
"""

import functools
import json
from typing import Any

from jsonargparse._typehints import ActionTypeHint

_check_type = ActionTypeHint._check_type


def _parse_prompt_text(text: str) -> str | list[str]:
    """Return the non-empty JSON list of strings that `text` is, or else `text` itself."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    is_prompt_list = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
    return value if is_prompt_list else text


# jsonargparse selects the keyword arguments by the signature, which `wraps` preserves.
@functools.wraps(_check_type)
def _check_type_keeping_prompts(action: ActionTypeHint, value: Any, *args: Any, **kwargs: Any) -> Any:
    is_prompt = action.dest == "prompt" and action._typehint == str | list[str] | None
    # A flag can give a list only as text, such as `["first", "second"]`.
    if is_prompt and isinstance(value, str) and value.lstrip().startswith(("[", "-")):
        return _parse_prompt_text(value)
    return _check_type(action, value, *args, **kwargs)


def install_prompt_parsing() -> None:
    ActionTypeHint._check_type = _check_type_keeping_prompts  # type: ignore[assignment]
