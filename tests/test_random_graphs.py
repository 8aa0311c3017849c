"""Never silently wrong, on random graphs. CONTRIBUTING.md has the command for a long run.

Their features include branches, tied weights, in-place writes, state, variable sizes, random selectors, QAT and each
kind of output. Even numbers take the plugin flow, and odd ones the own flow. Unless ExecuTorch cannot run it in float
even without the operators that xnnquant rewrites for it, each must show that:

- the rewrites keep the float result;
- the program's outputs have the model's shapes and types at every size;
- the program agrees with the converted graph over several calls, whose sizes grow and shrink;
- its error is at most a few times what rounding every tensor would cause;
- the default precisions pass the bar for accuracy, where the graph's own are refused by it;
- no quantize or dequantize operator is left outside the delegate;
- the runtime runs as many integer layers as the report lists;
- the model is unchanged.
"""

import copy
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import xnnquant
from tests.kit import TARGETS, assert_same_state, calibrate, exported, least_sqnr, lower
from tests.random_graphs import ENDINGS, REWRITTEN, STATE, WITH_CONTROL_FLOW, build, draw
from xnnquant.annotation.planning.decisions import decided_nodes
from xnnquant.capture.signature import Signature
from xnnquant.deploy.verification.calls import resized, size_steps
from xnnquant.deploy.verification.expectation import Expectation
from xnnquant.engine.measure.forms import forms_of
from xnnquant.errors import quietly
from xnnquant.graph.tracing import any_batch_size
from xnnquant.runtime.loading import profile
from xnnquant.runtime.lowering import kernel_kind
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import Call

WITH_WEIGHTED_KERNEL = re.compile("linear|conv|.*avg_pool")


def pytest_generate_tests(metafunc):
    if "number" in metafunc.fixturenames:
        usual = [pytest.param(number, marks=pytest.mark.slow) for number in range(50)]
        metafunc.parametrize("number", metafunc.config.getoption("graphs") or usual)


def own_flow(model, samples, shapes, quantizer, everything):
    if everything == "qat":
        prepared = xnnquant.prepare_qat(model, samples[0], quantizer, dynamic_shapes=shapes)
        xnnquant.freeze_batch_norm(prepared)  # one step's own statistics would give ranges for another network
        first_state = {
            name: tensor.clone()
            for name, tensor in prepared.named_buffers(remove_duplicate=False)
            if name.endswith(STATE)
        }
        calibrate(prepared.train(), *samples).load_state_dict(first_state, strict=False)
        result = xnnquant.convert(prepared)
    else:
        quantizer = None if everything == "automatic" else quantizer
        result = xnnquant.quantize(model, samples[0], samples, quantizer=quantizer, dynamic_shapes=shapes)
    try:
        program = result.to_pte()
    except xnnquant.ProgramError as error:
        if quantizer is None or "too inaccurate" not in str(error):
            raise
        # Random selectors can ruin a model. Then the default must pass the same bar, and this program all other checks.
        xnnquant.quantize(model, samples[0], samples, dynamic_shapes=shapes).to_pte()
        program = result.to_pte(min_sqnr=-1000)
    return result._method.source.graph, result.module, program, result.report.layers


def plugin_flow(model, samples, shapes, quantizer, everything):
    graph, other = (exported(copy.deepcopy(model), samples[0], dynamic_shapes=shapes) for _ in range(2))
    prepare = xnnquant.prepare_qat_pt2e if everything == "qat" else xnnquant.prepare_pt2e
    prepared = calibrate(prepare(graph, quantizer), *samples)
    first_state = {name: tensor for name, tensor in other.named_buffers(remove_duplicate=False) if name.endswith(STATE)}
    prepared.load_state_dict(first_state, strict=False)  # QAT would keep what training left
    converted = convert_pt2e(prepared)
    decisions = [decision for _, decision in decided_nodes(converted)]
    with any_batch_size():  # as the manual advises
        program = lower(converted, samples[0], dynamic_shapes=shapes)
    return quantizer.transform_for_annotation(other), converted, program, decisions


def clear_state(module):
    """ExecuTorch's plain lowering starts every buffer that changes from zeros."""
    for name, tensor in module.named_buffers():
        if name.endswith(STATE):
            tensor.zero_()


def outputs_of(model, samples):
    """For each call, the inputs that it has changed and then its outputs, as a program returns them."""
    model = copy.deepcopy(model)
    found = []
    for (x,) in samples:
        given = x.clone()
        outputs = [leaf.clone() for leaf in tree_leaves(model(given))]
        found.append(outputs if torch.equal(given, x) else [given, *outputs])
    return found


