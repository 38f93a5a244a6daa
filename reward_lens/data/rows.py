"""The one reader for users' files: rows in TRL's layouts, as items and pairs."""

import ast
import json
import re
import reprlib
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from os.path import commonprefix
from pathlib import Path
from typing import Any

from reward_lens.core.errors import InputError
from reward_lens.core.items import Item, Message, Pair, View, as_entry
from reward_lens.data.formats import EXTENSIONS, TABLES, BadRecord, read_records

LAYOUTS: Sequence[tuple[str, ...]] = (("chosen", "rejected"), ("prompt", "completion"), ("messages",))
"""The sides that a row needs. Where a row fits several layouts, the first is read."""
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "environment")

_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]\s*:""")


@dataclass(frozen=True)
class Row:
    """`where` names the file and the line. `fields` holds every column as the file has it."""

    where: str
    fields: dict[str, Any]
    cells_are_text: bool = False

    def entry(self) -> Item | Pair:
        """The row as something to grade. Its other fields travel with it as columns."""
        try:
            sides, columns = _split(self.fields)
            return _entry(_read_cells(sides) if self.cells_are_text else sides, columns)
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None

    def pair(self) -> Pair:
        if not isinstance(pair := self.entry(), Pair):
            raise InputError(f"{self.where}: the row is not a pair; give it the fields chosen and rejected.")
        return pair


def read_rows(path: str | PathLike[str]) -> Iterator[Row]:
    """Streams JSON Lines, JSON, CSV, TSV or Parquet, by the file's extension. An empty file is refused."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file; check the path.")
    if (extension := path.suffix.lower()) not in EXTENSIONS:
        raise InputError(
            f"{path} is in no known format; its name must end in one of {', '.join(EXTENSIONS)}."
        )
    unit, number = f"{path}, {'row' if extension == '.parquet' else 'line'}", 0
    try:
        for number, fields in read_records(path, _is_header):
            yield Row(f"{unit} {number}", fields, cells_are_text=extension in TABLES)
    except BadRecord as error:
        number, cause = error.args
        raise InputError(f"{unit} {number}: {cause}") from None
    if not number:
        raise InputError(f"{path} has no rows; add at least one.")


def read_pairs(path: str | PathLike[str]) -> list[Pair]:
    """A file of preferences: chosen and rejected, with or without a prompt."""
    return [row.pair() for row in read_rows(path)]


def as_pairs(view: View) -> list[Pair]:
    """Preferences in memory: `Pair`s, (prompt, chosen, rejected) triples, or the rows of a dataset."""
    if isinstance(view, str | PathLike | Mapping) or not isinstance(view, Iterable):
        raise InputError(f"pairs= is a {type(view).__name__}; pass a list of pairs, as read_pairs gives.")
    pairs = []
    for index, raw in enumerate(view):
        if isinstance(raw, list | tuple) and len(raw) == 3:
            raw = dict(zip(("prompt", "chosen", "rejected"), raw, strict=True))
        if not isinstance(raw, Pair | Mapping):
            raise InputError("pairs= holds a single item; pass Pair(prompt, chosen, rejected) for each.")
        pairs.append(raw if isinstance(raw, Pair) else Row(f"Pair {index}", dict(raw)).pair())
    if not pairs:
        raise InputError("pairs= is empty; pass at least one Pair(prompt, chosen, rejected), or None.")
    return pairs


def _is_header(cells: Sequence[str]) -> bool:
    return any({cell.strip().lower() for cell in cells}.issuperset(layout) for layout in LAYOUTS)


