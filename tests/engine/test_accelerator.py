"""The accelerator's path: its logic on the CPU, with a plain stand-in for the flash kernel, and on a GPU."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from reward_lens.engine import Engine, attention, timing
from reward_lens.signals import wrap_hf_model
from tests.engine.test_budget import forward_sizes
from tests.engine.test_exactness import GROUPS
from tests.families import DECODERS, build, own_scores

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def plain_varlen(
    query, key, value, query_bounds, key_bounds, max_q, max_k, *, scale, window_size, enable_gqa
):
    """What flash attention computes, one sequence at a time."""
    assert window_size == (-1, 0) and query_bounds.dtype == key_bounds.dtype == torch.int32
    assert (max_q, max_k) == (query_bounds.diff().max(), key_bounds.diff().max())
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        q, k, v = (t.transpose(0, 1)[None] for t in (query[a:b], key[c:d], value[c:d]))
        mask = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a))
        outputs.append(scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa)[0])
    return torch.cat(outputs, dim=1).transpose(0, 1)


@pytest.fixture
def flash_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(Engine, "on_cpu", False)
    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: calls.append(1) or plain_varlen(*a, **k))
    monkeypatch.setattr(timing, "packing_cost", lambda *_: 1.0)
    return calls


@pytest.mark.parametrize(("family", "flash_layers"), [("llama", 2), ("gpt2", 2), ("qwen2", 1), ("gemma2", 0)])
def test_flash_takes_one_call_for_each_layer_that_is_plainly_causal(family, flash_layers, flash_calls):
    model, tokenizer = build(family)
    expected, signal = own_scores(model, tokenizer, GROUPS), wrap_hf_model(model, tokenizer)
    flash_calls.clear()
    np.testing.assert_allclose(signal.score(GROUPS).value.values, expected, atol=1e-5)
    assert len(flash_calls) == flash_layers
    in_pieces = wrap_hf_model(model, tokenizer, token_budget=23)
    np.testing.assert_allclose(in_pieces.score(GROUPS).value.values, expected, atol=1e-5)


@pytest.mark.parametrize("kernel", [lambda query, *_, **__: query, lambda *_, **__: 1 / 0])
def test_a_flash_kernel_that_is_wrong_or_missing_is_not_used(kernel, flash_calls, monkeypatch):
    monkeypatch.setattr(attention, "varlen_attn", kernel)
    model, tokenizer = build("llama")
    signal = wrap_hf_model(model, tokenizer)
    assert (signal.runtime.batching, signal.engine.findings.flash) == ("packed", False)
    np.testing.assert_allclose(
        signal.score(GROUPS).value.values, own_scores(model, tokenizer, GROUPS), atol=1e-5
    )


def test_costly_packing_is_used_only_where_sharing_pays_for_it(monkeypatch):
    signal = wrap_hf_model(*build("llama"))
    assert timing.packing_cost(signal.engine, signal.tokenize(GROUPS[0]).ids, flash=False) >= 1
    monkeypatch.setattr(Engine, "findings", replace(signal.engine.findings, packing_cost=2.0))
    sizes = forward_sizes(signal)
    for items, packs in [([("p" * 90, a) for a in "abcd"], True), ([(p * 90, "a") for p in "abcd"], False)]:
        sizes.clear()
        signal.score(items)
        assert (sum(sizes) < 4 * len(signal.tokenize(items[0]).ids)) == packs


@pytest.mark.parametrize(("empty_forward", "shares"), [(0.001, True), (0.5, False)])
def test_a_cache_is_used_only_where_it_pays_for_more_forwards(empty_forward, shares, monkeypatch):
    monkeypatch.setattr(Engine, "on_cpu", False)
    monkeypatch.setattr(timing, "_seconds", lambda _, rows, __: empty_forward if len(rows) == 1 else 1.0)
    signal = wrap_hf_model(*build("bloom"))
    sizes = forward_sizes(signal)
    signal.score([("p" * 90, answer) for answer in "abcd"])
    assert len(sizes) == (2 if shares else 1)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_groups_equal_the_own_forward_on_a_gpu(family, dtype, tolerance):
    model, tokenizer = build(family)
    signal = wrap_hf_model(model.to(dtype), tokenizer, device="cuda")
    assert signal.runtime.batching == DECODERS[family][1]
    expected = own_scores(model, tokenizer, GROUPS)
    np.testing.assert_allclose(signal.score(GROUPS).value.values, expected, atol=tolerance)


@needs_gpu
@pytest.mark.gpu
def test_a_gpu_uses_flash_in_bf16():
    model, tokenizer = build("llama")
    assert wrap_hf_model(model.bfloat16(), tokenizer, device="cuda").engine.findings.flash
