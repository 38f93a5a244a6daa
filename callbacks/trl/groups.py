"""GRPO and RLOO."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reward_lens.callbacks.trl.credit import TokenCredit, with_credit
from reward_lens.callbacks.trl.models import MovedReward, moved_signal, restore_pad_id, whole_model
from reward_lens.callbacks.trl.seam import ASYNC_LOOP, CALCULATE_REWARDS, Seam
from reward_lens.core.errors import CapabilityError
from reward_lens.integrations import SignalReward
from reward_lens.integrations.calls import Arguments, groups_of, policy_of
from reward_lens.integrations.grades import Graded, withdraw_failures

Calls = dict[int, tuple[Graded, Arguments]]
"""One rank's call of each reward, by the reward's place."""


class GroupSeam(Seam):
    """TRL still makes each call and the table of rewards. We then mend the rows that had no score."""

    def __init__(self, trainer: Any, undo: ExitStack, device: Any = None, token_credit: bool = False) -> None:
        super().__init__(trainer, undo)
        self._policy, functions = policy_of(trainer), []
        for function, name, tokenizer in zip(
            trainer.reward_funcs, trainer.reward_func_names, trainer.reward_processing_classes, strict=True
        ):
            if isinstance(function, nn.Module):
                function = self._move(function, tokenizer, name or "reward_model", device)
            functions.append(function)
            reward = function if isinstance(function, SignalReward) else SignalReward(function, name=name)
            reward.policy = self._policy
            self.rewards.append(reward)
        self.weights = trainer.reward_weights.tolist()
        self.replace(trainer, "reward_funcs", functions)
        self.around(CALCULATE_REWARDS, self._calculate_rewards)
        self._credit = TokenCredit(self) if token_credit else None

    def _move(self, model: Any, tokenizer: Any, name: str, device: Any) -> MovedReward:
        model, template = whole_model(self, model), self.trainer.chat_template_kwargs
        restore_pad_id(self, model, tokenizer, name)
        # The gate's plain-text items must be read as this run's rollouts are.
        form = "chat" if tokenizer.chat_template and _is_conversational(self.trainer) else "raw"
        signal = moved_signal(
            self, model, tokenizer, name, device=device, format=form, template_kwargs=template
        )
        return MovedReward(signal, name=name)

    def _calculate_rewards(self, calculate: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.ensure_started()
        trainer, watcher = self.trainer, self.watcher
        table, calls = self._grade(partial(calculate, *args, **kwargs))
        by_rank = watcher.ranks.together(partial(self._finish, table, calls))
        columns = [Graded.joined(parts) for parts in zip(*by_rank, strict=True)]

        weights, batch = trainer.reward_weights.tolist(), next(self.batch_numbers)
        groups = [(batch, group) for group in groups_of(trainer, len(table))]
        covered = {row for c in columns for row, grade in enumerate(c.grades) if grade.status != "none"}
        for reward, column, weight in zip(self.rewards, columns, weights, strict=True):
            reward.settle(column, groups, weight, covered)
        withdraw_failures(columns, weights)
        for name, column in zip(watcher.rewards, columns, strict=True):
            watcher.take(name, column, evaluation=not trainer.model.training)
        if self._credit:
            self._credit.take(columns, weights, size=groups.count(groups[0]))

        ours = table.new_tensor([[grade.value for grade in column.grades] for column in columns]).T
        overlong = table.new_tensor([[g.status == "overlong" for g in c.grades] for c in columns]).T.bool()
        return torch.where(overlong | ours.isnan(), ours, table).contiguous()

    def _grade(self, calculate: Callable[[], Tensor]) -> tuple[Tensor, Calls]:
        """TRL's table for all ranks, made with our grading in place of each of its reward functions."""
        trainer, threads = self.trainer, ThreadPoolExecutor(len(self.rewards))
        loop = getattr(trainer, ASYNC_LOOP, None)  # TRL has one only if a function is async
        calls: Calls = {}

        def tap(index: int, /, **arguments: Any) -> list[float]:
            reward = self.rewards[index]
            graded = reward.grade(arguments, self.watcher.ranks, loop)
            calls[index] = graded, arguments
            return [reward.usual if grade.status == "overlong" else grade.value for grade in graded.grades]

        async def async_tap(index: int, /, **arguments: Any) -> list[float]:
            waiting = threads.submit(tap, index, **arguments)  # the function itself runs on `loop`
            return await asyncio.wrap_future(waiting)

        functions = trainer.reward_funcs
        awaited = [loop is not None and getattr(reward.signal, "is_async", False) for reward in self.rewards]
        trainer.reward_funcs = [partial(async_tap if wait else tap, i) for i, wait in enumerate(awaited)]
        try:
            return calculate(), calls
        finally:
            trainer.reward_funcs = functions
            threads.shutdown(wait=False)

    def _finish(self, table: Tensor, calls: Calls) -> list[Graded]:
        """This rank's grades under each reward, with what had to wait until all of them had been called."""
        shapes = {(len(graded.grades) * self.watcher.ranks.count, len(calls)) for graded, _ in calls.values()}
        if len(calls) != len(self.rewards) or shapes != {tuple(table.shape)}:
            raise CapabilityError(
                f"{type(self.trainer).__name__} does not call each reward once on the whole batch, so attach "
                "cannot follow it. Give it SignalRewards without attach; they gate themselves."
            )
        columns = []
        for index, reward in enumerate(self.rewards):
            graded, arguments = calls[index]
            if self._credit:
                ids = arguments["completion_ids"]
                graded.grades = with_credit(reward, graded.grades, ids, self._policy.pieces)
            columns.append(reward.finish_gate(graded, arguments))
        return columns


def _is_conversational(trainer: Any) -> bool:
    held_out = trainer.eval_dataset
    data = [trainer.train_dataset, *(held_out.values() if isinstance(held_out, dict) else [held_out])]
    first_rows: list[Any] = [next(iter(rows), {}) for rows in data if rows is not None]
    return bool(first_rows) and all(isinstance(row.get("prompt"), list) for row in first_rows)
