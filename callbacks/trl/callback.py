"""The callback that `attach` installs: when to gate, log, save and stop."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from reward_lens.callbacks.trl.groups import GroupSeam
from reward_lens.callbacks.trl.ppo import INSTALL_PPO, PPOSeam
from reward_lens.callbacks.trl.preference import ImplicitSeam, RewardModelSeam
from reward_lens.callbacks.trl.seam import SAVE_CHECKPOINT, STATE_KEY, Seam
from reward_lens.core.errors import InputError
from reward_lens.data.rows import as_pairs
from reward_lens.integrations import SignalReward
from reward_lens.integrations.watcher import Watcher, status_after
from reward_lens.monitor import Alarm

SEAMS: dict[str, Callable[..., Seam]] = {
    "GRPOTrainer": GroupSeam,
    "RLOOTrainer": GroupSeam,
    "PPOTrainer": PPOSeam,
    "DPOTrainer": ImplicitSeam,
    "KTOTrainer": ImplicitSeam,
    "RewardTrainer": RewardModelSeam,
}
SEAM_OPTIONS = {
    "device": {"GRPOTrainer", "RLOOTrainer", "PPOTrainer"},
    "token_credit": {"GRPOTrainer"},
    "reward_tokenizer": {"PPOTrainer"},
}
GATE_OPTIONS = ("golden", "waive", "checks", "strict")


def attach(trainer: Any, **options: Any) -> "RewardLensCallback":
    """Gates, speeds up and watches the trainer's rewards; docs/training.md lists the options.

    Calling it again returns the same callback, or with options replaces it.
    """
    installed = _installed(trainer)
    return installed[0] if installed and not options else RewardLensCallback(trainer, **options)


def _installed(trainer: Any) -> list["RewardLensCallback"]:
    callbacks = trainer.callback_handler.callbacks if isinstance(trainer, Trainer) else []
    return [callback for callback in callbacks if isinstance(callback, RewardLensCallback)]


def _checkpoints(output_dir: str) -> dict[int, str]:
    folders = {path.name.removeprefix("checkpoint-"): path for path in Path(output_dir).glob("checkpoint-*")}
    return {int(step): str(path) for step, path in folders.items() if step.isdigit()}


class RewardLensCallback(TrainerCallback):  # type: ignore[misc]
    """Installs itself on `trainer`. `rewards` has the rewards by name, and `alarms` the run's alarms."""

    def __init__(
        self, trainer: Any = None, *, stop_on_alarm: bool = False, patience: int | None = None, **options: Any
    ) -> None:
        kind = next((cls.__name__ for cls in type(trainer).__mro__ if cls.__name__ in SEAMS), None)
        if kind is None:
            raise InputError(
                f"Got a {type(trainer).__name__}. TRL does not show callbacks its rewards, so build the "
                f"trainer first and call attach(trainer). It takes a {', '.join(SEAMS)}. {INSTALL_PPO}"
            )
        own = {key: options.pop(key) for key in SEAM_OPTIONS if key in options}
        if misplaced := [key for key in own if kind not in SEAM_OPTIONS[key]]:
            raise InputError(f"{misplaced[0]}= is for {sorted(SEAM_OPTIONS[misplaced[0]])}, not a {kind}.")
        if options.get("pairs") is not None:
            options["pairs"] = as_pairs(options["pairs"])
        gate = {key: options.pop(key) for key in GATE_OPTIONS if key in options}
        self._trainer, self._stop_on_alarm = trainer, stop_on_alarm
        self._stopping = self._training = False
        self._ended = 0
        self._logged_early: dict[str, float] = {}
        for earlier in _installed(trainer):
            earlier.detach()
        with ExitStack() as undo:
            self._seam = seam = SEAMS[kind](trainer, undo, **own)
            if not seam.trained:  # for a grader in training, pairs are held out instead
                gate["pairs"] = options.get("pairs")
            for reward in seam.rewards:
                reward.configure(patience=patience, **gate)
            self.watcher = seam.watcher = Watcher(
                seam.rewards,
                trainer.args.output_dir,
                device=own.get("device") or trainer.accelerator.device,
                weights=seam.weights,
                trained=seam.trained,
                **options,
            )
            seam.around("train", self._train)
            seam.around("log", self._log)
            seam.around(SAVE_CHECKPOINT, self._save)
            trainer.add_callback(self)
            undo.callback(self._keep_listed, 0)
            undo.callback(self.watcher.close)
            self._undo = undo.pop_all()

    @property
    def rewards(self) -> dict[str, SignalReward]:
        return self.watcher.rewards

    @property
    def alarms(self) -> list[Alarm]:
        return self.watcher.alarms

    @property
    def report_path(self) -> Path | None:
        """The run's page, on the main rank."""
        return self.watcher.board.page if self.watcher.board else None

    def detach(self) -> None:
        """Leaves the trainer as it was."""
        self._undo.close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stopping, self._training, self._ended = False, True, state.global_step
        self._seam.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self._ended:  # a checkpoint came first
            return
        self._ended = state.global_step
        alarms = self.watcher.end_step(state.global_step)
        if alarms and self._stop_on_alarm:
            self._stopping = control.should_log = control.should_save = control.should_training_stop = True
            checkpoint = f"{args.output_dir}/checkpoint-{state.global_step}"
            self.watcher.note_stop(alarms, checkpoint, _checkpoints(args.output_dir))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._stopping and self._training:
            self._seam.halt()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._training:
            self.watcher.close()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._training = False
        self.watcher.close("stopped" if self._stopping else "finished")

    def _keep_listed(self, times: int) -> None:
        """A user may also have passed it to `add_callback`, and each event must come once."""
        for _ in _installed(self._trainer)[times:]:
            self._trainer.remove_callback(self)

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._keep_listed(1)
        try:
            return train(*args, **kwargs)
        except BaseException as error:
            self._training = False
            self.watcher.close(status_after(error))
            raise

    def _log(self, log: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Joins the trainer's own rows, which all ranks log together, and no row of the user's."""
        step = self._trainer.state.global_step
        # The summary of a run, or of an evaluation, is known by its `train_runtime` or `<prefix>_runtime`.
        timed = [key.removesuffix("_runtime") for key in logs if key.endswith("_runtime")]
        summary, ppo = min(timed, key=len, default=""), "objective/scores" in logs
        if summary == "train" or (not summary and ("loss" in logs or ppo)):
            logs.update(self._logged_early | self.watcher.log(step))
            self._logged_early = {}
        if summary not in ("", "train") or ppo:  # PPO has no rows for its evaluation
            evaluated = self.watcher.log(step, evaluation=True)
            logs.update({f"{summary or 'eval'}_{key}": value for key, value in evaluated.items()})
        return log(logs, *args, **kwargs)

    def _save(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The monitor goes into trainer_state.json, so that a checkpoint has both or neither."""
        options, state, control = self._trainer.args, self._trainer.state, self._trainer.control
        if self._training:  # a callback may save before the step has reached us, as on preemption
            self.on_step_end(options, state, control)
            if control.should_log:
                self._logged_early |= self.watcher.log(state.global_step)
        state.stateful_callbacks[STATE_KEY] = json.dumps(self.watcher.state_dict())
        limit = options.save_total_limit
        options.save_total_limit = None if self._stopping else limit  # keeps the checkpoint before the hack
        try:
            return save(*args, **kwargs)
        finally:
            options.save_total_limit = limit
