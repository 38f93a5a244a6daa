"""One run's rewards, gated and watched over all ranks. The callbacks translate trainers' events for it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from typing import Any, Self

import torch

from reward_lens.conformance import random_state_kept
from reward_lens.core.errors import InputError
from reward_lens.core.items import View
from reward_lens.integrations.calls import columns_of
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

    chosen: list[float]
    rejected: list[float]
    log_ratios: list[float] = field(default_factory=list)
    samples: list[tuple[Sample, Sample]] = field(default_factory=list)
    paired: bool = True


class Watcher:
    """For a loop of your own: `with Watcher([reward], "out") as watcher`, then `watcher.step(n)`.

    `instruments` run on `pairs` every `every` steps. `prove_functions=False` keeps the monitor from calling
    a function on edited rollouts. Other options are `Monitor`'s. For the callbacks: `trained` names a
    grader that the run itself trains, which is read through `take_preferences`.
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
        new_board: Callable[..., Dashboard] = Dashboard,
        **monitor_options: Any,
    ) -> None:
        if unknown := monitor_options.keys() - MONITOR_OPTIONS:
            raise InputError(f"Unknown options {sorted(unknown)}; see the table in docs/training.md.")
        if not all(isinstance(reward, SignalReward) for reward in rewards) or not (rewards or trained):
            raise InputError("Pass one or more SignalRewards; wrap a signal or a function in SignalReward.")
        Monitor(**monitor_options)  # refuses a bad option now, and on every rank
        self.rewards = _by_name(rewards)
        self.output_dir, self.device, self.trained = output_dir, device, trained
        self.ranks = Ranks()
        self.board: Dashboard | None = None
        """On the main rank, once started."""
        self.started = self.evaluating = False
        self.alarms: list[Alarm] = []
        self._weights = dict(zip(self.rewards, weights or [1.0] * len(rewards), strict=True))
        weightless = [name for name, weight in self._weights.items() if not weight]
        self._options: dict[str, Any] = {"held_out": weightless, **monitor_options}
        self._inspection = Inspection(self.rewards, instruments, pairs, every, held_out=bool(trained))
        self._new_board, self._prove_functions = new_board, prove_functions
        self._step = 0
        # What waits for the end of the step, each with whether it is evaluation's.
        self._calls: list[tuple[bool, str, Graded]] = []
        self._batches: dict[tuple[bool, str], list[Graded]] = defaultdict(list)
        self._preferences: dict[bool, list[Preferences]] = defaultdict(list)

    def __enter__(self) -> Self:
        if not self.started:
            self.start()
        self.listen()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close(status_after(error))

    def start(self, step: int = 0, state: Mapping[str, Any] | None = None) -> None:
        """Gates every reward and opens the record. On resume, pass the checkpoint's step and `state_dict`."""
        self.close("interrupted")
        self.ranks, self._step = Ranks.world(), step
        self.started, self.alarms = False, []
        for waiting in (self._calls, self._batches, self._preferences):
            waiting.clear()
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
            reward.listener = partial(self._hear, name)

    def step(self, step: int) -> dict[str, float]:
        """Takes the calls since the last step, and returns their metrics. New alarms join `alarms`."""
        self.collect()
        if not self.evaluating:
            self.end_step(step)
        return self.log(step, evaluation=self.evaluating)

    def collect(self) -> None:
        """Takes the calls that were heard on all ranks, as one batch for each reward."""
        heard: dict[tuple[bool, str], list[Graded]] = defaultdict(list)
        for calls in self.ranks.gather(self._calls):
            for evaluation, name, graded in calls:
                heard[evaluation, name].append(graded)
        self._calls = []
        for (evaluation, name), parts in heard.items():
            graded = Graded.joined(parts)
            if len(self.rewards) > 1:
                graded.excuse(range(len(graded.grades)))
            self.take(name, graded, evaluation)

    def take(self, name: str, graded: Graded, evaluation: bool) -> None:
        """One reward's settled grades of a batch, from all ranks. Raises, on all, if the run must stop."""
        if self.board:
            self._batches[evaluation, name].append(graded)
            if graded.report:
                self.board.gated(name, graded.report)
        self.rewards[name].review(graded, self.note)

    def take_preferences(self, preferences: Preferences, evaluation: bool) -> None:
        """This rank's share of a batch."""
        self._preferences[evaluation].append(preferences)

    def end_step(self, step: int) -> list[Alarm]:
        """Monitors the step's batches as one. Every rank gets the new alarms."""
        with self._unnoticed():
            self._deliver(step, evaluation=False)
            if self.board:
                self._inspection.run(step, self.board)
        fresh = self.ranks.gather(self.board.alarms[len(self.alarms) :] if self.board else [])[0]
        self.alarms += fresh
        return fresh

    def log(self, step: int, *, evaluation: bool = False) -> dict[str, float]:
        """The metrics since the last log, the same on every rank."""
        with self._unnoticed():
            self._deliver(step, evaluation)
            metrics = self.board.log(step, evaluation=evaluation) if self.board else {}
        return self.ranks.gather(metrics)[0]

    def discard_evaluation(self) -> None:
        self._pop_batches(evaluation=True)
        self._preferences.pop(True, None)

    def guard(self, work: str) -> AbstractContextManager[None]:
        """A fault in the block ends no run. The main rank reports its first."""
        return self.board.guard(work) if self.board else suppress(Exception)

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
        self.board = self._new_board(self.output_dir)
        for name, reward in self.rewards.items():
            options = dict(self._options, readout=reward.readout)
            if self.trained or (reward.repeats.functions and not self._prove_functions):
                options["budget"] = 0
            self.board.watch(
                name, reward.repeats.signal, weight=self._weights[name], gate=reward.report, **options
            )
        if self.trained and not self.rewards:
            self.board.watch(self.trained, **self._options)
        with self._unnoticed():
            self.board.start(self._step, state)

    def _hear(self, name: str, graded: Graded, sharing: Ranks) -> None:
        if graded.error and sharing == self.ranks:  # no rank is left to tell, so it raises at once
            self.take(name, graded, self.evaluating)
        if sharing.main:
            self._calls.append((self.evaluating, name, graded))

    def _pop_batches(self, evaluation: bool) -> dict[str, Graded]:
        waiting = [name for name in self.rewards if (evaluation, name) in self._batches]
        return {name: Graded.joined(self._batches.pop((evaluation, name))) for name in waiting}

    def _deliver(self, step: int, evaluation: bool) -> None:
        self._step = step
        if self.trained:
            by_rank = self.ranks.gather(self._preferences.pop(evaluation, []))
            parts = [part for rank in by_rank for part in rank]
            if self.board and parts:
                self.board.pairs(step, self.trained, evaluation=evaluation, **_as_pairs(parts))
        waiting = self._pop_batches(evaluation)
        while self.board and waiting:  # in a loop of one's own, rewards may have graded different rollouts
            rollouts = _texts(next(iter(waiting.values())))
            alike = {name: waiting.pop(name) for name in list(waiting) if _texts(waiting[name]) == rollouts}
            self.board.rollouts(step, evaluation=evaluation, **rollouts, **_as_rewards(alike))

    def _unnoticed(self) -> AbstractContextManager[None]:
        return random_state_kept(torch.device(self.device or "cpu"))


