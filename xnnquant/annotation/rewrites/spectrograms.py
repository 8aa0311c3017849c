"""`stft` and `istft`, as slices, sums and a Fourier transform of a fixed size.

Cut a signal into blocks of one hop. Frame t is then blocks t to t + q - 1, where q hops cover a frame. So all frames
are q slices of the blocks, side by side. The inverse adds q slices of the frames, each delayed by one more block, and
divides by the same sum of the squared window.

For a long frame, the transform itself is left to the runtime's FFT kernel, which takes a quarter of the instructions.
"""

import functools
import math
import operator
from typing import Any

from torch.fx import Node

from xnnquant.annotation.rewrites import pairs
from xnnquant.annotation.rewrites.fourier import Transform, resized
from xnnquant.annotation.rewrites.pairs import Pair
from xnnquant.graph.editing import Builder
from xnnquant.graph.nodes import aten, example_shape, rank, shape, value

# In products a point, from counts on Arm. Up to here, an stft in the delegate costs about what the runtime's own does.
_MOST_FORWARD_PRODUCTS = 112
_MANY_FRAMES = 4  # half a tile of a matrix kernel
_LONGEST_FRAME = 512  # for `of_frames`. At 1,024 points, the runtime's own stft is quicker.
# And up to here, an inverse costs about what the runtime's kernel does with the join of its complex operand.
MOST_INVERSE_PRODUCTS = 256
_LEAST_ENVELOPE = 1e-11  # torch refuses a window whose envelope is lower, except in the samples that it cuts off


