"""A partition in XNNPACK's format, from ExecuTorch's visitors. Importing this module imports ExecuTorch.

ExecuTorch's own serializer first traces the partition once more, whether or not its values are out of date.
"""

from executorch.backends.xnnpack.operators.node_visitor import get_node_visitors
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import ConstantDataOffset, XNNGraph
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary
from executorch.backends.xnnpack.xnnpack_preprocess import DEFAULT_DEBUG_HANDLE, generate_node_to_external_map
from executorch.exir.backend.backend_details import PreprocessResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnquant.runtime import executorch_private
from xnnquant.runtime.stand_ins import stand_in_for


def serialize(partition: ExportedProgram) -> PreprocessResult:
    """With stand-ins for its large data, unless that goes into a file of external constants."""
    ends = generate_node_to_external_map(partition, partition.graph_module)
    store = executorch_private.new_data_store()
    visitors = get_node_visitors(partition, ends, store)
    no_data = ConstantDataOffset(0, 0)  # which the tensors that are no constants refer to
    graph = XNNGraph("0", [], [], len(ends), [], [], [no_data])
    identities: dict[Node, int] = {}
    for node in partition.graph.nodes:
        if node.op != "call_function":
            continue
        name = node.target.__name__
        if name not in visitors:
            raise RuntimeError(f"The XNNPACK delegate has no form of {name}, at {node}.")
        visitors[name].define_node(node, graph, identities, node.meta.get("debug_handle", DEFAULT_DEBUG_HANDLE))
    data = store.get_named_data_store_output()
    if not data.external_data:
        data.buffers = [stand_in_for(content) for content in data.buffers]
    return PreprocessResult(serialize_xnnpack_binary(graph, bytearray()), {}, data)
