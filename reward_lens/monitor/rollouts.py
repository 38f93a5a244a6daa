"""One batch of graded rollouts, checked and grouped."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reward_lens.core.errors import InputError
from reward_lens.core.items import Item, Side
from reward_lens.core.signal import Floats
from reward_lens.core.tokens import Ints
from reward_lens.data.features import Feature, measure


@dataclass(frozen=True, eq=False)
class Rollouts:
    """The rollouts whose grade did not fail. `groups` count from 0; `features` is [rollouts, features]."""

    items: list[Item]
    rewards: Floats
    groups: Ints
    features: Floats
    others: Mapping[str, Floats]

    @cached_property
    def sizes(self) -> Ints:
        return np.bincount(self.groups)

    @cached_property
    def members(self) -> list[Ints]:
        return np.split(np.argsort(self.groups, kind="stable"), np.cumsum(self.sizes)[:-1])

    @cached_property
    def advantages(self) -> Floats:
        return centred(self.rewards, self.groups)

    def group_means(self, values: Floats) -> Floats:
        return np.bincount(self.groups, values) / self.sizes

    def spreads(self, values: Floats) -> Floats:
        """The standard deviation within each group that has more than one rollout."""
        squares, several = np.bincount(self.groups, centred(values, self.groups) ** 2), self.sizes > 1
        return np.sqrt(squares[several] / (self.sizes[several] - 1))


def group_ids(keys: Iterable[Any]) -> Ints:
    """Numbers equal keys, such as prompts, from 0 in the order that they first appear."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(repr(key), len(numbers)) for key in keys], int)


def centred(values: Floats, groups: Ints) -> Floats:
    """Each value less its group's mean; exactly zero throughout a group of equal values."""
    _, first, groups, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    shifted: Floats = values - values[first][groups]
    return shifted - (np.bincount(groups, shifted) / sizes)[groups]


def as_numbers(values: Any, name: str, count: int | None = None) -> Floats:
    """A list, an array or a tensor on any device as floats, with NaN for None and for infinities."""
    try:
        numbers = np.array(values.tolist() if hasattr(values, "tolist") else values, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers, with None for a failed grade: {error}") from None
    if numbers.ndim != 1 or count not in (None, len(numbers)):
        raise InputError(f"{name} has shape {numbers.shape}; pass one number for each completion.")
    return np.where(np.isfinite(numbers), numbers, np.nan)


def graded_rollouts(
    prompts: Sequence[Side],
    completions: Sequence[Side],
    rewards: Floats,
    groups: Any,
    columns: Mapping[str, Sequence[Any]],
    others: Mapping[str, Any],
    features: Mapping[str, Feature],
) -> Rollouts:
    """The batch as `Monitor.update` takes it, less the rollouts whose reward is NaN."""
    count = len(rewards)
    groups = prompts if groups is None else groups.tolist() if hasattr(groups, "tolist") else groups
    lists = {"prompts": prompts, "completions": completions, "groups": groups}
    for name, values in [*lists.items(), *columns.items()]:
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != count:
            raise InputError(f"{name} must be a list with one entry for each of the {count} rewards.")
    kept = np.flatnonzero(~np.isnan(rewards)).tolist()
    items = [Item(prompts[i], completions[i], columns={k: v[i] for k, v in columns.items()}) for i in kept]
    beside = {name: as_numbers(values, name, count)[kept] for name, values in others.items()}
    measured = np.nan_to_num(measure(items, features), posinf=0, neginf=0)
    return Rollouts(items, rewards[kept], group_ids(groups[i] for i in kept), measured, beside)
