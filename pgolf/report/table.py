"""A table of plain text, which the terminal, Markdown and HTML all show."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from pgolf.report.names import printable

_LONGEST_NOTE = 600  # characters; a failure on another rank comes with its whole traceback
_TEXT_COLUMNS = "run", "arm", "verdict", "marks"


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, title: str, rows: list[dict[str, str]], notes: list[str], warnings: Sequence[str] = ()) -> "Table":
        """Without its empty columns and notes."""
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        lines = [printable(textwrap.shorten(note, _LONGEST_NOTE)) for note in notes if note]
        return cls(
            printable(title), headings, [[row[heading] for heading in headings] for row in rows], lines, warnings
        )

    @property
    def numeric(self) -> list[bool]:
        return [heading not in _TEXT_COLUMNS for heading in self.headings]


def number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
