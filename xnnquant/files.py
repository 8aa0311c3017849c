"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from xnnquant.errors import FileFormatError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place only if the block succeeds."""
    target = Path(os.path.realpath(path))
    scratch = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # some writers leave a private file
        scratch.replace(target)
    except OSError as error:
        raise FileFormatError(
            f"Cannot write {path}: {error.strerror or error}. Name a file in a folder that exists and is writable."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write_atomically(path: PathLike, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_together(files: Mapping[PathLike, bytes]) -> None:
    """Write all of these or none. Each is complete before the first takes its place."""
    with contextlib.ExitStack() as stack:
        for path, content in files.items():
            scratch = stack.enter_context(replacing(path))
            if Path(path).is_dir():  # the one thing that would let a later rename fail where this write did not
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            scratch.write_bytes(content)
