"""One run's rewards, gated and watched over all ranks. The callbacks translate trainers' events for it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from typing import Any, Self

import numpy as np
import torch

from reward_lens.conformance import random_state_kept
from reward_lens.core.errors import InputError
from reward_lens.core.items import View
from reward_lens.integrations.dashboard import Dashboard
from reward_lens.integrations.grades import Graded
from reward_lens.integrations.inspection import Inspection
from reward_lens.integrations.ranks import Ranks
from reward_lens.integrations.reward import SignalReward
from reward_lens.monitor import Alarm, Monitor, Sample

MONITOR_OPTIONS = {"features", "expected", "held_out", "budget", "alarms", "seed"}


@dataclass
class Preferences:
    """Rewards that a trainer's own forward gave to preferred and to rejected answers."""

    chosen: list[float] = field(default_factory=list)
    rejected: list[float] = field(default_factory=list)
    log_ratios: list[float] = field(default_factory=list)
    samples: list[tuple[Sample, Sample]] = field(default_factory=list)
    paired: bool = True


class Watcher:
    """For a loop of your own: `with Watcher([reward], "out") as watcher`, then `watcher.step(n)`.

    `instruments` run on `pairs` every `every` steps. `prove_functions=False` keeps the monitor from calling
    a function on edited rollouts. Other options are `Monitor`'s. For the callbacks: `trained` names a
    grader that the run itself trains, which is read through `take_preferences`; `board` goes to `Dashboard`.
    """

    def __init__(
        self,
        rewards: Sequence[SignalReward],
        output_dir: str | PathLike[str] | None = None,
        *,
        device: Any = None,
        instruments: Sequence[Any] = (),
        pairs: View | None = None,
        every: int = 100,
        prove_functions: bool = True,
        weights: Sequence[float] | None = None,
        trained: str | None = None,
        board: Mapping[str, Any] | None = None,
        **monitor_options: Any,
    ) -> None:
        if unknown := monitor_options.keys() - MONITOR_OPTIONS:
            raise InputError(f"Unknown options {sorted(unknown)}; see the table in docs/training.md.")
        if not all(isinstance(reward, SignalReward) for reward in rewards) or not (rewards or trained):
            raise InputError("Pass one or more SignalRewards; wrap a signal or a function in SignalReward.")
        Monitor(**monitor_options)  # refuses a bad option now, and on every rank
        self.rewards: dict[str, SignalReward] = {}
        for reward in rewards:
            names = (reward.name if n == 1 else f"{reward.name}_{n}" for n in range(1, len(rewards) + 2))
            self.rewards[next(name for name in names if name not in self.rewards)] = reward
        self.weights = dict(zip(self.rewards, weights or [1.0] * len(rewards), strict=True))
        self.output_dir, self.device, self.trained = output_dir, device, trained
        self.ranks = Ranks()
        self.board: Dashboard | None = None
        """The record, the page and W&B; on the main rank, once started."""
        self.started = self.evaluating = False
        self.alarms: list[Alarm] = []
        self._inspection = Inspection(self.rewards, instruments, pairs, every, held_out=bool(trained))
        self._options: dict[str, Any] = {
            "held_out": [name for name, w in self.weights.items() if not w],
            **monitor_options,
        }
        self._board_options, self._prove_functions = board or {}, prove_functions
        self._step = 0
        self._calls: list[tuple[bool, str, Graded]] = []
        self._batches: dict[bool, dict[str, list[Graded]]] = defaultdict(partial(defaultdict, list))
        self._preferences: dict[bool, list[Preferences]] = defaultdict(list)

    def __enter__(self) -> Self:
        if not self.started:
            self.start()
        self.listen()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close("finished" if kind is None else "failed" if issubclass(kind, Exception) else "interrupted")

    def start(self, step: int = 0, state: Mapping[str, Any] | None = None) -> None:
        """Gates every reward and opens the record. On resume, pass the checkpoint's step and `state_dict`."""
        self.close("interrupted")
        self.ranks, self._step, self.alarms, self._calls = Ranks.world(), step, [], []
        self.started = False
        self._batches.clear()
        self._preferences.clear()
        try:
            self.ranks.together(lambda: [reward.gate(self.device) for reward in self.rewards.values()])
        except Exception:
            self._open(state)
            self.close("gate failed")
            raise
        self._open(state)
        self.started = True

    def listen(self) -> None:
        """From now until `close`, sees each call to the rewards. Set `evaluating` around an evaluation."""
        for name, reward in self.rewards.items():
            reward.listener = partial(self._heard, name)

    def step(self, step: int) -> dict[str, float]:
        """Takes the calls since the last step, and returns their metrics. New alarms join `alarms`."""
        self.collect()
        if not self.evaluating:
            self.end_step(step)
        return self.log(step, evaluation=self.evaluating)

    def collect(self) -> None:
        """Brings together the calls that were heard on all ranks."""
        heard: dict[tuple[bool, str], list[Graded]] = defaultdict(list)
        calls, self._calls = self.ranks.gather(self._calls), []
        for evaluation, name, graded in (call for rank in calls for call in rank):
            heard[evaluation, name].append(graded)
        for (evaluation, name), parts in heard.items():
            graded = Graded.joined(parts)
            beside = [len(self.rewards) > 1] * len(graded.grades)
            graded.grades = self.rewards[name].settle(graded.grades, graded.groups, covered=beside)
            self.take(name, graded, evaluation)

    def take(self, name: str, graded: Graded, evaluation: bool) -> None:
        """One reward's settled grades of a batch, from all ranks. Raises, on all, if the run must stop."""
        if self.board:
            self._batches[evaluation][name].append(graded)
            if graded.report:
                self.board.gated(name, getattr(graded.error, "report", graded.report))
        self.rewards[name].review(graded)

    def take_preferences(self, preferences: Preferences, evaluation: bool) -> None:
        """This rank's share of a batch."""
        self._preferences[evaluation].append(preferences)

    def end_step(self, step: int) -> list[Alarm]:
        """Monitors the step's batches as one. Every rank gets the new alarms."""
        self._deliver(step, evaluation=False)
        if self.board:
            with self._unnoticed():
                self._inspection.run(step, self.board)
        fresh = self.ranks.gather(self.board.alarms[len(self.alarms) :] if self.board else [])[0]
        self.alarms += fresh
        return fresh

    def log(self, step: int, *, evaluation: bool = False) -> dict[str, float]:
        """The metrics since the last log, the same on every rank."""
        self._deliver(step, evaluation)
        with self._unnoticed():
            metrics = self.board.log(step, evaluation=evaluation) if self.board else {}
        return self.ranks.gather(metrics)[0]

    def discard_evaluation(self) -> None:
        self._batches.pop(True, None)
        self._preferences.pop(True, None)

    def note(self, text: str) -> None:
        """A sentence for the log and the page."""
        if self.board:
            self.board.note(self._step, text)

    def note_stop(self, alarms: Sequence[Alarm], checkpoint: str, saved: Mapping[int, str]) -> None:
        """Says why the run stops, and where to go back to. `saved` has earlier checkpoints by step."""
        clean = min(alarm.last_clean_step for alarm in alarms)
        back = max((step for step in saved if step <= clean), default=None)
        self.note(
            f"Stopping at step {self._step} on an alarm; its checkpoint is {checkpoint}. "
            f"The last step before the trouble was {clean}"
            + ("." if back is None else f"; to go back, resume from {saved[back]}.")
        )

    def state_dict(self) -> dict[str, Any]:
        """Plain types, for a checkpoint; empty on all but the main rank."""
        return self.board.state_dict() if self.board else {}

    def close(self, status: str = "finished") -> None:
        for reward in self.rewards.values():
            reward.listener = None
        if self.board:
            with self._unnoticed():
                self.board.close(status)

    def _open(self, state: Mapping[str, Any] | None) -> None:
        if not self.ranks.main:
            return
        self.board = Dashboard(self.output_dir, **self._board_options)
        for name, reward in self.rewards.items():
            spared = self.trained or (reward.repeats.functions and not self._prove_functions)
            options = dict(self._options, readout=reward.readout)
            if spared:
                options["budget"] = 0
            self.board.watch(
                name, reward.repeats.signal, weight=self.weights[name], gate=reward.report, **options
            )
            reward.note = self.note
        if self.trained and not self.rewards:
            self.board.watch(self.trained, **self._options)
        with self._unnoticed():
            self.board.start(self._step, state or None)

    def _heard(self, name: str, graded: Graded) -> None:
        self._calls.append((self.evaluating, name, graded))

    def _deliver(self, step: int, evaluation: bool) -> None:
        self._step = step
        if self.trained:
            parts = [p for rank in self.ranks.gather(self._preferences.pop(evaluation, [])) for p in rank]
            if self.board and parts:
                lists = ("chosen", "rejected", "log_ratios", "samples")
                joined: Any = {key: [v for part in parts for v in getattr(part, key)] for key in lists}
                joined["log_ratios"] = joined["log_ratios"] or None
                self.board.pairs(step, self.trained, paired=parts[0].paired, evaluation=evaluation, **joined)
        waiting = {name: Graded.joined(parts) for name, parts in self._batches.pop(evaluation, {}).items()}
        while waiting and self.board:  # in a loop of one's own, rewards may have graded different rollouts
            items = next(iter(waiting.values())).items
            alike = {name: waiting.pop(name) for name in list(waiting) if _same(waiting[name].items, items)}
            with self._unnoticed():
                self.board.rollouts(step, evaluation=evaluation, **_as_rollouts(alike))

    @contextmanager
    def _unnoticed(self) -> Iterator[None]:
        with random_state_kept(torch.device(self.device or "cpu")):
            yield


def _same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return [(i.prompt, i.completion) for i in ours] == [(i.prompt, i.completion) for i in theirs]


def _as_rollouts(graded: Mapping[str, Graded]) -> dict[str, Any]:
    first = next(iter(graded.values()))
    columns: dict[str, Any] = {}
    extras = {}
    for name, column in graded.items():
        grades = column.grades
        keys = dict.fromkeys(key for grade in grades for key in grade.details)
        names = dict.fromkeys(key for item in column.items for key in item.columns)
        columns |= {key: [item.columns.get(key) for item in column.items] for key in names}
        extras[name] = {
            "prompts": [grade.prompt for grade in grades],
            "completions": [grade.completion for grade in grades],
            "details": {key: [grade.details.get(key, np.nan) for grade in grades] for key in keys},
            "totals": {
                "failed": sum(grade.failed for grade in grades),
                "truncated": sum(grade.cut or grade.status == "overlong" for grade in grades),
                "seconds": column.seconds,
            },
        }
    return {
        "prompts": [item.prompt for item in first.items],
        "completions": [item.completion for item in first.items],
        "rewards": {name: [grade.value for grade in column.grades] for name, column in graded.items()},
        "groups": first.groups,
        "columns": columns,
        "extras": extras,
    }
