"""The manual's code and the examples run, and its generated parts are current."""

import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from xnnquant import XNNPACKQuantizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    exec(compile(code, page.name, "exec"), {"__name__": "manual"})
    for name in re.findall(r'"(\w+\.(?:pte|html|json|yaml))"', code):
        assert (tmp_path / name).stat().st_size


def test_the_recipe_loads(tmp_path):
    (tmp_path / "r.yaml").write_text(blocks(ROOT / "docs/files.md", "yaml")[0])
    assert len(XNNPACKQuantizer.from_recipe(tmp_path / "r.yaml").module_name_config) == 3


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else [""]
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, anchor)


def test_the_generated_parts_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, "run python docs/generate.py"


@pytest.mark.parametrize("processes", [1, 2])
def test_the_qat_example(processes, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    launcher = []
    if processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
        launcher = f"-m torch.distributed.run --nproc-per-node {processes} {address}".split()
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = [sys.executable, *launcher, ROOT / "examples/qat_digits.py"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, timeout=400).stdout
    assert float(re.search(r"int8: ([\d.]+)%", printed)[1]) > 93
    assert (tmp_path / "digits.pte").exists()
