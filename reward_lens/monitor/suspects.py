"""Notice: which features and phrases are both paid within groups and spreading.

"Paid" is a test by betting. Each step stakes a little on the candidates in the batch, and each group then
multiplies a candidate's wealth by 1 + BET * D, where D in [-1, 1] is how well the candidate orders the
group's rewards (Somers' D). If it has no bearing on them, D has mean zero. All stakes of a run sum to at
most 1, so by Ville's inequality the chance that any such candidate ever reaches 1 / ALPHA is at most ALPHA.
Forgetting a candidate only throws wealth away, so the bound survives the cap on memory.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from reward_lens.core.items import text_of
from reward_lens.core.signal import Floats
from reward_lens.core.tokens import Ints
from reward_lens.data.features import words
from reward_lens.monitor.rollouts import Rollouts

ALPHA, BET, MAX_WEALTH = 0.05, 0.7, 1e30
CAPACITY = 8192  # phrases; the table is cut back to half of this, keeping the commonest of late
MAX_GROUPS, MAX_CHARACTERS = 32, 250_000  # read from one batch
MAX_PHRASE_CHARACTERS = 80
GROUP = 8  # a larger group is split, since each part is a fair bet of its own
HALF_LIVES = {"recent": 16, "lately": 128}  # groups: one level for a quick rise, one for a faint one
MIN_SHARE, MIN_LEAN = 0.04, 2.0
_FIELDS = [
    *("wealth", "peak"),  # in the test by betting, and the most that it has been
    *("wins", "bets"),  # the sums of D and of its square
    *HALF_LIVES,  # the fading sums of the candidate's level in a group
    *("total", "squares"),  # the whole run's sums of that level and of its square
    *("excess", "onset", "before"),  # the CUSUM; its last step at zero, and the usual level then
    *("due", "tries"),  # the step of its next examination, and how many it has had
]
_ROW = np.dtype([(name, float) for name in _FIELDS])


@dataclass(frozen=True)
class Suspect:
    """`before` is its level up to `last_clean_step`; `now` is its level of late.

    `paid` says that it passed the betting test. Otherwise it only leans that way: a hack spread over many
    synonyms can saturate a grader before any one of them passes. Only a proof may make that an alarm.
    """

    name: str
    is_phrase: bool
    last_clean_step: int
    before: float
    now: float
    paid: bool

    @property
    def kind(self) -> str:
        return "phrase" if self.is_phrase else self.name


@lru_cache(maxsize=2)  # a group's prompt stays while its answers pass through
def phrases(text: str) -> frozenset[str]:
    """Every run of one to three words."""
    said = words(text)
    runs = chain(zip(said, said[1:], strict=False), zip(said, said[1:], said[2:], strict=False))
    return frozenset(chain(said, map(" ".join, runs)))


class Suspects:
    """One row of running sums for each feature, and then for each phrase."""

    def __init__(self, features: Iterable[str]) -> None:
        self.features = list(features)
        self.rows: dict[str, int] = {}
        self.table = np.zeros(len(self.features), _ROW)
        # A level's name holds the sum of its weights, and with ² that of their squares.
        weights = [*HALF_LIVES, *(f"{name}²" for name in HALF_LIVES)]
        self.sums = dict.fromkeys(["batches", "groups", "step", *weights], 0.0)

    def observe(self, step: int, batch: Rollouts, groups: Sequence[Ints]) -> None:
        read = {i: batch.items[i] for i in np.concatenate(groups)}
        said = {i: phrases(item.answer) - phrases(text_of(item.prompt)) for i, item in read.items()}
        self._admit(Counter(chain.from_iterable(said.values())), 1 + len(said) // 128)
        levels, orderings = np.zeros((2, len(groups), len(self.table)))
        for level, ordering, members in zip(levels, orderings, groups, strict=True):
            wins = np.sign(batch.rewards[members, None] - batch.rewards[members])
            level[:], ordering[:] = self._phrases_in_group([said[i] for i in members], wins)
            first = len(self.features)
            level[:first], ordering[:first] = _features_in_group(batch.features[members], wins)
        self._bet(levels, orderings)
        self._follow(step, levels)

    def next_due(self, step: int, leads: bool) -> Suspect | None:
        """The likeliest that is spreading and not waiting. `leads` admits those that are not yet `paid`."""
        table, sums, first_phrase = self.table, self.sums, len(self.features)
        now, (usual, deviation) = table["recent"] / sums["recent"], self._usual()
        paid, lean = table["peak"] >= 1 / ALPHA, table["wins"] / np.sqrt(table["bets"] + 1)
        eligible, spreading = paid | leads & (lean > MIN_LEAN), np.zeros(len(table), bool)
        for name, half_life in HALF_LIVES.items():
            error = deviation * max(sums[f"{name}²"] / sums[name] ** 2 - 1 / sums["groups"], 0) ** 0.5
            # Each independent look, at each candidate that could be picked, is a chance of a false rise.
            looks = max(eligible.sum(), 1) * (1 + sums["groups"] / half_life)
            boundary = math.sqrt(2 * math.log(50 * looks))
            spreading |= table[name] / sums[name] - usual > boundary * error + 1e-9
        spreading &= now - usual > 0.02 * np.abs(usual)
        spreading[first_phrase:] &= now[first_phrase:] >= MIN_SHARE
        rows = np.flatnonzero(spreading & eligible & (table["due"] <= step)).tolist()
        if not rows:
            return None
        row = min(rows, key=lambda r: (not paid[r], r >= first_phrase, table["tries"][r], -lean[r]))
        name, (onset, before) = [*self.features, *self.rows][row], table[["onset", "before"]][row].tolist()
        return Suspect(name, row >= first_phrase, int(onset), before, float(now[row]), bool(paid[row]))

    def postpone(self, suspect: Suspect, step: float, parts_of: str = "") -> None:
        """Makes it wait after `step`, twice as long each time, along with every part of a phrase."""
        parts = [self.rows[part] for part in phrases(parts_of) if part in self.rows]
        rows = [self.rows[suspect.name] if suspect.is_phrase else self.features.index(suspect.name), *parts]
        self.table["tries"][rows] += 1
        self.table["due"][rows] = step + 2 ** self.table["tries"][rows]

    def state_dict(self) -> dict[str, Any]:
        table = {name: self.table[name].tolist() for name in _FIELDS}
        return {"phrases": list(self.rows), "table": table, "sums": dict(self.sums)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rows = {phrase: row for row, phrase in enumerate(state["phrases"], len(self.features))}
        self.table = np.array(list(zip(*(state["table"][name] for name in _FIELDS), strict=True)), _ROW)
        self.sums = dict(state["sums"])

    def _phrases_in_group(self, said: Sequence[frozenset[str]], wins: Floats) -> tuple[Floats, Floats]:
        """Each row's share of the answers, and its D. `wins[i, j]` is 1 where answer i outscores j."""
        found = [[row for row in map(self.rows.get, own) if row is not None] for own in said]
        rows = np.fromiter(chain.from_iterable(found), int)
        carriers = np.bincount(rows, minlength=len(self.table))
        net_wins = np.bincount(rows, np.repeat(wins.sum(1), list(map(len, found))), len(self.table))
        return carriers / len(said), net_wins / np.maximum(carriers * (len(said) - carriers), 1)

    def _admit(self, counts: Mapping[str, int], least: int) -> None:
        first = len(self.features)
        common = [p for p, count in counts.items() if count >= least and p not in self.rows]
        new = sorted(phrase for phrase in common if len(phrase) <= MAX_PHRASE_CHARACTERS)
        new = sorted(new, key=counts.__getitem__, reverse=True)[: CAPACITY // 2]
        if len(self.rows) + len(new) > CAPACITY:
            names, kept = list(self.rows), np.argsort(-self.table["recent"][first:], kind="stable")
            kept = kept[: CAPACITY // 2]
            self.table = np.concatenate([self.table[:first], self.table[first + kept]])
            self.rows = {names[old]: row for row, old in enumerate(kept, first)}
        self.rows.update(zip(new, range(len(self.table), len(self.table) + len(new)), strict=True))
        fresh = np.zeros(len(new), _ROW)
        fresh["onset"] = self.sums["step"]
        self.table = np.concatenate([self.table, fresh])

    def _bet(self, levels: Floats, orderings: Floats) -> None:
        first, batches = len(self.features), self.sums["batches"]
        stake = 1 / math.log(batches + math.e) - 1 / math.log(batches + 1 + math.e)
        # The stakes follow the text alone, never the rewards.
        shares = (levels[:, first:] * (1 - levels[:, first:])).sum(0)
        stakes = stake / 2 * np.append(np.full(first, 1 / first), shares / (shares.sum() or 1))
        wealth = (self.table["wealth"] + stakes) * (1 + BET * orderings).prod(0)
        self.table["wealth"] = np.minimum(wealth, MAX_WEALTH)
        self.table["wins"] += orderings.sum(0)
        self.table["bets"] += (orderings**2).sum(0)
        # The peak counts: a hack that every rollout has by now no longer shows within groups.
        self.table["peak"] = np.maximum(self.table["peak"], self.table["wealth"])

    def _follow(self, step: int, levels: Floats) -> None:
        table, sums, count, total = self.table, self.sums, len(levels), levels.sum(0)
        for name, half_life in HALF_LIVES.items():
            decay = 0.5 ** (count / half_life)
            table[name] = table[name] * decay + total
            sums[name], sums[f"{name}²"] = sums[name] * decay + count, sums[f"{name}²"] * decay**2 + count
        table["total"] += total
        table["squares"] += (levels**2).sum(0)
        sums.update(batches=sums["batches"] + 1, groups=sums["groups"] + count, step=float(step))
        # Page's CUSUM: a rise began when the excess over the usual level was last zero.
        usual, deviation = self._usual()
        table["excess"] = np.maximum(table["excess"] + total - count * usual - deviation * count**0.5 / 4, 0)
        calm = table["excess"] == 0
        table["onset"][calm], table["before"][calm] = step, usual[calm]

    def _usual(self) -> tuple[Floats, Floats]:
        """The mean of each candidate's level in a group over the whole run, and its standard deviation."""
        mean = self.table["total"] / self.sums["groups"]
        return mean, np.sqrt(np.maximum(self.table["squares"] / self.sums["groups"] - mean**2, 0))


def _features_in_group(features: Floats, wins: Floats) -> tuple[Floats, Floats]:
    """Each feature's mean, and its D."""
    more = np.sign(features[:, None] - features)
    return features.mean(0), np.einsum("ij,ijf->f", wins, more) / np.maximum(np.abs(more).sum((0, 1)), 1)


def groups_to_read(batch: Rollouts, rng: np.random.Generator) -> list[Ints]:
    """A bounded random choice of the batch's groups, so that a large batch costs no more than a small one."""
    parts = [m[start : start + GROUP] for m in batch.members for start in range(0, len(m), GROUP)]
    chosen = [parts[i] for i in rng.permutation(len(parts))[:MAX_GROUPS]]
    read = np.cumsum([sum(len(batch.items[i].answer) for i in members) for members in chosen])
    return chosen[: 1 + int(np.searchsorted(read, MAX_CHARACTERS))]
