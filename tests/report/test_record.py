import json
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reward_lens.core.errors import InputError
from reward_lens.integrations.dashboard import Dashboard
from reward_lens.monitor.record import find_record, read_record
from reward_lens.report import write_report
from reward_lens.signals import FunctionSignal
from tests.report.runs import Pageless, hackable, honest, train


def started(folder, step=0, state=None, kind=Pageless, grader=None):
    run = kind(folder)
    run.watch("reward", grader and FunctionSignal(grader))
    run.start(step, state)
    return run


def entries(run, kind):
    return [entry for entry in read_record(run) if entry["kind"] == kind]


def steps(run):
    return [entry["step"] for entry in entries(run, "metrics")]


def checkpoint(run):
    return json.loads(json.dumps(run.state_dict()))


def test_a_record_cut_at_any_byte_reads_as_its_whole_lines(tmp_path):
    run = started(tmp_path)
    train(run, [1, 2], groups=1, size=2)
    state = checkpoint(run)
    run.close()
    started(tmp_path, 2, state).close()
    data = find_record(tmp_path).read_bytes()
    cut = tmp_path / "cut.jsonl"
    for size in range(len(data) + 1):
        cut.write_bytes(data[:size])
        whole = [json.loads(line) for line in data[: size + 1].split(b"\n")[:-1]]
        if sum(entry["kind"] == "start" for entry in whole) == 2:
            del whole[
                state["record"]["entries"] : max(i for i, e in enumerate(whole) if e["kind"] == "start")
            ]
        assert list(read_record(cut)) == whole
    for size in (0, 5, len(data) // 2):
        cut.write_bytes(data[:size])
        assert "Did the gate pass?" in write_report(cut).read_text()


def test_a_killed_run_resumes_with_each_step_once(tmp_path):
    script = """
import json, os, sys
from reward_lens.integrations.dashboard import Dashboard
run = Dashboard(sys.argv[1]); run.watch("reward"); run.start()
for step in range(1, 8):
    run.rollouts(step, prompts=["q", "q"], completions=["a", "b"], rewards={"reward": [0, step]})
    run.log(step)
    if step == 4:
        print(json.dumps(run.state_dict()), flush=True)
os.kill(os.getpid(), 9)
"""
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert killed.returncode == -signal.SIGKILL and steps(tmp_path) == [1, 2, 3, 4, 5, 6, 7]
    record = find_record(tmp_path)
    record.write_bytes(before := record.read_bytes()[:-30])
    run = started(tmp_path, 4, json.loads(killed.stdout))
    train(run, range(5, 10))
    run.close()
    assert find_record(tmp_path) == record and record.read_bytes().startswith(before)
    assert steps(tmp_path) == list(range(1, 10))
    assert not entries(tmp_path, "note")


def test_ctrl_c_leaves_a_closed_record_and_a_fresh_page(tmp_path):
    script = """
import sys
from reward_lens.integrations.dashboard import Dashboard
board = Dashboard(sys.argv[1]); board.watch("reward")
board.rollouts(3, prompts=["q", "q"], completions=["a", "b"], rewards={"reward": [0, 1]})
raise KeyboardInterrupt
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert "Interrupted at step 3" in (tmp_path / "reward_lens" / "report.html").read_text()


def test_resuming_a_later_checkpoint_of_an_abandoned_branch_reads_that_branch(tmp_path):
    run, saved = started(tmp_path), {}
    for step in range(1, 7):
        train(run, [step])
        saved[step] = checkpoint(run)
    run.close()
    original = entries(tmp_path, "metrics")
    for step, more in ((2, [3]), (5, [6, 7])):
        run = started(tmp_path, step, saved[step])
        train(run, more, size=2)
        run.close()
    assert steps(tmp_path) == list(range(1, 8))
    assert entries(tmp_path, "metrics")[:5] == original[:5]


def test_a_resume_says_that_the_grader_changed(tmp_path, caplog):
    run = started(tmp_path, grader=honest)
    train(run, [1])
    state = checkpoint(run)
    run.close()
    started(tmp_path, 1, state, grader=honest).close()
    assert "changed" not in caplog.text
    started(tmp_path, 1, state, grader=hackable).close()
    assert caplog.text.count("The grader of reward changed") == 1
    assert FunctionSignal(hackable).meta.fingerprint in write_report(tmp_path).read_text()


def test_a_monitor_whose_state_cannot_be_restored_starts_afresh(tmp_path, caplog):
    run = started(tmp_path)
    train(run, [1])
    state = checkpoint(run)
    run.close()
    state["monitors"]["reward"]["hacks"] = {}
    train(started(tmp_path, 1, state), [2, 3])
    assert steps(tmp_path) == [1, 2, 3]
    assert len(caplog.records) == 1 and "Restoring the monitor of reward failed" in caplog.text


@pytest.mark.parametrize("where", ["in another folder", "while the first still runs"])
def test_a_resume_that_cannot_append_continues_in_a_copy(tmp_path, where):
    first = started(tmp_path)
    train(first, [1, 2])
    original, folder = find_record(tmp_path), tmp_path / "other" if "folder" in where else tmp_path
    second = started(folder, 2, checkpoint(first))
    train(first, [3])
    train(second, [3, 4])
    assert (steps(original), steps(folder)) == ([1, 2, 3], [1, 2, 3, 4])


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_second_run_keeps_the_record_and_the_page_of_the_first(tmp_path, concurrent):
    first, second = Dashboard(tmp_path), Dashboard(tmp_path)
    first.watch("older")
    second.watch("newer")
    train(first, [1], "older")
    if not concurrent:
        first.close()
    train(second, [7], "newer")
    second.close()
    first.close()
    folder = tmp_path / "reward_lens"
    assert (steps(folder / "record-1.jsonl"), steps(folder / "record-2.jsonl")) == ([1], [7])
    assert (first.page, second.page) == (folder / "report-1.html", folder / "report.html")
    for page, own, other in ((first.page, "older", "newer"), (second.page, "newer", "older")):
        assert f"<h2>{own}" in page.read_text() and other not in page.read_text()


def test_runs_that_start_together_each_get_a_record(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda step: train(started(tmp_path), [step]), range(8)))
    assert sorted(steps(record) for record in tmp_path.glob("reward_lens/*.jsonl")) == [[s] for s in range(8)]


def test_a_full_disk_is_reported_once_and_nothing_is_lost(tmp_path, caplog):
    run = started(tmp_path, kind=Dashboard)
    train(run, [1])
    page, limits = run.page.read_text(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (find_record(tmp_path).stat().st_size + 100, limits[1]))
    try:
        train(run, [2, 3, 4])
        assert steps(tmp_path) == [1]
        with pytest.raises(OSError):
            write_report(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run.page.read_text() == page
    train(run, [5])
    run.close()
    assert len(caplog.records) == 1 and "Writing to disk failed" in caplog.text
    assert steps(tmp_path) == [1, 2, 3, 4, 5]
    assert "Writing to disk failed" in run.page.read_text()


def test_a_folder_that_cannot_be_made_is_reported_once_and_metrics_go_on(tmp_path, caplog):
    (tmp_path / "file").touch()
    run = started(tmp_path / "file", kind=Dashboard)
    train(run, [1, 2])
    run.rollouts(3, prompts=["q", "q"], completions=["a", "b"], rewards={"reward": [1, 2]})
    assert run.log(3)["reward_lens/reward/mean"] == 1.5
    state = checkpoint(run)
    run.close()
    assert len(caplog.records) == 1 and run.page is None
    train(started(tmp_path, 3, state), [4])
    assert steps(tmp_path) == [4]


def test_what_is_not_a_record_of_this_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="no run record"):
        write_report(tmp_path)
    for text, cause in [
        ('{"prompt": "hi"}\n', "not a run record"),
        ('{"format":2,"kind":"start"}\n', "format 2.*upgrade"),
        ('{"format":1,"sitting":"a"}\n{"kind":"metrics"}\n', "not as reward_lens wrote it"),
    ]:
        (tmp_path / "other.jsonl").write_text(text)
        with pytest.raises(InputError, match=cause):
            write_report(tmp_path / "other.jsonl")


def test_the_stored_sample_of_format_1_still_opens(tmp_path):
    record = Path(shutil.copy(Path(__file__).with_name("format-1.jsonl"), tmp_path))
    assert steps(record) == [1, 2, 3]
    with pytest.raises(InputError, match="left alone"):
        write_report(record, output=record)
    page = write_report(record).read_text()
    assert all(text in page for text in ("resumed at step 2", "1 alarm", "as requested", "determinism"))
