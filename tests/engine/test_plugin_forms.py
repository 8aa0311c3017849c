"""A `state_dict` of the plugin flow that an earlier release saved goes on with the plan that it was saved with."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import xnnquant
from tests.kit import OneInputNet, assert_same_state, everywhere, precisions, sqnr
from tests.qat.test_forms import ranked_boxes, stored
from xnnquant import XnnquantWarning, get_symmetric_quantization_config


def detector():
    """It decodes one level's boxes before it computes the next level, so later ranges depend on how that is done."""

    def forward(m, x):
        features = m.norm(m.stem(x)).relu()
        fine = (m.fine(features) + m.grid) * 8
        return fine + (m.coarse(features) + m.grid) * 16

    layers = {name: nn.Conv2d(2, 2, 1) for name in ("stem", "fine", "coarse")}
    return OneInputNet(forward, **layers, norm=nn.BatchNorm2d(2), grid=torch.arange(4.0))


def classifier():
    """It reads only its first token, through a static head."""

    def forward(m, x):
        mixed = m.query(x) + m.key(x).mean(1, keepdim=True)
        return m.head(mixed[:, 0])

    return OneInputNet(forward, **{name: nn.Linear(4, 4) for name in ("query", "key", "head")})


def box_decoder():
    """It slices its many short rows."""

    def forward(m, x):
        rows = m.head(x)
        return torch.cat([rows[..., :1] * 8 + m.grid, rows[..., 1:2], rows[..., 2:3].sigmoid(), rows[..., 3:] * 4], -1)

    return OneInputNet(forward, head=nn.Linear(4, 4), grid=torch.arange(128.0).view(1, 128, 1))


def for_training(inputs, **options):
    quantizer = everywhere(get_symmetric_quantization_config(is_per_channel=True, is_qat=True, **options))
    return prepare_qat_pt2e(torch.export.export(detector().train(), (inputs,)).module(), quantizer)


def for_calibration(inputs):
    quantizer = everywhere(get_symmetric_quantization_config(is_per_channel=True, is_dynamic=True))
    quantizer.set_module_name("head", get_symmetric_quantization_config(is_per_channel=True))
    return prepare_pt2e(torch.export.export(classifier().eval(), (inputs,)).module(), quantizer)


def converted(prepared):
    move_exported_model_to_eval(prepared)
    return convert_pt2e(prepared)


def test_a_training_run_goes_on_with_its_ranges_and_its_optimizer():
    saved, (inputs,), deployed = stored("plugin-qat-with-boxes")
    prepared = for_training(inputs)
    optimizer = torch.optim.SGD(prepared.parameters(), 1e-3)
    prepared.load_state_dict(saved)
    assert_same_state(prepared, saved)
    assert sqnr(deployed, converted(copy.deepcopy(prepared))(inputs)) > 80

    prepared(inputs).square().mean().backward()
    optimizer.step()
    assert not prepared.get_parameter("coarse.weight").equal(saved["coarse.weight"])


def test_a_graph_follows_each_checkpoint_that_it_loads():
    saved, (inputs,), _ = stored("plugin-qat-with-boxes")
    prepared = for_training(inputs)
    prepared(inputs)
    of_today = copy.deepcopy(prepared.state_dict())
    wrapper = copy.deepcopy(nn.Sequential(prepared))

    wrapper.load_state_dict({f"0.{key}": tensor for key, tensor in saved.items()})
    assert precisions(converted(copy.deepcopy(wrapper[0])))["add"] == "static int8"
    wrapper[0].load_state_dict(of_today)
    result = converted(wrapper[0])
    assert precisions(result)["add"] == "float"
    assert result(inputs).equal(converted(prepared)(inputs))


def test_frozen_norms_stay_frozen():
    saved, (inputs,), _ = stored("plugin-qat-with-boxes")
    prepared = for_training(inputs)
    xnnquant.freeze_batch_norm(prepared)
    prepared.load_state_dict(saved)
    prepared(inputs)
    assert prepared.get_buffer("norm.running_mean").equal(saved["norm.running_mean"])


def test_learned_ranges_load_and_ask_for_a_new_optimizer():
    saved, (inputs,), deployed = stored("plugin-qat-with-learned-boxes")
    prepared = for_training(inputs, learn_ranges=True)
    with pytest.warns(XnnquantWarning, match="Create the optimizer after"):
        prepared.load_state_dict(saved)
    assert sqnr(deployed, converted(prepared)(inputs)) > 80


def test_a_graph_that_the_script_has_edited_is_not_replaced():
    saved, (inputs,), _ = stored("plugin-qat-with-boxes")
    prepared = for_training(inputs)
    (relu,) = prepared.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    relu.target = torch.ops.aten.abs.default
    prepared.recompile()
    with pytest.raises(RuntimeError, match="Unexpected key"):
        prepared.load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:The accuracy techniques were left out")  # under another release of torch
def test_a_calibration_keeps_the_rows_that_it_was_saved_with():
    saved, (inputs,), deployed = stored("plugin-ptq-with-all-rows")
    prepared = for_calibration(inputs)
    assert not saved.keys() >= prepared.state_dict().keys()
    prepared.load_state_dict(saved)
    assert sqnr(deployed, convert_pt2e(prepared)(inputs)) > 80


@pytest.mark.filterwarnings("ignore:The accuracy techniques were left out")  # under another release of torch
def test_a_calibration_keeps_the_axes_that_it_was_saved_with():
    saved, (inputs,), deployed = stored("plugin-ptq-with-last-axes")
    quantizer = everywhere(get_symmetric_quantization_config(is_per_channel=True))
    prepared = prepare_pt2e(torch.export.export(box_decoder(), (inputs,)).module(), quantizer)
    assert prepared.graph.find_nodes(op="call_function", target=torch.ops.aten.permute.default)
    prepared.load_state_dict(saved)
    assert sqnr(deployed, convert_pt2e(prepared)(inputs)) > 80


def test_a_checkpoint_has_only_the_rewrites_that_it_was_saved_with():
    saved, (inputs,), deployed = stored("plugin-qat-with-padding")
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"))
    quantizer = everywhere(get_symmetric_quantization_config(is_per_channel=True, is_qat=True))
    prepared = prepare_qat_pt2e(torch.export.export(model, (inputs,)).module(), quantizer)
    assert saved.keys() != prepared.state_dict().keys()
    prepared.load_state_dict(saved)
    assert_same_state(prepared, saved)
    assert sqnr(deployed, converted(prepared)(inputs)) > 80


def test_a_checkpoint_decodes_after_a_sort_as_it_was_saved():
    saved, (inputs,), deployed = stored("plugin-qat-with-a-sort")
    quantizer = everywhere(get_symmetric_quantization_config(is_per_channel=True, is_qat=True))
    prepared = prepare_qat_pt2e(torch.export.export(ranked_boxes(), (inputs,)).module(), quantizer)
    assert saved.keys() != prepared.state_dict().keys()
    prepared.load_state_dict(saved)
    assert_same_state(prepared, saved)
    assert sqnr(deployed, converted(prepared)(inputs)) > 80
