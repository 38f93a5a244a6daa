"""Grades a batch that may not fit its grader, by cutting prompts and never answers."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reward_lens.core.errors import GraderError, InputError, ItemTooLongError
from reward_lens.core.items import Item, Side, text_of
from reward_lens.core.signal import Scores, for_readout
from reward_lens.integrations.grades import Grade, grades_of, ungraded
from reward_lens.integrations.ranks import Ranks

Score = Callable[[Sequence[Item]], Scores]
Excess = Callable[[Sequence[Item]], list[int]]


def grade_fitted(items: Sequence[Item], score: Score, excess: Excess, ranks: Ranks) -> list[Grade]:
    """Most batches fit, so each is tried as it is. Even then, another rank may need a shared prompt cut."""
    grades: dict[int, Grade] = {}
    try:
        with suppress(ItemTooLongError):
            grades = dict(enumerate(_grade_apart(items, score, fatal=(GraderError, ItemTooLongError))))
    except GraderError:
        _fit([], excess, ranks, fits=True)  # the other ranks are waiting there
        raise
    fitted = _fit(items, excess, ranks, fits=bool(grades))
    rows = [row for row, item in fitted.items() if row not in grades or item is not items[row]]
    again = _grade_apart([fitted[row] for row in rows], score, fatal=(GraderError,))
    for row, grade in zip(rows, again, strict=True):
        grades[row] = replace(grade, cut=fitted[row] is not items[row])
    why = "the answer is longer than the grader can read"
    return [grades.get(row) or ungraded(item, "overlong", why) for row, item in enumerate(items)]


def excess_tokens(signal: Any, readout: str, items: Sequence[Item]) -> list[int]:
    """Above 0 for an item that is too long. One with another fault gets 0, and fails when it is graded."""
    if not hasattr(signal, "excess_tokens"):  # the protocol does not ask for it
        return [int(_is_refused(signal, readout, item)) for item in items]
    try:
        return list(for_readout(signal, readout).excess_tokens(items))
    except InputError:
        return [excess_tokens(signal, readout, [item])[0] for item in items] if len(items) > 1 else [0]


def shortened(prompt: Side, keep: int) -> Side:
    """`keep` characters: a quarter from the start, where instructions are, and the rest from the end.

    >>> shortened("0123456789", 4)
    '0789'
    """
    texts = [prompt] if isinstance(prompt, str) else [text_of([message]) for message in prompt]
    start, stop = keep // 4, sum(map(len, texts)) - (keep - keep // 4)
    kept = []
    for text in texts:
        kept.append(text[: max(start, 0)] + text[max(stop, 0) :] if start < stop else text)
        start, stop = start - len(text), stop - len(text)
    if isinstance(prompt, str):
        return kept[0]
    emptied = [index for index in range(1, len(kept) - 1) if not kept[index]]
    dropped = set(emptied[: len(emptied) // 2 * 2])  # in twos, since templates want roles to alternate
    return [
        message if kept[index] == texts[index] else {"role": message["role"], "content": kept[index]}
        for index, message in enumerate(prompt)
        if index not in dropped
    ]


def _fit(items: Sequence[Item], excess: Excess, ranks: Ranks, *, fits: bool) -> dict[int, Item]:
    """The items by row, with prompts cut alike on all ranks, and without answers too long by themselves.

    `fits` says that this rank's items are known to fit as they are. An uncut item is returned itself.
    """
    fitted = dict(enumerate(items))
    prompts = [repr(item.prompt) for item in items]
    keep: dict[str, int] = {}  # characters, by prompt
    unsure = [] if fits else list(fitted)

    def cut(row: int, characters: int) -> Item:
        return replace(items[row], prompt=shortened(items[row].prompt, characters))

    def most_that_fits(row: int) -> int:
        lengths = range(keep.get(prompts[row], len(text_of(items[row].prompt))))
        return bisect_left(lengths, True, lo=1, key=lambda length: excess([cut(row, length)])[0] > 0) - 1

    def wanted() -> dict[str, int]:
        over = excess([fitted[row] for row in unsure]) if unsure else []
        needs: dict[str, int] = {}
        for amount, row in sorted(zip(over, unsure, strict=True), reverse=True):
            if amount and excess([cut(row, 0)])[0]:
                del fitted[row]
            elif amount and prompts[row] not in needs:  # the longest answer decides
                needs[prompts[row]] = most_that_fits(row)
        return needs

    # A cut can split a token in two, so what was cut is checked again until all of it fits.
    while needs := [need for rank in ranks.together(wanted) for need in rank.items()]:
        least = dict(sorted(needs, reverse=True))  # the last of a prompt's entries stays
        keep |= least
        unsure = [row for row in fitted if prompts[row] in least]
        fitted |= {row: cut(row, keep[prompts[row]]) for row in unsure}
    return fitted


def _grade_apart(items: Sequence[Item], score: Score, fatal: tuple[type[Exception], ...]) -> list[Grade]:
    """A batch that raises is graded item by item, so that only the items at fault fail."""
    try:
        return grades_of(items, score(items)) if items else []
    except fatal:
        raise
    except Exception as error:
        if len(items) == 1:
            return [ungraded(items[0], "failed", f"{type(error).__name__}: {error}")]
    return [grade for item in items for grade in _grade_apart([item], score, fatal)]


def _is_refused(signal: Any, readout: str, item: Item) -> bool:
    try:
        signal.score([item], readout)
    except Exception as error:
        return isinstance(error, ItemTooLongError)
    return False
