"""A model as something that runs rows, each in the fastest way that is exact for it."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from reward_lens.core.errors import CheckpointError, InputError, RewardLensError
from reward_lens.core.signal import HEAD_INPUT, Site
from reward_lens.core.tokens import Ints
from reward_lens.engine.borrow import borrowed
from reward_lens.engine.cached import CachedPlan
from reward_lens.engine.cpu import keep_freed_memory
from reward_lens.engine.execution import LOGITS, Reduce, execute
from reward_lens.engine.layout import Layout, find_blocks, trace
from reward_lens.engine.limits import length_sensitive_above
from reward_lens.engine.packed import PackedPlan
from reward_lens.engine.padded import PaddedPlan
from reward_lens.engine.preamble import KeptPreamble, opens_all
from reward_lens.engine.private import attention_implementation, is_dispatched, uncompiled
from reward_lens.engine.probe import Batching, Findings, probe, tolerance
from reward_lens.engine.rows import NO_TOKENS, Edit, Plan, Row
from reward_lens.engine.tree import PrefixTree


class Engine:
    """`sample` is any well-formed input of a dozen or more tokens, for the probes.

    A `pooled` engine runs the whole model, whose own head gives `LOGITS`; any other runs the trunk.
    """

    def __init__(
        self, model: nn.Module, sample: Ints, *, pooled: bool = False, token_budget: int | None = None
    ) -> None:
        if token_budget is not None and token_budget < 1:
            raise InputError(f"token_budget is {token_budget}; pass a positive number of tokens.")
        inner: Any = uncompiled(model)
        inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner  # what PEFT wraps
        absent = [name for name, weight in inner.named_parameters() if weight.is_meta]
        if absent and not is_dispatched(inner):
            raise CheckpointError(
                f"{len(absent)} weights, such as {absent[0]}, were left on the meta device and hold no "
                "values. Load the model again, with load_signal or from_pretrained."
            )
        self.model: nn.Module = inner
        self.trunk: nn.Module = inner.base_model
        if self.trunk is inner and inner.can_generate():  # its base_model_prefix names no child
            self.trunk = next((part for part in inner.children() if hasattr(part, "base_model")), inner)
        self.config: Any = inner.config
        self.embeddings: nn.Embedding = inner.get_input_embeddings()
        self.blocks = find_blocks(self.trunk)
        self.n_layers = len(self.blocks)
        self.pooled = pooled
        self.output = LOGITS if pooled else HEAD_INPUT
        self.autocast: torch.dtype | None = None
        """Runs the trunk in mixed precision, as a trainer does. The head stays in fp32."""
        self._sample, self._token_budget = sample, token_budget
        self._findings: dict[tuple[torch.device, torch.dtype], Findings] = {}
        self._preamble = KeptPreamble()

    @property
    def device(self) -> torch.device:
        """Where inputs go. Offloaded weights live nowhere, and accelerate moves inputs to them."""
        device = self.embeddings.weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def dtype(self) -> torch.dtype:
        """The precision that the trunk computes in."""
        return self._mixed_precision or self.embeddings.weight.dtype

    @property
    def _mixed_precision(self) -> torch.dtype | None:
        return None if self.pooled else self.autocast  # it would reach a pooled model's head too

    @property
    def token_budget(self) -> int:
        """Tokens per forward: what a CPU's allocator reuses without page faults, and what fills a GPU."""
        return self._token_budget or (512 if self.on_cpu else 8192)

    @token_budget.setter
    def token_budget(self, tokens: int) -> None:
        self._token_budget = tokens

    @property
    def findings(self) -> Findings:
        """What the probe found, for the device and dtype that the model has now."""
        key = (self.device, self.dtype)
        if key not in self._findings:
            try:
                self._findings[key] = probe(self, self._sample)
            except (torch.OutOfMemoryError, RewardLensError):
                raise
            except Exception as error:
                raise CheckpointError(
                    f"The model's own forward fails on a short input: {error}. Load it again, in one dtype "
                    "that it supports."
                ) from error
        return self._findings[key]

    @cached_property
    def layout(self) -> Layout:
        runner = self.model if self.pooled else self.trunk
        ids = torch.as_tensor(self._sample[None], device=self.device).long()
        with self.borrowed():
            calls = trace(runner, lambda: runner(input_ids=ids))
        return Layout(self.trunk, calls, tolerance(self.dtype) / 4)

    def borrowed(self, *, grad: bool = False) -> ExitStack:
        """The state in which the model's own forward is the definition of a score."""
        with ExitStack() as stack:
            stack.enter_context(borrowed(self.model, grad=grad, autocast=self._mixed_precision))
            if getattr(self.config.get_text_config(), "attn_logit_softcapping", None):
                stack.enter_context(attention_implementation(self.config, "eager"))  # fused ones drop the cap
            return stack.pop_all()

    def run(
        self,
        rows: Sequence[Row],
        sites: Sequence[Site],
        *,
        edits: Sequence[Edit] = (),
        reduce: Reduce | None = None,
        preamble: Ints = NO_TOKENS,
    ) -> dict[Site, Tensor]:
        """Each site's fp32 activations at all the rows' reads, end to end: [reads, d].

        `reduce` shrinks each forward's share before it is kept, so memory need not grow with the reads.
        A `preamble` is likely to open every row of this call and of later ones.
        """
        largest = max(int(tokens.max()) for tokens in {id(r.tokens): r.tokens for r in rows}.values())
        if largest >= len(self.embeddings.weight):
            raise CheckpointError(
                f"The tokenizer gave id {largest}, but the model has {len(self.embeddings.weight)} "
                "embeddings. Load the tokenizer that was saved with this model."
            )
        if self.on_cpu:
            keep_freed_memory()
        run = partial(execute, self, rows=rows, sites=sites, edits=edits, reduce=reduce)
        found = run(self._best_plan(rows, edits, preamble), lean=self.findings.lean)
        if len(rows) > 1 and not all(states.isfinite().all() for states in found.values()):
            # Masking multiplies by zero, so one row's overflow reaches its neighbours. Alone, they recover.
            return run(self.plan(rows, "single"))
        return found

    def _best_plan(self, rows: Sequence[Row], edits: Sequence[Edit], preamble: Ints) -> Plan:
        findings, lengths = self.findings, [len(row) for row in rows]
        if max(lengths) > length_sensitive_above(self.config):
            return self.plan(rows, "single" if findings.batching == "single" else "sorted")
        if findings.batching != "packed":
            unedited = all(edit.row is None for edit in edits)
            if findings.cached and unedited:
                return self.cached_plan(rows, worth=2 * findings.forward_cost)
            return self.plan(rows, findings.batching)
        resumes = len(preamble) > findings.forward_cost and not edits and opens_all(preamble, rows)
        if not resumes and len(rows) == 1 and lengths[0] <= self.token_budget:
            return self.plan(rows, "sorted")
        packed = self.packed_plan(rows, edits, flash=findings.flash)
        if resumes:
            packed.resume(len(preamble), self._preamble.path(self, preamble))
        pays = (packed.size - packed.start) * findings.packing_cost <= sum(lengths)
        return packed if pays else self.plan(rows, "sorted")

    def plan(
        self, rows: Sequence[Row], batching: Batching, *, pad_id: int | None = None, carried: int = 0
    ) -> PaddedPlan:
        """`sorted` batches, or a `single` row to each forward."""
        if pad_id is None:
            pad_id = getattr(self.config.get_text_config(), "pad_token_id", None)
        if not (isinstance(pad_id, int) and 0 <= pad_id < len(self.embeddings.weight)):
            pad_id = 0
        alone_above = 0 if batching == "single" else length_sensitive_above(self.config)
        return PaddedPlan(rows, pad_id, alone_above, slack=64 if self.on_cpu else 1024, carried=carried)

    def packed_plan(
        self,
        rows: Sequence[Row],
        edits: Sequence[Edit] = (),
        *,
        flash: bool = False,
        block: int | None = None,
    ) -> PackedPlan:
        block = block or (32 if self.on_cpu else 256)
        return PackedPlan(PrefixTree(rows, edits), self.config, block=block, flash=flash)

    def cached_plan(self, rows: Sequence[Row], worth: int) -> CachedPlan:
        return CachedPlan(rows, partial(self.plan, batching="sorted"), worth)
