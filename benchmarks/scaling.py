"""Time and memory at the usual size and at ten times that: of a batch, an item and a run."""

from tempfile import TemporaryDirectory

from benchmarks import alternatives, workloads
from benchmarks.harness import heading, peak_megabytes, row, seconds
from benchmarks.workloads import Shape, tokenizer
from reward_lens.integrations.dashboard import Dashboard
from reward_lens.report import write_report
from reward_lens.signals import wrap_hf_model

STEP = Shape(512, 8, 32, 128)


def compare(name, job, usual, tenfold):
    (short, small), (long, large) = (seconds(peak_megabytes, job, size) for size in (usual, tenfold))
    row(name, f"{short:.3g} s", f"{long / short:.1f}x", f"{small:.0f} MB", f"{large:.0f} MB")


def monitor(folder, batches, steps):
    board = Dashboard(folder)
    board.watch("reward")
    board.start()
    for step in range(1, steps + 1):
        prompts, completions = zip(*batches[step % len(batches)], strict=True)
        rewards = {"reward": workloads.rng.normal(size=STEP.items)}
        board.rollouts(step, prompts=prompts, completions=completions, rewards=rewards)
        board.log(step)
    board.close()


def main():
    signal = wrap_hf_model(workloads.classifier(), tokenizer())
    signal.score(Shape(8, 8, 64, 64).fresh())
    heading("Ten times the size", "Job", "Time", "Time, tenfold", "Extra peak memory", "Memory, tenfold")
    compare("Scoring 64 items, 64/64", signal.score, *(Shape(n, 8, 64, 64).fresh() for n in (64, 640)))
    items = [Shape(1, 1, 700 * n, 100 * n).fresh() for n in (1, 10)]
    compare("Scoring an item of 800 tokens", signal.score, *items)
    compare(
        "The same by a plain forward", lambda item: alternatives.loop(signal.model, tokenizer(), item), *items
    )
    answers = [Shape(1, 1, 32, n).fresh() for n in (256, 2560)]
    compare("Closed prefixes of 256 tokens", lambda item: signal.score_prefixes(item, closed=True), *answers)
    batches = [STEP.fresh() for _ in range(50)]
    with TemporaryDirectory() as short, TemporaryDirectory() as long:
        monitor(f"{short}/warm-up", batches, 2)
        runs = [(f"{short}/run", batches, 100), (long, batches, 1000)]
        compare(f"Monitoring and recording 100 steps of {STEP}", lambda run: monitor(*run), *runs)
        compare("Rebuilding that run's page", write_report, *(folder for folder, _, _ in runs))
