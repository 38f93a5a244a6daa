"""Calls of our own to a user's function. They go to a copy, so that they leave no trace on its state."""

import asyncio
import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from reward_lens.conformance import random_state_kept
from reward_lens.core.errors import GraderError
from reward_lens.core.items import Item
from reward_lens.core.signal import Scores
from reward_lens.integrations.calls import Arguments, is_column
from reward_lens.integrations.snapshot import Snapshot, take_snapshot
from reward_lens.signals.composite import Composite
from reward_lens.signals.function import FunctionSignal


class Repeats:
    """The first real call decides whether copies of a signal's functions can stand in for them.

    They can if it changed nothing that they hold, or only what their rewards do not depend on, such as a log.
    `allowed` has the answer.
    """

    def __init__(self, signal: Any) -> None:
        self._signal, self.functions = signal, _functions_in(signal)
        self.allowed = not self.functions
        self._held: Snapshot | None = None
        self._outgrown = False
        self._shared: dict[str, Any] = {}  # what the last real call got beside its columns
        self._loop: Any = None

    def before_first_call(self) -> None:
        self._held = take_snapshot(self.functions) if self.functions else None

    def after_first_call(self, items: Sequence[Item], values: Sequence[float], readout: str) -> None:
        before = self._held
        if before is None or "environments" in items[0].columns:
            return
        self._held = after = take_snapshot(self.functions)
        self.allowed = after is not None
        if after and after.state != before.state:
            same = False
            with suppress(GraderError), random_state_kept(torch.device("cpu")):
                same = np.array_equal(self.signal.score(items, readout).value.values, values, equal_nan=True)
            self.allowed = same

    def real_call(self, arguments: Arguments, loop: Any) -> Scores:
        """The trainer's own call of a `FunctionSignal`. An async one runs on `loop`, if there is one."""
        self._loop = loop
        self._shared = {key: value for key, value in arguments.items() if not is_column(value, arguments)}
        self._shared |= dict.fromkeys(arguments.keys() & {"log_metric", "log_extra"}, lambda *_, **__: None)
        return self._call(self._signal, arguments)

    @property
    def signal(self) -> Any:
        """The signal for the gate and the monitor. It gives NaN rather than disturb a function."""
        careful = self._stand_in(self._signal)
        if careful is not self._signal:  # made anew each time, as an ensemble may set its scales later
            careful.score_items = lambda *given: self._stand_in(self._signal).score_items(*given)
        return careful

    def _stand_in(self, signal: Any) -> Any:
        if not _functions_in(signal):
            return signal
        careful = copy.copy(signal)
        if isinstance(signal, FunctionSignal):
            careful.call = partial(self._call_copy, signal)
        else:
            careful.members = [self._stand_in(member) for member in signal.members]
        return careful

    def _call_copy(self, signal: FunctionSignal, /, **columns: Any) -> Scores:
        if self.allowed and self._held:
            if not self._outgrown:  # once a log is too large to copy, the last copy serves
                now = take_snapshot(self.functions)
                self._outgrown = now is None
                self._held = now or self._held
            if copies := self._held.copies():
                twin = copy.copy(signal)
                twin.function = copies[self.functions.index(signal.function)]
                return self._call(twin, self._shared | columns)
        return Scores(np.full(len(columns["completions"]), np.nan))

    def _call(self, signal: FunctionSignal, arguments: Arguments) -> Scores:
        if self._loop is not None and signal.is_async:
            return asyncio.run_coroutine_threadsafe(signal.acall(**arguments), self._loop).result()
        return signal.call(**arguments)


def _functions_in(signal: Any) -> list[Any]:
    if isinstance(signal, FunctionSignal):
        return [signal.function]
    members = signal.members if isinstance(signal, Composite) else ()
    return [function for member in members for function in _functions_in(member)]
