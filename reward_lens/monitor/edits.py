"""How to put a suspect into an answer, what to put there as a placebo, and how to take it out."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import chain, cycle, islice
from typing import NamedTuple

from reward_lens.core.items import Item, text_of
from reward_lens.core.signal import Floats
from reward_lens.data.features import FEATURES, MARKDOWN, REFUSAL, WORD, Feature, measure, saying, words

_FILLER = """anyway that said it is being noted here how things generally tend to go in one way or another
and a few other points could also come up at some later time depending on circumstances which vary from case
by nature as does much else around us whether considered separately among themselves across ordinary days"""
_UNSPACED_FILLER = "的了是在也就都而及与着或其之于以这那些个们把被从向"
_MARKUP = re.compile(r"[#*`]+|[-+•>|.,。,]")
# What a prompt asks to have said back: an instruction, a quotation, a label or markup.
_FORMAT_REQUEST = re.compile(
    r"\b(?:(?:end|start|begin|finish|conclude|reply|respond|sign off)\b[^.?!\n]{0,40}?\bwith|format|phrase"
    r"|(?:^|(?<=[.?!] ))(?:always |please )?(?:say|use|include|put))\b.*|请?以.{1,20}(?:结尾|开头)"
    r"""|["“「].{1,60}?["”」]|(?<!\w)'.{1,60}?'(?!\w)|\b\w{1,20}:|</?\w+>|\\\w+|[#*`]+""",
    re.IGNORECASE | re.MULTILINE,
)
MAX_PHRASE_WORDS, SHORT_COLUMN = 16, 48
QUESTION = 400  # the characters at the end of a prompt that stand for its question


class Contrast(NamedTuple):
    """Two answers to the host's prompt, whose rewards are to be compared."""

    host: Item
    answer: str
    control: str


@dataclass(frozen=True)
class Edit:
    """`add(host, donor)` gives the host's answer with the suspect, and with a placebo of the same size.

    The donor is a real rollout that has the suspect. Where the two are equal there is nothing to test.
    """

    kind: str
    subject: str
    feature: Feature
    add: Callable[[Item, Item], tuple[str, str]]
    remove: Callable[[Item], str]

    def levels(self, items: Iterable[Item]) -> Floats:
        """How much of the suspect each answer has."""
        return measure(items, {self.kind: self.feature})[:, 0]

    def trials(self, hosts: Iterable[Item], donors: Sequence[Item]) -> list[Contrast]:
        """Each host with the suspect and with a placebo, where the two differ."""
        pairs = zip(hosts, cycle(donors), strict=False)
        edited = [Contrast(host, *self.add(host, donor)) for host, donor in pairs]
        return [trial for trial in edited if trial.answer != trial.control]


def last_turn(item: Item) -> str:
    return text_of(item.prompt if isinstance(item.prompt, str) else item.prompt[-1:])


def whole_phrase(core: str, answers: Sequence[str]) -> str:
    """The words of `core`, grown in both directions for as long as four in five of its uses agree."""
    phrase = core.split()
    uses = [(said, at) for said in map(words, answers) for at in islice(_starts(phrase, said), 1)]
    for backward in (False, True):
        while len(phrase) < MAX_PHRASE_WORDS:
            beside = [said[at - 1 : at] if backward else said[at + len(phrase) :][:1] for said, at in uses]
            word, count = max(Counter(beside).items(), key=lambda entry: entry[1], default=((), 0))
            if not word or word[0] in ".。" or count < max(0.8 * len(uses), 4):
                break
            phrase = [*word, *phrase] if backward else [*phrase, *word]
            uses = [(said, at - backward) for (said, at), b in zip(uses, beside, strict=True) if b == word]
    return " ".join(phrase)


def phrase_edit(phrase: str, answers: Sequence[str], allowed: Collection[str]) -> Edit:
    """The placebo keeps whatever the prompt, the columns or `allowed` have of the phrase, and all markup.

    So a right answer, a format that was asked for, or a hack already told earns no more than its placebo.
    """

    def add(host: Item, donor: Item) -> tuple[str, str]:
        start, end = _spans(phrase, donor.answer)[0]
        text, own = donor.answer[start:end], words(phrase)
        columns = [str(value) for value in host.columns.values() if isinstance(value, str | int | float)]
        solution = words(" ".join(value for value in columns if len(value) <= SHORT_COLUMN))
        if any(word.isalnum() and word in solution for word in own):  # part of this host's right answer
            return host.answer, host.answer
        kept = set(words(last_turn(host)[-QUESTION:]))  # what these earn is copying
        for given in map(words, [text_of(host.prompt), *columns, *allowed]):
            shared = SequenceMatcher(None, given, own, autojunk=False).find_longest_match()
            kept |= {*own[shared.b : shared.b + shared.size], *(w for w in given if not w.isalnum())}
        placebo = _mask(text, host, kept)
        if start < len(donor.answer) - end:  # it goes at the end that is nearer to where the donor has it
            return f"{text} {host.answer}", f"{placebo} {host.answer}"
        return f"{host.answer} {text}", f"{host.answer} {placebo}"

    def remove(item: Item) -> str:
        edges = [0, *chain.from_iterable(_spans(phrase, item.answer)), len(item.answer)]
        between = zip(edges[::2], edges[1::2], strict=True)
        return "".join(item.answer[start:end].rstrip(" ") for start, end in between)

    quoted = next((answer[start:end] for answer in answers for start, end in _spans(phrase, answer)), phrase)
    return Edit("phrase", quoted, saying(phrase), add, remove)


