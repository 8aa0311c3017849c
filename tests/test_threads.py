"""Calls from several threads take turns, and leave the process's settings as they were."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xnnquant
from tests.kit import STATIC, chain, conv, everywhere, images, plugin_convert, sqnr

# It needs a process that has had no backward pass. The abort is a race, so there are many children.
TRAIN_IN_FORKS = """
import os, torch, xnnquant

model, inputs = torch.nn.Linear(2, 2), (torch.ones(1, 2),)
xnnquant.prepare_qat(model, inputs)
for _ in range(60):
    if os.fork() == 0:
        model(*inputs).sum().backward()
        os._exit(0)
    if status := os.wait()[1]:
        raise SystemExit(f"A child ended with status {status}.")
"""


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


@pytest.mark.slow
def test_a_forked_process_can_train_without_a_call_to_xnnquant():
    done = subprocess.run([sys.executable, "-c", TRAIN_IN_FORKS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
