"""From an observed graph to quantize and dequantize operators that the delegate runs correctly."""

from torch.fx import GraphModule

from xnnquant.conversion.barriers import insert_barriers
from xnnquant.conversion.emission import Emitter
from xnnquant.conversion.range_check import return_to_float
from xnnquant.conversion.scales import settle_scales
from xnnquant.conversion.wiring import take_apart
from xnnquant.graph import attributes
from xnnquant.rewrites.movement import copy_permutes


def convert_points(module: GraphModule, *, check_ranges: bool = True) -> None:
    """Replace every point of ours, in place. torchao's `convert_pt2e` calls this through the last of them."""
    wiring = take_apart(module)
    return_to_float(module, wiring, compare_operands=check_ranges)
    Emitter(module, wiring, settle_scales(module, wiring)).emit_all()
    copy_permutes(module)
    insert_barriers(module)
    module.graph.eliminate_dead_code()
    attributes.drop_unused(module)