def readings_of(model, calls, exact_calls):
    """The outputs of all calls in one list. An ending is read as values, so that a distance means something."""
    found = []
    for outputs, exact in zip(calls, exact_calls, strict=True):
        found += outputs
        if model.ending:
            found[-1] = ENDINGS[model.ending].read(outputs[-1], exact[model.writes_its_input])
    return found


def assert_same_shapes(model, actual_calls, expected_calls):
    has_free_size = model.ending and ENDINGS[model.ending].has_free_size
    for actual, expected in zip(actual_calls, expected_calls, strict=True):
        assert [(each.dtype, each.dim()) for each in actual] == [(each.dtype, each.dim()) for each in expected]
        fixed = slice(-1 if has_free_size else None)
        assert [each.shape for each in actual[fixed]] == [each.shape for each in expected[fixed]]


class RoundingEverywhere(TorchDispatchMode):
    """Adds to each result the noise of 8 bits over its range. It knows nothing of xnnquant."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        only_moves = function.is_view or function == torch.ops.aten.constant_pad_nd.default
        if isinstance(result, torch.Tensor) and result.is_floating_point() and not only_moves:
            add_rounding_noise(result, 256)
        return result


def add_rounding_noise(tensor, levels):
    finite = tensor.nan_to_num(0, 0, 0)
    return tensor.add_(2 * finite.abs().max() / levels * (torch.rand_like(tensor) - 0.5))


def noisy_outputs(model, samples, weight_levels):
    """The ending gets no noise, since its small parts must not be lost beside its large ones."""
    noisy = copy.deepcopy(model)
    noisy.ending = None
    for weight in noisy.parameters():
        add_rounding_noise(weight, weight_levels if weight.dim() > 1 else 255)
    found = []
    for (x,) in samples:
        with RoundingEverywhere():
            given = x * 1
            outputs = [leaf * 1 for leaf in tree_leaves(noisy(given))]
        if model.ending:
            outputs.append(ENDINGS[model.ending].make(outputs[0]))
        found.append([given, *outputs] if model.writes_its_input else outputs)
    return found


def assert_close_to_float(model, samples, actual_calls, *, weight_levels):
    """Within a few times the error that rounding every tensor of the float model would cause."""
    exact = outputs_of(model, samples)
    expected = readings_of(model, exact, exact)
    actual = readings_of(model, actual_calls, exact)
    bounds = []
    torch.manual_seed(0)  # whatever has drawn numbers before
    for _ in range(16):  # a value near a threshold crosses it in only some of the draws
        noisy = readings_of(model, noisy_outputs(model, samples, weight_levels), exact)
        bounds.append([torch.dist(*pair) for pair in zip(noisy, expected, strict=True)])
    errors = torch.tensor(bounds).nan_to_num(0, 0)  # unlike rounding, noise can make a variance negative
    # A static range serves all samples, so a quiet one is rounded as coarsely as the loudest.
    worst = errors.view(len(bounds) * len(samples), -1).amax(0)
    for got, wanted, bound in zip(actual, expected, worst.repeat(len(samples)), strict=True):
        assert torch.dist(got, wanted) <= 4 * bound + 0.02 * wanted.norm() + 1e-9, "far from the float model"


def calls_of(graph, samples):
    """Growing and shrinking sizes, and then the samples."""
    signature = Signature.of(graph)
    first = list(samples[0])
    others = [resized(signature, first, each) for each in size_steps(signature, first, set())[0]]
    return [*(inputs for inputs in others if passes_the_guards(graph, inputs)), *map(list, samples)]


def passes_the_guards(graph, inputs):
    """Export rules out some sizes within a range, such as those at which a map shrinks to one pixel."""
    try:
        outputs_of(graph, [inputs])
    except AssertionError as error:
        if "Guard failed" not in str(error):
            raise
        return False
    return True


def trains(graph):
    return "qat" in (graph.get("everything"), *(selected for _, _, selected in graph["steps"]))


def assert_same_in_float(model, rewritten, samples):
    precise = outputs_of(copy.deepcopy(model).double(), [(x.double(),) for (x,) in samples])
    runs = precise, outputs_of(model, samples), outputs_of(rewritten, samples)
    for exact, plain, after in zip(*(readings_of(model, run, precise) for run in runs), strict=True):
        allowed = 1e-3 * exact.norm() + 100 * torch.dist(plain.double(), exact.double()) + 1e-9
        assert torch.dist(after.double(), exact.double()) <= allowed, "the rewrites have changed the float result"


@torch.no_grad()
@quietly()
def check(flow, graph):
    model, inputs, shapes, quantizer = build(**graph)
    before, everything = copy.deepcopy(model.state_dict()), graph.get("everything")
    # One step of QAT sets its ranges for one sample.
    samples = [inputs] + [(torch.randn_like(inputs[0]),) for _ in range(0 if trains(graph) else 3)]
    quantize = own_flow if flow == "own" else plugin_flow
    rewritten, converted, program, rows = quantize(model, copy.deepcopy(samples), shapes, quantizer, everything)

    assert_same_in_float(model, rewritten, samples)
    sequence = [Call("forward", inputs) for inputs in calls_of(rewritten, samples)]
    forms = {"forward": forms_of(rewritten, Signature.of(rewritten).output_names)}
    expectation = Expectation({"forward": converted}, {"forward": rewritten}, sequence, forms)
    assert len(expectation.calls) >= len(samples)
    for target in TARGETS:
        results = target.run(program, sequence)
        assert_same_shapes(model, results, outputs_of(model, [call.inputs for call in sequence]))
        assert not (fault := expectation.fault_in(results)), (target.name, fault)
        actual = target.run(program, sequence[-len(samples) :])
        assert_close_to_float(model, samples, actual, weight_levels=15 if "4-bit" in str(graph) else 255)
    stranded = [name for name in summarize(program).operators_outside if name.startswith(("quantized", "torchao"))]
    assert not stranded, stranded
    reported = [row.name for row in rows if WITH_WEIGHTED_KERNEL.match(row.operator) and "int" in row.precision]
    ran = [name for name, _ in profile(program, list(inputs), runs=1) if kernel_kind(name) == "layer" and ", Q" in name]
    if WITH_CONTROL_FLOW.isdisjoint(name for name, _, _ in graph["steps"]):
        assert len(reported) == len(ran), (reported, ran)
    else:  # a layer runs once for each turn, or not at all
        assert bool(reported) == bool(ran), (reported, ran)
    assert_same_state(model, before)


@torch.no_grad()
def is_promised(flow, graph):
    """The promise covers what ExecuTorch runs correctly in float, and the operators that xnnquant rewrites for it."""
    names = [name for name, _, _ in graph["steps"]]
    if trains(graph) and flow == "own" and {"branches", "scan"}.intersection(names):
        return False  # QAT refuses a module in there
    if "fft" in names and graph.get("twist") == "variable image":
        return False  # a transform becomes a matrix, so its length must be fixed
    model, inputs, shapes, _ = build(**graph)
    if flow == "plugin" or not {"lstm", "gru"}.intersection(names):  # the own flow exports those in its own way
        try:
            exported(model, inputs, dynamic_shapes=shapes)
        except Exception:
            return False
    plain_steps = [("plain conv", 0, None) if step[0] in REWRITTEN else step for step in graph["steps"]]
    twist = None if graph.get("twist") == "channels last" else graph.get("twist")
    model, inputs, shapes, _ = build(**graph | {"steps": plain_steps, "ending": None, "twist": twist})
    clear_state(model)
    try:
        program = lower(copy.deepcopy(model), inputs, dynamic_shapes=shapes)
        calls = calls_of(exported(copy.deepcopy(model), inputs, dynamic_shapes=shapes), [inputs])
        return least_sqnr(model, program, calls) > 40
    except Exception:
        return False


FOUND = {
    "state in a graph that all stays float": {"everything": "float", "steps": [("delay line", 0, None)]},
    "a float conv with uneven padding after int8": {"shape": (2, 1, 4, 4), "steps": [("same", 0, "float")]},
    "a float 1-D conv after int8": {
        "steps": [("conv1d", 0, "float"), ("linear", 0, None), ("transposed conv1d", 0, "float")]
    },
    "a dynamic linear with one input": {"shape": (1, 1, 4, 7), "steps": [("token linear", 0, "dynamic")]},
    "a dynamic linear on a feature map": {"steps": [("linear", 0, "dynamic")]},
    "a dynamic conv after int8": {"steps": [("linear", 0, None), ("conv", 0, "dynamic")]},
    "a float permute that undoes an int8 one": {
        "steps": [("channels last", 0, None), ("replicated", 0, None), ("replicated", 0, None)],
        "twist": "variable sizes",
    },
    "a 4-bit linear of odd width, on three rows": {"shape": (1, 3, 1, 7), "steps": [("linear", 0, "4-bit")]},
    "int8 arithmetic on a channels-last input": {
        "steps": [("add in place", 2, None), ("conv", 0, None)],
        "twist": "channels last",
    },
    "a sort of a channels-last input": {"everything": "float", "steps": [("sort", 0, None)], "twist": "channels last"},
    "a split of a variable batch": {"shape": (2, 1, 1, 2), "steps": [("gru", 0, None)], "twist": "variable batch"},
    "a float 1-D conv that is called twice": {
        "flow": "own",
        "steps": [("causal conv1d", 0, "float"), ("again", 0, "float")],
    },
    "a float transposed 1-D conv that is called twice": {
        "steps": [("transposed conv1d", 0, "float"), ("again", 0, "float")]
    },
    "a clamp after a float ReLU": {"everything": "dynamic", "steps": [("mul relu", 1, None), ("clamp", 0, None)]},
    "a value within one rounding step of a narrow clamp": {
        "flow": "own",
        "shape": (1, 3, 5, 2),
        "steps": [
            ("huge", 2, None),
            ("group norm", 1, None),
            ("scaled", 0, None),
            ("add", 2, "from -128"),
            ("clamp", 1, "static"),
        ],
        "also_returns": 1,
        "twist": "variable image",
    },
    "an output that is ten times smaller in one sample": {
        "flow": "own",
        "everything": "symmetric",
        "shape": (1, 4, 1, 2),
        "steps": [("bottleneck", 0, None), ("stack", 1, "static")],
        "also_returns": 1,
        "twist": "variable sizes",
    },
    "a mean square within one rounding step of zero": {
        "flow": "own",
        "everything": "static 4-bit",
        "shape": (2, 4, 4, 7),
        "steps": [("batch norm", 2, None), ("centre", 2, None), ("rms", 3, None), ("where", 2, None)],
        "also_returns": 2,
        "twist": "variable image",
    },
    "a mask's count at a variable size, which has no bound": {
        "shape": (2, 1, 1, 2),
        "steps": [("positive rows", 0, None)],
        "twist": "variable batch",
    },
    "a scan in QAT, whose carry has a variable size": {"steps": [("scan", 0, "qat")], "twist": "variable batch"},
    "attention of a variable width": {"flow": "own", "steps": [("attention", 0, None)], "twist": "variable image"},
    "a feature map that is returned beside its copy": {
        "everything": "dynamic",
        "steps": [("relu", 0, None), ("identity", 0, None)],
        "also_returns": 1,
    },
    "a split along a variable batch": {"steps": [("cat batch", 1, None)], "twist": "variable batch"},
    "a reshape that cuts a variable size across axes": {
        "shape": (2, 4, 4, 6),
        "steps": [("shuffle", 0, None)],
        "twist": "variable sizes",
        "ending": "best rows",
    },
    "a batch norm in a QAT graph that all stays float": {
        "everything": "qat",
        "steps": [("conv norm", 0, "dynamic")],
        "vetoed": "conv2d",
    },
    "QAT of an LSTM of variable batch": {
        "flow": "own",
        "everything": "qat",
        "steps": [("lstm", 0, None)],
        "shape": (2, 1, 2, 2),
        "twist": "variable batch",
    },
    "QAT of an LSTM of variable batch and length": {
        "flow": "own",
        "everything": "qat",
        "steps": [("lstm", 0, None)],
        "shape": (2, 1, 4, 4),
        "twist": "variable image",
    },
    "a ReLU that lets nothing through": {
        "steps": [("padded", 0, None), ("equal", 0, None), ("instance norm", 2, "float")],
        "shape": (2, 1, 4, 6),
        "everything": "static",
        "also_returns": 1,
        "twist": "variable image",
    },
    "steady channels that the last rounding wipes out": {
        "flow": "own",
        "steps": [("huge", 1, None), ("excite", 2, "qat"), ("again", 1, "qat"), ("causal conv1d", 2, "static 4-bit")],
        "shape": (2, 3, 4, 6),
        "everything": "automatic",
        "also_returns": 1,
        "vetoed": "cat",
    },
    "an einsum whose result is channels-last": {
        "steps": [
            ("masked", 3, "4-bit"),
            ("einsum", 0, None),
            ("subpixel", 0, None),
            ("equal", 0, None),
            ("hardswish", 2, "from -128"),
        ],
        "shape": (1, 1, 1, 7),
        "everything": "float",
        "ending": "offset",
    },
    "an offset after an LSTM": {"everything": "static", "steps": [("lstm", 0, None)], "ending": "offset"},
    "a float16 product of int8 tensors": {
        "flow": "own",
        "everything": "float16",
        "shape": (2, 4, 1, 2),
        "steps": [
            ("same", 2, "per tensor"),
            ("scaled", 0, "per tensor"),
            ("gelu", 3, None),
            ("softmax", 3, "dynamic"),
            ("attention", 3, None),
        ],
    },
    "a picture of a few neighbouring levels": {
        "flow": "own",
        "steps": [("elu", 2, None), ("conv3d", 3, None)],
        "shape": (1, 1, 1, 6),
        "everything": "dynamic",
        "also_returns": 1,
        "twist": "no stem",
        "vetoed": "mul",
        "ending": "picture",
    },
    "sums whose scales are powers of two, which makes exact ties": {
        "flow": "own",
        "steps": [("shift", 3, None), ("lstm", 2, "symmetric"), ("again", 1, "symmetric"), ("pool3d", 2, None)],
        "shape": (1, 4, 4, 2),
        "everything": "float",
        "twist": "variable image",
    },
    "a small part whose error the one judging sample does not show": {
        "flow": "own",
        "steps": [("padded", 3, None), ("root", 0, None), ("fft", 2, None), ("circular", 2, None)],
        "shape": (2, 4, 4, 6),
        "everything": "automatic",
        "also_returns": 2,
        "twist": "writes its input",
        "ending": "picture",
    },
    "random numbers in one of two outputs of a sort": {
        "flow": "own",
        "steps": [("sort", 0, None)],
        "shape": (2, 3, 5, 6),
        "twist": "variable batch",
        "ending": "random",
    },
    "spare channels in a channels-last map of one row": {
        "steps": [("global max", 1, "float"), ("linear", 2, None)],
        "shape": (2, 4, 1, 7),
        "also_returns": 1,
        "twist": "channels last",
    },
    "overlapping boxes whose scores are all but tied": {
        "flow": "own",
        "steps": [("add in place", 2, None), ("attention", 1, None), ("conv3d", 0, None), ("down and up", 2, None)],
        "shape": (2, 1, 1, 2),
        "everything": "automatic",
        "twist": "channels last",
        "ending": "suppressed",
    },
    "a tangled reshape to a size that a linear fixes later": {
        "steps": [("shuffle", 1, None), ("mlp", 2, None), ("tied", 0, None)],
        "shape": (2, 4, 4, 2),
        "twist": "variable image",
    },
    "a float channel that cancels to nothing": {
        "steps": [
            ("branches", 1, None),
            ("scaled", 0, None),
            ("elu", 1, None),
            ("cat width", 2, None),
            ("fft", 0, None),
        ],
        "shape": (2, 1, 1, 4),
        "everything": "dynamic",
    },
    "an output of about 1e-17": {"flow": "own", "steps": [("cube", 0, None)] * 5, "shape": (1, 3, 4, 7)},
    "a channels-last row beside an ordinary one": {
        "steps": [("resample", 0, None), ("masked", 3, None)],
        "shape": (1, 4, 1, 7),
        "everything": "float",
        "twist": "channels last",
    },
    "an output channel that is float32's own noise": {
        "flow": "own",
        "steps": [("pad channels", 2, None), ("instance norm", 3, None), ("group norm", 3, None)],
        "shape": (2, 3, 5, 6),
        "everything": "automatic",
    },
    "a cat of very different ranges in QAT": {
        "flow": "own",
        "everything": "qat",
        "shape": (2, 4, 1, 6),
        "steps": [("warp", 1, None), ("pad channels", 0, None), ("huge", 0, None), ("cat width", 3, None)],
        "also_returns": 3,
    },
    "batch norms in one step of QAT": {
        "flow": "own",
        "everything": "qat",
        "shape": (1, 4, 1, 4),
        "steps": [("silu", 1, "static"), *[("batch norm", 3, None), ("offset", 2, None)] * 2],
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FOUND)
def test_graphs_that_once_failed(fault):
    graph = dict(FOUND[fault])
    check(graph.pop("flow", "plugin"), graph)


def test_random_graph(number):
    graph, flow = draw(number), ("plugin", "own")[number % 2]
    try:
        check(flow, graph)
    except Exception as error:
        if not is_promised(flow, graph):
            pytest.skip("ExecuTorch does not run it in float either")
        error.add_note(repr({"flow": flow, **graph}))
        raise


@torch.no_grad()
def test_a_graph_that_lost_its_bias_is_far_from_float():
    model, inputs, _, _ = build([("conv", 0, None), ("relu", 0, None)])
    wrong = copy.deepcopy(model)
    wrong.steps[0].layer.bias.zero_()
    with pytest.raises(AssertionError, match="far from the float model"):
        assert_close_to_float(model, [inputs], outputs_of(wrong, [inputs]), weight_levels=255)
