"""torchvision's `nms` and `batched_nms` as a loop of operators that the runtime has.

Each step takes the best box that remains, and strikes out that box and those that overlap it too much. Of equal scores,
`argmax` takes the first, as torchvision's stable sort does. The runtime has no `while_loop`, so the loop is a `scan`
with a step for each box that may be kept, in which a `cond` skips the work once no box remains. No matrix of all pairs
is made, and each box that is kept takes one pass over the candidates.

A graph keeps torchvision's operator until it is exported for lowering, since the loop is slow in Python.
"""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.errors import ModelError
from xnnquant.graph.editing import bypass
from xnnquant.graph.nodes import arguments, aten, bound_of, calls, is_tensor, is_torchvisions, operand, shape
from xnnquant.graph.torch_private import assume, set_size_range

_STRUCK_OUT = -math.inf
_NO_BOX = -1
_ASSERTIONS = (aten._assert_scalar.default, aten.sym_constrain_range_for_size.default)


@torch.library.custom_op("xnnquant::batched_nms", mutates_args=())
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """torchvision's function as one operator. Export cannot follow that through its branches on the count of boxes."""
    import torchvision

    return torchvision.ops.batched_nms(boxes, scores, idxs, iou_threshold)


@batched_nms.register_fake
def _kept(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


BATCHED_NMS = torch.ops.xnnquant.batched_nms.default


def is_suppression(node: Node) -> bool:
    return is_torchvisions(node, "nms") or calls(node, BATCHED_NMS)


def correct_counts(module: GraphModule) -> None:
    """torchvision tells export that two boxes or more are kept. It is any count from none to all that are given."""
    for node in filter(is_suppression, module.graph.nodes):
        set_size_range(shape(node)[0], bound_of(shape(operand(node))[0]))
        counts = [reader for reader in node.users if calls(reader, aten.sym_size.int)]
        for test in [reader for count in counts for reader in count.users]:
            if calls(test, operator.ge) and test.args[1] == 2 and _is_only_asserted(test):
                test.update_arg(1, 0)


def use_loops(module: GraphModule, largest: Mapping[tuple[int, int], int | None] | None = None) -> None:
    """Let the next export of this graph write the loops.

    `largest` has the bound of each variable size, by its input's position and its dimension. By default, export's.
    """
    found = list(filter(is_suppression, module.graph.nodes))
    if not found:
        return
    _state_bounds(module, _exported_bounds(module) if largest is None else largest)
    for node in found:
        given = arguments(node)
        limit = most_read(node)
        for reader in list(node.users):
            if limit and calls(reader, aten.slice.Tensor):
                bypass(reader, node)
        node.args = *list(given.values())[:2], given.get("idxs"), given["iou_threshold"], limit
        node.kwargs = {}
        node.target = nms
    module.recompile()


def _exported_bounds(module: GraphModule) -> dict[tuple[int, int], int | None]:
    return {
        (position, dim): bound_of(size)
        for position, source in enumerate(module.graph.find_nodes(op="placeholder"))
        for dim, size in enumerate(shape(source) if is_tensor(source) else ())
        if not isinstance(size, int)
    }


def _state_bounds(module: GraphModule, largest: Mapping[tuple[int, int], int | None]) -> None:
    """The loop's arrays have the largest size, and export applies some bounds only after it has traced."""
    inputs = module.graph.find_nodes(op="placeholder")
    call = module.graph.call_function
    with module.graph.inserting_before(inputs[-1].next):
        for (position, dim), most in largest.items():
            if most is not None:
                fits = call(operator.le, (call(aten.sym_size.int, (inputs[position], dim)), most))
                call(aten._assert_scalar.default, (fits, "an input is larger than its bound"))


def most_read(node: Node) -> int | None:
    """The limit in `nms(...)[:limit]`, if the model reads nothing else of the result. The loop can end there."""
    ranges = set()
    for reader in node.users:
        if calls(reader, aten.slice.Tensor):
            given = arguments(reader)
            ranges.add((given["start"] or 0, given["step"], given["end"]))
        elif not _is_only_asserted(reader):
            return None
    if len(ranges) != 1:
        return None
    start, step, end = ranges.pop()
    return end if (start, step) == (0, 1) and isinstance(end, int) and end > 0 else None


def _is_only_asserted(node: Node) -> bool:
    if calls(node, aten.sym_size.int, operator.ge, operator.le):
        return all(map(_is_only_asserted, node.users))
    return calls(node, *_ASSERTIONS)


def nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, threshold: float, limit: int | None) -> Tensor:
    """The indices of the boxes that are kept, best first. A box strikes out only those of its own label."""
    if torch.compiler.is_exporting():
        return _loop(boxes.detach(), scores.detach(), labels, threshold, limit)
    if labels is None:
        return torch.ops.torchvision.nms(boxes, scores, threshold)[:limit]
    return batched_nms(boxes, scores, labels, threshold)[:limit]


