"""A digest of every weight, which follows the model as it is trained or cast."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from reward_lens.core.serial import content_hash
from reward_lens.engine.private import changes_in_place

HASHING_THREADS = 8  # each may hold one tensor's copy from a GPU


class WeightDigest:
    """Calling it hashes again only the tensors that changed since the last call."""

    def __init__(self, *modules: nn.Module) -> None:
        self._modules = modules
        self._digests: dict[object, str] = {}

    def __call__(self) -> str:
        weights = (weight for module in self._modules for weight in module.parameters())
        now = {(index, weight_state(weight)): weight for index, weight in enumerate(weights)}
        changed = [key for key in now if key not in self._digests]
        with ThreadPoolExecutor(HASHING_THREADS) as pool:
            digests = (pool.map if len(changed) > 2 else map)(_digest, [now[key] for key in changed])
            known = self._digests | dict(zip(changed, digests, strict=True))
        self._digests = {key: known[key] for key in now}
        return content_hash(list(self._digests.values()))


def weight_state(weight: Tensor) -> object:
    """What is cheap to read of a weight, and changes when it does."""
    # A few values show most changes made through `.data`, where reading them does not stall a GPU.
    glimpse = repr(weight.data.flatten()[-4:].tolist()) if weight.is_cpu else ""
    return weight.data_ptr(), changes_in_place(weight), glimpse


def _digest(weight: Tensor) -> str:
    digest = hashlib.sha256(f"{weight.dtype}{tuple(weight.shape)}".encode())
    if not weight.is_meta:
        digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
