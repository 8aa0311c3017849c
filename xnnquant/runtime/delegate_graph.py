"""The layers of a serialized XNNPACK graph, read in place.

The numbers below are positions in the tables and unions of ExecuTorch's `xnnpack/serialization/schema.fbs`. They
cannot change, since runtimes must go on loading older programs.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from xnnquant.runtime.flatbuffer import Table

_HEADER_MAGIC = b"XH00"
_FLATBUFFER_OFFSET = 10  # where the delegate's header says at which byte the flatbuffer starts
_NODES, _VALUES, _CONSTANTS = 1, 2, 8
# For each node that packs weights, how many integers come before its four tensors: input, filter, bias and output.
_GEOMETRY_FIELDS = {2: 0, 7: 15, 13: 15, 39: 15}  # fully connected; conv, depthwise conv and transposed conv
_QUANTIZED_VALUE = 2
_SCALE_BUFFER_FIELD = {1: 2, 4: 4}  # in per-channel and in group parameters
_PER_TENSOR = 2


@dataclass(frozen=True)
class Name:
    """The name of a constant's data, and the byte of the delegate at which that is spelled."""

    text: str
    position: int


@dataclass(frozen=True)
class PackedLayer:
    weight: Name
    contents: str  # equal for two layers only if XNNPACK packs the same for both


def _root_of(delegate: bytes) -> Table:
    has_header = delegate[4:8] == _HEADER_MAGIC
    return Table.root(delegate, struct.unpack_from("<I", delegate, _FLATBUFFER_OFFSET)[0] if has_header else 0)


def node_kinds(delegate: bytes) -> set[int]:
    return {node.union(0)[0] for node in _root_of(delegate).tables(_NODES)}


def datatypes(delegate: bytes) -> set[int]:
    """Of the tensors that are not quantized."""
    values = (value.union(0) for value in _root_of(delegate).tables(_VALUES))
    return {tensor.integer(0, "<H") for kind, tensor in values if kind != _QUANTIZED_VALUE}


class DelegateGraph:
    def __init__(self, delegate: bytes) -> None:
        self._root = _root_of(delegate)
        spans = [constant.items(2, 1) for constant in self._root.tables(_CONSTANTS)]
        self.constants = [Name(delegate[span.start : span.stop].decode(), span.start) for span in spans]
        self._tensors: dict[int, tuple[Table, object]] = {}
        for value in self._root.tables(_VALUES):
            kind, table = value.union(0)
            tensor, scales = (
                (table.table(0), self._scales(*table.union(1))) if kind == _QUANTIZED_VALUE else (table, ())
            )
            self._tensors[tensor.integer(6)] = tensor, scales

    def _scales(self, kind: int, parameters: Table) -> object:
        if kind in _SCALE_BUFFER_FIELD:  # the data's name is a hash of the scales
            return kind, parameters.integer(1), self.constants[parameters.integer(_SCALE_BUFFER_FIELD[kind])].text
        return (kind, parameters.integer(0), parameters.integer(1)) if kind == _PER_TENSOR else kind

    def _data_name(self, tensor: Table) -> Name:
        return self.constants[tensor.integer(3)]

    def _describe(self, identity: int) -> object:
        if identity not in self._tensors:  # no bias
            return None
        tensor, scales = self._tensors[identity]
        name = self._data_name(tensor).text
        return tensor.integer(0, "<H"), scales, name and (name, tensor.integers(2))  # an activation's sizes may differ

    def layers(self) -> Iterator[PackedLayer]:
        for node in self._root.tables(_NODES):
            kind, table = node.union(0)
            if (count := _GEOMETRY_FIELDS.get(kind)) is not None:
                fields = [table.integer(index) for index in range(count + 5)]
                geometry, tensors, flags = fields[:count], fields[count:-1], fields[-1]
                if (weight := self._data_name(self._tensors[tensors[1]][0])).text:
                    yield PackedLayer(weight, repr((kind, geometry, flags, [*map(self._describe, tensors)])))
