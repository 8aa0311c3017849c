"""Sizes that vary among the samples become variable, where fixed ones would refuse them."""

import pytest
import torch
from torch import nn

import xnnquant
from tests.kit import chain, mlp, sqnr
from xnnquant import CalibrationError, XnnquantWarning


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body = nn.Embedding(20, 16), mlp(16, 8)

    def forward(self, input_ids, attention_mask):
        return (self.body(self.table(input_ids)) * attention_mask[..., None]).sum(1)


def batch(rows, length):
    return {"input_ids": torch.randint(20, (rows, length)), "attention_mask": torch.ones(rows, length)}


def test_a_stream_of_padded_batches_runs_at_each_of_its_sizes():
    model, batches = Encoder().eval(), [*(batch(4, 5) for _ in range(40)), batch(4, 12), batch(3, 7)]
    labelled = (each | {"labels": torch.zeros(4)} for each in batches)
    with pytest.warns(XnnquantWarning, match="inferred.*dimension 1 of 'input_ids' up to 12") as heard:
        result = xnnquant.quantize(model, batch(1, 5), labelled)
    assert heard[0].filename == __file__
    for each in (batch(1, 5), *batches[-2:]):
        assert sqnr(model(**each), result(**each)) > 30


def test_tune_infers_them_too():
    samples = [torch.randn(2, length, 16) for length in (3, 9)]
    with pytest.warns(XnnquantWarning, match="inferred: dimension 1 of 'input' up to 9"):
        xnnquant.tune(mlp(16, 8), samples[0], samples, min_sqnr=10, max_trials=1)


def test_a_short_last_batch_alone_changes_nothing():
    samples = [torch.randn(rows, 16) for rows in (4, 4, 3)]
    assert not xnnquant.quantize(mlp(16, 8), samples[0], samples).export().range_constraints


def test_a_source_that_refills_one_tensor_gives_each_of_its_samples():
    model, samples, buffer = chain(nn.Conv1d(2, 2, 1)), [torch.randn(1, 2, 4) * n for n in (9, 1)], torch.empty(1, 2, 4)
    refilled, listed = (xnnquant.quantize(model, samples[0], data) for data in (map(buffer.copy_, samples), samples))
    assert torch.equal(refilled.module(samples[0]), listed.module(samples[0]))


def test_a_size_that_the_model_needs_is_named():
    with pytest.raises(CalibrationError, match=r"sample 1.*got torch.float32 \[2, 15\].*does not export with variable"):
        xnnquant.quantize(mlp(16, 8), torch.randn(2, 16), [torch.randn(2, 16), torch.randn(2, 15)])
