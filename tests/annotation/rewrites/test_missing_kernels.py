"""Pads, resizes, bags, sorts and deformable convs become operators that the runtime has, with the same result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import xnnquant
from tests.annotation.rewrites.test_rewrites import rewritten
from tests.kit import (
    DYNAMIC,
    STATIC,
    Net,
    OneInputNet,
    between_convs,
    conv,
    deploy,
    everywhere,
    exported,
    images,
    least_sqnr,
    precisions,
    program_of,
    run,
    sqnr,
)
from xnnquant.runtime.summary import summarize

FLOWS = ["own", pytest.param("plugin", marks=pytest.mark.slow)]
ANY_SIDES = ({2: Dim("height", min=4, max=24), 3: Dim("width", min=4, max=24)},)


def call(function):
    return Net(lambda _, *inputs: function(*inputs))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("sizes", "amounts"), [((2, 9), (8, 3)), ((1, 2, 4, 5), (0, 2, 1, 0)), ((1, 2, 3, 4, 5), (1, 1, 0, 0, 2, 2))]
)
def test_padding_is_slices_and_cats(mode, sizes, amounts):
    assert rewritten(call(lambda x: F.pad(x, amounts, mode)), (torch.randn(sizes),)).keys() == {"slice", "cat"}


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("amounts", [(-1, 2), (3, -48), (40, 49)])
def test_padding_may_crop_or_be_long(mode, amounts):
    counts = rewritten(call(lambda x: F.pad(x, amounts, mode)), (torch.randn(2, 50),))
    assert "pad" not in counts and counts.total() < 8


def test_copies_between_float_operators_stay_float():
    model = call(lambda x: F.interpolate(F.pad(x.exp(), (2, 2), "reflect"), scale_factor=2).cumsum(2))
    assert all(
        each.precision == "float" for each in everywhere(STATIC).explain(exported(model, (torch.randn(1, 2, 9),)))
    )


RESIZES = {
    "bicubic": lambda x: F.interpolate(x, (13, 201), mode="bicubic"),
    "corners": lambda x: F.interpolate(x, (7, 31), mode="bicubic", align_corners=True),
    "factors": lambda x: F.interpolate(x, scale_factor=(1.1, 1.7), mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, (3, 44), mode="bicubic", antialias=True),
    "antialiased bilinear": lambda x: F.interpolate(x, scale_factor=0.3, mode="bilinear", antialias=True),
    "bilinear, rounded": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "area": lambda x: F.interpolate(x, (3, 40), mode="area"),
    "adaptive in 1-D": lambda x: F.adaptive_avg_pool1d(x[0], 7),
}


@pytest.mark.parametrize("name", RESIZES)
def test_a_resize_is_products(name):
    counts = rewritten(Net(lambda m, x: RESIZES[name](m.conv(x)), conv=conv(3, 3, 1)), (torch.randn(2, 3, 7, 150),))
    assert counts.keys() <= {"conv2d", "linear", "permute", "slice", "cat", "reshape", "select"}


def test_a_bilinear_resize_too_long_for_a_matrix_goes_by_its_factor():
    model = Net(lambda m, x: RESIZES["bilinear, rounded"](m.conv(x)), conv=conv(1, 1, 1))
    assert deploy("own", model, (torch.randn(1, 1, 3, 4097),)).sqnr > 35


@pytest.mark.parametrize("name", ["bicubic", "corners", "factors", "antialiased"])
def test_a_bicubic_resize_of_variable_size_computes_its_matrices(name):
    model = OneInputNet(lambda _, x: RESIZES[name](x))
    graph = everywhere(STATIC).transform_for_annotation(exported(model, images(), dynamic_shapes=ANY_SIDES))
    assert len(graph.graph.find_nodes(op="call_function", target=torch.ops.aten.bmm.default)) == 2
    for x in (torch.randn(2, 4, 4, 23), torch.randn(2, 4, 24, 9)):
        torch.testing.assert_close(graph(x), model(x), atol=1e-4, rtol=1e-4)


def test_a_resize_does_not_spread_the_infinities_of_a_mask_or_the_holes_of_an_input():
    def forward(m, x):
        masked = m.conv(x).masked_fill(x > 2, -math.inf)
        return F.interpolate(masked, 3, mode="bilinear", antialias=True), F.interpolate(x, 3, mode="area")

    graph = everywhere(STATIC).transform_for_annotation(exported(Net(forward, conv=conv()), images()))
    assert not graph.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)


@pytest.mark.parametrize(("size", "is_rewritten"), [((15, 16), True), ((22, 15), False), ((12, 12), False)])
def test_nearest_upsampling_may_cut_its_last_lines_short(size, is_rewritten):
    assert ("cat" in rewritten(call(lambda x: F.interpolate(x, size)), images())) == is_rewritten


@pytest.mark.parametrize("flow", FLOWS)
def test_pads_and_resizes_stay_in_the_delegate(flow):
    """The delegate's own bilinear resize is wrong for a size that was rounded."""

    def steps(x):
        padded = F.pad(F.pad(x, (1, 2, 0, 1), "reflect"), (2, 0, 0, 0), "circular")
        return F.interpolate(F.interpolate(padded, scale_factor=1.5, mode="bilinear"), (9, 70), mode="bicubic")

    outcome = deploy(flow, between_convs(steps), images())
    assert outcome.is_one_delegate and not outcome.float_layers
    assert outcome.sqnr > 30


