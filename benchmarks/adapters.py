"""`score` on each kind of grader, against the usual code, the best plain code and the limit."""

import torch

from benchmarks import graders, scoring, workloads
from benchmarks.harness import OURS, Contender, cost, heading, ours, peak_megabytes, race, row, speedup
from benchmarks.workloads import Shape, text, tokenizer
from reward_lens import signals
from reward_lens.core import Item
from reward_lens.engine.cpu import fast_matmul

GROUPS = Shape(16, 8, 128, 128)
SHAPES = {
    "Hybrid reward model": [GROUPS, scoring.CHAT],
    "MiniLM encoder": [GROUPS, scoring.CHAT],
    "Judge, 500-token rubric": [Shape(64, 1, 24, 104), Shape(1, 1, 24, 104)],
}


def against_plain_code(name, grader, shape):
    signal = grader.signal
    contenders = {OURS: lambda items: signal.score(items).value.values}
    for rival, function in (grader.usual | grader.best).items():
        contenders[rival] = scoring.on_first(min(shape.items, 16), function)
    if grader.trunks:
        contenders["limit"] = limit(grader, shape)
    signal.score(shape.fresh()[:2])  # the first call probes the model
    times = race(contenders, shape.fresh)
    rivals = [
        "".join(f"{speedup(times, rival)} {rival}" for rival in kind) or "–"
        for kind in (grader.usual, grader.best)
    ]
    row(f"{name}: {shape}", ours(times), *rivals, cost(times, "limit"))


def limit(grader, shape):
    """As for a reward model, once for each trunk. An implicit reward also needs its answers' logits."""
    signal = grader.signal
    local = getattr(signal, "members", [getattr(signal, "signal", signal)])[0]
    trunk = scoring.limit(local, shape, lambda items: [local.tokenize(item).input_ids for item in items])

    @torch.inference_mode()
    def with_logits(items):
        trunk.run(items)
        head = signal.model.lm_head
        scored = sum(len(t.ids) - t.answer.start for t in map(signal.tokenize, items)) / trunk.scale(items)
        with fast_matmul(head.weight, scored):
            for states in torch.ones(round(scored), head.in_features).split(128):
                head(states)

    run = with_logits if isinstance(signal, signals.ImplicitRM) else trunk.run
    return Contender(run, lambda items: grader.trunks * trunk.scale(items))


def implicit_memory():
    grader = graders.implicit()
    [plain] = grader.usual.values()
    grader.signal.score(GROUPS.fresh()[:2])
    heading(f"Extra peak memory of an implicit reward: {GROUPS}", OURS, "Two padded forwards")
    row(*(f"{peak_megabytes(f, GROUPS.fresh()):.0f} MB" for f in (grader.signal.score, plain)))


def closed_prefixes():
    signal = signals.wrap_hf_model(workloads.classifier(), tokenizer())
    contenders = {
        OURS: lambda item: [signal.score_prefixes([item], closed=True).value.curves[0][-1]],
        "score": lambda item: signal.score([item]).value.values,
    }
    heading("Closed prefixes of a 128-token answer", "Prompt", OURS, "in scores")
    for prompt in (16, 128):
        times = race(contenders, lambda prompt=prompt: Item(text(prompt), text(128)), repeats=5)
        row(f"{prompt} tokens", ours(times), cost(times, "score"))


def main():
    heading(
        "Each kind of grader", "Grader", OURS, "vs the usual code", "vs the best plain code", "of the limit"
    )
    for name, build in graders.GRADERS.items():
        grader = build()
        for shape in SHAPES.get(name, [GROUPS]):
            against_plain_code(name, grader, shape)
    implicit_memory()
    closed_prefixes()
