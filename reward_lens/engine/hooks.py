"""Hooks that read, replace or spare a module's activations, with batch and position as one axis."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Tap = Callable[[Tensor], Tensor]
"""Sees the [tokens, d] activations at a site, and returns what the model should go on with."""


def tap_input(module: nn.Module, tap: Tap) -> RemovableHandle:
    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if args:
            return _tapped(args, tap), kwargs
        return args, {**kwargs, "hidden_states": _tapped(kwargs["hidden_states"], tap)}

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def tap_output(module: nn.Module, tap: Tap) -> RemovableHandle:
    return module.register_forward_hook(lambda _, __, output: _tapped(output, tap))


@contextmanager
def only_at(module: nn.Module, slots: Tensor) -> Iterator[None]:
    """The module computes only these tokens. The others get NaN, so that any use of them shows."""
    shapes = []

    def gather(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        [states] = args
        shapes.append(states.shape[:-1])
        chosen = states.flatten(0, -2)[slots.to(states.device)]
        return chosen if states.ndim == 2 else chosen[None]

    def scatter(_: nn.Module, __: Any, output: Any) -> Any:
        chosen = output if isinstance(output, Tensor) else output[0]
        states = chosen.new_full((*shapes.pop(), chosen.shape[-1]), torch.nan)
        states.flatten(0, -2)[slots.to(states.device)] = chosen.flatten(0, -2)
        return states if isinstance(output, Tensor) else (states, *output[1:])

    with module.register_forward_pre_hook(gather), module.register_forward_hook(scatter):
        yield


def _tapped(value: Any, tap: Tap) -> Any:
    if isinstance(value, Tensor):
        return tap(value.flatten(0, -2)).reshape(value.shape)
    return type(value)([_tapped(value[0], tap), *value[1:]])
