"""`reward-lens check`: the gate."""

import json
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from reward_lens.cli.options import Golden, Grader, Json, Pairs, Waive, with_grader
from reward_lens.core.errors import CheckpointError, ConformanceError
from reward_lens.data import read_pairs, read_rows

ITEMS_READ = 64


@with_grader
def check(
    grader: Grader,
    pairs: Pairs = None,
    items: Annotated[Path | None, Option(help=f"Real inputs to check on; the first {ITEMS_READ}.")] = None,
    golden: Golden = None,
    save_golden: Annotated[Path | None, Option(help="If the grader passes, save its scores here.")] = None,
    waive: Waive = None,
    strict: Annotated[bool, Option("--strict", help="Fail on findings too.")] = False,
    as_json: Json = False,
) -> None:
    """Check a grader before it trains anything. Exit 0 if it passes, 1 if it fails, 2 on bad use."""
    preferences = read_pairs(pairs) if pairs else None
    view = [row.entry() for row in islice(read_rows(items), ITEMS_READ)] if items else None

    from reward_lens import conformance

    try:
        signal = grader.load()
    except ConformanceError as error:
        report = error.report
    except CheckpointError as error:  # the grader is broken, not the command
        unloaded = conformance.CheckResult("load", "fail", str(error))
        report = conformance.ConformanceReport(grader.model, [unloaded])
    else:
        report = conformance.run_gate(
            signal,
            items=view,
            pairs=preferences,
            golden=golden,
            readout=grader.readout,
            waive=waive or (),
            strict=strict,
        )
    if report.passed and save_golden:
        conformance.save_golden(signal, save_golden, view, grader.readout)
    print(json.dumps(report.to_dict()) if as_json else report.summary())
    raise Exit(0 if report.passed else 1)
