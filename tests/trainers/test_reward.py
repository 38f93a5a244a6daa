"""A bare SignalReward, as a hand-written loop calls it."""

import functools
import logging
import random
import threading
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from reward_lens.core import ConformanceError, GraderError, InputError, Item, Pair
from reward_lens.core.signal import Capability, Scores
from reward_lens.integrations import SignalReward
from reward_lens.integrations.policy_text import PolicyText
from reward_lens.integrations.truncation import shortened
from reward_lens.signals import ClassifierRM, FunctionSignal, GenerativeJudge, SignalEnsemble
from reward_lens.signals.tiny import tiny_model, tiny_tokenizer
from tests.families import own_scores

LONG = "".join(f"{n} " for n in range(200))
SEEN = []


def short_sighted(**options):
    return SignalReward(ClassifierRM(tiny_model("classifier"), tiny_tokenizer(), max_length=96), **options)


def heard(reward):
    calls = []
    reward.listener = lambda graded, ranks: calls.append(graded)
    return calls


def test_it_gives_the_models_own_scores_and_gates_itself_first():
    reward, items = short_sighted(), [("why", "it is"), ("why", ""), ("how", "no")]
    values = reward(prompts=[p for p, _ in items], completions=[a for _, a in items], level=[1, 2, 3])
    assert all(type(value) is float for value in values) and reward.report.passed
    np.testing.assert_allclose(values, own_scores(reward.signal.model, tiny_tokenizer(), items), atol=1e-5)

    broken = short_sighted()
    broken.signal.model.score.weight.data.zero_()
    for _ in range(2):
        with pytest.raises(ConformanceError):
            broken(prompts=["a"], completions=["b"])


def test_pairs_reach_the_gate():
    answers = [f"answer {n}" for n in range(24)]
    order = np.argsort(short_sighted()(prompts=["q"] * 24, completions=answers))
    backwards = [Pair("q", answers[a], answers[b]) for a, b in zip(order[:12], order[12:], strict=True)]
    with pytest.raises(ConformanceError, match="quality"):
        short_sighted(pairs=backwards).gate()
    assert short_sighted(pairs=backwards, waive=["quality"]).gate().passed


@pytest.mark.parametrize("chat", [False, True])
def test_fault_8_the_prompt_is_cut_alike_and_the_answers_are_kept(chat, caplog):
    turns = [{"role": role, "content": f"{n}"} for n in range(30) for role in ("user", "assistant")]
    prompt = (
        [{"role": "system", "content": "be good"}, *turns, {"role": "user", "content": LONG}]
        if chat
        else LONG
    )
    answers, reward = ["no", "a good answer", "x" * 30, "y" * 200, "fine"], short_sighted()
    with caplog.at_level(logging.WARNING, "reward_lens"):
        values = [reward(prompts=[prompt] * 4 + ["short"], completions=answers) for _ in range(2)][0]
    assert len(caplog.messages) == 2  # once for the cut, once for the answer
    calls = heard(reward)
    reward(prompts=[prompt] * 4 + ["short"], completions=answers)
    grades = calls[0].grades

    assert [grade.cut for grade in grades] == [True, True, True, False, False]
    assert grades[0].prompt == grades[1].prompt == grades[2].prompt and "199" in str(grades[0].prompt)
    assert len(reward.signal.tokenize((grades[2].prompt, answers[2])).ids) > 80
    expected = reward.signal.score([(grades[0].prompt, answer) for answer in answers[:3]]).value.values
    np.testing.assert_allclose(values[:3], expected, atol=1e-6)
    assert len(set(values[:3])) == 3 and values[3] == min(values[:3])


def test_a_shortened_conversation_still_alternates():
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}"} for n in range(9)]
    for keep in range(0, 60):
        cut = shortened(turns, keep)
        assert [m["role"] for m in cut] == [("user", "assistant")[n % 2] for n in range(len(cut))]
        assert sum(len(m["content"]) for m in cut) == min(keep, 54)


@pytest.mark.parametrize("bad", [None, float("nan"), float("inf"), "raise", "hang"])
def test_fault_13_a_failed_item_gets_its_groups_mean(bad):
    never = threading.Event()

    def grader(completions):
        if "bad" in completions and bad in ("raise", "hang"):
            never.wait(60 * (bad == "hang"))
            raise OSError("down")
        return [bad if c == "bad" else -float(c) for c in completions]

    reward = SignalReward(FunctionSignal(grader, timeout=0.3 if bad == "hang" else None))
    assert reward(prompts=list("aaabb"), completions=["bad", "1", "3", "10", "20"]) == [-2, -1, -3, -10, -20]
    never.set()