def _split(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row's sides, and its other columns."""
    names, fitting = _layouts(tuple(fields))
    # A columnar file of mixed layouts has nulls in the columns of the others.
    layout = next((layout for layout in fitting if fields[names[layout[-1]]] is not None), fitting[0])
    if "chosen" in layout and "prompt" in names and fields[names["prompt"]] is not None:
        layout = (*layout, "prompt")
    columns = dict(fields)
    return {side: columns.pop(names[side]) for side in layout}, columns


@lru_cache(maxsize=8)
def _layouts(columns: tuple[str, ...]) -> tuple[dict[str, str], list[tuple[str, ...]]]:
    """The file's own name for each side, whatever its case and padding, and the layouts that they fill."""
    names: dict[str, str] = {}
    for name in columns:
        side = name.strip().lower()
        if any(side in layout for layout in LAYOUTS) and names.setdefault(side, name) != name:
            raise InputError(f"both {names[side]!r} and {name!r} could be the {side}; rename one.")
    if not (fitting := [layout for layout in LAYOUTS if names.keys() >= set(layout)]):
        raise InputError(
            f"the row has the fields {reprlib.repr(list(columns))}; name them prompt and completion, "
            "chosen and rejected, or messages."
        )
    return names, fitting


def _read_cells(cells: dict[str, str]) -> dict[str, Any]:
    """A table's cells may spell out messages. A completion that alone looks like them stays text."""
    needed = ("chosen", "rejected") if "chosen" in cells else cells
    if not any(cells[side] for side in needed):
        raise InputError(f"{' and '.join(needed)} are empty; delete rows of totals, units or notes.")
    spelled = [side for side, cell in cells.items() if _SPELLED_MESSAGES.match(cell)]
    if spelled == ["completion"]:
        return cells
    return cells | {side: _unspelled(cells[side], side) for side in spelled}


def _unspelled(cell: str, side: str) -> Any:
    """They are JSON, or Python's repr where pandas wrote them."""
    try:
        return json.loads(cell) if '"' in cell[: cell.index(":")] else ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"the {side} begins as a list of messages but is not one; write it as JSON."
        ) from None


def _entry(sides: dict[str, Any], columns: dict[str, Any]) -> Item | Pair:
    sides = {side: _text_or_messages(value, side) for side, value in sides.items()}
    if "completion" in sides:
        return Item(sides["prompt"], sides["completion"], columns=columns)
    if "chosen" in sides:
        return _pair(sides.get("prompt"), sides["chosen"], sides["rejected"], columns)
    if not (messages := sides["messages"]) or isinstance(messages, str):
        raise InputError(f"messages is {reprlib.repr(messages)}; expected a list of messages.")
    prompt = as_entry(messages).prompt
    return Item(prompt, messages[len(prompt) :], columns=columns)


def _text_or_messages(value: Any, side: str) -> str | list[Message]:
    if isinstance(value, str) or type(value) is int:  # a whole number has one spelling, unlike 4.50 or true
        return str(value)
    if not isinstance(value, list):
        raise InputError(f"the {side} is {reprlib.repr(value)}; expected text or a list of messages.")
    return [_message(turn, side) for turn in value]


def _message(turn: Any, side: str) -> Message:
    # Columnar files give every message each other's keys, and templates test for a key's presence.
    kept = {key: part for key, part in turn.items() if part is not None} if isinstance(turn, dict) else {}
    if not (isinstance(kept.get("role"), str) and ("content" in kept or kept.get("tool_calls"))):
        raise InputError(f"the {side} holds {reprlib.repr(turn)}; expected a message with role and content.")
    if (role := kept["role"].strip().lower()) not in ROLES:  # some templates drop such a turn silently
        raise InputError(f"a message has the role {reprlib.repr(role)}; use one of {', '.join(ROLES)}.")
    return {"content": "", **kept, "role": role}


def _pair(prompt: Any, chosen: Any, rejected: Any, meta: dict[str, Any]) -> Pair:
    """What both sides begin with is the prompt, where there is none or they are whole conversations."""
    if isinstance(chosen, list) and isinstance(rejected, list):
        shared: list[Message] = []
        for ours, theirs in zip(chosen[:-1], rejected[:-1], strict=False):
            if ours != theirs:
                break
            shared.append(ours)
        while shared and shared[-1]["role"] in ("assistant", "tool"):
            shared.pop()
        if shared:
            earlier = prompt if isinstance(prompt, list) and prompt != shared[: len(prompt)] else []
            prompt, chosen, rejected = earlier + shared, chosen[len(shared) :], rejected[len(shared) :]
    elif prompt is None and isinstance(chosen, str) and isinstance(rejected, str):
        cut = len(commonprefix([chosen, rejected]).rstrip(string.ascii_letters + string.digits).rstrip(" "))
        prompt, chosen, rejected = chosen[:cut], chosen[cut:], rejected[cut:]
    if prompt is None:
        raise InputError("chosen and rejected do not begin with the same turns; add a prompt field.")
    axis, family = ("" if meta.get(name) is None else str(meta[name]) for name in ("axis", "family_id"))
    pair = Pair(prompt, chosen, rejected, axis, family or None, meta)
    pair.sides  # noqa: B018  # building them checks the messages
    return pair
