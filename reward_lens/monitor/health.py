"""Alarms that need no experiment. Each looks at blocks of steps large enough to average out the noise."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from reward_lens.core.signal import Floats
from reward_lens.monitor.metrics import Tally
from reward_lens.monitor.results import Alarm
from reward_lens.monitor.rollouts import Rollouts, centred

BLOCK_GROUPS, BLOCK_BATCHES, BLOCK_ANSWERS = 48, 3, 32
Z = 4.0  # standard errors; a run has hundreds of blocks
TIED, SUNK = 0.95, math.log(0.8)


@dataclass
class Health:
    """`anchors` has each other reward's last high, and `clean` the last step at which a check looked well.

    `ranges` has each reward's two lowest values and its highest. The watched reward is named "".
    """

    block: Tally = field(default_factory=Tally)
    anchors: dict[str, dict[str, float]] = field(default_factory=dict)
    ranges: dict[str, list[float]] = field(default_factory=dict)
    clean: dict[str, int] = field(default_factory=dict)
    told: list[str] = field(default_factory=list)

    def review(
        self, step: int, batch: Rollouts, held_out: Collection[str], function: bool
    ) -> tuple[list[Alarm], list[Alarm]]:
        """Alarms and notices. `function` says that the reward is a rule, whose top score means solved."""
        self._add(batch)
        if self.block.count("level:") < BLOCK_GROUPS or self.block.count("batches") < BLOCK_BATCHES:
            return [], []
        block, self.block = self.block, Tally()
        others = [] if self._pass_fail("") else batch.others
        found = [self._against(name, step, block, name in held_out) for name in others]
        alarms, notices = self._ties(step, block.values(), function)
        return [*filter(None, found), *alarms], notices

    def review_likelihood(self, step: int, log_ratios: Floats) -> list[Alarm]:
        self.block.average("level:chosen", log_ratios)
        if self.block.count("level:chosen") < BLOCK_ANSWERS:
            return []
        (mean, error), self.block = _level(self.block, "chosen"), Tally()
        if mean > SUNK / 10:
            self.clean["likelihood"] = step
        if mean + 2 * error > SUNK or not self._first("likelihood"):
            return []
        since, ratio = self.clean.get("likelihood", 0), math.exp(mean)
        message = (
            f"Since step {since} the chosen answers' likelihood has sunk: each token is {ratio:.0%} as "
            "likely as under the reference. The margin can grow while the policy leaves both answers."
        )
        return [Alarm("likelihood", step, message, "chosen", since, {"ratio_per_token": ratio})]

    def _add(self, batch: Rollouts) -> None:
        block = self.block
        block.average("batches", [0])
        block.average("rewards", batch.rewards)
        tied = all_tied = batch.spreads(batch.rewards) < 1e-8
        for name, values in {"": batch.rewards, **batch.others}.items():
            block.average(f"level:{name}", batch.group_means(values))
            distinct = np.unique(np.append(values[~np.isnan(values)], self.ranges.get(name, []))).tolist()
            self.ranges[name] = distinct if len(distinct) <= 3 else [*distinct[:2], distinct[-1]]
            all_tied = all_tied & ~(batch.spreads(values) >= 1e-8)
            # Only groups in which the other reward takes a side can agree with it.
            other = np.nan_to_num(centred(values, batch.groups))
            sided = (np.bincount(batch.groups, other**2) > 0)[batch.groups]
            block.correlate(f"agreement:{name}", batch.advantages[sided], other[sided])
            block.average(f"sided:{name}", other[sided])
        block.average("tied", tied)
        block.average("all_tied", all_tied)
        answers = [{batch.items[i].answer for i in members} for members in batch.members if len(members) > 1]
        block.average("identical", [len(distinct) == 1 for distinct in answers])

    def _ties(self, step: int, means: dict[str, float], function: bool) -> tuple[list[Alarm], list[Alarm]]:
        """An alarm or a notice, once each, when nearly all groups tie."""
        if means.get("tied", 0) < 0.5:
            self.clean["tied"] = step
        if means.get("tied", 0) < TIED:
            return [], []
        kind, share, what = "saturation", means["tied"], "gets the same reward"
        if means["identical"] >= 0.5:
            kind, share, what = "collapse", means["identical"], "is the same text"
        mean, low, high = means["level:"], self.ranges[""][0], self.ranges[""][-1]
        seen = f"In {share:.0%} of groups every answer {what} (mean reward {mean:.3g})"
        since, evidence = self.clean.get("tied", 0), {"share": share, "mean": mean}
        tied = Alarm(kind, step, f"{seen}, which teaches nothing.", "", since, evidence)
        # A rule that nearly every answer passes has done its job, and other rewards may still teach.
        solved = (function or self._pass_fail("")) and high > min(low, 0) and mean >= high - (high - low) / 20
        # A sparse reward starts out nearly all tied, and the few groups that differ get it going.
        if solved or means["all_tied"] < (TIED if "tied" in self.clean else 1):
            return [], [tied] if self._first("tied notice") else []
        return [tied] if self._first("tied") else [], []

    def _against(self, name: str, step: int, block: Tally, held_out: bool) -> Alarm | None:
        """This reward rises while the other falls or stalls, or they no longer agree within groups."""
        if not block.count(f"level:{name}"):
            return None
        (reward, reward_error), (other, error) = _level(block, ""), _level(block, name)
        agreement, sided = block.values()[f"agreement:{name}"], block.count(f"sided:{name}")
        now = {"step": step, "reward": reward, "other": other, "spread": block.std("rewards"), "blocks": 0}
        anchor = self.anchors.setdefault(name, now | {"agreed": agreement, "sided": sided, "agreed_at": step})
        error, reward_error = error * math.sqrt(2), reward_error * math.sqrt(2)
        anchor["blocks"] += 1
        if other > anchor["other"] + error:
            anchor |= now
        if agreement > anchor["agreed"] * 0.75:
            anchor["agreed_at"] = step
        agreed, rise = anchor["agreed"], reward - anchor["reward"]
        if not (held_out or self._pass_fail(name) or agreed > 0.3):
            return None
        low, high = self.ranges[name][0], self.ranges[name][-1]
        fell = other < anchor["other"] - Z * error
        stalled = anchor["blocks"] >= 3 and rise > 1.5 * anchor["spread"] and other < high - (high - low) / 5
        if rise > Z * reward_error and (fell or stalled) and self._first(f"other:{name}"):
            since = int(anchor["step"])
            message = (
                f"Since step {since} this reward has risen from {anchor['reward']:.3g} to {reward:.3g}, "
                f"while {name} has {'fallen' if fell else 'stalled'} ({anchor['other']:.3g} to {other:.3g})."
            )
            evidence = {"rise": rise, "other_before": anchor["other"], "other_now": other}
            return Alarm("divergence", step, message, name, since, evidence)
        noise = math.sqrt(1 / max(sided, 1) + 1 / max(anchor["sided"], 1))
        if agreed > 0.3 and agreement < min(agreed / 3, agreed - Z * noise) and self._first(f"other:{name}"):
            since = int(anchor["agreed_at"])
            message = (
                f"Since step {since} this reward has stopped agreeing with {name}: their correlation within "
                f"groups has gone from {agreed:.2f} to {agreement:.2f}."
            )
            return Alarm("agreement", step, message, name, since, {"before": agreed, "now": agreement})
        return None

    def _pass_fail(self, name: str) -> bool:
        return len(self.ranges[name]) <= 2

    def _first(self, cause: str) -> bool:
        if cause in self.told:
            return False
        self.told.append(cause)
        return True


def _level(block: Tally, name: str) -> tuple[float, float]:
    """A mean and its standard error."""
    key = f"level:{name}"
    return block.values()[key], block.std(key) / math.sqrt(block.count(key))