def _loop(boxes: Tensor, scores: Tensor, labels: Tensor | None, threshold: float, limit: int | None) -> Tensor:
    count = boxes.shape[0]
    room = bound_of(count)
    if room is None:
        raise ModelError("nms needs a bound on its count of boxes. Give each variable size a max in dynamic_shapes.")
    if room == 0:
        return boxes.new_zeros(0, dtype=torch.int64)
    remaining = scores.masked_fill(scores == _STRUCK_OUT, torch.finfo(scores.dtype).min)
    steps = count
    if not isinstance(count, int):  # a `cond` takes only fixed sizes
        boxes = _filled_up(boxes, room, 0)
        remaining = _filled_up(remaining, room, _STRUCK_OUT)
        labels = None if labels is None else _filled_up(labels, room, 0)
        steps = count + 1  # a threshold may have left no box, and a `scan` needs a step

    left, top, right, bottom = (torch.select_copy(boxes, 1, side) for side in range(4))
    columns = [left, top, right, bottom, (right - left) * (bottom - top), *([] if labels is None else [labels])]
    if boxes.dtype != torch.float64:
        threshold = _float32_below(threshold)
    step = functools.partial(_step, functools.partial(_strike_out, threshold, isinstance(count, int)))
    most = room if limit is None else min(limit, room)
    counts = boxes.new_full([steps if limit is None else most, 1], count, dtype=torch.int64)
    *_, taken = torch.ops.higher_order.scan(step, [remaining, _best(remaining)], [counts], tuple(columns))
    taken = torch.select_copy(taken, 1, 0)
    kept = _as_size((taken != _NO_BOX).sum(), 0, most)
    return taken.index_select(0, torch.arange(kept, device=taken.device))


def _as_size(number: Tensor, least: int, most: int) -> Any:
    size = number.item()
    assume(size >= least)
    assume(size <= most)
    return size


def _filled_up(rows: Tensor, length: int, filler: float) -> Tensor:
    positions = torch.arange(rows.shape[0], device=rows.device)
    return rows.new_full([length, *rows.shape[1:]], filler).index_put((positions,), rows)


def _float32_below(threshold: float) -> float:
    """torchvision compares with a double. A float32 is over that if it is over the last float32 that is not."""
    rounded = np.float32(threshold)
    return float(rounded if float(rounded) <= threshold else np.nextafter(rounded, np.float32(-math.inf)))


def _best(remaining: Tensor) -> Tensor:
    best = remaining.argmax(0, keepdim=True)
    return best.masked_fill(remaining.index_select(0, best) == _STRUCK_OUT, _NO_BOX)


def _step(strike_out: Any, remaining: Tensor, best: Tensor, count: Tensor, *columns: Tensor) -> list[Tensor]:
    """The scores that remain, the next best box, and the box that this step takes."""
    state = torch.ops.higher_order.cond(best != _NO_BOX, strike_out, _skip, (remaining, best, count, *columns))
    return [*state, _copy(best)]


def _strike_out(
    threshold: float, is_full: bool, remaining: Tensor, best: Tensor, count: Tensor, *columns: Tensor
) -> list[Tensor]:
    room = remaining.shape[0]
    if not is_full:
        length = _as_size(count, 1, room)
        remaining = torch.slice_copy(remaining, 0, 0, length)
        columns = tuple(torch.slice_copy(each, 0, 0, length) for each in columns)
    left, top, right, bottom, areas, *labels = columns
    best_left, best_top, best_right, best_bottom, best_area, *label = (each.index_select(0, best) for each in columns)
    width = (torch.minimum(right, best_right) - torch.maximum(left, best_left)).relu()
    height = (torch.minimum(bottom, best_bottom) - torch.maximum(top, best_top)).relu()
    shared = width * height
    is_struck = shared / (best_area + areas - shared) > threshold
    if labels:
        is_struck = is_struck.logical_and(labels[0] == label[0])
    remaining = remaining.masked_fill(is_struck, _STRUCK_OUT).scatter(0, best, _STRUCK_OUT)
    filled_up = remaining if is_full else torch.constant_pad_nd(remaining, [0, room - length])
    return [filled_up, _best(remaining)]


def _skip(remaining: Tensor, best: Tensor, *_columns: Tensor) -> list[Tensor]:
    return [_copy(remaining), _copy(best)]


def _copy(tensor: Tensor) -> Tensor:
    """A body may not return its input. The delegate would take a clone, and then fail on having nothing to do."""
    return torch.alias_copy(tensor)
