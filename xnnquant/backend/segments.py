"""Store once what both a delegate and an operator outside it read, such as a tied embedding table.

An operator finds its constants in the program's constant segment, and a delegate finds its data in named segments. A
segment is only an offset and a size, so a named one can lie within the constant one. The numbers below are positions
in ExecuTorch's `program.fbs` and its extended header, which runtimes must go on reading.
"""

import struct

from xnnquant.backend.flatbuffer import Table

_SEGMENTS, _CONSTANT_SEGMENT, _NAMED_DATA = 4, 5, 7
_HEADER, _HEADER_MAGIC = struct.Struct("<8x4sI8xQQ"), b"eh00"  # its magic and length, and the segments' start and size
_DELEGATE_ALIGNMENT = 16
_WORTH_SHARING = 1024  # bytes


def share_segments(program: bytes) -> bytes:
    magic, length, base, _ = _HEADER.unpack_from(program)
    root = Table.root(program)
    if magic != _HEADER_MAGIC or length < _HEADER.size - 8 or not root.position(_CONSTANT_SEGMENT):
        return program
    segments, constants = root.tables(_SEGMENTS), root.table(_CONSTANT_SEGMENT)
    starts = [segment.integer(0, "<Q") for segment in segments]
    places = [starts[constants.integer(0)] + offset for offset in constants.integers(1, "<Q")]
    whole, moved = memoryview(program), {}
    for index in {entry.integer(1) for entry in root.tables(_NAMED_DATA)}:
        content = whole[base + starts[index] :][: segments[index].integer(1, "<Q")]
        for place in places if len(content) >= _WORTH_SHARING and starts[index] else ():
            is_apart = place + len(content) <= starts[index] and not place % _DELEGATE_ALIGNMENT
            if is_apart and program.startswith(content, base + place):
                moved[index] = place
    if not moved:
        return program
    head, kept, size = bytearray(whole[:base]), [], 0
    for index, (segment, start, end) in enumerate(
        zip(segments, starts, [*starts[1:], len(program) - base], strict=True)
    ):
        if position := segment.position(0):
            struct.pack_into("<Q", head, position, moved.get(index, size))
        if index not in moved:  # with its padding, which keeps the next one aligned
            kept.append(whole[base + start : base + end])
            size += end - start
    struct.pack_into("<Q", head, _HEADER.size - 8, size)
    return b"".join([head, *kept])
