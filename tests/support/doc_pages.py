"""Reads the README and the pages in docs/, and extracts their examples.

Every `sh`, `yaml` and `python` code block is an example. Two conventions tell the tests how to run it:

- A YAML or Python block whose first line is a comment with a file name, such as `# task.yaml`, is saved under
  that name for later examples. Any other YAML block is an overlay for `configs/quickstart.yaml`.
- A block after the line `<!-- not run: REASON -->` is only checked, because the tests cannot run it.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_LANGUAGES = ("sh", "yaml", "python")
PR2L_PROGRAMS = ("pr2l", "lightning")

_CODE_BLOCK = re.compile(
    r"^(?:<!-- not run: (?P<reason>[^\n]+) -->\n)? *```(?P<language>\w*)\n(?P<text>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)
_FILE_NAME_COMMENT = re.compile(r"# (\w+\.(?:yaml|py))\n")


@dataclass(frozen=True)
class CodeBlock:
    """A fenced code block. `location` is its page and line, and `skip_reason` is its marker's reason."""

    location: str
    language: str
    text: str
    skip_reason: str | None

    @property
    def file_name(self):
        match = _FILE_NAME_COMMENT.match(self.text)
        return match[1] if match else None

    def split_commands(self):
        """Return the words of each command of a shell block."""
        lines = self.text.replace("\\\n", " ").splitlines()
        commands = [shlex.split(line, comments=True) for line in lines]
        return [words for words in commands if words]


def read_page(page):
    return page.read_text(encoding="utf-8")


def read_prose(page):
    """Return the text of `page` without its code blocks and their markers."""
    return _CODE_BLOCK.sub("", read_page(page))


def read_code_blocks(page):
    text = read_page(page)
    blocks = []
    for match in _CODE_BLOCK.finditer(text):
        line_number = text.count("\n", 0, match.start("text"))
        location = f"{page.name}:{line_number}"
        blocks.append(CodeBlock(location, match["language"], match["text"], match["reason"]))
    return blocks


def read_examples(page):
    return [block for block in read_code_blocks(page) if block.language in EXAMPLE_LANGUAGES]
