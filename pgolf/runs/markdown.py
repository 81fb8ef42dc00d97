"""Markdown tables that also read well on a terminal."""

from collections.abc import Container, Iterable, Sequence


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Container[int] = ()) -> str:
    """Figures are aligned to the right, and `text_columns` to the left. Cells must already be escaped."""
    padded = []
    for index, column in enumerate(zip(headings, *rows, strict=True)):
        width = max(3, *map(len, column))
        pad = str.ljust if index in text_columns else str.rjust
        heading, *cells = (pad(cell, width) for cell in column)
        padded.append([heading, pad(":", width, "-"), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))
