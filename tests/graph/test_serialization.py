"""A saved graph keeps any name that a model can have, and lets none become code."""

import pytest
import torch
from torch import nn

from tests.kit import Net, least_sqnr, tokens
from xnnquant import load_state, quantize
from xnnquant.graph.serialization import decode_graph

NAMES = ["glue/sst2", "a+b (c)", "it's", "{a}", "50%#1", "é,²", "[*?]", "a:b", "x\\y", "a\tb", "__background__"]


def test_names_with_punctuation_come_back(tmp_path):
    heads = nn.ModuleDict({name: nn.Linear(16, 4) for name in NAMES})
    model, inputs = Net(lambda m, x: {name: head(x) for name, head in m.heads.items()}, heads=heads), tokens()
    result = quantize(model, inputs, [inputs])
    result.save_state(tmp_path / "state")
    loaded = load_state(model, inputs, tmp_path / "state")
    assert loaded.weights.keys() == {f"heads.{name}.weight" for name in NAMES}
    assert least_sqnr(model, loaded.to_pte(), [inputs]) > 35


@pytest.mark.parametrize(
    "path", ['a") + ("b', "a\\.b", "a\nb", "a\0", "a.__class__.b", "a._\uff3fdict__", "to.__func__"]
)
def test_a_name_that_python_would_read_as_more_is_refused(path):
    graph = [{"op": "get_attr", "target": path}, {"op": "output", "args": [{"node": 0}]}]
    with pytest.raises(ValueError, match="not a tensor's name"):
        decode_graph(graph, {path: torch.ones(1)}, print)
