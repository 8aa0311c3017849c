"""What Windows and ExecuTorch's wheel for it lack is hidden here. macOS lacks a part of that."""

import json
import os
import subprocess
import sys

import pytest

from tests.hub.kit import byte_tokenizer, saved, tiny_model
from xnnquant.hub.text.generation import Generator

# Python runs a module of this name as it starts, so it also holds in the process that runs the programs.
SITECUSTOMIZE = """
import mmap, os, platform, sys

for name in ("executorch.extension.llm.runner._llm_runner", "executorch.extension.training", "coremltools", "sklearn"):
    sys.modules[name] = None
for name in ("chown", "fork", "sched_getaffinity"):
    delattr(os, name)
del mmap.MADV_DONTNEED
platform.libc_ver = lambda *_, **__: ("", "")


def without_proc(call):
    return lambda path, *rest, **options: call("/absent" if str(path).startswith("/proc/") else path, *rest, **options)


os.stat, os.access = without_proc(os.stat), without_proc(os.access)
"""
# That wheel has no event tracer either, and then writes no profile. On Linux, importing torch needs register_at_fork.
COMMAND = """
import os
from executorch.runtime import Program
from xnnquant.cli import run

del os.register_at_fork
Program.write_etdump_result_to_file = lambda *_: None
run()
"""


@pytest.mark.slow
def test_the_command_writes_a_language_model(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    template = "{% for m in messages %}<turn>日{{ m.content }}<end>{% endfor %}<turn>"
    source = saved(tmp_path / "model", tiny_model(), byte_tokenizer(template))
    settings = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "PYTHONIOENCODING": "cp1252"}
    arguments = ["llm", source, "--context", "64", "-o", tmp_path / "out", "--json", tmp_path / "report.json"]
    command = [sys.executable, "-c", COMMAND, *arguments]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, encoding="cp1252")
    assert done.returncode == 0, done.stderr
    assert "has no TextLLMRunner, as on Windows" in done.stdout
    assert "\\u65e5" in done.stdout  # in the format of a prompt, which the pipe of Windows cannot take as it is
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert (report["language"]["peak_bytes"], report["milliseconds"]) == (None, {})
    assert report["language"]["kl"] < 0.1
    assert Generator.of_folder(tmp_path / "out").context == 64
