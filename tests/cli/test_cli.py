import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.kit import mlp, run, sqnr
from xnnquant.cli import main


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(144, 8)

    def forward(self, input, Offset):  # export renames both
        return self.head(self.conv(input).relu().flatten(1)) + Offset


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A model, and calibration files in each format, in the working directory."""
    monkeypatch.chdir(tmp_path)
    model, data = Model().eval(), {"input": torch.randn(9, 3, 8, 8), "Offset": torch.randn(9, 8)}
    example = tuple(array[:2].clone() for array in data.values())
    torch.export.save(torch.export.export(model, example), "model.pt2")
    np.savez("data.npz", **{name: array.double().numpy() for name, array in data.items()})
    safetensors.torch.save_file(data, "data.safetensors")
    torch.save(data, "data.pt")
    return model, example


def command(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_quantize_writes_its_files_and_nothing_but_its_own_words(project, tmp_path):
    model, example = project
    line = "quantize model.pt2 --calibration data.npz -o out.pte --report r.html --json r.json --validation data.pt"
    done = command("-m", "xnnquant", *line.split())
    assert done.returncode == 0
    assert re.fullmatch(r"([A-Z][a-z ]+: \d+ s\n)*", done.stderr)
    assert re.match(r"output: [\d.]+ dB against float, on 5 unseen samples", done.stdout)
    assert sqnr(model(*example), run((tmp_path / "out.pte").read_bytes(), example)[0]) > 30
    assert json.loads((tmp_path / "r.json").read_text())["program"]["delegates"] == 1
    assert "<svg" in (tmp_path / "r.html").read_text()


def test_npz_and_safetensors_give_the_same_program(project, tmp_path):
    for name in ("data.npz", "data.safetensors"):
        assert main(["quantize", "model.pt2", "--calibration", name, "-o", f"{name}.pte"]) == 0
    assert len({path.read_bytes() for path in tmp_path.glob("*.pte")}) == 1


def test_explain_with_a_recipe(project, tmp_path, capsys):
    (tmp_path / "r.yaml").write_text("version: 1\nglobal: automatic\nmodule_names:\n  head: float")
    assert main(["explain", "model.pt2", "--recipe", "r.yaml"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["conv", "conv2d", "static"] in rows
    assert ["head", "linear", "float"] in rows


def test_min_sqnr_tunes_and_inspect_reads_the_program(project, capsys):
    assert main(["quantize", "model.pt2", "--calibration", "data.pt", "-o", "out.pte", "--min-sqnr", "15"]) == 0
    assert "int4" in capsys.readouterr().out
    assert main(["inspect", "out.pte"]) == 0
    expected = "1 delegate\nOperators outside the delegates: none\nKernel libraries to link: xnnpack_backend"
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize absent.pt2 -o out.pte", "no model file"),
        ("quantize data.npz -o out.pte", "not a model.*name its folder"),
        ("quantize model.pt2 -o model.pt2", "would be overwritten"),
        ("quantize model.pt2 -o absent/out.pte", "folder that exists"),
        ("quantize model.pt2 -o out.pte --calibration misnamed.npz", "no array named 'input'.*'inputs'"),
        ("explain model.pt2 --recipe misspelt.yaml", "matches nothing.*'head'"),
        ("quantize model.pt2 -o out.pte --calibration objects.npz", "more than plain arrays"),
        ("quantize model.pt2 -o out.pte --calibration module.pt", "more than plain arrays"),
        ("quantize model.pt2 -o out.pte --calibration many.npz", "beyond the limit"),
        ("quantize model.pt2 -o out.pte --min-sqnr 20", "needs calibration"),
        ("inspect model.pt2", "not an ExecuTorch program"),
    ],
)
def test_an_error_is_one_message_and_writes_nothing(project, tmp_path, capsys, line, message):
    np.savez("misnamed.npz", inputs=np.zeros(1))
    (tmp_path / "misspelt.yaml").write_text("version: 1\nmodule_names: {haed: float}")
    np.savez("objects.npz", image=np.array([{}]))
    torch.save({"image": nn.ReLU()}, "module.pt")
    with zipfile.ZipFile("many.npz", "w") as archive:
        for index in range(5000):
            archive.writestr(str(index), "")
    assert main(line.split()) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert re.match(f"error: .*{message}", error)
    assert not (tmp_path / "out.pte").exists()


def test_verify_has_an_exit_status_for_ci(project, tmp_path, capsys):
    assert main(["quantize", "model.pt2", "--calibration", "data.pt", "-o", "out.pte"]) == 0
    line = ["verify", "out.pte", "model.pt2", "--samples", "data.npz"]
    assert main([*line, "--json", "r.json"]) == 0
    assert json.loads((tmp_path / "r.json").read_text())["outputs"][0]["sqnr"] > 30
    assert main([*line, "--min-sqnr", "90"]) == 1
    assert "min_sqnr is 90" in capsys.readouterr().err
    torch.export.save(torch.export.export(Model().eval(), project[1]), "model.pt2")
    assert main(line) == 1


@pytest.mark.filterwarnings("always::xnnquant.XnnquantWarning")
def test_a_budget_holds_on_the_validation_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, quiet, shifted = mlp(64, 128, 16), torch.randn(32, 64), torch.randn(8, 64)
    model[0].weight.data[:, 0], shifted[:, 0] = 0, 200  # an unused feature, which is loud in the app
    torch.export.save(torch.export.export(model, (quiet[:1],)), "model.pt2")
    np.save("quiet.npy", quiet.numpy()), np.save("shifted.npy", shifted.numpy())
    command = "quantize model.pt2 --calibration quiet.npy --validation shifted.npy --min-sqnr 35 -o m.pte"
    assert main(command.split()) == 0
    program = (tmp_path / "m.pte").read_bytes()
    assert sqnr(model(shifted), torch.cat([run(program, [row[None]])[0] for row in shifted])) >= 35


def test_help_does_not_import_torch():
    done = command("-X", "importtime", "-m", "xnnquant", "quantize", "--help")
    assert "--calibration" in done.stdout
    assert "torch" not in done.stderr


def test_a_size_is_met_and_its_recipe_gives_the_same_program(project, tmp_path, capsys):
    common = ["quantize", "model.pt2", "--calibration", "data.pt"]
    assert main([*common, "-o", "a.pte", "--max-size", "7 kB", "--save-recipe", "r.yaml"]) == 0
    assert main([*common, "-o", "b.pte", "--recipe", "r.yaml"]) == 0
    assert (tmp_path / "a.pte").read_bytes() == (tmp_path / "b.pte").read_bytes()
    assert (tmp_path / "a.pte").stat().st_size <= 7000
    with pytest.raises(SystemExit):
        main([*common, "-o", "c.pte", "--max-size", "7,5MB"])
    assert "such as 90MB" in capsys.readouterr().err
