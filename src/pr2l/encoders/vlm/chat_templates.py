"""Renders a frame and a prompt with a processor's chat template."""

from typing import Any

_THINKING_START = "<think>"
_EMPTY_THINKING = "<think>\n\n</think>\n\n"


def render_chat(processor: Any, prompt: str, enable_thinking: bool | None) -> str:
    """Return the text of one user turn. With `enable_thinking=None` the template's own default applies."""
    options = {}
    # transformers warns about a variable that the template does not read.
    if enable_thinking is not None and "enable_thinking" in str(processor.chat_template):
        options["enable_thinking"] = enable_thinking
    content = [{"type": "image"}, {"type": "text", "text": prompt}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, **options)
    # Some templates, such as Qwen3-VL-Thinking's, always open a thinking block.
    if enable_thinking is False and opens_thinking_block(text):
        return text.rstrip().removesuffix(_THINKING_START) + _EMPTY_THINKING
    return text


def opens_thinking_block(text: str) -> bool:
    """Return whether a model continues its input `text` with reasoning, and not with the answer."""
    return text.rstrip().endswith(_THINKING_START)


def templates_differ(processor: Any, enable_thinking: bool | None, other_value: bool | None) -> bool:
    """Return whether two values of `enable_thinking` give the model different input."""
    if not getattr(processor, "chat_template", None):
        return False
    return render_chat(processor, "", enable_thinking) != render_chat(processor, "", other_value)
