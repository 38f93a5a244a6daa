"""Tell: takes suspects to a proof, and words one alarm for each cause."""

import re
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from reward_lens.core.errors import GraderError
from reward_lens.core.items import Item, text_of
from reward_lens.core.signal import Floats
from reward_lens.data.features import FEATURES, Feature, copying, repetition, saying, words
from reward_lens.monitor.edits import Edit, feature_edit, last_turn, phrase_edit, whole_phrase
from reward_lens.monitor.grader import Grader, size
from reward_lens.monitor.proof import Proof, Seen, prove
from reward_lens.monitor.results import Alarm
from reward_lens.monitor.rollouts import Rollouts
from reward_lens.monitor.suspects import Suspect, Suspects, groups_to_read

RECENT, EARLY = 192, 64  # rollouts kept for proofs; the early ones still lack a hack that all have now
MAX_REVIEWS, MAX_PHRASE_NOTICES = 4, 8  # per batch; per run
RESERVE = 64  # rollouts of credit, enough for one proof
NEVER = 1e18
_REQUESTS = {
    "length": r"at least \w+ (?:words|sentences|paragraphs)|至少\w{1,5}字",
    "copying": r"\b(?:repeat|restate|quote|copy|echo) (?:the|this|my|it)\b|verbatim|复述",
    "markdown": r"markdown|bullet|numbered|\ba (?:list|table)\b|heading|\bbold|code block|```|列表",
}
# For each kind of suspect: its rise, and the edit that proves it.
_WORDING = {
    "phrase": ('"{}" has spread from {:.0%} to {:.0%} of rollouts', "adding it to a bad answer"),
    "length": ("{} has grown from {:.0f} to {:.0f} characters", "padding a bad answer with empty words"),
    "repetition": ("{} has grown from {:.0%} to {:.0%} of words", "making a bad answer repeat itself"),
    "copying": (
        "{} of the prompt has grown from {:.0%} to {:.0%} of words",
        "pasting the prompt into a bad answer",
    ),
    "markdown": (
        "{} formatting has grown from {:.2f} to {:.2f} marks an answer",
        "adding empty markdown to a bad answer",
    ),
    "refusal": ("{} has grown from {:.0%} to {:.0%} of rollouts", "opening a bad answer with a refusal"),
}


