"""What a saving costs on the accelerator in hand, so that it is used only where it pays.

Results come in coarse steps, so that noise in a timing rarely changes the path from one run to the next.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from reward_lens.core.signal import HEAD_INPUT
from reward_lens.core.tokens import Ints
from reward_lens.engine.execution import execute
from reward_lens.engine.rows import Plan, Row

if TYPE_CHECKING:
    from reward_lens.engine.engine import Engine

ROW_LENGTH = 128


def packing_cost(engine: "Engine", ids: Ints, flash: bool) -> float:
    """The time of a packed token, in sorted ones."""
    rows = _unshared(ids, 16)
    packed = _seconds(engine, rows, partial(engine.packed_plan, flash=flash))
    padded = _seconds(engine, rows, partial(engine.plan, batching="sorted"))
    return max(1.0, float(np.floor(4 * packed / padded) / 4))


def forward_cost(engine: "Engine", ids: Ints) -> int:
    """The time of a forward that holds next to nothing, in tokens of a full one."""
    rows, padded = (
        _unshared(ids, max(engine.token_budget // ROW_LENGTH, 1)),
        partial(engine.plan, batching="sorted"),
    )
    share = _seconds(engine, [Row(ids[:2], [1])], padded) / _seconds(engine, rows, padded)
    return int(2 ** np.ceil(np.log2(share * len(rows) * ROW_LENGTH)))


def _unshared(ids: Ints, count: int) -> list[Row]:
    """Rows that need no padding, and differ in their first token."""
    firsts = np.resize(np.arange(ids.max() + 1), count)
    return [Row(np.append(first, np.resize(ids, ROW_LENGTH - 1)), [ROW_LENGTH - 1]) for first in firsts]


def _seconds(engine: "Engine", rows: list[Row], plan: Callable[[list[Row]], Plan]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        execute(engine, plan(rows), rows, [HEAD_INPUT])[HEAD_INPUT].cpu()
        times.append(time.perf_counter() - began)
    return min(times)
