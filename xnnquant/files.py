"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from xnnquant.errors import FileFormatError

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "xnnquant").absolute()


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, whose content reaches `path` only if the block succeeds."""
    try:
        old = os.stat(path) if os.path.exists(path) else None
        if old and stat.S_ISDIR(old.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        with _into_stream(path) if old and not stat.S_ISREG(old.st_mode) else _into_file(path, old) as scratch:
            yield scratch
    except OSError as error:
        raise FileFormatError(
            f"Cannot write {path}: {error.strerror or error}. Name a file in a folder that exists and is writable."
        ) from error


@contextlib.contextmanager
def _into_file(path: PathLike, old: os.stat_result | None) -> Iterator[Path]:
    """The new file gets the old one's owner and permissions, and is never more open than those."""
    target = Path(os.path.realpath(path))
    scratch = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        scratch.touch(0o600 if old else 0o666)
        mode = (old or scratch.stat()).st_mode
        yield scratch
        if old and hasattr(os, "chown"):
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(scratch, -1, old.st_gid)
                os.chown(scratch, old.st_uid, -1)
        scratch.chmod(stat.S_IMODE(mode))  # for a new file too, since some writers leave a private one
        scratch.replace(target)
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


@contextlib.contextmanager
def _into_stream(path: PathLike) -> Iterator[Path]:
    """A pipe or a device stays what it is, and gets the content once that is complete."""
    with tempfile.TemporaryDirectory() as folder:
        yield (scratch := Path(folder, "content"))
        with scratch.open("rb") as content, open(path, "wb") as stream:
            shutil.copyfileobj(content, stream)


def write_atomically(path: PathLike, content: bytes | str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def write_together(files: Mapping[PathLike, bytes]) -> None:
    """Write all of these or none. Each is complete before the first takes its place."""
    with contextlib.ExitStack() as stack:
        for path, content in files.items():
            stack.enter_context(replacing(path)).write_bytes(content)
