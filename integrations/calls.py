"""What TRL passes to a reward function, and what its trainer can add."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reward_lens.core.errors import InputError
from reward_lens.core.items import Item
from reward_lens.integrations.policy_text import PolicyText

Arguments = Mapping[str, Any]
"""The keywords of one call: `prompts`, `completions`, the dataset's columns and the trainer's extras."""

ID_COLUMNS = ("completion_ids", "sequence_ids")


def is_column(value: Any, arguments: Arguments) -> bool:
    sized = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return sized and len(value) == len(arguments["completions"])


def items_of(arguments: Arguments) -> list[Item]:
    prompts, completions = arguments["prompts"], arguments["completions"]
    if isinstance(completions, str) or isinstance(prompts, str) or len(prompts) != len(completions):
        raise InputError("prompts and completions must be lists of the same length, one entry per rollout.")
    names = [
        k for k in arguments if k not in ("prompts", "completions") and is_column(arguments[k], arguments)
    ]
    return [
        Item(prompt, completion, columns={name: arguments[name][row] for name in names})
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
    ]


def columns_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """One list for each name that any row has, with None where a row lacks it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def with_plain_columns(items: Sequence[Item]) -> list[Item]:
    """With only the columns worth sending between ranks and recording: no ids, images or environments."""
    names = [k for item in items[:1] for k, v in item.columns.items() if k not in ID_COLUMNS and _is_json(v)]
    return [replace(item, columns={name: item.columns[name] for name in names}) for item in items]


def trainer_of(arguments: Arguments) -> Any:
    """The TRL trainer that makes this call, or None. It passes one of its own methods as `log_metric`."""
    return getattr(arguments.get("log_metric"), "__self__", None)


def policy_of(trainer: Any) -> PolicyText:
    template = getattr(trainer, "chat_template", None)
    options = trainer.chat_template_kwargs | ({"chat_template": template} if template else {})
    return PolicyText(trainer.processing_class, options)


def groups_of(trainer: Any, count: int) -> list[int]:
    """TRL's groups: runs of rows, over all ranks' rows in order."""
    size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
    return [index // size for index in range(count)]


def _is_json(value: Any) -> bool:
    try:
        return bool(json.dumps(value))
    except (TypeError, ValueError):
        return False
