"""Only the rows that are read get computed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.kit import DYNAMIC, STATIC, OneInputNet, deploy, everywhere, exported, least_sqnr
from xnnquant.graph.layers import LINEAR
from xnnquant.graph.nodes import calls_to, shape

TOKENS = 8


def block(m, x):
    normed = m.norm(x)
    heads = [layer(normed).unflatten(-1, (2, 8)).transpose(1, 2) for layer in (m.query, m.key, m.value)]
    x = x + m.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
    return m.norm(x + m.down(F.gelu(m.up(m.norm(x)))))


def classifier(read):
    layers = {name: nn.Linear(16, 16) for name in ("query", "key", "value", "out", "up", "down", "head")}
    return OneInputNet(lambda m, x: m.head(read(block(m, x))), norm=nn.LayerNorm(16), **layers)


def rows_of_layers(model, config=DYNAMIC, **options):
    """Of the query, key, value, out, up and down layers."""
    inputs = (torch.randn(2, TOKENS, 16),)
    graph = everywhere(config).transform_for_annotation(exported(model, inputs, **options))
    torch.testing.assert_close(graph(*inputs), model(*inputs))
    return [shape(node)[1] for node in calls_to(graph, LINEAR)[:6]]


@pytest.mark.parametrize(
    ("read", "rows"),
    [(lambda y: y[:, 0], 1), (lambda y: y[:, -1], 1), (lambda y: y[:, -3:], 3), (lambda y: y[:, 2:4], 2)],
)
def test_all_but_the_keys_and_values_are_computed_for_the_read_rows_alone(read, rows):
    assert rows_of_layers(classifier(read)) == [rows, TOKENS, TOKENS, rows, rows, rows]


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y[:, 0] + y.mean(1),
        lambda y: y[:, 0] + y[:, 1],
        lambda y: y[:, ::4],
        lambda y: y[:, 1:],
        lambda y: y.softmax(1)[:, 0],
        lambda y: F.layer_norm(y, (TOKENS, 16))[:, 0],
        lambda y: y.reshape(2, 16, TOKENS).transpose(1, 2)[:, 0],
        lambda y: (y @ y.mT @ y)[:, 0],
        lambda y: y[..., :4].repeat(1, 1, 4),
    ],
)
def test_rows_that_something_reads_stay(read):
    assert rows_of_layers(classifier(read)) == [TOKENS] * 6


def test_static_layers_keep_the_rows_that_show_their_ranges():
    assert rows_of_layers(classifier(lambda y: y[:, 0]), STATIC) == [TOKENS] * 6


def test_a_classifier_runs_on_the_runtime():
    assert deploy("plugin", classifier(lambda y: y[:, 0]), (torch.randn(2, TOKENS, 16),), DYNAMIC).sqnr > 33


def test_with_a_variable_length():
    model, shapes = classifier(lambda y: y[:, -1]), ({1: Dim.DYNAMIC(max=32)},)
    assert rows_of_layers(model, dynamic_shapes=shapes)[3:] == [1, 1, 1]
    outcome = deploy("own", model, (torch.randn(2, TOKENS, 16),), DYNAMIC, shapes)
    assert least_sqnr(model, outcome.program, [(torch.randn(2, length, 16),) for length in (3, 32, 1)]) > 33