@pytest.mark.slow
def test_pads_and_resizes_run_at_any_size():
    def forward(m, x):
        return F.interpolate(F.pad(m.conv(x), (3, 1, 0, 2), "reflect"), scale_factor=1.5, mode="bicubic")

    model = OneInputNet(forward, conv=conv())
    samples = [(torch.randn(1, 4, *sides),) for sides in ((9, 9), (4, 24), (23, 5))]
    program = program_of("own", model, samples, dynamic_shapes=ANY_SIDES)
    assert least_sqnr(model, program, samples) > 30
    assert "aten::index" not in summarize(program).operators_outside


@pytest.mark.parametrize("options", [{"scale_factor": 3}, {"size": 10, "mode": "linear", "align_corners": True}])
def test_upsampling_in_1d_is_that_of_a_picture(options):
    counts = rewritten(call(lambda x: F.interpolate(x, **options)), (torch.randn(2, 3, 7),))
    assert not any("1d" in name for name in counts)


def ragged(**options):
    """The first, a middle and the last bag are empty, and one holds only padding."""
    ids = torch.tensor([3, 1, 4, 1, 5, 2, 6, 1, 1, 7, 0])
    offsets = [0, 0, 7, 9, 9, 11] + [11] * options.get("include_last_offset", False)
    return ids, torch.tensor(offsets)


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"padding_idx": -7, "include_last_offset": True}])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_is_a_lookup(mode, options):
    bag = nn.EmbeddingBag(8, 6, mode=mode, **options)
    matrix = torch.tensor([[1, 1, 1], [2, 1, 5]], dtype=torch.int32)
    inputs = (*ragged(**options), matrix)
    counts = rewritten(Net(lambda m, ids, offsets, matrix: (m.bag(ids, offsets), m.bag(matrix)), bag=bag), inputs)
    assert counts["embedding"] == 2 and "embedding_bag" not in counts


def test_a_bag_weighs_its_rows():
    def forward(m, ids, offsets, weights):
        return m.bag(ids, offsets, weights), m.bag(ids[:6].view(2, 3), per_sample_weights=weights[:6].view(2, 3))

    counts = rewritten(Net(forward, bag=nn.EmbeddingBag(8, 6, mode="sum")), (*ragged(), torch.randn(11)))
    assert "embedding_bag" not in counts


def test_many_bags_are_summed_by_a_scan():
    inputs = torch.randint(8, (300,)), torch.arange(100) ** 2 // 40
    assert "bmm" not in rewritten(Net(lambda m, *inputs: m.bag(*inputs), bag=nn.EmbeddingBag(8, 6)), inputs)


def test_an_infinite_weight_spoils_only_its_bag():
    weights = torch.ones(11)
    weights[7] = math.inf
    rewritten(Net(lambda m, *inputs: m.bag(*inputs), bag=nn.EmbeddingBag(8, 6, mode="sum")), (*ragged(), weights))


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.EmbeddingBag(500, 32, padding_idx=1)
        self.max = nn.EmbeddingBag(500, 32, mode="max")

    def forward(self, ids, offsets):
        return self.mean(ids, offsets), self.max(ids, offsets)


@pytest.mark.parametrize("flow", FLOWS)
def test_bags_of_any_number_and_length_have_int8_tables(flow):
    """Verification makes up calls of other sizes, whose offsets must be valid too."""
    model = Bags().eval()
    samples = [ragged(), (torch.tensor([499, 7]), torch.tensor([0, 1]))]
    shapes = {0: Dim("ids", max=16)}, {0: Dim("bags", max=12)}
    quantizer = xnnquant.XNNPACKQuantizer().set_module_type(nn.EmbeddingBag, STATIC)
    program = program_of(flow, model, samples, quantizer, shapes)
    assert least_sqnr(model, program, samples) > 38
    assert len(program) < 2 * 2 * 500 * 32


