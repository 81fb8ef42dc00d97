"""Documents from files: one for each line of a JSONL file, or one for a whole text file."""

import glob
import gzip
import json
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from pgolf.errors import UserError, require

_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".xz": lzma.open}
_JSON_LINES = (".jsonl", ".ndjson", ".json")


def find_files(pattern: str | None, key: str) -> list[Path]:
    """The files that the setting `key` names, in name order."""
    if not pattern:
        raise UserError(f"{key} is not set; give {key}=GLOB")
    path = Path(pattern).expanduser()
    require(not path.is_dir(), f"{key}={pattern} is a folder; name its files, as in {key}='{path / '*'}'")
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    files = sorted(match for match in matches if match.is_file())
    require(files, f"{key}={pattern} matches no file")
    return files


def read_documents(files: Iterable[Path], field: str) -> Iterator[str]:
    """Documents that hold nothing but white space are left out."""
    for path in files:
        try:
            with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
                texts = _texts(file, path, field) if is_json_lines(path) else [file.read()]
                for text in filter(str.strip, texts):
                    require(is_json_lines(path) or "\0" not in text, f"{path} is not UTF-8 text: it has NUL bytes")
                    yield text
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8 text ({error.reason}); shards need data=shards") from None
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise UserError(f"{path} cannot be read: {error}") from None


def is_json_lines(path: Path) -> bool:
    unpacked = path.with_suffix("") if path.suffix.lower() in _OPENERS else path
    return unpacked.suffix.lower() in _JSON_LINES


def _texts(lines: Iterable[str], path: Path, field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{place}: not a JSON object on one line ({error.msg}, column {error.colno})") from None
        require(isinstance(record, dict), f'{place}: expected an object such as {{"{field}": "..."}}')
        require(field in record, f"{place}: no field {field!r} among {list(record)}; name it with data.field=")
        require(isinstance(record[field], str), f"{place}: the field {field!r} is not text")
        try:
            record[field].encode()
        except UnicodeEncodeError:
            raise UserError(f"{place}: the text has half of a surrogate pair, which is no character") from None
        yield record[field]