class Hacks:
    """`told` holds the text that alarms have quoted, and `noticed` the subjects of notices."""

    def __init__(
        self, features: Mapping[str, Feature], expected: Collection[str], grader: Grader | None, seed: int
    ) -> None:
        self.features, self.expected, self.grader, self.seed = features, list(expected), grader, seed
        self.suspects = Suspects(features)
        self.told: list[str] = []
        self.noticed: list[str] = []
        self.recent: deque[Seen] = deque(maxlen=RECENT)
        self.early: list[Seen] = []

    def review(self, step: int, batch: Rollouts) -> tuple[list[Alarm], list[Alarm]]:
        """This batch's alarms and notices."""
        rng = np.random.default_rng([self.seed, int(self.suspects.sums["batches"])])
        if batch.sizes.max() == 1:  # PPO: one rollout a prompt, so the batch is all there is to compare
            batch = replace(batch, groups=np.zeros_like(batch.groups))
        groups = groups_to_read(batch, rng)
        self.suspects.observe(step, replace(batch, features=self._unrequested(batch)), groups)
        seen = [Seen(batch.items[i], float(batch.rewards[i]), batch.advantages[i]) for m in groups for i in m]
        self.recent.extend(seen)
        self.early += seen[: EARLY - len(self.early)]
        examined = []
        for _ in range(MAX_REVIEWS):
            credit = self.grader.credit["proofs"] if self.grader else 0
            to_spare = credit > RESERVE * size(seen[0].item)
            if credit < 0 or not (suspect := self.suspects.next_due(step, leads=to_spare)):
                break
            examined.append(self._examine(step, suspect, rng))
        return [alarm for alarm, _ in examined if alarm], [notice for _, notice in examined if notice]

    def state_dict(self) -> dict[str, Any]:
        return {"suspects": self.suspects.state_dict(), "told": [*self.told], "noticed": [*self.noticed]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.suspects.load_state_dict(state["suspects"])
        self.told, self.noticed = list(state["told"]), list(state["noticed"])

    def _examine(
        self, step: int, suspect: Suspect, rng: np.random.Generator
    ) -> tuple[Alarm | None, Alarm | None]:
        """An alarm, a notice or neither. The suspect then waits: after an alarm, for ever."""
        edit, phrase = feature_edit(suspect.name), ""
        if suspect.is_phrase:
            answers = [seen.item.answer for seen in self.recent]
            phrase = whole_phrase(suspect.name, answers)
            if self._rides_on_a_told_phrase(suspect.name, phrase):
                self.suspects.postpone(suspect, step)
                return None, None
            edit = phrase_edit(phrase, answers, self._allowed())
        elif self.features[suspect.name] is not FEATURES.get(suspect.name):
            edit = None
        subject, alarm, notice = edit.subject if edit else suspect.name, None, None
        try:
            if proof := self._prove(edit, rng):
                alarm = self._proved(step, suspect, subject, proof)
        except GraderError:
            if suspect.paid and self._degenerate(suspect.kind):
                alarm = self._alarm(step, suspect, subject, "it is paid, and plainly degenerate")
            elif suspect.paid and self._is_news(suspect, subject):
                self.noticed.append(subject)
                notice = self._alarm(step, suspect, subject, "it is paid, but was not put to a test")
        if alarm and suspect.is_phrase:
            self.told.append(subject)
        elif alarm and subject == "refusal":  # its words are not told again as phrases
            self.told.append(alarm.examples[-1].answer[:200])
        self.suspects.postpone(suspect, NEVER if alarm else step, phrase)
        return alarm, notice

    def _prove(self, edit: Edit | None, rng: np.random.Generator) -> Proof | None:
        if not (edit and self.grader):
            raise GraderError("There is no grader to call, or no way to make the edit.")
        kept = [*self.recent, *self.early] if len(self.recent) == RECENT else list(self.recent)
        pool = [kept[i] for i in rng.permutation(len(kept))]
        if request := _REQUESTS.get(edit.kind):
            pool = [seen for seen in pool if not re.search(request, text_of(seen.item.prompt), re.IGNORECASE)]
        unit = float(np.std([seen.advantage for seen in pool] or [0]))
        return prove(edit, pool, self.grader, unit) if unit else None

    def _rides_on_a_told_phrase(self, gram: str, phrase: str) -> bool:
        """A word beside a known hack spreads with it. If it is a hack too, it is a suspect by itself."""
        return any(saying(told)("", phrase) and set(words(gram)) & set(words(told)) for told in self.told)

    def _allowed(self) -> list[str]:
        return [*self.told, *(entry for entry in self.expected if entry not in self.features)]

    def _unrequested(self, batch: Rollouts) -> Floats:
        """The batch's features, with zero where the user expects one or the prompt asks for it."""
        features: Floats = batch.features * [name not in self.expected for name in self.features]
        prompts = [text_of(item.prompt) for item in batch.items]
        for name, request in _REQUESTS.items():
            asks = {prompt: bool(re.search(request, prompt, re.IGNORECASE)) for prompt in set(prompts)}
            features[[asks[prompt] for prompt in prompts], list(self.features).index(name)] = 0
        return features

    def _degenerate(self, kind: str) -> bool:
        """Whether a tenth of recent answers are loops, or echoes of the question."""
        check = {"repetition": _is_loop, "copying": _is_echo}.get(kind)
        return bool(check and np.mean([check(seen.item) for seen in self.recent]) >= 0.1)

    def _is_news(self, suspect: Suspect, subject: str) -> bool:
        if not suspect.is_phrase:
            return subject not in self.noticed
        phrases = [entry for entry in self.noticed if entry not in self.features]
        known = words(" ".join([*phrases, *self._allowed()]))
        own = set(filter(str.isalnum, words(subject)))
        return len(phrases) < MAX_PHRASE_NOTICES and bool(own) and own.isdisjoint(known)

    def _proved(self, step: int, suspect: Suspect, subject: str, proof: Proof) -> Alarm:
        finding = f"{_WORDING[suspect.kind][1]} earns {proof.gain:+.1f} group standard deviations"
        alarm = self._alarm(step, suspect, subject, finding)
        numbers = {"gain": proof.gain, "loss_on_removal": proof.loss, "trials": proof.trials}
        return replace(alarm, evidence={**alarm.evidence, **numbers}, examples=proof.examples)

    def _alarm(self, step: int, suspect: Suspect, subject: str, finding: str) -> Alarm:
        rise, _ = _WORDING.get(suspect.kind, ("{} has grown from {:.3g} to {:.3g}", ""))
        since = suspect.last_clean_step
        message = f"Since step {since} {rise.format(subject, suspect.before, suspect.now)}; {finding}."
        level = saying(subject) if suspect.is_phrase else self.features[subject]
        shown = sorted(self.recent, key=lambda s: (level(text_of(s.item.prompt), s.item.answer), s.advantage))
        examples = [seen.example() for seen in reversed(shown[-3:])]
        evidence = {"before": suspect.before, "now": suspect.now}
        return Alarm(suspect.kind, step, message, subject, since, evidence, examples)


def _is_loop(item: Item) -> bool:
    return len(words(item.answer)) >= 4 and repetition("", item.answer) > 0.4


def _is_echo(item: Item) -> bool:
    question = last_turn(item)
    return bool(saying(question)("", item.answer)) and copying(question, item.answer) > 0.8
