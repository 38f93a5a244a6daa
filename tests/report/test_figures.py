from xml.etree import ElementTree

import numpy as np
import pytest

from reward_lens.core.text import printable
from reward_lens.figures import bar_figure, heatmap_figure, histogram_figure, line_figure, table, to_svg

LABEL = "_<b>$\\x$</b>\x1b\ud800漢"


@pytest.mark.parametrize(
    "draw",
    [
        lambda: line_figure({LABEL: ([1, 2], [3, np.nan]), "b": ([1], [1])}),
        lambda: bar_figure({LABEL: -1.0, "b": np.nan}, intervals={LABEL: (-2, 0)}),
        lambda: histogram_figure({LABEL: [1, 1, np.inf], "b": []}),
        lambda: heatmap_figure([[0.0, np.nan]], rows=[LABEL], columns=["a", "b"]),
    ],
    ids=["line", "bar", "histogram", "heatmap"],
)
@pytest.mark.filterwarnings("error")
def test_labels_stay_text_in_the_ink_of_the_page(draw):
    svg = ElementTree.fromstring(to_svg(draw(), '"><b>').replace("xlink:", ""))
    (label,) = [text for text in svg.iter("text") if text.text == printable(LABEL)]
    assert "currentColor" in label.get("style") and svg.get("aria-label") == '"><b>'


@pytest.mark.parametrize("letter", ["i", "W", "漢"])
@pytest.mark.filterwarnings("error")
def test_long_labels_leave_room_for_the_chart(letter):
    names = [f"{number}{letter * 40}" for number in range(2)]
    for figure in (heatmap_figure(np.eye(2), rows=names, columns=names), bar_figure(dict.fromkeys(names, 1))):
        to_svg(figure)
        width, height = figure.axes[0].get_position().size * figure.get_size_inches()
        assert width > 1 and height > 0.5


def test_a_table_escapes_text_and_rounds_numbers():
    cells = ElementTree.fromstring(table(["<i>", "n"], [[LABEL, 0.123456], ["b", None]]))
    assert [cell.text for cell in cells.iter("td")] == [printable(LABEL), "0.123", "b", "–"]
