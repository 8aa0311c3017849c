"""Large attention in pieces."""

import pytest
import torch

from xnnquant.annotation.conversion.heads import split_large_attention
from xnnquant.graph.nodes import aten, calls_to


class Attention(torch.nn.Module):
    def __init__(self, dim=-1, returns_weights=False):
        super().__init__()
        self.dim, self.returns_weights = dim, returns_weights

    def forward(self, queries, keys, values):
        weights = torch.bmm(queries, keys).softmax(self.dim)
        return torch.bmm(weights, values), weights if self.returns_weights else queries


@pytest.mark.parametrize(
    ("model", "most_scores", "pieces"),
    [
        (Attention(), 3 * 7 * 5, 1),
        (Attention(), 2 * 7 * 5, 2),
        (Attention(), 3 * 5, 9),
        (Attention(), 1, 21),
        (Attention(dim=1), 1, 1),
        (Attention(returns_weights=True), 1, 1),
    ],
)
def test_the_pieces_give_the_whole(model, most_scores, pieces):
    inputs = torch.randn(3, 7, 4), torch.randn(3, 4, 5), torch.randn(3, 5, 2)
    graph = torch.export.export(model, inputs).module()
    split_large_attention(graph, most_scores)
    assert len(calls_to(graph, aten.softmax.int)) == pieces
    torch.testing.assert_close(graph(*inputs), model(*inputs))
