"""The files in a folder of data."""

import os
from pathlib import Path

_OF_THE_SYSTEM = ("__MACOSX", "@eaDir")  # what an archive from a Mac and a network drive leave


def visible_files(folder: Path) -> list[Path]:
    """At any depth, in the order of their paths. A folder that several links lead to is read once."""
    found = []
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if os.path.realpath(parent) in visited:
            folders.clear()
            continue
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(filter(_is_visible, folders))
        found += [Path(parent, name) for name in filter(_is_visible, files)]
    return sorted(path for path in found if path.is_file())


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _OF_THE_SYSTEM
