"""When a grader has failed for too long."""

from collections.abc import Sequence

from reward_lens.core.errors import GraderError, InputError
from reward_lens.integrations.grades import Grade

MOST_PROMPTS = 50_000  # that are remembered


class Patience:
    """Counts the batches that a grader fails, and raises `GraderError` when the run should stop.

    Errors on most of a batch are allowed `batches - 1` times running. A batch in which nothing had a
    reward can be the data's doing, so it gets three times that, or three times the longest such run so far.
    A batch that is left to other rewards counts among those only on evidence: the function has graded one of
    its prompts before, or has never graded anything although the prompts have come round again.
    """

    def __init__(self, batches: int) -> None:
        if not isinstance(batches, int) or batches < 1:
            raise InputError(f"patience is {batches!r}; pass a number of batches, 1 or more.")
        self._batches = self._longest_silence = batches
        self._failing = self._silent = self._idle = 0
        self._graded: set[int] = set()
        self._passed_over: set[int] = set()

    @property
    def idle(self) -> bool:
        """Whether it has left everything to other rewards for long enough to tell the user."""
        return self._idle >= (3 * self._batches if self._graded else self._batches)

    def check(self, name: str, grades: Sequence[Grade]) -> None:
        """Takes one batch's settled grades, from all ranks."""
        asked = [grade for grade in grades if grade.status != "inapplicable"]
        self._idle = 0 if asked else self._idle + 1
        if not asked and self._should_have_graded(grades):
            asked = list(grades)
        if not asked:
            return
        if len(self._graded) < MOST_PROMPTS:
            self._graded |= _prompts([grade for grade in asked if grade.status == "scored"])
        errors = [grade for grade in asked if grade.status == "failed"]
        self._failing = self._failing + 1 if 2 * len(errors) > len(asked) else 0
        if any(grade.status == "scored" for grade in asked):
            self._longest_silence, self._silent = max(self._longest_silence, self._silent), 0
        else:
            self._silent += 1
        if self._failing >= self._batches or self._silent >= 3 * self._longest_silence:
            running, self._failing, self._silent = max(self._failing, self._silent), 0, 0
            raise GraderError(
                f"The reward {name!r} has failed on most of {running} batches in a row: "
                f"{(errors or asked)[0].reason}. Fix the grader, or raise patience= if this will pass."
            )

    def _should_have_graded(self, grades: Sequence[Grade]) -> bool:
        prompts = _prompts(grades)
        if self._graded:
            return not self._graded.isdisjoint(prompts)
        again = prompts <= self._passed_over
        if len(self._passed_over) < MOST_PROMPTS:
            self._passed_over |= prompts
        return again


def _prompts(grades: Sequence[Grade]) -> set[int]:
    return {hash(repr(grade.prompt)) for grade in grades}
