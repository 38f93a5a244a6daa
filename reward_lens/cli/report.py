"""`reward-lens report`: a run's page, from its record."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from reward_lens.cli.options import Json, Run
from reward_lens.core.text import printable


def report(
    run: Run,
    output: Annotated[Path | None, Option("--output", "-o", help="By default, beside the record.")] = None,
    as_json: Json = False,
) -> None:
    """Rebuild the page of a live, finished or killed run, and print its path."""
    from reward_lens.report import write_report

    page = str(write_report(run, output))
    print(json.dumps({"report": page}) if as_json else printable(page))
