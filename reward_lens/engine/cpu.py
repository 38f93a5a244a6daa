"""Speed on a CPU: faster kernels, an allocator that keeps its pages, and one team of threads."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reward_lens.engine.private import onednn_linear

# Under this many multiplications a product is over before oneDNN has set it up.
WORTH_IT = 1 << 22
ON_AMD = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name")) and torch.backends.mkldnn.is_available()


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is nn.functional.linear and not kwargs and _suits(*args[:2]):
            return onednn_linear(*args)
        return func(*args, **(kwargs or {}))


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.ndim == 2
    return plain and inputs.dtype == weight.dtype == torch.float32 and inputs.numel() * len(weight) > WORTH_IT


def fast_matmul(weight: Tensor, tokens: int) -> AbstractContextManager[Any]:
    """Sends fp32 products on x86 to oneDNN, which on AMD is twice as fast as torch's default, MKL.

    It is for forwards without gradients, of `tokens` tokens through a model with this [n, width] weight.
    """
    x86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    large = tokens * weight.shape[-1] ** 2 > WORTH_IT
    suited = weight.is_cpu and weight.dtype == torch.float32 and not torch.is_grad_enabled()
    return (
        _OneDnnLinear()
        if x86 and large and suited and not torch.is_autocast_enabled("cpu")
        else nullcontext()
    )


def suits_onednn_attention(query: Tensor, key: Tensor) -> bool:
    """The fused kernel runs on MKL, so on AMD two plain products beat it once they are large."""
    each_product = query.numel() // key.shape[1] * len(key)
    usual_shape = len(query) % 32 == 0 and query.itemsize <= 4
    return ON_AMD and query.is_cpu and usual_shape and each_product > WORTH_IT


def onednn_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attention in fp32 on [tokens, heads, d], with the heads that share their keys as one matrix."""
    # oneDNN compiles and keeps half a megabyte for each shape, so the keys come in 16 sizes per doubling.
    spare = -len(key) % (1 << max(len(key).bit_length() - 5, 0))
    key, value = (nn.functional.pad(states, (0, 0, 0, 0, 0, spare)) for states in (key, value))
    mask = nn.functional.pad(mask, (0, spare), value=-torch.inf)
    grouped = (query.float() * scale).unflatten(1, (key.shape[1], -1))
    outputs = []
    for queries, keys, values in zip(grouped.unbind(1), key.unbind(1), value.unbind(1), strict=True):
        logits = onednn_linear(queries.contiguous(), keys.float().contiguous()).add_(mask[:, None])
        outputs.append(onednn_linear(torch.softmax(logits, -1, out=logits), values.float().T.contiguous()))
    return torch.cat(outputs, dim=1).to(value.dtype)


def keep_freed_memory() -> None:
    """Stops glibc from handing each layer's activations back to the system, which costs a third of the time.

    It keeps up to twice the largest block that it has seen freed, if that was under 32 MB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def dismiss_threads() -> None:
    """Ends this thread's OpenMP helpers, for when another thread is to run the model.

    With more helpers than cores, libgomp's sleep between operations, which costs up to half as much again.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(1)  # a soft pause: they come back when they are needed
