"""The precisions that xnnquant starts from."""

import torch
from torch import nn

import xnnquant
from tests.kit import Net


def test_a_tiny_table_stays_float_beside_a_large_one():
    tables = {"words": nn.Embedding(4000, 8), "kinds": nn.Embedding(2, 8)}
    model = Net(lambda net, ids: net.words(ids) + net.kinds(ids % 2), **tables)
    samples = [torch.randint(4000, [1, 5]) for _ in range(4)]
    assert list(xnnquant.quantize(model, samples[0], samples).weights) == ["words.weight"]