def stft(emit: Builder, signal: Pair, given: dict[str, Any]) -> Pair:
    """[..., samples] to [..., bins, frames]."""
    points = given["n_fft"]
    is_real = not value(given["self"]).is_complex()
    is_half = is_real and given["onesided"] is not False
    if given.get("center"):
        signal = pairs.each_part(emit, signal, lambda part: _centred(emit, part, points // 2, given["pad_mode"]))
    frames = pairs.each_part(emit, signal, lambda part: _frames(emit, part, points, _hop(given)))
    frames = pairs.multiply(emit, frames, Pair(_window(emit, given), 0.0))

    transform = Transform(points, has_real_side=is_half, scale=points**-0.5 if given["normalized"] else 1.0)
    if is_half and transform.products_a_point > _MOST_FORWARD_PRODUCTS:
        has_many_frames = math.prod(example_shape(frames.real)[:-1]) >= _MANY_FRAMES  # type: ignore[arg-type]
        if has_many_frames and points <= _LONGEST_FRAME and transform.products_a_point <= MOST_INVERSE_PRODUCTS:
            return transform.of_frames(emit, frames.real)  # type: ignore[arg-type]
        spectra = emit(aten.fft_rfft.default, frames.real, None, -1, "ortho" if given["normalized"] else None)
        result = pairs.unpacked(emit, emit(aten.view_as_real.default, spectra))
    else:
        result = transform.apply(emit, frames, -1)
    return pairs.each_part(emit, result, lambda part: emit(aten.transpose.int, part, -1, -2))


def istft(emit: Builder, spectrogram: Pair, given: dict[str, Any]) -> Pair:
    """[..., bins, frames] to [..., samples]."""
    points = given["n_fft"]
    spectra = pairs.each_part(emit, spectrogram, lambda part: emit(aten.transpose.int, part, -1, -2))
    scale = points**-0.5 if given["normalized"] else 1 / points
    transform = Transform(points, is_inverse=True, has_real_side=not given["return_complex"], scale=scale)
    if transform.has_real_side and transform.products_a_point > MOST_INVERSE_PRODUCTS:
        joined = emit(aten.complex.default, *pairs.whole(emit, spectra))
        frames = Pair(emit(aten.fft_irfft.default, joined, points, -1, "ortho" if given["normalized"] else None), 0.0)
    else:
        frames = transform.apply(emit, spectra, -1)
    return pairs.each_part(emit, frames, lambda part: _signal(emit, part, given))


def _hop(given: dict[str, Any]) -> int:
    return given["hop_length"] or given["n_fft"] // 4


def _window(emit: Builder, given: dict[str, Any]) -> Node:
    """As long as a frame, with a shorter one in its middle."""
    window = given["window"]
    if window is None:
        device = value(given["self"]).device
        window = emit(aten.ones.default, [given["win_length"] or given["n_fft"]], device=device)
    missing = given["n_fft"] - shape(window)[0]
    return emit.pad(window, 0, before=missing // 2, after=missing - missing // 2)


def _centred(emit: Builder, signal: Node, margin: int, mode: str) -> Node:
    padded = emit(aten.pad.default, emit(aten.unsqueeze.default, signal, -2), [margin, margin], mode)
    return emit(aten.squeeze.dim, padded, -2)


def _frames(emit: Builder, signal: Node, points: int, hop: int) -> Node:
    overlaps = math.ceil(points / hop)
    if isinstance(length := shape(signal)[-1], int):
        count = (length - points) // hop + overlaps
        blocks = emit.reshape(resized(emit, signal, -1, count * hop), [*emit.sizes(signal)[:-1], count, hop])
    else:  # only unfold drops the last, partial block without a guard on the length
        filled = emit.pad(signal, -1, after=overlaps * hop - points)
        blocks = emit(aten.unfold.default, filled, -1, hop, hop)
    pieces = []
    for index in range(overlaps):
        later = overlaps - 1 - index
        piece = emit(aten.slice.Tensor, blocks, rank(blocks) - 2, index, -later if later else None)
        pieces.append(emit.slice(piece, -1, 0, min(hop, points - index * hop)))
    return emit(aten.cat.default, pieces, -1)


def _signal(emit: Builder, frames: Node, given: dict[str, Any]) -> Node:
    points = given["n_fft"]
    hop = _hop(given)
    window = _window(emit, given)
    blocks = _overlapped(emit, emit(aten.mul.Tensor, frames, window), hop)
    blocks = _without_envelope(emit, blocks, window, emit.sizes(frames)[-2], hop)
    *leading, count, _ = emit.sizes(blocks)
    signal = emit.reshape(blocks, [*leading, emit.product([count, hop])])

    margin = points // 2 if given["center"] else 0
    length = given["length"]
    spare = -points % hop + (margin if length is None else 0)
    signal = emit(aten.slice.Tensor, signal, rank(signal) - 1, margin, -spare if spare else None)
    if length is None:
        return signal
    available = emit.sizes(signal)[-1]
    if isinstance(length, int) and isinstance(available, int):
        return resized(emit, signal, -1, length)
    # Export has fixed which of the two is longer, as it is in the example.
    if (length if isinstance(length, int) else value(length).node.hint or 0) <= example_shape(signal)[-1]:
        return emit(aten.slice.Tensor, signal, rank(signal) - 1, 0, length)
    return emit.pad(signal, -1, after=emit(operator.sub, length, available))


def _overlapped(emit: Builder, frames: Node, hop: int) -> Node:
    """[..., frames, points] to [..., blocks, hop]."""
    points = shape(frames)[-1]
    overlaps = math.ceil(points / hop)
    pieces = []
    for index in range(overlaps):
        width = min(hop, points - index * hop)
        piece = emit.slice(frames, -1, index * hop, width)
        pieces.append(emit(aten.constant_pad_nd.default, piece, [0, hop - width, index, overlaps - 1 - index], 0.0))
    return functools.reduce(functools.partial(emit, aten.add.Tensor), pieces)


def _without_envelope(emit: Builder, blocks: Node, window: Node, frame_count: int | Node, hop: int) -> Node:
    """Between the two ends, the envelope is the same in each block. So the file need not hold all of it."""
    overlaps = math.ceil(shape(window)[0] / hop)
    has_a_middle = isinstance(frame_count, int) and frame_count > overlaps
    ones = emit(aten.ones.default, [overlaps if has_a_middle else frame_count, 1], device=value(window).device)
    squares = emit(aten.mul.Tensor, ones, emit(aten.mul.Tensor, window, window))
    envelope = emit(aten.clamp.default, _overlapped(emit, squares, hop), _LEAST_ENVELOPE)
    if not has_a_middle or overlaps == 1:
        return emit(aten.div.Tensor, blocks, envelope)
    edge = overlaps - 1
    middle = shape(blocks)[-2] - 2 * edge
    pieces = [
        emit(aten.div.Tensor, emit.slice(blocks, -2, 0, edge), emit.slice(envelope, 0, 0, edge)),
        emit(aten.div.Tensor, emit.slice(blocks, -2, edge, middle), emit.slice(envelope, 0, edge, 1)),
        emit(aten.div.Tensor, emit.slice(blocks, -2, edge + middle, edge), emit.slice(envelope, 0, edge + 1, edge)),
    ]
    return emit(aten.cat.default, pieces, -2)
