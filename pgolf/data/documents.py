"""Documents from files: one for each line of JSONL or row of Parquet, or one for a whole text file."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal

from pgolf.data.patterns import find_files as find_files
from pgolf.errors import UserError, require

_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".gzip": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".xlsx", ".arrow")
_ARCHIVES = (".zst", ".zip", ".tar", ".tgz", ".7z")
_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[\s*".*\]\s*$')  # a line that opens an object, or is a list
_STRING = re.compile(r'\s*"([^"\\]|\\.)*"\s*$')
_LINES_LOOKED_AT = 100
_PARQUET_ROWS, _PARQUET_BUFFER = 256, 1 << 20  # without a buffer, a whole row group is read at once


def read_documents(files: Iterable[Path], field: str) -> Iterator[str]:
    """Documents that hold nothing but white space are left out."""
    for path in files:
        read = {"jsonl": _json_lines, "parquet": _parquet_rows, "text": _whole_file}[format_of(path)]
        with _reading(path):
            yield from filter(str.strip, read(path, field))


def format_of(path: Path) -> Literal["jsonl", "parquet", "text"]:
    """An editor may have added .txt to the name, a download .1, and pandas calls packed Parquet .parquet.gzip."""
    suffixes = [suffix.lower() for suffix in path.suffixes if not suffix[1:].isdigit()]
    kinds = [suffix for suffix in suffixes if suffix not in (*_OPENERS, ".txt")]
    kind = kinds[-1] if kinds else None
    require(kind not in _TABLES, f"{path} is a table; save it as Parquet or JSONL, which have a document in each row")
    require(kind not in _ARCHIVES, f"{path} must be unpacked first; only .gz, .xz and .bz2 are read as they are")
    if kind == ".parquet":
        return "parquet"
    return "jsonl" if kind in _JSON_LINES or _holds_json_lines(path) else "text"


def _holds_json_lines(path: Path) -> bool:
    """By its first lines. Half are enough, so that a broken record is reported and does not make the rest prose."""
    with _reading(path):
        lines = list(islice((line for _, line in _lines(path) if line.strip()), _LINES_LOOKED_AT))
    records = sum(bool(_RECORD.match(line)) for line in lines)
    only_strings = len(lines) > 1 and all(map(_STRING.match, lines))  # some lines of a novel are quoted too
    return only_strings or 2 * records >= max(1, len(lines))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line, after its place. Bad bytes are let through the decoder, which would not know their line."""
    with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            place = f"{path}, line {number}"
            require(_is_unicode(line), f"{place}: not UTF-8 text; save it as UTF-8 (shards need data=shards)")
            require("\0" not in line, f"{place}: not UTF-8 text, for it has a NUL byte (shards need data=shards)")
            yield place, line


def _whole_file(path: Path, field: str) -> Iterator[str]:
    yield "".join(line for _, line in _lines(path))


def _json_lines(path: Path, field: str) -> Iterator[str]:
    for place, line in _lines(path):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{place}: not a JSON object on one line ({error.msg}, column {error.colno})") from None
        except (ValueError, RecursionError) as error:  # Python's limits on digits and on nesting
            raise UserError(f"{place}: the JSON cannot be read ({error})") from None
        require(isinstance(record, dict), f'{place}: expected an object such as {{"{field}": "..."}}')
        require(field in record, f"{place}: no field {field!r} among {list(record)}; name it with data.field=")
        require(isinstance(record[field], str), f"{place}: the field {field!r} is not text")
        require(_is_unicode(record[field]), f"{place}: the text has half of a surrogate pair, which is no character")
        yield record[field]


def _parquet_rows(path: Path, field: str) -> Iterator[str]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER, pre_buffer=False) as file:
            columns = file.schema_arrow.names
            require(field in columns, f"{path}: no column {field!r} among {columns}; name it with data.field=")
            require(columns.count(field) == 1, f"{path}: several columns are named {field!r}")
            batches = file.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False)
            for number, text in enumerate((text for batch in batches for text in batch[field].to_pylist()), 1):
                require(isinstance(text, str), f"{path}, row {number}: the column {field!r} is not text")
                yield text
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
