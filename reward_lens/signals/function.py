"""Any TRL-style reward function, sync or async, as a signal."""

import asyncio
import inspect
import math
import os
import reprlib
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from reward_lens.core.errors import GraderError, InputError
from reward_lens.core.items import Item
from reward_lens.core.signal import Capability, Readout, Scores, SignalMeta
from reward_lens.signals.base import Signal, make_fingerprint

T = TypeVar("T")
NO_REWARD = "the function returned None"


class _Failed(str):
    """Why a call gave no rewards."""


class FunctionSignal(Signal):
    """Calls `function(prompts=, completions=, **columns)` once per batch, with one list per column.

    None, NaN and infinity are failed grades. A batch that raises, or takes over `timeout` seconds, is
    tried again item by item, so that only the items at fault fail.

    >>> exact = FunctionSignal(lambda completions, truth: [c == t for c, t in zip(completions, truth)])
    >>> exact.score([Item("2+2?", "4", columns={"truth": "4"})]).value.values
    array([1.])
    """

    caps = Capability.SCORES | Capability.PREFIX_SCORES
    external = True

    def __init__(
        self, function: Callable[..., Any], *, name: str | None = None, timeout: float | None = None
    ) -> None:
        if not callable(function):
            raise InputError(f"Got a {type(function).__name__}; pass a function of (prompts, completions).")
        if timeout is not None and not 0 < timeout < math.inf:
            raise InputError(f"timeout is {timeout}; pass a positive number of seconds, or None.")
        inner = function.func if isinstance(function, partial) else function
        self.function, self.timeout = function, timeout
        self.name: str = name or getattr(inner, "__name__", None) or type(inner).__name__
        self.is_async = any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))
        self._fingerprint = make_fingerprint(_describe(function))
        self._signature = inspect.signature(function)

    @property
    def meta(self) -> SignalMeta:
        return SignalMeta(self._fingerprint, "FunctionAdapter", {"function": self.name})

    def readouts(self) -> list[Readout]:
        return [Readout("reward", "scalar")]

    def score_items(self, items: Sequence[Item], readout: Readout) -> Scores:
        names = dict.fromkeys(name for item in items for name in item.columns)
        columns = {name: [item.columns.get(name) for item in items] for name in names}
        sides = {"prompts": [i.prompt for i in items], "completions": [i.completion for i in items]}
        return self.call(**columns | sides)

    def call(self, /, **arguments: Any) -> Scores:
        """Scores from the keywords that a trainer passes, which reach the function untouched."""
        if self.is_async:
            return _run_async(self.acall(**arguments))
        result, count = self._attempt(arguments), len(arguments["completions"])
        if isinstance(result, _Failed) and count > 1:
            return self._scores([self._attempt(row) for row in _rows(arguments)], 1)
        return self._scores([result], count)

    async def acall(self, /, **arguments: Any) -> Scores:
        """`call` for an async function, on the caller's own event loop."""
        result, count = await self._awaited(self._bound(arguments)), len(arguments["completions"])
        if isinstance(result, _Failed) and count > 1:
            retries = [self._awaited(self._bound(row)) for row in _rows(arguments)]
            return self._scores(await asyncio.gather(*retries), 1)
        return self._scores([result], count)

    def _bound(self, offered: dict[str, Any]) -> Callable[[], Any]:
        parameters = self._signature.parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        arguments = {name: value for name, value in offered.items() if takes_all or name in parameters}
        try:
            self._signature.bind(**arguments)
        except TypeError as error:
            raise GraderError(
                f"{self.name} cannot be called with {sorted(offered)}: {error}. Give the items that column, "
                "as in Item(prompt, completion, columns={...})."
            ) from None
        return partial(self.function, **arguments)

    def _attempt(self, arguments: dict[str, Any]) -> Any:
        bound, results = self._bound(arguments), []

        def attempt() -> None:
            try:
                results.append(bound())
            except (Exception, SystemExit) as error:  # a verifier may run code that calls exit()
                results.append(self._failure(error))

        if self.timeout is None:
            attempt()  # in the caller's thread, since verifiers set alarms, which only the main one can
        else:
            (thread := threading.Thread(target=attempt, daemon=True)).start()
            thread.join(self.timeout)
        result = results[0] if results else self._failure(None)
        return _run_async(self._awaited(lambda: result)) if inspect.isawaitable(result) else result

    async def _awaited(self, bound: Callable[[], Any]) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                return await bound()
        except (Exception, SystemExit) as error:
            return self._failure(None if limit.expired() else error)

    def _failure(self, error: BaseException | None) -> _Failed:
        if error is None:
            return _Failed(f"{self.name} timed out after {self.timeout} s")
        return _Failed(f"{self.name} raised {type(error).__name__}: {error}")

    def _scores(self, results: Sequence[Any], count: int) -> Scores:
        """From what each call of `count` completions returned."""
        grades: list[float | str] = []
        for result in results:
            if isinstance(result, _Failed):
                grades += [result] * count
                continue
            rewards = result.tolist() if hasattr(result, "tolist") else result
            if not isinstance(rewards, list | tuple) or len(rewards) != count:
                size = f" of length {len(rewards)}" if isinstance(rewards, list | tuple) else ""
                raise GraderError(
                    f"{self.name} returned a {type(result).__name__}{size} for {count} completions; it must "
                    "return a list with one number, or None, for each."
                )
            grades += [self._grade(reward) for reward in rewards]
        failures = {index: str(grade) for index, grade in enumerate(grades) if isinstance(grade, str)}
        return Scores(np.array([math.nan if isinstance(g, str) else g for g in grades]), failures)

    def _grade(self, reward: Any) -> float | str:
        """The reward, or why there is none."""
        if reward is None:
            return NO_REWARD
        if not isinstance(reward, str | bytes):
            with suppress(TypeError, ValueError, RuntimeError, OverflowError):
                return float(reward) if math.isfinite(reward) else f"{self.name} returned {float(reward)}"
        raise GraderError(f"{self.name} gave {reprlib.repr(reward)} as a reward; return a number or None.")


def _run_async(work: Coroutine[Any, Any, T]) -> T:
    """Runs on one lasting event loop, so clients keep their connections and callers may have a loop too."""
    return asyncio.run_coroutine_threadsafe(work, _event_loop(os.getpid())).result()


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="reward_lens-async", daemon=True).start()
    return loop


def _rows(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """One call's keywords as those of one call per completion."""
    count = len(arguments["completions"])
    columns = {k: v for k, v in arguments.items() if isinstance(v, list | tuple) and len(v) == count}
    return [arguments | {k: v[row : row + 1] for k, v in columns.items()} for row in range(count)]


def _describe(function: Any) -> list[Any]:
    """The function's name and source, and the plain numbers and strings that configure it."""
    if isinstance(function, partial):
        described, settings = _describe(function.func), [*function.args, *function.keywords.values()]
    else:
        code = function if inspect.isroutine(function) else type(function)
        owner = getattr(function, "__self__", function)
        described, settings = [code.__qualname__], list(getattr(owner, "__dict__", {}).values())
        with suppress(OSError, TypeError, ValueError):  # there is no source in a REPL
            settings += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
            described.append(inspect.getsource(code))
    return [*described, *(value for value in settings if isinstance(value, str | int | float))]
