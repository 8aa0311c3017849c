"""Find each GELU in the tanh form for which the erf form is as good. `conversion/tanh_gelu.py` says why.

The two differ by at most 0.0005. That is far below most results, but it is a tenth of the result at -3.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.annotation.conversion.tanh_gelu import tanh_gelus
from xnnquant.engine.calibration import runner
from xnnquant.engine.calibration.dataset import Sample
from xnnquant.graph import marks
from xnnquant.graph.closeness import powers, sqnr
from xnnquant.graph.nodes import operand

_LEAST_DB = 50.0  # the most that 8 bits can give a tensor, at 6.02 dB for each and 1.76 more
_SAMPLES = 4  # a rule of thumb, which bounds the time. The figure is a mean over all channels.


def mark_gelus_that_suit_erf(graph: GraphModule, samples: Sequence[Sample]) -> None:
    gelus = tanh_gelus(graph)
    if not gelus or not samples:
        return
    inputs = {operand(gelu) for gelu in gelus}
    unsuited: set[Node] = set()

    def compare(node: Node, tensor: Tensor) -> None:
        signal, noise = powers(F.gelu(tensor, approximate="tanh"), F.gelu(tensor)).tolist()
        if sqnr(signal, noise) < _LEAST_DB:
            unsuited.add(node)

    runner.run(graph, samples[:_SAMPLES], compare, end=gelus[-1].name, watched=inputs)
    for gelu in gelus:
        gelu.meta[marks.ERF_IS_AS_GOOD] = operand(gelu) not in unsuited
