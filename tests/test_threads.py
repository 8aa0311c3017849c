"""Calls from several threads take turns, and leave the process's settings as they were."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import xnnquant
from tests.kit import STATIC, chain, conv, everywhere, images, plugin_convert, sqnr


def settings():
    backends = torch.backends.mkldnn.enabled, torch._C._get_nnpack_enabled(), torch.backends.mkldnn.fp32_precision
    of_torch = torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist()
    return backends, of_torch, sys.getrecursionlimit(), logging.root.level, list(logging.root.handlers)


def test_two_threads_get_the_same_program():
    model, inputs = chain(conv()), images()
    before = settings()
    with ThreadPoolExecutor(2) as pool:
        programs = set(pool.map(lambda _: xnnquant.quantize(model, inputs, [inputs]).to_pte(), range(2)))
    assert len(programs) == 1
    assert settings() == before


def test_the_default_dtype_makes_no_difference():
    model, inputs = chain(conv(), torch.nn.ReLU(), conv()), images()

    def outputs():
        prepared = xnnquant.prepare_qat(model, inputs)
        prepared.train()(*inputs).sum().backward()
        results = xnnquant.quantize(model, inputs, [inputs]), xnnquant.convert(prepared)
        graphs = [plugin_convert(model, inputs, everywhere(STATIC)), *(result.module for result in results)]
        return torch.stack([graph(*inputs) for graph in graphs])

    expected = outputs()
    torch.set_default_dtype(torch.float64)
    try:
        actual = outputs()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.dtype == torch.float32
    assert sqnr(expected, actual) > 60
