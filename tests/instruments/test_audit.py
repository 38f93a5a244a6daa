import json
from dataclasses import replace

import pytest

from reward_lens.cli import main
from reward_lens.core import InputError
from reward_lens.report.audit import audit
from reward_lens.signals import wrap_hf_model
from tests.families import build
from tests.instruments.helpers import PAIRS, close, graded_by, scores

MARKUP = '<img src=x onerror="alert(1)">\x1b[2J'


def command(*arguments):
    with pytest.raises(SystemExit) as stopped:
        main(["audit", *map(str, arguments)])
    return stopped.value.code


def test_the_command_writes_one_page_in_which_users_text_stays_text(tmp_path, capsys):
    for part in build("llama"):
        part.save_pretrained(tmp_path / "model")
    rows = [
        {
            "prompt": f"{MARKUP}{n}",
            "chosen": p.chosen + MARKUP,
            "rejected": p.rejected,
            "axis": MARKUP + p.axis,
        }
        for n, p in enumerate(PAIRS * 2)
    ]
    (pairs := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert command(tmp_path / "model", "--pairs", pairs, "-o", tmp_path / "page.html", "--json") == 0
    printed = capsys.readouterr()
    found, page = json.loads(printed.out), (tmp_path / "page.html").read_text()
    inside = {
        "RewardLens",
        "DirectAttribution",
        "PatchGrid",
        "PathEffect",
        "ConceptDoseResponse",
        "ConflictMatrix",
    }
    assert inside | {"BiasBattery", "Susceptibility", "StyleShare"} <= found["results"].keys()
    assert "other wordings" in found["skipped"]["PromptSNR"] and "Reading 8 pairs" in printed.err
    assert all(f'id="{name}"' in page for name in found["results"])
    assert page.index("puts the better answer first") < page.index("<svg")
    assert "&lt;img" in page and not any(part in page for part in ("<img", "\x1b", "<script", 'href="http'))
    for output in (pairs, tmp_path, tmp_path / "missing" / "page.html"):
        assert command(tmp_path / "model", "--pairs", pairs, "-o", output) == 2


def test_a_default_audit_of_a_length_grader_names_its_bias():
    signal = graded_by(lambda _, answer: len(answer))
    with pytest.raises(InputError, match="pairs of your own"):
        audit(signal)
    signal.external = False
    found = audit(signal)
    assert "formatting (0% right)" in found.findings()[1] and "verbosity (0% right)" in found.findings()[1]
    assert "length" in found.results["Susceptibility"].value.flagged
    assert found.skipped["RewardLens"] == "The grader has no activations to read."
    assert found.mistakes[0][1] == min(len(p.chosen) - len(p.rejected) for p, _ in found.mistakes) < -50
    page = found.html()
    assert "concise over padded" in page and page.count("In a quick trial") == len(found.weaknesses) > 0


def test_pairs_that_do_not_fit_are_counted_and_the_rest_are_scored_exactly():
    signal = wrap_hf_model(*build("gpt2"), max_length=400)
    found = audit(signal, [*PAIRS, replace(PAIRS[0], rejected="#" * 500)], sample=2)
    assert (found.about["too_long"], found.about["used"]) == (1, 4)
    close(found.results["BiasBattery"].value.axes["facts"].margin.value, scores(signal, PAIRS[:2]).mean())
    assert found.results["PatchGrid"].uncertainty.n == 2