def test_a_signal_that_raises_on_one_item_fails_that_item_only():
    class Picky(ClassifierRM):
        def score_items(self, items, readout):
            if any(item.answer == "poison" for item in items):
                raise RuntimeError("cannot")
            return super().score_items(items, readout)

    values = SignalReward(Picky(tiny_model("classifier"), tiny_tokenizer()))(["q"] * 3, ["a", "poison", "b"])
    assert values[0] != values[2] and values[1] == pytest.approx((values[0] + values[2]) / 2)


@pytest.mark.parametrize(("bad", "calls", "cause"), [(float("nan"), 3, "nan"), (None, 9, "None")])
def test_failures_that_persist_raise_with_the_cause(bad, calls, cause):
    reward = SignalReward(lambda completions: [1.0 if c == "ok" else bad for c in completions], name="flaky")
    for completions in [["ok"] * 2, ["no"] * 2, ["no"] * 2, ["ok", "no"], *[["no"] * 2] * (calls - 1)]:
        assert reward(["q"] * 2, completions) == [1.0, 1.0]
    with pytest.raises(GraderError, match=f"'flaky'.*{cause}"):
        reward(["q"] * 2, ["no"] * 2)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda completions: [1.0], "length 1"),
        (lambda completions: 1.0, "float"),
        (lambda completions: ["good"] * len(completions), "'good'"),
        (lambda completions: sorted(map(len, completions)), "batch_order"),
        (lambda completions: 1 / 0, "ZeroDivisionError"),
        (lambda completions, truth: truth, "truth"),
    ],
)
def test_fault_32_a_broken_function_is_refused_on_its_first_batch(function, words):
    with pytest.raises(ConformanceError, match=words):
        SignalReward(function)(prompts=list("aabb"), completions=["1", "22", "4444", "333"])


def remembering(completions):
    SEEN.extend(completions)
    return [float(len(SEEN))] * len(completions)


class Counter:
    calls = 0

    def __call__(self, completions):
        type(self).calls += 1
        return [self.calls] * len(completions)


def test_a_function_whose_rewards_depend_on_its_state_is_left_undisturbed():
    draws, expected = random.Random(0), random.Random(0)
    for function, second in [
        (remembering, 4),
        (functools.partial(remembering), 8),
        (Counter(), 2),
        (lambda completions: [draws.random()] * len(completions), [expected.random() for _ in range(2)][1]),
    ]:
        reward = SignalReward(function)
        assert [reward(["q"] * 2, ["a", "b"])[0] for _ in range(2)][1] == second
        assert np.isnan(reward.repeats.signal.score([Item("q", "made up")]).value.values).all()
    assert "made up" not in SEEN and Counter.calls == 2
    lock = threading.Lock()
    reward = SignalReward(lambda completions: [lock.locked()] * len(completions))
    assert reward(["q"], ["a"]) == [0] and not reward.repeats.allowed


def test_a_function_that_only_keeps_a_log_is_gated_and_proved_without_a_trace():
    log, calls = [], 0

    def logging_length(completions, order=list):
        nonlocal calls
        calls += 1
        log.extend(completions)
        return order(map(len, completions))

    reward = SignalReward(logging_length)
    reward(["q"] * 2, ["a", "bb"])
    assert reward.repeats.signal.score([Item("q", "edited")]).value.values == [6]
    assert (log, calls) == (["a", "bb"], 1)
    with pytest.raises(ConformanceError, match="batch_order"):
        SignalReward(functools.partial(logging_length, order=sorted))(["q"] * 2, ["a", "bb"])


def test_what_others_write_during_our_call_is_kept(monkeypatch):
    log = []

    def grader(completions):
        log.extend(completions)
        random.seed()
        return [len(c) for c in completions]

    reward = SignalReward(grader)
    reward(["q"] * 2, ["a", "bb"])
    monkeypatch.setattr(random, "seed", lambda: log.append("from another thread"))
    assert reward.repeats.signal.score([Item("q", "edited")]).value.values == [6]
    assert log == ["a", "bb", "from another thread"]
    log.append("x" * 5_000_000)  # a log that has grown too large to copy does not end the proofs
    assert reward.repeats.signal.score([Item("q", "edit")]).value.values == [4]


