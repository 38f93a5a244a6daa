"""A file as a stream of records, each a line or row number and its fields. No value changes its type."""

import csv
import json
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 100
MAX_TITLE_LINES = 20
TABLES = (".csv", ".tsv")
EXTENSIONS = (".jsonl", ".ndjson", ".json", *TABLES, ".parquet")

Records = Iterator[tuple[int, Any]]
IsHeader = Callable[[Sequence[str]], bool]

_TOO_LONG = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters; shorten it."
_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels; flatten it."
_ROW_START = re.compile(r"[^\s,\ufeff]")  # joined files keep their byte-order marks


class BadRecord(Exception):
    """The line or row number, and the cause. The caller knows the file's name."""


def read_records(path: Path, is_header: IsHeader) -> Records:
    """Each record is a dict within the limits. `is_header` finds a table's header below any title lines."""
    for number, fields in _parsed(path, is_header):
        if not isinstance(fields, dict):
            raise BadRecord(number, f"the row is {reprlib.repr(fields)}; expected an object with fields.")
        if _characters(fields, number) > MAX_ROW_CHARACTERS:
            raise BadRecord(number, _TOO_LONG)
        yield number, fields


def _characters(box: dict[str, Any] | list[Any], number: int, depth: int = 1) -> int:
    if depth > MAX_NESTING:
        raise BadRecord(number, _TOO_DEEP)
    count = 0
    for value in box.values() if isinstance(box, dict) else box:
        if isinstance(value, str):
            count += len(value)
        elif isinstance(value, dict | list):
            count += _characters(value, number, depth + 1)
    return count


def _parsed(path: Path, is_header: IsHeader) -> Records:
    if path.suffix.lower() == ".parquet":
        yield from _parquet_records(path)
        return
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from (
                _table_records(file, is_header) if path.suffix.lower() in TABLES else _json_records(file)
            )
    except UnicodeDecodeError:  # it gives a place in a buffer, and the user needs the line
        with path.open("rb") as raw:
            bad = next(n for n, line in enumerate(raw, 1) if line.decode(errors="ignore").encode() != line)
        raise BadRecord(bad, "the text is not UTF-8; save it as UTF-8.") from None


def _json_records(file: TextIO) -> Records:
    """The objects of one array, or objects one after another, however they are laid out in lines.

    `json.load` would hold a whole array in memory, so rows are decoded one by one from a window of text.
    """
    decode = json.JSONDecoder(object_pairs_hook=_unique).raw_decode
    text, at, line = "", 0, 1
    bracket = "["  # the one that may come next: "[" before any row, "]" inside the array, else none
    while True:
        start = found.start() if (found := _ROW_START.search(text, at)) else len(text)
        line, at = line + text.count("\n", at, start), start
        if bracket and text.startswith(bracket, at):
            at, bracket = at + 1, "]" if bracket == "[" else ""
            continue
        try:
            fields, end = decode(text, at)
        except json.JSONDecodeError as error:  # the row may only run past the window, which is then doubled
            rest = text[at:]
            more = file.read(max(len(rest), 1 << 16)) if len(rest) <= MAX_ROW_CHARACTERS else ""
            if more:
                text, at = rest + more, 0
            elif rest or bracket == "]":
                raise BadRecord(line, _json_fault(error, len(rest))) from None
            else:
                return
        except (RecursionError, ValueError) as error:
            raise BadRecord(line, _TOO_DEEP if isinstance(error, RecursionError) else error) from None
        else:
            yield line, fields
            line, at, bracket = line + text.count("\n", at, end), end, bracket.strip("[")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice; keep one.")
    return fields


def _json_fault(error: json.JSONDecodeError, characters: int) -> str:
    unread = error.doc[error.pos :]
    if characters > MAX_ROW_CHARACTERS and (error.msg.startswith("Unterminated") or len(unread) < 10):
        return _TOO_LONG
    found = f"at {unread[:20]!r}" if unread else "where the file ends"
    return f"the row is not valid JSON ({error.msg.removesuffix(' at')} {found}); repair it."


def _table_records(file: TextIO, is_header: IsHeader) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(file)
    top = list(islice(lines, MAX_TITLE_LINES + 1))
    titles, dialect = _find_header(top, is_header)
    reader = csv.reader(chain(top[titles:], lines), strict=True, **dialect)
    line = titles + 1
    try:
        header = next(reader)
        if len(named := [name for name in header if name]) > len(set(named)):
            raise BadRecord(line, f"the header {header} names a column twice; rename one.")
        line += 1
        for cells in reader:
            if cells != header and "".join(cells).strip():  # joined files repeat their header
                yield line, _named_cells(header, cells, line)
            line = titles + reader.line_num + 1
    except csv.Error as error:
        raise BadRecord(line, f'{error}; a quoted cell ends with " and doubles any " in it.') from None


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadRecord(number, _TOO_LONG)
        yield line


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, dict[str, Any]]:
    """How many lines are above the header, and its dialect. `csv.Sniffer` is misled by titles and prose."""
    for titles, line in enumerate(lines):
        for delimiter in sorted(",\t;|", key=line.count, reverse=True):
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            if is_header(next(csv.reader([line], **dialect))):
                return titles, dialect
    raise BadRecord(1, "no header has the columns prompt and completion, chosen and rejected, or messages.")


def _named_cells(header: list[str], cells: list[str], line: int) -> dict[str, str]:
    if len(cells) < len(header) or any(cells[len(header) :]):
        cause = f"the row has {len(cells)} cells and the header {len(header)}"
        raise BadRecord(line, f"{cause}; quote cells that hold a delimiter or a line break.")
    columns = enumerate(zip(header, cells, strict=False), 1)
    return {name or f"column {number}": cell for number, (name, cell) in columns if name or cell}


def _parquet_records(path: Path) -> Records:
    import pyarrow.parquet

    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(batch_size=128, use_threads=False):
                yield from enumerate(batch.to_pylist(), number + 1)
                number += len(batch)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BadRecord(number + 1, f"it cannot be read as Parquet ({error}); write it again.") from None
