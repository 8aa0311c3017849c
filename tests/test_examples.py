"""Each example runs to its end. The pretrained models are stood in for by tiny ones in a folder."""

import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kit import run, sqnr
from xnnquant.runtime.executorch_private import LoadedProgram
from xnnquant.runtime.summary import needs_shared_arenas, summarize

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.slow


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def check_under_a_default_module(model, program, source):
    """Three steps of decoding, with the logits of the model itself."""
    assert not needs_shared_arenas(program)
    module = LoadedProgram(program)
    with torch.no_grad():
        wanted, found = model.encode(source), module.run_method("encode", [source])
        assert min(map(sqnr, wanted, found)) > 25
        for step in torch.arange(3)[:, None]:
            logits = module.run_method("decode", [step + 1, step.clone(), *found])[0]
            assert sqnr(model.decode(step + 1, step, wanted), logits) > 20


def test_resnet18(run_example, tmp_path):
    timm = pytest.importorskip("timm")
    small = {"layers": [1, 1, 0, 0], "channels": [8, 8, 8, 8], "num_classes": 4}
    timm.models._hub.save_for_hf(timm.create_model("resnet18", **small), tmp_path, model_args=small)
    printed = run_example("resnet18.py", "--model", f"local-dir:{tmp_path}")
    assert "1 delegate\n" in printed
    assert int(re.search(r"top-1 agreement (\d+).* on 32 unseen rows", printed)[1]) >= 87
    assert re.search(r"latency here +[\d.]+ ms +[\d.]+ ms", printed)
    assert (tmp_path / "resnet18.pte").exists()


def test_camera(run_example, tmp_path):
    timm = pytest.importorskip("timm")
    small = {"layers": [1, 1, 0, 0], "channels": [8, 8, 8, 8], "num_classes": 4}
    network = timm.create_model("resnet18", pretrained_cfg_overlay={"input_size": (3, 32, 32)}, **small)
    timm.models._hub.save_for_hf(network, tmp_path, model_args=small)
    printed = run_example("camera.py", "--model", f"local-dir:{tmp_path}")
    assert int(re.search(r"(\d+) of 16 frames", printed)[1]) >= 14
    outside = summarize((tmp_path / "camera.pte").read_bytes()).operators_outside
    assert list(outside) == ["aten::_to_copy"]


def test_translation(run_example, tmp_path):
    transformers = pytest.importorskip("transformers")
    from examples import translation

    config = transformers.T5Config(vocab_size=384, d_model=64, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    assert "Wrote t5.pte" in run_example("translation.py", "Good morning.", "Thanks.", "--model", tmp_path)
    operators = summarize((tmp_path / "t5.pte").read_bytes()).operators_outside
    # The encoder looks up many rows at once, which the delegate converts.
    assert (operators["quantized_decomposed::embedding_byte"], operators["aten::index_put_"]) == (1, 2)
    model, tokenizer = translation.load(str(tmp_path))
    check_under_a_default_module(model, (tmp_path / "t5.pte").read_bytes(), translation.tokens_of("Hello.", tokenizer))


def test_semantic_search(run_example, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=384, **sizes)).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    printed = run_example("semantic_search.py", "--model", tmp_path)
    assert re.search(r"cosine (0\.99|1\.00).*nearest-neighbour agreement .* on 36 unseen rows\nevaluate: ", printed)
    program = (tmp_path / "embedder.pte").read_bytes()
    assert {run(program, [torch.ones(1, length).long()])[0].shape for length in (2, 128)} == {(1, 32)}


TINY_YOLO = """
nc: 3
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, C2f, [16, True]]
  - [-1, 1, Conv, [32, 3, 2]]
head:
  - [[2, 3], 1, Detect, [nc]]
"""


def test_detection(run_example, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "false")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setattr("PIL.Image.open", pytest.importorskip("PIL.Image").open)  # Ultralytics replaces it
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    (tmp_path / "tiny.yaml").write_text(TINY_YOLO)
    model = tasks.DetectionModel(tmp_path / "tiny.yaml", verbose=False)
    torch.optim.swa_utils.update_bn([torch.rand(8, 3, 64, 64)], model)
    torch.save({"model": model}, tmp_path / "tiny.pt")
    printed = run_example("detection.py", "--checkpoint", "tiny.pt", "--size", 64, "--keep-float", "model.2.cv1.conv")
    assert re.findall("(.*): float, by the selector", printed) == ["model.2.cv1.conv"]
    photo = torch.rand(1, 3, 64, 64)
    boxes = run((tmp_path / "detector.pte").read_bytes(), [photo])[0][:, :4]
    assert sqnr(model.eval()(photo)[0][:, :4], boxes) > 25


def check_digits(printed, folder):
    assert float(re.search(r"int8: ([\d.]+)%", printed)[1]) > 93
    assert (folder / "digits.pte").exists()


def test_qat_digits(run_example, tmp_path):
    check_digits(run_example("qat_digits.py"), tmp_path)


def test_qat_digits_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    launcher = f"-m torch.distributed.run --nproc-per-node 2 {address}".split()
    command = [sys.executable, *launcher, EXAMPLES / "qat_digits.py"]
    done = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, timeout=400)
    check_digits(done.stdout, tmp_path)
