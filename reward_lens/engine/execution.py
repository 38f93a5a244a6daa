"""Runs a plan forward by forward, within the token budget, and keeps what is read."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from reward_lens.core.signal import HEAD_INPUT, Site
from reward_lens.core.tokens import Ints
from reward_lens.engine.borrow import call_in_fp32
from reward_lens.engine.cpu import fast_matmul
from reward_lens.engine.hooks import Tap, only_at
from reward_lens.engine.layout import count_weights
from reward_lens.engine.rows import Batch, Edit, Plan, Row

if TYPE_CHECKING:
    from reward_lens.engine.engine import Engine

LOGITS = Site(-2, "head_input")
"""Not a place in the model: a pooled model's own output, repeated at each position that is read."""

Reduce = Callable[[Tensor, Ints], Tensor]
"""Maps one forward's [n, d] activations, and their numbers among all the reads, to [n, ...]."""


def execute(
    engine: "Engine",
    plan: Plan,
    rows: Sequence[Row],
    sites: Sequence[Site],
    *,
    edits: Sequence[Edit] = (),
    reduce: Reduce | None = None,
    grad: bool = False,
    lean: bool = False,
    budget: int | None = None,
) -> dict[Site, Tensor]:
    """`Engine.run` on a plan that the caller has chosen, and with gradients if `grad`.

    If `lean`, the last block's MLP computes only the tokens that are read.
    """
    owners = np.repeat(np.arange(len(rows)), [len(row.reads) for row in rows])
    reads = plan.nodes(owners, np.concatenate([np.asarray(row.reads, np.int64) for row in rows]))
    order = np.argsort(reads, kind="stable")
    reads = reads[order]
    edited = [
        None if e.row is None else plan.nodes(np.full(len(e.positions), e.row), np.asarray(e.positions, int))
        for e in edits
    ]
    shares: dict[Site, list[Tensor]] = {site: [] for site in sites}
    start, limit = plan.start, budget or engine.token_budget
    while start < plan.size:
        batch = plan.batch(start, limit)
        here = slice(*np.searchsorted(reads, [start, batch.stop]))
        taps = list(_edit_taps(edits, edited, start, batch))
        try:
            found = _forward(engine, batch, taps, sites, batch.slots[reads[here] - start], grad, lean)
            if reduce is not None:
                with _reducing(engine, here.stop - here.start, grad):
                    found = {site: reduce(states, order[here]) for site, states in found.items()}
        except (torch.OutOfMemoryError, MemoryError):
            limit = math.ceil(batch.inputs["input_ids"].size / 2)
            if plan.batch(start, limit).stop == batch.stop:
                raise
            continue
        for site, states in found.items():
            shares[site].append(states)
        start = batch.stop
    if budget is None and limit < engine.token_budget:
        engine.token_budget = limit
    back = torch.as_tensor(np.argsort(order))
    return {site: torch.cat(parts)[back] for site, parts in shares.items()}


@contextmanager
def _reducing(engine: "Engine", reads: int, grad: bool) -> Iterator[None]:
    with (
        torch.set_grad_enabled(grad),
        torch.autocast(engine.device.type, enabled=False),
        fast_matmul(engine.embeddings.weight, reads),
    ):
        yield


def _forward(
    engine: "Engine",
    batch: Batch,
    taps: list[tuple[Site, Tap]],
    sites: Sequence[Site],
    slots: Ints,
    grad: bool,
    lean: bool,
) -> dict[Site, Tensor]:
    inputs = {key: torch.as_tensor(a, device=engine.device).long() for key, a in batch.inputs.items()}
    wanted = torch.as_tensor(slots, device=engine.device)
    found: dict[Site, Tensor] = {}

    def keep(site: Site, states: Tensor) -> Tensor:
        found[site] = states[wanted.to(states.device)].float()
        return states

    # Edits come first, so that a capture sees what the model goes on with.
    taps = taps + [(site, partial(keep, site)) for site in sites if site != engine.output]
    layout = engine.layout if taps or engine.pooled else None
    with ExitStack() as stack:
        stack.enter_context(engine.borrowed(grad=grad))
        if layout:
            stack.enter_context(layout.tapped(taps))
        elif lean:
            mlp = max(engine.blocks[-1].children(), key=count_weights)
            # With no token at all, a mixture of experts would fail.
            stack.enter_context(only_at(mlp, wanted if len(slots) else wanted.new_zeros(1)))
        with fast_matmul(engine.embeddings.weight, inputs["input_ids"].numel()):
            if layout and engine.pooled:
                logits = call_in_fp32(engine.model, layout.head_parts, **inputs)[0]
                found[LOGITS] = logits[wanted.to(logits.device) // inputs["input_ids"].shape[1]].float()
            else:
                keep(HEAD_INPUT, batch.forward(engine.trunk, inputs)[0].flatten(0, 1))
    return {site: found[site] for site in sites}


def _edit_taps(
    edits: Sequence[Edit], edited: Sequence[Ints | None], start: int, batch: Batch
) -> Iterator[tuple[Site, Tap]]:
    for edit, nodes in zip(edits, edited, strict=True):
        if nodes is None:
            yield edit.site, partial(_edit_all, edit)
        elif len(which := np.flatnonzero((nodes >= start) & (nodes < batch.stop))):
            yield edit.site, partial(_edit_some, edit, which, batch.slots[nodes[which] - start])


def _edit_all(edit: Edit, states: Tensor) -> Tensor:
    return edit.apply(states.float(), None).to(states.dtype)


def _edit_some(edit: Edit, which: Ints, slots: Ints, states: Tensor) -> Tensor:
    index = torch.as_tensor(slots, device=states.device)
    return states.index_copy(0, index, edit.apply(states[index].float(), which).to(states.dtype))
