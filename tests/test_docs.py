"""The manual's code runs, and its generated parts are current."""

import re
import runpy
from pathlib import Path

import pytest

from xnnquant import XNNPACKQuantizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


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
