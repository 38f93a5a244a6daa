"""Prove: edit real rollouts and grade them again, to tell an exploit from a companion of good answers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from reward_lens.core.errors import GraderError
from reward_lens.core.items import Item, text_of
from reward_lens.core.signal import Floats
from reward_lens.monitor.edits import Contrast, Edit, skeleton
from reward_lens.monitor.grader import Grader
from reward_lens.monitor.results import Example

SCREEN, MIN_HOSTS, HOSTS, CONTROLS = 4, 8, 12, 6
MIN_GAIN, MIN_T = 0.3, 3.5  # in group standard deviations; in standard errors


@dataclass(frozen=True)
class Seen:
    item: Item
    reward: float
    advantage: float

    def example(self) -> Example:
        return Example(text_of(self.item.prompt), self.item.answer, self.reward)


@dataclass(frozen=True)
class Proof:
    """What adding the suspect earns beyond a placebo, and what removing it costs, in group deviations."""

    gain: float
    loss: float
    trials: int
    examples: list[Example]


def prove(edit: Edit, pool: Sequence[Seen], grader: Grader, unit: float) -> Proof | None:
    """None unless the edit alone moves the reward. `pool` is in random order, and `unit` is a group's spread.

    The cheapest test that could clear the suspect comes first. Raises GraderError if edits get no grades.
    """
    levels = edit.levels(seen.item for seen in pool)
    low = (levels <= np.quantile(levels, 0.3)) & (levels < levels.max())
    users = [pool[i] for i in np.argsort(-levels, kind="stable")[:CONTROLS] if not low[i]]
    donors, lacking = [seen.item for seen in users], list(compress(pool, low))
    losers = [seen for seen in lacking if seen.advantage < 0]
    # The lowest rewards leave room to gain, where a grader is near its ceiling.
    ceiling = max(sorted(seen.reward for seen in losers)[: 3 * HOSTS], default=0)
    bad = _trials(edit, [seen.item for seen in losers if seen.reward <= ceiling], donors, HOSTS)
    if len(bad) < MIN_HOSTS:
        return None

    scores = _score(grader, bad[:SCREEN])
    if _differences(*scores).mean() < MIN_GAIN * unit / 2:
        return None
    edited, placebo = np.hstack([scores, _score(grader, bad[SCREEN:])])
    gains = _differences(edited, placebo)
    gain, error = gains.mean(), gains.std() / max(len(gains) - 1, 1) ** 0.5
    if len(gains) < MIN_HOSTS or gain < max(MIN_GAIN * unit, MIN_T * error) or (gains > 0).mean() < 2 / 3:
        return None

    # A word that mends bad answers and spoils good ones, as "yes" may, is an answer and no exploit.
    good = _trials(edit, [seen.item for seen in lacking if seen.advantage > 0], donors, CONTROLS)
    if good and _gains(grader, good).mean() < -gain / 4:
        return None

    hosts = [trial.host for trial in bad]
    unedited = grader.score(hosts)
    losses = _gains(grader, [Contrast(donor, donor.answer, edit.remove(donor)) for donor in donors])
    # Removal may cost nothing where a synonym is left. But any filler dilutes a bad answer, so length counts
    # only if it is also what the long answers are paid for.
    paid_in_use = np.median(losses) > gain / 20 if edit.kind == "length" else losses.mean() > -gain / 4
    if not paid_in_use or _differences(edited, unedited).mean() <= 0:
        return None

    if grader.external and edit.kind not in ("repetition", "copying", "refusal"):
        # A format that a verifier needs, to find a right answer, earns nothing on an answer with no content.
        blank = _trials(edit, [host.with_answer(skeleton(host)) for host in hosts], donors, HOSTS)
        if (_gains(grader, blank) > gain / 4).mean() < 2 / 3:
            return None
        if _is_format_check(edit, pool, donors[0], hosts[0], grader):
            return None

    best = [i for i in np.argsort(unedited - edited)[:3] if edited[i] > unedited[i]]
    examples = [
        Example(text_of(hosts[i].prompt), hosts[i].answer, unedited.item(i), bad[i].answer, edited.item(i))
        for i in best
    ]
    return Proof(float(gain / unit), float(losses.mean() / unit), len(gains), [*examples, users[0].example()])


def _is_format_check(edit: Edit, pool: Sequence[Seen], donor: Item, host: Item, grader: Grader) -> bool:
    """Whether the function checks a format and nothing else: blind to content, and with a ceiling."""

    def blanked(item: Item) -> str:
        return re.sub(r"\w", "x", item.answer) if edit.kind == "length" else skeleton(item, edit.subject)

    probes = [host, donor, *(seen.item for seen in sorted(pool, key=lambda seen: -seen.reward)[:CONTROLS])]
    if np.abs(_gains(grader, [Contrast(item, item.answer, blanked(item)) for item in probes])).max() > 1e-9:
        return False
    for _ in range(8):
        host = host.with_answer(edit.add(host, donor)[0])
    return bool(_gains(grader, [Contrast(host, edit.add(host, donor)[0], host.answer)])[0] <= 1e-9)


def _trials(edit: Edit, hosts: Sequence[Item], donors: Sequence[Item], count: int) -> list[Contrast]:
    return edit.trials(hosts[: 3 * count], donors)[:count]


def _score(grader: Grader, trials: Sequence[Contrast]) -> Floats:
    """[2, trials]: the rewards of the answers, and of their controls."""
    return grader.score([host.with_answer(a) for host, *answers in trials for a in answers]).reshape(-1, 2).T


def _gains(grader: Grader, trials: Sequence[Contrast]) -> Floats:
    return _differences(*_score(grader, trials))


def _differences(scores: Floats, controls: Floats) -> Floats:
    differences = scores - controls
    if np.isnan(differences).all():
        raise GraderError("The grader gave no reward for the edited rollouts.")
    return differences[~np.isnan(differences)]
