"""What the ways in add to a plain `score`: SignalReward, the command line, the gate, and starting up."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from typer.testing import CliRunner

from benchmarks import workloads
from benchmarks.harness import OURS, cost, heading, ours, peak_megabytes, race, row, seconds
from benchmarks.workloads import Shape, tokenizer
from reward_lens.cli import app
from reward_lens.conformance import run_gate
from reward_lens.integrations import SignalReward
from reward_lens.signals import from_tiny, load_signal, wrap_hf_model


def signal_reward(signal):
    reward, shape = SignalReward(signal), Shape(16, 8, 128, 128)
    reward.gate()
    contenders = {
        OURS: lambda items: reward(prompts=[p for p, _ in items], completions=[c for _, c in items]),
        "score": lambda items: signal.score(items).value.values,
    }
    times = race(contenders, shape.fresh, repeats=5)
    row(f"`SignalReward`: {shape}", ours(times), cost(times, "score"))


def command_line(name, signal, shape, repeats):
    """Both sides load the checkpoint, and the command also reads and writes its files."""
    with TemporaryDirectory() as folder:
        signal.model.save_pretrained(folder)
        signal.tokenizer.save_pretrained(folder)
        given, written = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")

        def fresh():
            items = shape.fresh(signal.tokenizer)
            given.write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in items))
            return items

        def command(_):
            CliRunner().invoke(app, ["score", folder, str(given), "-o", str(written)], catch_exceptions=False)
            return [json.loads(line)["reward"] for line in written.read_text().splitlines()]

        contenders = {OURS: command, "score": lambda items: load_signal(folder).score(items).value.values}
        times = race(contenders, fresh, repeats)
    row(f"`reward-lens score`, {name}: {shape}", ours(times), cost(times, "score"))


def gate():
    signal = wrap_hf_model(workloads.classifier(), tokenizer())
    weights = signal.model.get_memory_footprint() / 2**20
    spent, extra = seconds(peak_megabytes, lambda: run_gate(signal).raise_if_failed())
    row("The gate", f"{spent:.1f} s", f"{extra:.0f} MB, {extra / weights:.0%} of the weights")
    for items in (64, 640):
        spent, extra = seconds(peak_megabytes, signal.score, Shape(items, 8, 64, 64).fresh())
        row(f"Scoring {items} items, 64/64", f"{spent:.1f} s", f"{extra:.0f} MB")


def start_up():
    commands = {
        "`reward-lens --help`": ["-m", "reward_lens.cli", "--help"],
        "Importing `reward_lens.signals`": ["-c", "import reward_lens.signals"],
        "Importing a transformers model": ["-c", "from transformers import LlamaModel"],
    }
    for name, arguments in commands.items():
        run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        row(name, f"{min(seconds(run)[0] for _ in range(3)):.2f} s", "")


def main():
    signal = wrap_hf_model(workloads.classifier(), tokenizer())
    heading("Interfaces", "Interface", "Time", "As a multiple of `score`")
    signal_reward(signal)
    command_line("135M", signal, Shape(256, 8, 16, 16), repeats=3)
    command_line("a tiny model", from_tiny(), Shape(100_000, 8, 16, 16), repeats=1)
    heading("The gate, memory and start-up", "Job", "Time", "Extra peak memory")
    gate()
    start_up()
