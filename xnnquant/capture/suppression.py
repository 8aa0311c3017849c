"""Export torchvision's `batched_nms`, which branches on the count of boxes, and for many loops over their labels."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from xnnquant.runtime.suppression import BATCHED_NMS


@contextlib.contextmanager
def batched_nms_as_one_operator() -> Iterator[None]:
    """A stand-in has that name meanwhile, in torchvision and in each module that has imported it from there."""
    original = getattr(sys.modules.get("torchvision.ops"), "batched_nms", None)
    modules = [each for each in list(sys.modules.values()) if original and isinstance(each, ModuleType)]
    importers = [module for module in modules if vars(module).get("batched_nms") is original]

    def stand_in(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
        function: Any = BATCHED_NMS if torch.compiler.is_exporting() else original
        return function(boxes, scores, idxs, iou_threshold)

    for module in importers:
        vars(module)["batched_nms"] = stand_in
    try:
        yield
    finally:
        for module in importers:
            vars(module)["batched_nms"] = original
