"""Every use that the engine and the gate make of a private part of torch, transformers or accelerate."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def uncompiled(model: nn.Module) -> nn.Module:
    """What `torch.compile` wraps."""
    return getattr(model, "_orig_mod", model)


def changes_in_place(weight: Tensor) -> int:
    """How many there have been. Those made through `.data` are not counted."""
    return 0 if weight.is_inference() else weight._version


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


def without_function_modes() -> AbstractContextManager[Any]:
    """Spares code of many small steps the detour that each takes through a `TorchFunctionMode`."""
    return torch._C.DisableTorchFunction()


def was_loaded(weight: Tensor) -> bool:
    """transformers marks the weights that it read from a checkpoint."""
    return getattr(weight, "_is_hf_initialized", False)


@contextmanager
def attention_implementation(config: Any, name: str) -> Iterator[None]:
    """Swaps the kernel by its field, since transformers' setter refuses or warns for many models."""
    configs = [config, *(c for key in config.sub_configs if (c := getattr(config, key, None)) is not None)]
    before = [each._attn_implementation_internal for each in configs]
    try:
        for each in configs:
            each._attn_implementation_internal = name
        yield
    finally:
        for each, implementation in zip(configs, before, strict=True):
            each._attn_implementation_internal = implementation


def is_dispatched(model: nn.Module) -> bool:
    """Whether accelerate brings the model's weights to each forward."""
    return any(hasattr(module, "_hf_hook") for module in model.modules())


@contextmanager
def plain_forward(model: nn.Module) -> Iterator[None]:
    """Steps around the autocast that accelerate wraps `forward` in for mixed precision."""
    fields = vars(model)
    wrapped = fields.get("forward") if "_original_forward" in fields else None
    try:
        if wrapped:
            fields["forward"] = fields["_original_forward"]
        yield
    finally:
        if wrapped:
            fields["forward"] = wrapped
