"""The documentation's pages and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def block(page, language):
    """The one block of this language on a page, for a test that has to set the stage for it."""
    [code] = [code for kind, code in BLOCK.findall((ROOT / "docs" / page).read_text()) if kind == language]
    return code
