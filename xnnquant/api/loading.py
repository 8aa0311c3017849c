"""`load_state`: a saved `QuantizedModel` again, without data."""

from typing import Any

from torch import nn

from xnnquant.api.results import QuantizedModel
from xnnquant.capture.exporting import Model, capture_as_is, check_model, example_call, in_mode
from xnnquant.config import recipes
from xnnquant.errors import FileFormatError, summary
from xnnquant.files import PathLike
from xnnquant.graph.torch_private import copy_call_structure
from xnnquant.program.method import Method
from xnnquant.program.state_file import fingerprint_of, output_names, read_state
from xnnquant.ptq.finishing import flat_outputs
from xnnquant.quantizer import XNNPACKQuantizer, from_selectors


def load_state(model: Model, example_inputs: Any, path: PathLike) -> QuantizedModel:
    """Rebuild what `QuantizedModel.save_state` wrote.

    The weights come from the file. `model` gives the calling convention, and must have the same
    parameter names and shapes as the model that was quantized. Nested inputs must be in the same order.
    """
    state = read_state(path)
    check_model(model)
    with in_mode(model if isinstance(model, nn.Module) else nn.Module(), training=False):
        captured = capture_as_is(model, *example_call(model, example_inputs), None)
    fingerprint = fingerprint_of(captured.graph)
    try:
        state.require_model(fingerprint)
        signature = state.signature(captured.signature)
        graph = state.graph([node.name for node in captured.graph.graph.find_nodes(op="placeholder")])
        copy_call_structure(captured.graph.graph, graph.graph)
        graph.recompile()
        example = signature.check(captured.example)
        flat_outputs(graph, signature, example)  # a damaged graph fails here
        if (names := output_names(signature)) != state.header["outputs"]:
            raise ValueError(f"the outputs were {state.header['outputs']}, and are {names}")
        quantizer = from_selectors(XNNPACKQuantizer, *recipes.from_document(state.header["recipe"]))
        evidence = state.evidence()
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RuntimeError, StopIteration) as error:
        raise FileFormatError(
            f"{path} does not fit this model and these example inputs, or is damaged. {summary(error)}"
        ) from error
    method = Method(graph, captured.graph, signature, example, [], quantizer.strict)
    return QuantizedModel(method, quantizer, evidence, fingerprint)
