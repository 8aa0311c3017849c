"""Train and eval modes of a graph that was exported in one of them."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from xnnquant.graph.layers import RECURRENT
from xnnquant.graph.nodes import arguments, aten, calls_to, operand
from xnnquant.graph.torch_private import TRAINING_FLAG
from xnnquant.rewrites.no_ops import DROPOUTS

# For each operator that has a mode, the argument that turns its training behaviour on.
_SWITCHES = {
    **dict.fromkeys((*DROPOUTS, aten.dropout_.default, aten.feature_dropout_.default), "train"),
    **dict.fromkeys((aten.native_dropout.default, *RECURRENT), "train"),
    **dict.fromkeys((aten.batch_norm.default, aten._native_batch_norm_legit_functional.default), "training"),
    aten.scaled_dot_product_attention.default: "dropout_p",
}


def training_nodes(module: GraphModule) -> list[Node]:
    """The batch norms and dropouts that were exported in training mode."""
    return [node for node in calls_to(module, *_SWITCHES) if _is_training(arguments(node), _SWITCHES[node.target])]


def _is_training(given: dict[str, Any], switch: str) -> bool:
    # A batch norm without running statistics uses the batch's in either mode.
    return bool(given[switch]) and given.get("running_mean", True) is not None


def switchable_batch_norm(
    tensor: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, training: bool, momentum: float, eps: float
) -> Tensor:
    return F.batch_norm(tensor, mean, var, weight, bias, training, momentum, eps)


def shield_batch_norms(module: GraphModule) -> None:
    """Hide batch norms from torchao, whose QAT fusion and mode switch reset their eps and momentum.

    They read the flag that `move_exported_model_to_eval` sets, so that function still switches them.
    """
    norms, training = calls_to(module, aten.batch_norm.default), set(training_nodes(module))
    if not norms:
        return
    if not hasattr(module, TRAINING_FLAG):
        setattr(module, TRAINING_FLAG, bool(training))
    with module.graph.inserting_before(norms[0]):
        flag = module.graph.create_node("get_attr", TRAINING_FLAG)
    for norm in norms:
        tensor, weight, bias, mean, var, _, momentum, eps, _ = arguments(norm).values()
        is_frozen = bool(training) and norm not in training
        norm.args, norm.kwargs = (tensor, weight, bias, mean, var, False if is_frozen else flag, momentum, eps), {}
        norm.target = switchable_batch_norm
    module.recompile()


def unshield_batch_norms(module: GraphModule) -> bool:
    """Undo `shield_batch_norms`, in the present mode. Returns whether there were any."""
    shielded = calls_to(module, switchable_batch_norm)
    for node in shielded:
        training = isinstance(node.args[5], Node) and getattr(module, TRAINING_FLAG, False)
        node.target, node.args = aten.batch_norm.default, (*node.args[:5], training, *node.args[6:], False)
    return bool(shielded)


def drop_batch_counters(module: GraphModule) -> None:
    """No exported batch norm reads its count of batches, so counting would only add operators to the program."""
    for store in calls_to(module, aten.copy_.default, aten.add_.Tensor):
        counter = operand(store)
        if counter.op == "get_attr" and str(counter.target).endswith("num_batches_tracked") and not store.users:
            module.graph.erase_node(store)
    module.graph.eliminate_dead_code()


def switch_to_eval(module: GraphModule) -> None:
    unshield_batch_norms(module)
    for node in training_nodes(module):
        switch = _SWITCHES[node.target]
        off = 0.0 if switch == "dropout_p" else False
        if switch in node.kwargs:
            node.update_kwarg(switch, off)
        else:
            node.update_arg(list(arguments(node)).index(switch), off)
    drop_batch_counters(module)


def freeze_shielded_norms(module: GraphModule) -> None:
    for node in calls_to(module, switchable_batch_norm):
        node.update_arg(5, False)
    module.recompile()


def freeze_norms(module: GraphModule) -> None:
    for node in training_nodes(module):
        if node.target == aten.batch_norm.default:
            node.update_arg(5, False)
    drop_batch_counters(module)
