"""Large tensors in temporary files, so that a model may be larger than the memory.

Such a tensor is an ordinary one, whose memory is a mapping of the file. The system reads the part that is in use, and
can drop the rest at any time. The engine works on one block after another, so that part is small.
"""

import contextlib
import ctypes
import mmap
import os
import platform
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import torch
from torch import Tensor, nn

from xnnquant.errors import FileFormatError
from xnnquant.files import cache_folder

_LEAST_BYTES = 1 << 18
# A file lasts until its last tensor is dropped, and holds a descriptor until then. macOS allows only 256 of those.
_FILE_BYTES, _SHARE_OF_ALL = 1 << 27, 1 / 16
_MOST_RESIDENT, _WATCH_SECONDS = 3 << 26, 0.02
_MOST_GROWTH = 1 << 29  # bytes of the heap, between two times that its free pages are given back
_STATISTICS = Path("/proc/self/statm")
_RESIDENT, _MAPPED = 1, 2  # positions in it

_is_on: ContextVar[bool] = ContextVar("xnnquant.scratch", default=False)
_mappings: "weakref.WeakValueDictionary[range, mmap.mmap]" = weakref.WeakValueDictionary()  # by their addresses
_lock = threading.Lock()


class _File:
    def __init__(self, size: int) -> None:
        folder = os.environ.get("TMPDIR") or cache_folder()  # /tmp is often in memory
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.file, self.used = tempfile.TemporaryFile(dir=folder), 0  # noqa: SIM115  (closed when it is full)
        self.file.truncate(size)
        self.mapping = mmap.mmap(self.file.fileno(), size)
        start = torch.frombuffer(self.mapping, dtype=torch.uint8).data_ptr()
        with _lock:
            _mappings[range(start, start + size)] = self.mapping

    def append(self, tensor: Tensor) -> Tensor:
        """Through the file, since a full disk would end the process at a write to the mapping."""
        self.file.seek(offset := self.used)
        self.file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        self.file.flush()
        self.used += -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        return torch.frombuffer(self.mapping, dtype=tensor.dtype, count=tensor.numel(), offset=offset).view(
            tensor.shape
        )


_open: list[_File] = []  # the one that has room


def is_in_use() -> bool:
    return _is_on.get()


def stored(tensor: Tensor) -> Tensor:
    """While `in_use`, a large tensor's copy on disk. Otherwise the tensor."""
    return on_disk(tensor) if is_in_use() else tensor


def on_disk(tensor: Tensor) -> Tensor:
    """A large tensor's copy on disk. Its pages leave the memory only within `few_pages`."""
    if tensor.nbytes < _LEAST_BYTES or not tensor.is_cpu or _is_stored(tensor):
        return tensor
    try:
        if not _open or _open[0].used + tensor.nbytes > len(_open[0].mapping):
            _close()
            _open.append(_File(max(tensor.nbytes, _FILE_BYTES, int(_SHARE_OF_ALL * sum(map(len, list(_mappings)))))))
        copy = _open[0].append(tensor.detach())
    except OSError as error:
        raise FileFormatError(
            f"Cannot keep large tensors on disk: {error.strerror}. Set TMPDIR to a folder with room. A language model "
            "needs about three times its size in float32."
        ) from error
    return nn.Parameter(copy, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy


def private_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return stored(tensor.detach().to("cpu", dtype, copy=True))


def _is_stored(tensor: Tensor) -> bool:
    with _lock:
        return any(tensor.data_ptr() in addresses for addresses in _mappings)


def _close() -> None:
    while _open:
        with contextlib.suppress(OSError):  # what could not be written has been reported
            _open.pop().file.close()


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Graphs keep their new weights on disk in here."""
    with few_pages():
        token = _is_on.set(True)
        try:
            yield
        finally:
            _is_on.reset(token)


@contextlib.contextmanager
def few_pages() -> Iterator[None]:
    """Little of what is on disk stays in memory in here."""
    if is_in_use():
        yield
        return
    watcher = threading.Thread(target=_keep_few_pages, args=[done := threading.Event()], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        _close()


def _keep_few_pages(done: threading.Event) -> None:
    """Linux counts each page that was ever read against the process, and would swap other programs out for them."""
    floor, heap_floor = _mapped_bytes(), _heap_bytes()
    while _STATISTICS.exists() and not done.wait(_WATCH_SECONDS):
        if _mapped_bytes() > floor + _MOST_RESIDENT:
            _drop_pages()
            floor = _mapped_bytes()  # libraries, and files that are not ours
        heap_floor = min(heap_floor, _heap_bytes())
        if _heap_bytes() > heap_floor + _MOST_GROWTH:
            trim_heap()
            heap_floor = _heap_bytes()


def trim_heap() -> None:
    """glibc keeps what has been freed, in pieces that later tensors often cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _drop_pages() -> None:
    with _lock:
        for mapping in _mappings.values():
            mapping.madvise(mmap.MADV_DONTNEED)


def _mapped_bytes() -> int:
    return _statistic(_MAPPED)


def _heap_bytes() -> int:
    return _statistic(_RESIDENT) - _statistic(_MAPPED)


def _statistic(position: int) -> int:
    return int(_STATISTICS.read_text().split()[position]) * mmap.PAGESIZE if _STATISTICS.exists() else 0
