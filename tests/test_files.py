"""Saving changes a file's content, and nothing else about it."""

import os
import stat

import pytest

from xnnquant.files import replacing, write_atomically


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775])
def test_a_file_keeps_its_permissions_also_behind_a_link(tmp_path, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    with replacing(link) as scratch:
        assert not scratch.stat().st_mode & 0o077
        scratch.write_text("new")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text(), link.is_symlink()) == (mode, "new", True)


def test_a_pipe_gets_the_whole_content_or_none_and_stays_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with pytest.raises(KeyError), replacing(path) as scratch:
            scratch.write_text("half")
            raise KeyError
        write_atomically(path, "whole")
        assert reader.read() == b"whole"
    assert path.is_fifo()
