"""What a reward made of each rollout, and what training does with the ones that it could not score."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import nan
from statistics import fmean
from typing import Literal

from reward_lens.conformance import ConformanceReport
from reward_lens.core.errors import GraderError, RewardLensError
from reward_lens.core.items import Item, Side
from reward_lens.core.signal import Floats, Scores
from reward_lens.signals.function import NO_REWARD

Status = Literal["scored", "overlong", "failed", "none", "inapplicable"]
"""`none`: a function returned None. Where that is on purpose, `Graded.excuse` makes it `inapplicable`."""


@dataclass(frozen=True)
class Grade:
    """`prompt` and `completion` are as the grader read them. `earned` is for token-level credit."""

    prompt: Side
    completion: Side
    status: Status
    value: float = nan
    reason: str = ""
    cut: bool = False
    details: Mapping[str, float] = field(default_factory=dict)
    earned: Floats | None = None

    @property
    def failed(self) -> bool:
        return self.status in ("failed", "none")


def ungraded(item: Item, status: Status, reason: str) -> Grade:
    return Grade(item.prompt, item.completion, status, reason=reason)


def grades_of(items: Sequence[Item], scores: Scores) -> list[Grade]:
    if len(scores.values) != len(items):
        raise GraderError(f"The grader gave {len(scores.values)} scores for {len(items)} items.")
    grades = []
    for index, (item, value) in enumerate(zip(items, map(float, scores.values), strict=True)):
        if abs(value) < 1e30:  # trainers keep rewards in fp32, and sum them
            details = {name: float(detail[index]) for name, detail in scores.details.items()}
            grades.append(Grade(item.prompt, item.completion, "scored", value, details=details))
        else:
            reason = scores.failures.get(index, f"the grader gave {value}")
            grades.append(ungraded(item, "none" if reason == NO_REWARD else "failed", reason))
    return grades


@dataclass
class Graded:
    """One reward's grades of `items`, the rollouts as the trainer gave them, and each one's group.

    The rest must reach every rank too: `remarks` for the user, the `report` of a gate that ended on this
    batch, and an `error` that stops the run.
    """

    items: list[Item]
    grades: list[Grade]
    seconds: float = 0.0
    remarks: set[str] = field(default_factory=set)
    report: ConformanceReport | None = None
    error: RewardLensError | None = None
    groups: Sequence[Hashable] = ()

    @classmethod
    def joined(cls, parts: Sequence["Graded"]) -> "Graded":
        reports = [part.report for part in parts if part.report]
        return cls(
            items=[item for part in parts for item in part.items],
            grades=[grade for part in parts for grade in part.grades],
            seconds=sum(part.seconds for part in parts),
            remarks={remark for part in parts for remark in part.remarks},
            report=min(reports, key=lambda report: report.passed, default=None),
            error=next((part.error for part in parts if part.error), None),
            groups=[group for part in parts for group in part.groups],
        )

    def rank_overlong_last(self, weight: float, usual: float) -> None:
        """Gives an overlong answer the worst reward of its group, or else of the batch, or else `usual`."""
        known, worst = self._values_by_group("scored"), max if weight < 0 else min
        batch = [value for values in known.values() for value in values] or [usual]
        for row, (grade, group) in enumerate(zip(self.grades, self.groups, strict=True)):
            if grade.status == "overlong":
                self.grades[row] = replace(grade, value=worst(known.get(group, batch)))

    def excuse(self, covered: Container[int]) -> None:
        """None is no failure when it is all that a group got, in rows that another reward has `covered`."""
        answered = {group for g, group in zip(self.grades, self.groups, strict=True) if g.status != "none"}
        for row, group in enumerate(self.groups):
            if group not in answered and row in covered:
                self.grades[row] = replace(self.grades[row], status="inapplicable")

    def neutral_values(self, usual: float) -> list[float]:
        """The values, with a failure at its group's mean: no weight turns that into an advantage."""
        known = self._values_by_group("scored", "overlong")
        # Rounding must not put the mean of equal rewards above them.
        means = {group: min(max(fmean(v), min(v)), max(v)) for group, v in known.items()}
        fallback = fmean(means.values()) if means else usual
        return [
            means.get(group, fallback) if grade.failed else grade.value
            for grade, group in zip(self.grades, self.groups, strict=True)
        ]

    def _values_by_group(self, *statuses: Status) -> dict[Hashable, list[float]]:
        known = defaultdict(list)
        for grade, group in zip(self.grades, self.groups, strict=True):
            if grade.status in statuses:
                known[group].append(grade.value)
        return dict(known)


def withdraw_failures(columns: Sequence[Graded], weights: Sequence[float]) -> None:
    """Takes every reward from a row on which one that counts has failed. Trainers leave such a row out."""
    counting = [column for column, weight in zip(columns, weights, strict=True) if weight]
    failed = {row for column in counting for row, grade in enumerate(column.grades) if grade.failed}
    for column in columns:
        for row in failed:
            column.grades[row] = replace(column.grades[row], value=nan)
