"""A report as one HTML page that needs no other file, no script and no network."""

import base64
from collections.abc import Iterator, Sequence
from html import escape

from pgolf.report import plots
from pgolf.report.comparison import Comparison
from pgolf.report.tables import Table, preface, tables

_HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>pgolf report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2228; background: white; }
body { max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.5em; }
h2 { font-size: 1.1em; margin: 2em 0 0.6em; }
section + section { border-top: 2px solid; margin-top: 3em; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25em 0.7em; text-align: left; }
th { border-bottom: 1.5px solid; }
tbody tr:nth-child(even) { background: #f3f5f7; }
.number { text-align: right; white-space: nowrap; }
p { color: #55606b; font-size: 13px; margin: 0.6em 0; }
img { max-width: 100%; }
</style>
<h1>pgolf report</h1>"""

_PLOTS = (
    ("Gap against size", plots.has_gaps, plots.gap_against_size),
    ("What each stage changed", plots.has_changes, plots.waterfall),
    ("Training", plots.has_curves, plots.curves),
)


def as_html(comparisons: Sequence[Comparison]) -> str:
    sections = (part for comparison in comparisons for part in _section(comparison))
    return "\n".join([_HEAD, *map(_paragraph, preface(comparisons)), *sections, "</html>\n"])


def _section(comparison: Comparison) -> Iterator[str]:
    yield "<section>"
    for table in tables(comparison):
        yield from _table(table)
    for title, applies, plot in _PLOTS:
        if applies(comparison):
            picture = base64.b64encode(plots.render(plot, comparison, "svg")).decode()
            yield f'<h2>{title}</h2>\n<img alt="{title}" src="data:image/svg+xml;base64,{picture}">'
    yield "</section>"


def _table(table: Table) -> Iterator[str]:
    def row(tag: str, cells: list[str]) -> str:
        kinds = ("number" if numeric else "text" for numeric in table.numeric)
        marked = (f'<{tag} class="{kind}">{escape(cell)}</{tag}>' for cell, kind in zip(cells, kinds, strict=True))
        return f"<tr>{''.join(marked)}</tr>"

    yield f"<h2>{escape(table.title)}</h2>\n<div><table>\n<thead>{row('th', table.headings)}</thead>\n<tbody>"
    yield from (row("td", cells) for cells in table.rows)
    yield "</tbody></table></div>"
    yield from map(_paragraph, table.notes)


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"
