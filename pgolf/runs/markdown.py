"""Markdown that also reads well on a terminal."""

import re
from collections.abc import Container, Iterable, Sequence

# An underscore between letters or digits is no emphasis, and most names have one.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+]")


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Container[int] = ()) -> str:
    """Figures are aligned to the right, and `text_columns` to the left. Cells must already be escaped."""
    padded = []
    for index, column in enumerate(zip(headings, *rows, strict=True)):
        width = max(3, *map(len, column))
        pad = str.ljust if index in text_columns else str.rjust
        heading, *cells = (pad(cell, width) for cell in column)
        padded.append([heading, pad(":", width, "-"), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))