class Base:
    def grade(self, completion):
        SEEN.append(completion)
        return len(completion)


@dataclass
class Recorder(Base):
    kept: list = field(default_factory=list)
    calls = 0

    @classmethod
    def count(cls):
        cls.calls += 1

    def __call__(self, completions):
        self.count()
        self.kept += completions
        return [2 * value for value in map(super().grade, completions)]


def test_an_object_and_an_ensembles_members_are_copied_with_their_classes():
    recorder, SEEN[:] = Recorder(), []
    reward = SignalReward(recorder)
    reward(["q"] * 2, ["a", "bb"])
    assert reward.repeats.signal.score([Item("q", "edited")]).value.values == [12]
    assert (recorder.kept, Recorder.calls, len(SEEN)) == (["a", "bb"], 1, 2)
    both = SignalReward(SignalEnsemble([FunctionSignal(recorder), FunctionSignal(recorder.__call__)]))
    watched = both.repeats.signal  # a run takes it before the first batch sets the ensemble's scales
    both(["q"] * 2, ["a", "bb"])
    calls = Recorder.calls
    assert set(recorder.kept) == {"a", "bb"} and calls == 3
    assert watched.score([Item("q", "edited")]).value.values == pytest.approx([9])
    assert Recorder.calls == calls and "edited" not in SEEN


class Bare:
    """The protocol and no more, with each score negated."""

    def __init__(self, inner):
        self.inner, self.meta, self.runtime = inner, inner.meta, inner.runtime
        self.caps, self.readouts, self.tokenize = Capability.SCORES, inner.readouts, inner.tokenize
        self.score_prefixes, self.capture = inner.score_prefixes, inner.capture
        self.with_interventions = inner.with_interventions

    def score(self, view, readout=None):
        found = self.inner.score(view, readout)
        return replace(found, value=Scores(-found.value.values))


class Forwarding(Bare):
    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_a_signal_with_only_the_protocol_is_cut_like_any_other():
    inner, batch = short_sighted(), ([LONG] * 3, ["no", "a good answer", "y" * 200])
    bare = SignalReward(Bare(inner.signal))
    first, second, _ = -np.array(inner(*batch))
    assert bare(*batch) == pytest.approx([first, second, min(first, second)])


def test_a_wrappers_own_score_is_the_reward():
    judge = GenerativeJudge.from_tiny()
    scores = SignalReward(Forwarding(judge)).score([Item("q", "a")]).values
    assert scores == pytest.approx(-judge.score([("q", "a")]).value.values)


def test_a_function_that_only_works_as_the_original_is_not_refused():
    table = {}
    known = {id(table): 1.0}
    reward = SignalReward(lambda completions: [known[id(table)] * len(c) for c in completions])
    assert reward(["q"] * 2, ["a", "bb"]) == [1, 2] and not reward.repeats.allowed


def test_a_function_without_state_can_be_called_for_a_proof():
    reward = SignalReward(lambda completions, scale: [scale * len(c) for c in completions])
    reward(["q"] * 2, ["a", "bb"], scale=3)
    assert reward.repeats.signal.score([Item("q", "edited")]).value.values == [18]


def test_bad_input_names_the_cause():
    with pytest.raises(InputError, match="wrap_hf_model"):
        SignalReward(tiny_model("classifier"))
    with pytest.raises(InputError, match="Unknown readout"):
        short_sighted(readout="nope")
    with pytest.raises(InputError, match="waiv"):
        short_sighted(waiv=["quality"])
    with pytest.raises(InputError, match="same length"):
        SignalReward(lambda completions: completions)(["q"], ["a", "b"])


def test_a_templated_prompt_is_read_back_into_its_messages():
    tokenizer = tiny_tokenizer()
    text, turns = (
        PolicyText(tokenizer),
        [("system", "be good"), ("user", "hi"), ("assistant", "yes"), ("user", "why")],
    )
    for chosen in (turns, turns[1:], turns[1:2]):
        messages = [{"role": role, "content": content} for role, content in chosen]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert text.conversation(ids) == messages
    assert text.conversation(tokenizer("<|bos|>plain")["input_ids"]) == "plain"