def status_after(error: BaseException | None) -> str:
    """How a run ended, for `close`."""
    if error is None:
        return "finished"
    return "failed" if isinstance(error, Exception) else "interrupted"


def _by_name(rewards: Sequence[SignalReward]) -> dict[str, SignalReward]:
    """A second reward called `x` becomes `x_2`."""
    named: dict[str, SignalReward] = {}
    for reward in rewards:
        name, number = reward.name, 1
        while name in named:
            number += 1
            name = f"{reward.name}_{number}"
        named[name] = reward
    return named


def _texts(graded: Graded) -> dict[str, Any]:
    return {"prompts": [i.prompt for i in graded.items], "completions": [i.completion for i in graded.items]}


def _as_rewards(batch: Mapping[str, Graded]) -> dict[str, Any]:
    """The other keywords of `Dashboard.rollouts`, from several rewards' grades of the same rollouts."""
    rewards, columns, extras = {}, {}, {}
    for name, graded in batch.items():
        grades = graded.grades
        rewards[name] = [grade.value for grade in grades]
        columns.update(columns_of([item.columns for item in graded.items]))
        extras[name] = {
            "prompts": [grade.prompt for grade in grades],
            "completions": [grade.completion for grade in grades],
            "details": columns_of([grade.details for grade in grades]),
            "totals": {
                "failed": sum(grade.failed for grade in grades),
                "truncated": sum(grade.cut or grade.status == "overlong" for grade in grades),
                "seconds": graded.seconds,
            },
        }
    groups = next(iter(batch.values())).groups
    return {"rewards": rewards, "groups": groups, "columns": columns, "extras": extras}


def _as_pairs(parts: Sequence[Preferences]) -> dict[str, Any]:
    return {
        "chosen": [value for part in parts for value in part.chosen],
        "rejected": [value for part in parts for value in part.rejected],
        "log_ratios": [value for part in parts for value in part.log_ratios] or None,
        "samples": [pair for part in parts for pair in part.samples],
        "paired": parts[0].paired,
    }
