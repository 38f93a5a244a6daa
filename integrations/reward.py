"""A signal as a reward function that is safe to train on."""

import logging
import math
import time
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, Self

from torch import nn

from reward_lens.conformance import CheckResult, ConformanceReport, run_gate
from reward_lens.core.errors import ConformanceError, GraderError, InputError
from reward_lens.core.items import Item, Side, View
from reward_lens.core.signal import Scores, find_readout
from reward_lens.core.text import printable
from reward_lens.data.rows import as_pairs
from reward_lens.integrations import calls
from reward_lens.integrations.calls import Arguments
from reward_lens.integrations.grades import Grade, Graded, grades_of, ungraded
from reward_lens.integrations.patience import Patience
from reward_lens.integrations.policy_text import PolicyText
from reward_lens.integrations.ranks import Ranks
from reward_lens.integrations.repeats import Repeats
from reward_lens.integrations.truncation import excess_tokens, grade_fitted
from reward_lens.signals.function import FunctionSignal

logger = logging.getLogger("reward_lens")


def _warn(sentence: str) -> None:
    if Ranks.world().main:
        logger.warning("reward_lens: %s", printable(sentence))


class SignalReward:
    """A TRL reward function: `reward(prompts=, completions=, **columns)` gives one float per completion.

    `signal` is any signal, or a reward function. It is gated before its first reward is used, with `pairs`,
    `golden`, `waive` and any other option of `run_gate`. A prompt that is too long is cut, alike for its
    group; an answer too long by itself gets its group's worst reward; a failed item gets its group's mean.
    `patience` batches of failures in a row raise `GraderError`. Set `across_ranks` in a loop of your own
    that splits groups between ranks, all of which then have to call it together.
    """

    def __init__(
        self,
        signal: Any,
        *,
        readout: str | None = None,
        name: str | None = None,
        pairs: View | None = None,
        golden: Any = None,
        waive: Sequence[str] = (),
        patience: int = 3,
        across_ranks: bool = False,
        **gate_options: Any,
    ) -> None:
        if isinstance(signal, nn.Module) or not (hasattr(signal, "readouts") or callable(signal)):
            raise InputError(
                f"Got a {type(signal).__name__}; pass a signal, as from wrap_hf_model(model, tokenizer) or "
                "load_signal(name), or a reward function."
            )
        if unknown := gate_options.keys() - {"items", "checks", "strict"}:
            raise InputError(f"SignalReward has no option {sorted(unknown)}; see help(SignalReward).")
        self.signal: Any = signal if hasattr(signal, "readouts") else FunctionSignal(signal)
        self.readout = find_readout(self.signal, readout).name
        self.name = self.__name__ = name or str(getattr(self.signal, "name", "reward"))
        self.external: bool = getattr(self.signal, "external", False)
        self.across_ranks = across_ranks
        gate_options.update(
            pairs=None if pairs is None else as_pairs(pairs), golden=golden, waive=waive or None
        )
        self.gate_options = {key: value for key, value in gate_options.items() if value is not None}
        self.report: ConformanceReport | None = None
        self.repeats = Repeats(self.signal)
        self.policy: PolicyText | None = None
        self.listener: Callable[[Graded, Ranks], None] | None = None
        """Set by a `Watcher`, which takes over the review. It gets each call and the ranks that shared it."""
        self.usual = 0.0
        """The last batch's mean, for a batch that has no score to go by."""
        self._patience = Patience(patience)
        self._said: set[str] = set()
        self._untried = False

    def __call__(self, prompts: Sequence[Side], completions: Sequence[Side], **columns: Any) -> list[Any]:
        """Floats; None only where a function says so of a whole group, for another reward to grade."""
        arguments = {"prompts": prompts, "completions": completions, **columns}
        trainer = calls.trainer_of(arguments)
        in_trl = self in getattr(trainer, "reward_funcs", ())
        ranks = Ranks.world() if in_trl or self.across_ranks else Ranks()
        if not (self.report and self.report.passed):
            ranks.together(partial(self.gate, trainer.accelerator.device if in_trl else None))
        if in_trl and self.policy is None:
            self.policy = calls.policy_of(trainer)
        graded, mine = self.grade_together(arguments, ranks)
        if in_trl:
            count = len(graded.items)
            weight = float(trainer.reward_weights[trainer.reward_funcs.index(self)])
            covered = range(count) if len(trainer.reward_funcs) > 1 else ()
            self.settle(graded, calls.groups_of(trainer, count), weight, covered)
        else:
            self.settle(graded, [repr(item.prompt) for item in graded.items])
        values = graded.neutral_values(self.usual)[mine]
        if self.listener:
            self.listener(graded, ranks)
        else:
            self.review(graded)
        return [None if math.isnan(value) else value for value in values]

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a checkpoint's hyperparameters or a spawned process, leaves the run behind."""
        return vars(self) | {"listener": None, "report": None, "repeats": Repeats(self.signal)}

    def configure(self, patience: int | None = None, **gate_options: Any) -> None:
        """Takes options given for a whole run. Its own win, and only a model is held to pairs or golden."""
        if patience is not None:
            self._patience = Patience(patience)
        unfit = ("pairs", "golden") if self.external else ()
        given = {key: value for key, value in gate_options.items() if value is not None and key not in unfit}
        if given.keys() - self.gate_options.keys():
            self.gate_options = given | self.gate_options
            self.report = None

    def gate(self, device: Any = None) -> ConformanceReport:
        """Raises `ConformanceError` unless the grader passes. One that nobody placed moves to `device`."""
        if device is not None and hasattr(self.signal, "place"):
            self.signal.place(device)
        if not (
            self.report and self.report.passed and self.report.fingerprint == self.signal.meta.fingerprint
        ):
            self.report = run_gate(self.signal, readout=self.readout, **self.gate_options)
            self._untried = self.external
            self.repeats.before_first_call()
        self.report.raise_if_failed()
        return self.report

    def grade(self, arguments: Arguments, ranks: Ranks, loop: Any = None) -> Graded:
        """This rank's grades. A grader's fault is returned, so that the ranks can stop together.

        An async function runs on `loop`, if there is one.
        """
        began = time.perf_counter()
        items = calls.items_of(arguments)
        graded = Graded(calls.with_plain_columns(items), [])
        try:
            if isinstance(self.signal, FunctionSignal):
                graded.grades = grades_of(items, self.repeats.real_call(arguments, loop))
            else:
                items = [self.as_read(item, graded.remarks) for item in items]
                excess = partial(excess_tokens, self.signal, self.readout)
                graded.grades = grade_fitted(items, self.score, excess, ranks)
        except GraderError as error:
            graded.grades = [ungraded(item, "failed", str(error)) for item in items]
            graded.error = error
        graded.seconds = time.perf_counter() - began
        return graded

    def finish_gate(self, graded: Graded, arguments: Arguments) -> Graded:
        """Ends the gate of a function or an endpoint, on its first real batch."""
        if not (self._untried and self.report and graded.items):
            return graded
        checks = [] if graded.error else self._check_again(calls.items_of(arguments), graded.grades)
        new = {check.name: check for check in checks or self._check_one_call(graded.grades)}
        merged = [check if check.passed else new.get(check.name, check) for check in self.report.checks]
        self.report = replace(self.report, checks=merged)
        self._untried = False
        error = graded.error if self.report.passed else ConformanceError(self.report)
        return replace(graded, report=self.report, error=error)

    def grade_together(self, arguments: Arguments, ranks: Ranks) -> tuple[Graded, slice]:
        """All ranks' grades, and which of them are this rank's."""
        parts = ranks.gather(self.finish_gate(self.grade(arguments, ranks), arguments))
        start = sum(len(part.items) for part in parts[: ranks.index])
        return Graded.joined(parts), slice(start, start + len(parts[ranks.index].items))

    def settle(
        self, graded: Graded, groups: Sequence[Hashable], weight: float = 1.0, covered: Container[int] = ()
    ) -> None:
        """Decides, group by group, on what has no score. `covered` are rows that another reward grades."""
        if scored := [grade.value for grade in graded.grades if grade.status == "scored"]:
            self.usual = fmean(scored)
        graded.groups = groups
        graded.rank_overlong_last(weight, self.usual)
        graded.excuse(covered)

    def review(self, graded: Graded, tell: Callable[[str], None] = _warn) -> None:
        """Tells what went wrong in a settled batch, once for each topic. Raises if the run should stop."""

        def say(text: str, topic: str = "") -> None:
            if (topic or text) not in self._said:
                self._said.add(topic or text)
                tell(f"The reward {self.name!r} {text}. This is said once.")

        if graded.error:
            raise graded.error
        for remark in sorted(graded.remarks):
            say(remark)
        for grade in graded.grades:
            if grade.failed:
                say(f"failed on an item, which gets no advantage: {grade.reason[:400]}", topic="failed")
            elif grade.status == "overlong":
                say("cannot read an answer this long, which gets its group's worst reward")
            elif grade.cut:
                say("cannot read a prompt this long, so it is cut alike for its whole group")
        self._patience.check(self.name, graded.grades)
        if self._patience.idle:
            say("has given nothing but None for several batches running, so it trains nothing")

    def as_read(self, item: Item, remarks: set[str]) -> Item:
        """The rollout as the policy wrote it. Where TRL would read it otherwise, `remarks` gets a word."""
        if self.policy is None or "completion_ids" not in item.columns:
            return item
        whole = self.policy.whole_answer(item.prompt, item.completion, item.columns["completion_ids"])
        if whole is item.completion:
            return item
        remarks.add("reads answers with the tags, such as <think>, that TRL's decoding leaves out")
        return replace(item, completion=whole)

    def score(self, items: Sequence[Item]) -> Scores:
        # The class is asked, because a wrapper that forwards attributes would hand over what it wraps.
        signal = self.signal.with_details() if hasattr(type(self.signal), "with_details") else self.signal
        scores: Scores = signal.score(items, self.readout).value
        return scores

    def _check_again(self, items: list[Item], grades: Sequence[Grade]) -> Sequence[CheckResult]:
        """The gate's checks on real items; none where the grader cannot be called again."""
        repeats = self.repeats
        repeats.after_first_call(items, [grade.value for grade in grades], self.readout)
        if not repeats.allowed:
            return []
        options = {k: v for k, v in self.gate_options.items() if k not in ("items", "pairs", "golden")}
        report = run_gate(repeats.signal, items=items, readout=self.readout, **options)
        if repeats.functions and all(grade.status == "scored" for grade in grades):
            # The function itself answered, so a failure to answer is its copy's.
            repeats.allowed = all(check.name != "scores_finite" for check in report.failures)
        return report.checks if repeats.allowed else []

    def _check_one_call(self, grades: Sequence[Grade]) -> Sequence[CheckResult]:
        finite = CheckResult("scores_finite", "pass", f"{len(grades)} items answered")
        if all(grade.status == "failed" for grade in grades):
            waived = "scores_finite" in self.gate_options.get("waive", ())
            finite = CheckResult("scores_finite", "waived" if waived else "fail", grades[0].reason)
        return [finite, CheckResult("batch_order", "skip", "this function cannot safely be called again")]

    # PPOTrainer takes its reward as a model, and asks these of it before `attach` can take over.
    def modules(self) -> tuple[()]:
        return ()

    def to(self, device: Any) -> Self:
        return self

    @property
    def base_model_prefix(self) -> str:
        raise InputError("PPOTrainer cannot call a SignalReward by itself; call attach(trainer) first.")
