import json
import subprocess
import sys

import numpy as np
import pytest

from reward_lens.cli import main
from reward_lens.core.errors import GraderError, InputError
from reward_lens.monitor.replay import read_groups, replay
from reward_lens.signals import FunctionSignal
from reward_lens.signals.tiny import tiny_model, tiny_tokenizer
from tests.report.runs import PHRASE, Pageless, hackable, honest, train_into_hack


@pytest.fixture(scope="module")
def hacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hacked")
    train_into_hack(Pageless(folder), prefix="\x1b[2J")
    return folder


def test_report_rebuilds_the_page_without_torch(hacked):
    script = (
        "import atexit, sys; from reward_lens.cli import main;"
        "atexit.register(lambda: print(sorted({'torch', 'wandb'} & set(sys.modules)))); main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "report", hacked, "--json"], capture_output=True, text=True
    )
    page = hacked / "reward_lens" / "report.html"
    assert (done.returncode, done.stdout.splitlines()) == (0, [json.dumps({"report": str(page)}), "[]"])
    assert PHRASE in page.read_text()


def test_the_same_grader_flips_nothing_and_still_pays_the_hack(hacked):
    result = replay(read_groups(hacked), FunctionSignal(hackable))
    (hack,) = result.hacks
    assert (result.flipped, result.skipped, hack.subject, hack.pays) == (0, 0, PHRASE, True)
    assert result.agreement == pytest.approx(1) and hack.after == pytest.approx(hack.before)


def test_a_repaired_grader_no_longer_pays_the_hack(hacked):
    recorded = read_groups(hacked)
    result = replay(recorded, FunctionSignal(honest))
    (hack,) = result.hacks
    assert hack.pays is False and hack.before > 0.7 and abs(hack.after) < 0.15
    answers = [[rollout["completion"] for rollout in group["rollouts"]] for group in recorded.groups]
    old, new = (np.array([grade([], group) for group in answers]) for grade in (hackable, honest))
    flips = (old - old.mean(1, keepdims=True)) * (new - new.mean(1, keepdims=True)) < 0
    assert result.flipped == flips.sum() > 0 and result.rollouts == flips.size


def test_too_few_groups_give_no_verdict(hacked):
    assert replay(read_groups(hacked, limit=1), FunctionSignal(honest)).hacks[0].pays is None


def test_replay_names_the_cause_of_a_refusal(hacked, tmp_path):
    with pytest.raises(InputError, match=r"the run has \['reward'\]"):
        read_groups(hacked, "other")
    with pytest.raises(GraderError, match="scored none"):
        replay(
            read_groups(hacked, limit=2), FunctionSignal(lambda completions, **_: [None] * len(completions))
        )
    run = Pageless(tmp_path)
    run.watch("implicit")
    run.pairs(1, "implicit", chosen=[1], rejected=[0])
    with pytest.raises(InputError, match="no group"):
        read_groups(tmp_path)


def test_replay_from_the_command_line(hacked, tmp_path, capsys):
    tiny_model("classifier").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    outputs = []
    for options in ([], ["--json"]):
        with pytest.raises(SystemExit, match="0"):
            main(["replay", str(hacked), str(tmp_path), "--groups", "6", *options])
        outputs.append(capsys.readouterr().out)
    assert f"{json.loads(outputs[1])['flipped']} advantages flip" in outputs[0]
    assert f'"{PHRASE}"' in outputs[0] and r"\x1b[2J" in outputs[0] and "\x1b" not in outputs[0]
