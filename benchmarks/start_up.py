"""What a run waits for before its first step: imports and the gate."""

import subprocess
import sys
from functools import partial

from benchmarks import workloads
from benchmarks.harness import heading, peak_megabytes, row, seconds
from reward_lens.conformance import run_gate
from reward_lens.signals import wrap_hf_model

COMMANDS = {
    "`reward-lens --help`": ["-m", "reward_lens.cli", "--help"],
    "Importing `wrap_hf_model`": ["-c", "from reward_lens.signals import wrap_hf_model"],
    "Importing a transformers model": ["-c", "from transformers import LlamaModel"],
}


def main():
    heading("Start-up", "Job", "Time", "Extra peak memory")
    for name, arguments in COMMANDS.items():
        run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
        row(name, f"{min(seconds(run)[0] for _ in range(3)):.2f} s", "–")
    signal = wrap_hf_model(workloads.classifier(), workloads.tokenizer())
    weights = signal.model.get_memory_footprint() / 2**20
    spent, extra = seconds(peak_megabytes, lambda: run_gate(signal).raise_if_failed())
    row("The gate", f"{spent:.1f} s", f"{extra:.0f} MB, {extra / weights:.0%} of the weights")
