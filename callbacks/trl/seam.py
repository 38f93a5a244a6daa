"""Where we join a trainer. Every private name of TRL and transformers that we rely on is in this file."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from itertools import count
from typing import Any

from reward_lens.core.errors import CapabilityError
from reward_lens.integrations import SignalReward, Watcher

ASYNC_LOOP = "async_loop"
CALCULATE_REWARDS = "_calculate_rewards"
GENERATE_AND_SCORE = "_generate_and_score_completions"
POLICY_LOSS = "_compute_loss"
SAVE_CHECKPOINT = "_save_checkpoint"
STATE_KEY = "reward_lens"  # in the checkpoint's trainer_state.json


class Seam:
    """A subclass finds one kind of trainer's rewards, and feeds the `watcher`. `undo` takes it all back."""

    watcher: Watcher
    """Set by the callback, which makes it of `rewards`, `weights` and `trained`."""

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self.trainer, self.undo = trainer, undo
        self.rewards: list[SignalReward] = []
        self.weights: list[float] | None = None
        self.trained: str | None = None
        self.notes: list[str] = []
        self.batch_numbers = count()  # they keep apart the groups of batches that share a step

    def start(self) -> None:
        """Gates the rewards and opens the record; on resume, where the checkpoint left it."""
        state = self.trainer.state
        saved = state.stateful_callbacks.get(STATE_KEY) if state.global_step else None
        self.watcher.start(state.global_step, json.loads(saved) if saved else None)
        for note in self.notes:
            self.watcher.note(note)

    def ensure_started(self) -> None:
        """`evaluate()` fires no event before it calls the rewards."""
        if not self.watcher.started:
            self.start()

    def halt(self) -> None:
        """An alarm's checkpoint is saved. Most trainers stop by themselves now."""

    def replace(self, owner: Any, name: str, value: Any) -> None:
        """Sets an attribute of this one object."""
        if name in vars(owner):
            self.undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def around(self, name: str, wrapper: Callable[..., Any]) -> None:
        """The trainer's method becomes `wrapper(method, ...)`."""
        if not hasattr(self.trainer, name):
            raise CapabilityError(
                f"This {type(self.trainer).__name__} has no {name}, which attach relies on. Install trl 1.21 "
                "or 1.12, or pass SignalRewards to the trainer without attach."
            )
        method = getattr(self.trainer, name)
        self.replace(self.trainer, name, wraps(method)(partial(wrapper, method)))

    def unwrapped(self, model: Any) -> Any:
        return self.trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