SORTS = {
    "sort": lambda x: (x.sort().values, (x[1:] + torch.arange(40) / 64).argsort()),
    "stable": lambda x: tuple(x.sort(dim=0, descending=True, stable=True)),
    "argsort of a mask": lambda x: (x > 0).argsort(dim=1, stable=True),
    "argsort of integers": lambda x: x.nan_to_num(0).int().argsort(descending=True, stable=True),
    "stable among NaNs": lambda x: x.argsort(stable=True),
    "msort": torch.msort,
    "median": lambda x: (x.median(1, keepdim=True).values, x[1:].median(), x[1:].median(0).indices),
    "kthvalue": lambda x: x.kthvalue(3).values,
}


@pytest.mark.parametrize("name", SORTS)
def test_a_sort_keeps_the_order_of_equal_values(name):
    x = torch.randint(-3, 4, (21, 40)).float()
    x[0, ::3] = math.nan
    x[0, 1::5] = math.inf
    x[0, 2::7] = -math.inf
    graph = everywhere(STATIC).transform_for_annotation(exported(call(SORTS[name]), (x,)))
    torch.testing.assert_close(graph(x), SORTS[name](x), equal_nan=True)
    assert not any(word in str(node.target) for node in graph.graph.nodes for word in ("sort", "median", "kth"))


def test_the_runtime_orders_equal_and_extreme_values_as_a_stable_sort_does():
    """Without stable=True, PyTorch may order them otherwise, and that is not held against the program."""
    x = torch.randint(-3, 4, (4, 40)) * torch.tensor([[1], [1e-44], [2e38], [1]])
    x[3, ::3] = math.nan
    ids = torch.randint(4, (40,))

    def forward(m, x, ids):
        return x.argsort(descending=True), ids.argsort(), m.linear(x[:1]).sort().values

    program = program_of("own", Net(forward, linear=nn.Linear(40, 8)), [(x.nan_to_num(0, 0, 0).sign(), ids)], DYNAMIC)
    by_value, by_id, _ = run(program, (x, ids))
    assert by_value.equal(x.argsort(descending=True, stable=True)) and by_id.equal(ids.argsort(stable=True))


def test_near_ties_in_a_sort_leave_the_layers_int8():
    def forward(m, x):
        rows = m.head(m.stem(x).relu())[0].flatten(1).T
        order = rows[:, 0].argsort(descending=True)[:50]
        return rows[order], order

    samples = [images(1, size=24) for _ in range(12)]
    result = xnnquant.quantize(Net(forward, stem=conv(4, 32), head=conv(32, 5)), samples[0], samples)
    assert precisions(result.module)["stem"] == precisions(result.module)["head"] == "static int8"


def deformable_conv(*sizes, **options):
    return pytest.importorskip("torchvision.ops").DeformConv2d(*sizes, **options)


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_deformable_conv_is_samples_and_a_conv(has_mask):
    layer = deformable_conv(8, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2, bias=has_mask)
    inputs = torch.randn(2, 8, 7, 6), 3 * torch.randn(2, 4 * 12, 4, 8), torch.rand(2, 4 * 6, 4, 8)
    counts = rewritten(Net(lambda m, *inputs: m.layer(*inputs), layer=layer), inputs[: 2 + has_mask])
    assert counts["conv2d"] == 1 and "deform_conv2d" not in counts


def deformed():
    def forward(m, x):
        features = m.stem(x).relu()
        return m.layer(features, m.offsets(features), m.mask(features).sigmoid())

    layers = {"stem": conv(4, 8), "offsets": conv(8, 18), "mask": conv(8, 9)}
    return Net(forward, layer=deformable_conv(8, 8, 3, padding=1), **layers)


@pytest.mark.parametrize("flow", FLOWS)
def test_a_deformable_conv_has_int8_weights(flow):
    outcome = deploy(flow, deformed(), images())
    assert list(outcome.summary.operators_outside) == ["aten::grid_sampler_2d"] and not outcome.float_layers
    assert outcome.sqnr > 30


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (deformed, images),
        (Bags, ragged),
        (lambda: between_convs(lambda x: F.interpolate(F.pad(x, (1, 2, 0, 1), "reflect"), 7, mode="bicubic")), images),
        (lambda: between_convs(lambda x: x.gather(2, x.argsort(dim=2, stable=True)).sort().values), images),
    ],
    ids=["deformable", "bags", "pad and resize", "sort"],
)
def test_qat_trains_what_it_deploys(make, inputs):
    inputs = inputs()
    prepared = xnnquant.prepare_qat(make(), inputs).train()
    prepared(*inputs)[0].square().mean().backward()
    assert next(prepared.parameters()).grad.any()
    result = xnnquant.convert(prepared.eval())
    assert result.weights and sqnr(prepared(*inputs)[0], result.module(*inputs)[0]) > 50
