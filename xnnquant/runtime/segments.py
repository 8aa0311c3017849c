"""A program's segments: the data takes the place of its stand-ins, and what both a delegate and an operator outside it
read, such as a tied embedding table, is stored once.

An operator finds its constants in the program's constant segment, and a delegate finds its data in named segments. A
segment is only an offset and a size, so a named one can lie within the constant one. The numbers below are positions
in ExecuTorch's `program.fbs` and its extended header, which runtimes must go on reading.
"""

import io
import struct

from xnnquant.runtime.flatbuffer import Table
from xnnquant.runtime.stand_ins import SetAside

_PLANS, _SEGMENTS, _CONSTANT_SEGMENT, _MUTABLE_SEGMENTS, _NAMED_DATA = 1, 4, 5, 6, 7
_DELEGATES = 7  # of a plan
_OFFSET, _SIZE = 0, 1  # of a segment
_HEADER, _HEADER_MAGIC = struct.Struct("<8x4sI8xQQ"), b"eh00"  # its magic and length, and the segments' start and size
_DELEGATE_ALIGNMENT = 16
_WORTH_SHARING = 1024  # bytes


def finished_program(program: bytes, set_aside: SetAside) -> bytes:
    """One segment after another is copied, so that the result is the only whole copy of the weights."""
    magic, length, base, _ = _HEADER.unpack_from(program)
    if magic != _HEADER_MAGIC or length < _HEADER.size - 8:
        return program
    root, whole = Table.root(program), memoryview(program)
    segments = root.tables(_SEGMENTS)
    starts = [segment.integer(_OFFSET, "<Q") for segment in segments]
    ends = [*starts[1:], len(program) - base]
    named = {entry.integer(1) for entry in root.tables(_NAMED_DATA)}
    constant_offsets = _constant_offsets(root, starts)
    head, result = bytearray(whole[:base]), io.BytesIO()
    result.seek(base)
    for index, (segment, start, end) in enumerate(zip(segments, starts, ends, strict=True)):
        size = segment.integer(_SIZE, "<Q")
        content, padding = whole[base + start : base + start + size], whole[base + start + size : base + end]
        offset = None
        if index in named:
            content = set_aside.take(content)
            earlier = [each for each in constant_offsets if each + len(content) <= start]
            offset = _among_the_constants(program, base, earlier, content)
        if offset is None:
            offset = result.tell() - base
            result.writelines([content, padding])  # which keeps the next one aligned
        for field, number in (_OFFSET, offset), (_SIZE, len(content)):
            if position := segment.position(field):  # a zero is not stored, and stays one
                struct.pack_into("<Q", head, position, number)
    struct.pack_into("<Q", head, _HEADER.size - 8, result.tell() - base)
    _sort_segments(head)
    result.seek(0)
    result.write(head)
    return result.getvalue()


def _constant_offsets(root: Table, starts: list[int]) -> list[int]:
    """Of the constants that are aligned as a delegate needs them."""
    if not root.position(_CONSTANT_SEGMENT):
        return []
    constants = root.table(_CONSTANT_SEGMENT)
    offsets = [starts[constants.integer(0)] + offset for offset in constants.integers(1, "<Q")]
    return [offset for offset in offsets if not offset % _DELEGATE_ALIGNMENT]


def _among_the_constants(program: bytes, base: int, offsets: list[int], content: memoryview) -> int | None:
    if len(content) < _WORTH_SHARING:
        return None
    return next((offset for offset in reversed(offsets) if program.startswith(content, base + offset)), None)


def _sort_segments(head: bytearray) -> None:
    """List the segments by their offsets, as the schema asks, and renumber all that refers to them."""
    root = Table.root(bytes(head))
    segments = root.tables(_SEGMENTS)
    order = sorted(range(len(segments)), key=lambda index: segments[index].integer(_OFFSET, "<Q"))
    if order == sorted(order):
        return
    for slot, index in zip(root.items(_SEGMENTS, 4), order, strict=True):
        struct.pack_into("<I", head, slot, segments[index].start - slot)
    blobs = [delegate.table(1) for plan in root.tables(_PLANS) for delegate in plan.tables(_DELEGATES)]
    references = [(each, 1) for each in root.tables(_NAMED_DATA) + [blob for blob in blobs if blob.integer(0, "<B")]]
    references += [(each, 0) for each in (root.table(_CONSTANT_SEGMENT), *root.tables(_MUTABLE_SEGMENTS))]
    for table, field in references:
        if position := table.position(field):  # a zero is not stored, and the first segment stays the first
            struct.pack_into("<I", head, position, order.index(table.integer(field)))
