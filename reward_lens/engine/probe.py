"""Proves on the model in hand which ways of batching reproduce its forward on each row alone."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from reward_lens.core.signal import HEAD_INPUT
from reward_lens.core.tokens import Ints
from reward_lens.engine import timing
from reward_lens.engine.execution import execute
from reward_lens.engine.hooks import tap_output
from reward_lens.engine.rows import Plan, Row

if TYPE_CHECKING:
    from reward_lens.engine.engine import Engine

Batching = Literal["packed", "sorted", "single"]
logger = logging.getLogger("reward_lens")


@dataclass(frozen=True)
class Findings:
    """Each flag is a saving that proved exact on the model."""

    causal: bool
    batching: Batching
    cached: bool = False
    """Sorted batches can go on from a shared prompt's cache."""
    lean: bool = False
    """The last block's MLP can skip the tokens that are not read."""
    flash: bool = False
    """The variable-length kernel can do the tree's attention."""
    packing_cost: float = 1.0
    """The time of a packed token, in sorted ones."""
    forward_cost: int = 64
    """The time that a forward takes however short it is, in tokens. The default is a CPU's."""


def tolerance(dtype: torch.dtype) -> float:
    """The relative error that rounding alone explains."""
    reduced = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(1e-4, 8 * torch.finfo(torch.float16 if reduced else dtype).eps)


def probe(engine: "Engine", ids: Ints) -> Findings:
    """`ids` is a well-formed input of a dozen or more tokens; the probe's rows are made from it."""
    middle = len(ids) // 2
    swapped = np.concatenate([ids[:middle], ids[middle:-1][::-1], ids[-1:]])
    sequences = [ids, swapped, np.delete(ids, [2, 3, 4]), ids[: middle + 2]]
    if engine.pooled:
        sequences.pop()  # a model that pools for itself may need its closing token
    rows = [Row(tokens, np.arange(len(tokens))) for tokens in sequences]

    def run(plan: Plan, budget: int = 1 << 12) -> Tensor:
        return execute(engine, plan, rows, [engine.output], budget=budget)[engine.output]

    alone = run(engine.plan(rows, "single"))
    allowed = tolerance(engine.dtype) * (alone.norm(dim=-1) + engine.pooled)  # a logit may well be near 0

    def exact(plan: Plan, budget: int = 1 << 12) -> bool:
        return _holds(lambda: bool(((run(plan, budget) - alone).norm(dim=-1) <= allowed).all()))

    def packs(flash: bool) -> bool:
        """The tree is cut over several forwards, which proves the handing on of keys too."""
        return exact(engine.packed_plan(rows, flash=flash), budget=len(ids))

    def ignores_padding() -> bool:
        """Bit for bit, since a leak that is faint in a logit can be large in a longer input."""
        return torch.equal(*(run(engine.plan(rows, "sorted", pad_id=pad)) for pad in (None, int(ids[2]))))

    def is_lean() -> bool:
        one = [Row(ids, [middle])]
        state = execute(engine, engine.packed_plan(one), one, [HEAD_INPUT], lean=True)[HEAD_INPUT]
        return bool((state - alone[middle]).norm() <= allowed[middle])

    def sorts() -> bool:
        return exact(engine.plan(rows, "sorted"))

    if engine.pooled:
        return Findings(False, "sorted" if sorts() and _holds(ignores_padding) else "single")
    causal = _is_causal(engine, ids)
    if causal and packs(flash=False) and _holds(lambda: _is_sealed(engine, ids)):
        found = Findings(True, "packed", lean=_holds(is_lean), flash=not engine.on_cpu and packs(flash=True))
    elif not sorts():
        return Findings(causal, "single")
    else:
        resumes = causal and exact(engine.cached_plan(rows, worth=0))
        found = Findings(causal, "sorted", cached=resumes and _holds(lambda: _reads_its_cache(engine, ids)))
    if engine.on_cpu or not (found.cached or (found.batching == "packed" and sorts())):
        return found
    cost = timing.packing_cost(engine, ids, found.flash) if found.batching == "packed" else 1.0
    return replace(found, packing_cost=cost, forward_cost=timing.forward_cost(engine, ids))


def _holds(experiment: Callable[[], bool]) -> bool:
    try:
        return experiment()
    except Exception:  # any model code may balk at a way of batching; the next way is then tried
        logger.debug("A batching probe raised", exc_info=True)
        return False


def _is_causal(engine: "Engine", ids: Ints) -> bool:
    """Two rows that differ only late must agree early."""
    shared = len(ids) // 2
    changed = np.append(ids[:shared], np.full(len(ids) - shared, ids[1]))
    early = [Row(tokens, np.arange(shared)) for tokens in (ids, changed)]
    states = execute(engine, engine.plan(early, "single"), early, [HEAD_INPUT])[HEAD_INPUT]
    first, second = states.nan_to_num().chunk(2)
    # Routing to experts changes rounding, which only a model that calls itself causal is forgiven.
    flags = [m.is_causal for m in engine.trunk.modules() if hasattr(m, "is_causal")]
    declared = bool(flags) and all(flags) and getattr(engine.config, "is_causal", True)
    return bool((first - second).norm() <= (tolerance(engine.dtype) if declared else 1e-6) * first.norm())


def _is_sealed(engine: "Engine", ids: Ints) -> bool:
    """A NaN in one branch must not reach the next: a convolution or a recurrence would carry it over.

    This sees mixing outside attention however weak it is, which a comparison in bf16 cannot.
    """
    first, second = np.unique(ids)[:2]
    rows = [Row(np.array([ids[0], branch]), [1]) for branch in (first, second)]
    plan = engine.packed_plan(rows, block=1)  # alone in its block, a query never touches a masked key

    def poison(embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(0, torch.tensor([1], device=embeddings.device), torch.nan)

    with tap_output(engine.embeddings, poison):
        return bool(execute(engine, plan, rows, [HEAD_INPUT], budget=3)[HEAD_INPUT][1].isfinite().all())


def _reads_its_cache(engine: "Engine", ids: Ints) -> bool:
    """A NaN in any kind of cached state must reach the tokens that follow.

    Some layers start afresh when given several tokens at once, which a comparison in bf16 may not see.
    """
    rows = [Row(ids, [len(ids) - 1]), Row(np.append(ids[:4], ids[:4]), ())]

    def reaches(kind: str) -> bool:
        plan = engine.cached_plan(rows, worth=0)
        whole, plan.size = plan.size, plan.batch(0, 1).stop
        execute(engine, plan, rows, [])
        states = [state for layer in plan.cache.layers for state in _tensors(getattr(layer, kind, None))]
        for state in states:
            state.fill_(torch.nan)
        plan.start, plan.size = plan.size, whole
        return not states or bool(execute(engine, plan, rows, [HEAD_INPUT])[HEAD_INPUT].isnan().any())

    return all(map(reaches, ("values", "conv_states", "recurrent_states")))


def _tensors(held: Tensor | dict[int, Tensor | None] | None) -> list[Tensor]:
    return [state for state in (held.values() if isinstance(held, dict) else [held]) if state is not None]
