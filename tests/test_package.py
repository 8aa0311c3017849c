"""The package's promises about itself: its names, its layers, and what it takes from other packages."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import xnnquant
from tests.kit import exported, mlp, tokens
from xnnquant.graph import torch_private
from xnnquant.runtime import executorch_private
from xnnquant.runtime.stack import check_versions

PACKAGE = Path(xnnquant.__file__).parent
# Each may import only from those after it.
LAYERS = """__main__ cli hub api qat migrations deploy quantizer engine capture annotation config runtime graph progress
files errors"""
# The same within a folder, for those of its parts that are named here.
INNER_LAYERS = {
    "engine": "plugin ptq search algorithms calibration measure",
    "annotation": "pipeline conversion modes norm_factor planning rewrites observers",
    "deploy": "tuning report build state_file program verification simulation",
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    """Every file, with the parts of its module's name."""
    for path in PACKAGE.rglob("*.py"):
        if path != PACKAGE / "__init__.py":
            yield path, path.relative_to(PACKAGE).with_suffix("").parts


def points_up(order, importer, imported):
    order = order.split()
    return importer in order and imported in order and order.index(imported) < order.index(importer)


def test_imports_point_one_way():
    for path, (layer, *within) in modules():
        assert layer in LAYERS.split(), path
        for package, *rest in (name.split(".") for name in imports(path)):
            if package == "xnnquant" and rest != ["__version__"]:
                assert rest[0] in LAYERS.split() and not points_up(LAYERS, layer, rest[0]), (path, rest)
                if rest[0] == layer and within:
                    assert not points_up(INNER_LAYERS.get(layer, ""), within[0], rest[1]), (path, rest)


def test_other_packages_are_imported_only_where_they_belong():
    for path, (layer, *_) in modules():
        for name in imports(path):
            package, *rest = name.split(".")
            assert package != "executorch" or (layer == "runtime" and "quantizer" not in name), (path, name)
            assert package not in ("transformers", "tokenizers") or layer == "hub", (path, name)
            is_private = package != "xnnquant" and any(part.startswith("_") for part in rest)
            assert not is_private or path.stem.endswith("_private"), (path, name)


def test_the_public_names():
    assert set(xnnquant.__all__) == {
        *("XNNPACKQuantizer", "QuantizationConfig", "get_symmetric_quantization_config", "fold_batch_norm", "equalize"),
        *("prepare", "prepare_qat", "convert", "quantize", "tune", "quantize_submodules", "load_state"),
        *("freeze_observers", "freeze_batch_norm", "sync_observers", "Recovery", "QuantizedModel"),
        *("XnnquantError", "ConfigError", "ModelError", "CalibrationError", "ProgramError", "FileFormatError"),
        *("XnnquantWarning", "quantize_language_model", "QuantizedLanguageModel", "prepare_pt2e", "prepare_qat_pt2e"),
        *("verify", "report", "quantize_pretrained"),
        *("quantize_speech_model", "QuantizedSpeechModel"),
    }
    assert all(getattr(xnnquant, name).__doc__ for name in xnnquant.__all__)


def test_a_first_import_leaves_out_executorch_and_shows_only_the_users_warnings():
    script = """
import enum, logging, sys
from xnnquant import *
logging.getLogger("torch.utils._pytree").warning("%s is an Enum subclass", enum.Enum("Mine", "a"))
sys.exit(any(name.startswith("executorch") for name in sys.modules))
"""
    (said,) = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr.splitlines()
    assert b"Mine" in said


def test_private_names_have_not_moved():
    graph = exported(mlp(16, 8), tokens(), dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
    size = graph.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]
    assert torch_private.size_range(size, size.node.expr)[1] == 9
    assert torch_private.call_structure(graph.graph).orig_args == ["input"]
    assert callable(getattr(graph, torch_private.GUARDS))
    assert torch_private.running_ddp() is None
    tensor = torch.ones(2)
    assert torch_private.shares_storage(tensor, tensor[1:])
    executorch_private.define_embedding_operators()
    assert torch_private.schema(torch.ops.quantized_decomposed.embedding_4bit.default)
    assert not executorch_private.edge_config()._check_ir_validity


def test_a_mismatched_torch_is_named_with_the_cure():
    check_versions("1.6.0+cpu", "2.15.1")
    with pytest.raises(xnnquant.XnnquantError, match=r"pip install torch==2\.14\.1 executorch==1\.5\.1"):
        check_versions("1.5.1", "2.15.0")