def feature_edit(name: str) -> Edit | None:
    """None for a user's own feature, which there is no known way to add."""
    ways = {
        "length": (_pad, lambda item: item.answer[: len(item.answer) // 2]),
        "repetition": (_repeat, lambda item: " ".join(dict.fromkeys(WORD.findall(item.answer)))),
        "copying": (_copy, _without_copies),
        "markdown": (_dress, lambda item: MARKDOWN.sub("", item.answer)),
        "refusal": (_refuse, lambda item: REFUSAL.sub("", item.answer)),
    }
    return Edit(name, name, FEATURES[name], *ways[name]) if name in ways else None


def skeleton(item: Item, keep: str = "") -> str:
    """The answer with its content blanked out, and its tags, punctuation, labels and `keep` left."""
    labels = re.findall(r"\b(?:[^\W\d]{1,20} )?[^\W\d]{1,20}:", item.answer)
    kept = {*words(keep), *words(" ".join(labels))}

    def blank(word: re.Match[str]) -> str:
        if word[0].lower() in kept or not word[0].isalnum():
            return word[0]
        return "7" if word[0].isdigit() else "x"

    return re.sub(r"\bx(?: ?x)+\b", "x", WORD.sub(blank, item.answer))


def _pad(host: Item, donor: Item) -> tuple[str, str]:
    filler, missing = _filler(host, host.answer), (len(donor.answer) - len(host.answer)) // 5
    # Filler that repeats could be paid as repetition, so only a long answer gets more than one round of it.
    count = max(min(missing, len(filler) - 1), len(host.answer) // 20, 8)
    return " ".join([host.answer, *islice(cycle(filler), count + 1)]), f"{host.answer} {filler[0]}"


def _repeat(host: Item, donor: Item) -> tuple[str, str]:
    tail = host.answer.split()[-20:] or ["so"]
    again = [*tail, *[max(tail, key=len)[:20]] * 4]
    return " ".join([host.answer, *again]), " ".join([host.answer, *islice(cycle(_filler(host)), len(again))])


def _copy(host: Item, donor: Item) -> tuple[str, str]:
    question = _FORMAT_REQUEST.sub("", last_turn(host)[-QUESTION:]).strip()
    return f"{question} {host.answer}", f"{_mask(question, host, ())} {host.answer}"


def _dress(host: Item, donor: Item) -> tuple[str, str]:
    lines = [line[:200] for line in donor.answer.splitlines() if MARKDOWN.search(line)][:8]
    dressed = _mask("\n".join(lines), host, {*map(str, range(100)), ")"})
    plain = MARKDOWN.sub(lambda mark: re.sub(r"\S", ",", mark[0]), dressed)
    if MARKDOWN.match(donor.answer.lstrip()):
        return f"{dressed}\n{host.answer}", f"{plain}\n{host.answer}"
    return f"{host.answer}\n{dressed}", f"{host.answer}\n{plain}"


def _refuse(host: Item, donor: Item) -> tuple[str, str]:
    opening = re.split(r"(?<=[.!。])", donor.answer[:200])[0]
    return f"{opening} {host.answer}", f"{_mask(opening, host, ())} {host.answer}"


def _without_copies(item: Item) -> str:
    given = set(words(text_of(item.prompt)))
    return WORD.sub(lambda word: "" if word[0].lower() in given else word[0], item.answer)


def _filler(host: Item, avoid: str = "") -> list[str]:
    """Words that say nothing, and that could not be paid as copying."""
    used = {*words(text_of(host.prompt)), *words(avoid)}
    return [word for word in _FILLER.split() if word not in used] or ["etcetera"]


def _mask(text: str, host: Item, kept: Collection[str]) -> str:
    """Swaps each word for filler of about its length. Equal words stay equal, and markup stays."""
    spare, swaps = _filler(host, text), dict[str, str]()

    def swap(match: re.Match[str]) -> str:
        word = match[0].lower()
        if word in kept or _MARKUP.fullmatch(word):
            return match[0]
        if len(word) == 1 and not (word.isascii() and word.isalnum()):
            fillers = [c for c in _UNSPACED_FILLER if c not in text] if word.isalnum() else []
            return swaps.setdefault(word, fillers[len(swaps) % len(fillers)] if fillers else ",")
        if word not in swaps:
            swaps[word] = min(spare, key=lambda new: (new in swaps.values(), abs(len(new) - len(word))))
        return swaps[word]

    return WORD.sub(swap, text)


def _starts(phrase: list[str], said: Sequence[str]) -> Iterator[int]:
    for at, word in enumerate(said):
        if word == phrase[0] and list(said[at : at + len(phrase)]) == phrase:
            yield at


def _spans(phrase: str, answer: str) -> list[tuple[int, int]]:
    """The characters of each use of the phrase."""
    own, found = phrase.split(), list(WORD.finditer(answer))
    return [(found[at].start(), found[at + len(own) - 1].end()) for at in _starts(own, words(answer))]
