"""Formats tables and figures for the terminal, Markdown and self-contained HTML. All text is escaped."""

import base64
import io
import re
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jinja2
from tabulate import tabulate

from pr2l.artifacts.output_signatures import SOFTWARE_NAME

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_MAX_TERMINAL_CELL_WIDTH = 60


def escape_unprintable(text: str) -> str:
    """Replace line breaks and control characters by their escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escape_markdown(text: str) -> str:
    """Escape `text` so that Markdown shows it literally, on one line."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_unprintable(text))


@dataclass
class Table:
    """A titled table of text cells."""

    title: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def from_rows(cls, title: str, rows: Sequence[Mapping[str, str]]) -> "Table":
        """Build a table from rows that map column names to cells. Empty columns are omitted."""
        column_names = list(rows[0]) if rows else []
        header = [name for name in column_names if any(row[name] for row in rows)]
        return cls(title, header, [[row[name] for name in header] for row in rows])

    def _format_cells(self, format_cell: Callable[[str], str], **options: Any) -> str:
        header = [format_cell(cell) for cell in self.header]
        rows = [[format_cell(cell) for cell in row] for row in self.rows]
        return tabulate(rows, header, disable_numparse=True, **options)

    def format_for_terminal(self) -> str:
        """Return the title and the table as plain text, with long cells wrapped."""
        # tabulate's own wrapping fails on a cell such as 2,458.
        cells = self._format_cells(
            lambda cell: textwrap.fill(escape_unprintable(cell), _MAX_TERMINAL_CELL_WIDTH)
        )
        return f"{escape_unprintable(self.title)}\n\n{cells}\n"

    def format_for_markdown(self) -> str:
        """Return the table as a Markdown section."""
        cells = self._format_cells(escape_markdown, tablefmt="github")
        return f"## {escape_markdown(self.title)}\n\n{cells}\n"


def render_png(figure: "Figure", dpi: int = 110) -> bytes:
    """Render `figure` as a PNG, with all of its text taken literally."""
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        # Otherwise a dollar sign in a prompt would start a formula.
        text.set(parse_math=False, text=text.get_text().replace("\0", ""))
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": SOFTWARE_NAME})
    return buffer.getvalue()


def _encode_data_url(content: bytes, image_format: str = "png") -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def render_page(template_name: str, **context: Any) -> bytes:
    """Render a template of `pr2l/templates` as UTF-8 HTML."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pr2l"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["inline"] = _encode_data_url
    # A file name need not be valid Unicode.
    return environment.get_template(template_name).render(**context).encode(errors="replace")
