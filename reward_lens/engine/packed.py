"""Runs a prefix tree through a transformers model, by way of its attention interface.

A forward takes a run of the tree's nodes. The keys and values of the one path that is still open
pass to the next forward, so no token is computed twice however small the token budget is.
"""

import math
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from reward_lens.core.tokens import Ints
from reward_lens.engine.attention import Blocks, Chains, Frame, Rule, Scoring
from reward_lens.engine.private import attention_implementation, without_function_modes
from reward_lens.engine.rows import Batch
from reward_lens.engine.tree import PrefixTree

IMPLEMENTATION = "reward_lens_tree"

Path = list[tuple[list[Tensor], list[Tensor]]]
"""Each layer's keys and values along one path from the root, in pieces that later paths share."""

_running: ContextVar["_Forward"] = ContextVar("tree_forward")


class NotPackable(Exception):
    """The model's attention does something that the tree does not reproduce."""


class PackedPlan:
    """`flash` allows the variable-length kernel; `block` is the size of the masked kernel's blocks."""

    def __init__(self, tree: PrefixTree, config: Any, *, block: int, flash: bool) -> None:
        self.tree, self.size, self.block, self.flash = tree, tree.size, block, flash
        self._config = config
        self.resume(0, [])

    def resume(self, start: int, path: Path) -> None:
        """Leaves out the nodes before `start`, whose keys and values are known."""
        self.start, self.path_to = start, {start: path}

    def nodes(self, rows: Ints, positions: Ints) -> Ints:
        return self.tree.ancestors(self.tree.leaves[rows], positions)

    def batch(self, start: int, budget: int) -> Batch:
        remaining = self.size - start
        count = math.ceil(remaining / math.ceil(remaining / budget))  # no small last forward
        # In whole blocks, since a matrix of an odd number of rows can take a quarter longer.
        stop = start + min(count + -count % self.block, budget, remaining)
        inputs = {
            "input_ids": self.tree.tokens[None, start:stop],
            "position_ids": self.tree.positions[None, start:stop],
            # Without a mask, transformers would take each jump in position for a new sequence.
            "attention_mask": np.ones((1, stop - start), np.int64),
        }
        return Batch(stop, inputs, np.arange(stop - start), partial(self._forward, start, stop))

    def _forward(self, start: int, stop: int, trunk: nn.Module, inputs: dict[str, Tensor]) -> Any:
        AttentionInterface.register(IMPLEMENTATION, _attend)
        AttentionMaskInterface.register(IMPLEMENTATION, lambda mask_function, **_: Rule(mask_function))
        forward = _Forward(self, Frame(self.tree, start, stop), self.path_to[start])
        token = _running.set(forward)
        try:
            with attention_implementation(self._config, IMPLEMENTATION):
                output = trunk(**inputs, use_cache=False)
        finally:
            _running.reset(token)
        if not forward.layer:
            raise NotPackable("the model does not use the attention interface")
        # The path to `start` stays, in case this forward is run again in halves.
        self.path_to = {start: forward.path, stop: forward.next_path}
        return output


class _Forward:
    """One forward's attention: it adds the inherited keys, keeps the next path, and picks a kernel."""

    def __init__(self, plan: PackedPlan, frame: Frame, path: Path) -> None:
        self.plan, self.frame, self.path = plan, frame, path
        self.next_path: Path = []
        self.layer = 0
        still_open = frame.ends > frame.nodes[-1] + 1
        self._kept = int(still_open[: frame.inherited].sum())
        self._added = torch.as_tensor(np.flatnonzero(still_open[frame.inherited :]))
        self._kernels: dict[Any, Blocks | Chains] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule, scoring: Scoring) -> Tensor:
        keys, values = self.path[self.layer] if self.frame.inherited else ([], [])
        self.next_path.append((self._handed_on(keys, key), self._handed_on(values, value)))
        self.layer += 1
        if self.frame.inherited:
            key, value = torch.cat([*keys, key]), torch.cat([*values, value])
        kind = (rule, scoring.plain, query.device, query.dtype)
        if kind not in self._kernels:
            chains = Chains(self.frame, query.device) if self.plan.flash and scoring.plain else None
            suited = chains is not None and chains.suits(rule)
            self._kernels[kind] = (
                chains if chains and suited else Blocks(self.frame, rule, query, self.plan.block)
            )
        return self._kernels[kind](query, key, value, scoring)

    def _handed_on(self, pieces: list[Tensor], own: Tensor) -> list[Tensor]:
        """The start of the inherited path that is still open, and then this forward's open nodes."""
        path, wanted = [], self._kept
        for piece in pieces:
            if wanted > 0:
                path.append(piece if len(piece) <= wanted else piece[:wanted].clone())
            wanted -= len(piece)
        self._added = self._added.to(own.device)
        return [*path, own.index_select(0, self._added)] if len(self._added) else path


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, v in others.items() if isinstance(v, Tensor) and name != "position_ids"]
    if unknown or len(query) != 1 or not isinstance(attention_mask, Rule):
        raise NotPackable(f"attention takes {unknown or 'a mask of its own'}")
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, s_aux)
    with without_function_modes():
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        return _running.get()(query, key, value, attention_mask, scoring)[None], None
