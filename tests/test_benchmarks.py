"""The benchmarks fail when a contender disagrees, and the GPU one needs only torch and transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import graders, interfaces
from benchmarks.harness import OURS, race

SMALL_GPU_RUN = """
import sys
sys.modules.update(dict.fromkeys("accelerate datasets peft psutil scipy sklearn trl wandb".split()))
from benchmarks import gpu, workloads
size = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 512}
gpu.main({"small": size}, {"chat": workloads.Shape(8, 4, 16, 16)}, device="cpu")
"""


def test_a_contender_with_other_results_fails_the_race():
    with pytest.raises(AssertionError, match="rival"):
        race({OURS: lambda _: [1.0, 2.0], "rival": lambda _: [1.0, 2.5]}, list)


def test_a_grader_is_timed_through_each_way_in(capsys):
    interfaces.each_way_in("Function", graders.function, repeats=1)
    assert capsys.readouterr().out.splitlines()[-1].count("x (") == 3


def test_the_gpu_benchmark_runs_offline_on_torch_and_transformers_alone():
    options = {"cwd": Path(__file__).parents[1], "env": os.environ | {"HF_HUB_OFFLINE": "1"}}
    run = subprocess.run([sys.executable, "-c", SMALL_GPU_RUN], capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stderr
    assert "| chat: 8 items" in run.stdout
