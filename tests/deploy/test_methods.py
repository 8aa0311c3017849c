"""Programs of several methods, over one set of weights and one state."""

import copy

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.runtime import Runtime
from torch import nn

import xnnquant
from tests.kit import DYNAMIC, FOUR_BIT, STATIC, TARGETS, Net, chain, everywhere, least_sqnr, mlp, sqnr
from xnnquant import CalibrationError, ConfigError, FileFormatError, ModelError, quantize, quantize_submodules
from xnnquant.runtime.stack import executorch_at_least
from xnnquant.runtime.summary import summarize
from xnnquant.runtime.targets import Call

WIDTH = 128


class Generator(nn.Module):
    """`prefill` writes a cache, `decode` reads it and counts its own calls in a second buffer."""

    def __init__(self):
        super().__init__()
        self.body = chain(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.ReLU(), nn.Linear(256, WIDTH))
        self.body[0].weight.data[:3] *= 30  # outliers, which smoothing takes out
        self.cache, self.steps = nn.Buffer(torch.zeros(4, WIDTH)), nn.Buffer(torch.ones(()))
        self.eval()

    def prefill(self, rows):
        self.cache.copy_(self.body(rows)[:4])

    def decode(self, row):
        return self.body(row + self.cache.mean(0)) * self.steps.add_(1)

    def forward(self, rows):
        self.steps.fill_(1)
        self.prefill(rows)
        return self.decode(rows[:1]), self.decode(rows[1:2])


def prompts(count=16):
    return [torch.randn(48, WIDTH) for _ in range(count)]


def generate(program, rows, target):
    calls = [Call("prefill", [rows]), Call("decode", [rows[:1].clone()]), Call("decode", [rows[1:2].clone()])]
    return [outputs[-1] for outputs in target.run(program, calls)[1:]]


@pytest.mark.parametrize(("chosen", "least", "bits"), [(None, 33, 8), (STATIC, 24, 8), (FOUR_BIT, 17, 4)])
def test_methods_share_their_weights_and_state(chosen, least, bits):
    model, (rows, *data) = Generator(), prompts()
    parts = quantize_submodules(model, ["prefill", "decode"], data, quantizer=chosen and everywhere(chosen))
    assert not model.cache.any()
    expected, program, weights = model(rows), parts.to_pte(), 2 * WIDTH * 256 * bits / 8
    for actual in (parts.model(rows), *(generate(program, rows, target) for target in TARGETS)):
        assert min(map(sqnr, expected, actual)) > least
    assert len(program) < 1.5 * weights
    report = parts.report
    assert weights < sum(row.bytes for row in report.layers) < 1.25 * weights
    linears = [row for row in report.layers if row.operator == "linear"]
    layers = sorted((row.method, row.name) for row in linears)
    assert layers == [(method, f"body.{index}") for method in ("decode", "prefill") for index in (1, 3)]
    assert all(row.own_sqnr > least - 3 for row in linears)
    assert all(row.milliseconds is not None for row in linears)  # the runtime counts whole microseconds, so 0 is a time
    assert sum("smoothing" in gain.technique and gain.layer == "body.1" for gain in report.recovery) == 1
    assert any("share_memory_arenas" in note for note in report.notes)
    for cost in (report.costs.program, report.costs.float_program) if chosen is None else ():
        assert cost.milliseconds.keys() == {"prefill", "decode"}


class Entry(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.inner = Net(function, **parts)

    def forward(self, x):
        return self.inner(x)


def test_a_shared_layer_is_calibrated_on_the_data_of_all_methods():
    """Only `loud` has an outlier, in one channel."""
    layer, scale = nn.Linear(64, 64), torch.ones(64).index_fill(0, torch.tensor([5]), 200)
    layer.weight.data[:, 5] /= 200
    quiet, loud = (Entry(lambda m, x: m.layer(x), layer=layer) for _ in range(2))
    model = Net(lambda m, x: (m.quiet(x), m.loud(x * scale)), quiet=quiet, loud=loud)
    parts = quantize_submodules(model, ["quiet", "loud"], [torch.randn(32, 64) for _ in range(16)])
    first, second = (next(iter(part.weights.values())) for part in parts.parts.values())
    assert torch.equal(first.data, second.data)
    assert min(map(sqnr, model(x := torch.randn(32, 64)), parts.model(x))) > 33


def test_a_shared_layer_in_other_surroundings_is_still_stored_once():
    shared, head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8)
    shared.weight.data *= torch.logspace(-1, 1, WIDTH)[:, None]  # worth equalizing with `head`, where that follows
    head.weight.data /= torch.logspace(-1, 1, WIDTH)
    embed = Entry(lambda m, x: m.shared(x), shared=shared)
    classify = Entry(lambda m, x: m.head(m.shared(x).relu()), shared=shared, head=head)
    model = Net(lambda m, x: (m.embed(x), m.classify(x)), embed=embed, classify=classify)
    parts = quantize_submodules(model, ["embed", "classify"], prompts())
    assert len(parts.to_pte()) < 1.6 * WIDTH * WIDTH
    assert min(map(sqnr, model(x := prompts(1)[0]), parts.model(x))) > 28


def counter():
    return Entry(torch.no_grad()(lambda m, x: m.fc(m.total.add_(x))), fc=nn.Linear(8, 8), total=torch.randn(1, 8))


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("qat", [False, True])
def test_buffers_are_shared_only_if_the_model_shares_them(is_shared, qat):
    model = Net(lambda m, x: (m.a(x), m.b(-2 * x)), a=counter(), b=counter())
    if is_shared:
        model.b.inner.total = model.a.inner.total
    data = [torch.randn(1, 8) for _ in range(4)]
    parts = quantize_submodules(model, ["a", "b"], data, quantizer=everywhere(DYNAMIC), qat=qat)
    program, eager = parts.to_pte(), copy.deepcopy(model)
    expected = torch.cat([output for x in data for output in eager(x)])
    calls = [call for x in data for call in (Call("a", [x]), Call("b", [-2 * x]))]
    for target in TARGETS:
        assert sqnr(expected, torch.cat([outputs[-1] for outputs in target.run(program, calls)])) > 33
    with torch.no_grad():
        assert sqnr(expected, torch.cat([output for x in data for output in parts.model(x)])) > 33


def test_state_that_only_unnamed_code_writes_is_refused():
    with pytest.raises(ModelError, match="'decode' reads 'cache', which the model changes outside"):
        quantize_submodules(Generator(), ["decode"], prompts(2))


def test_state_that_is_back_at_its_first_value_afterwards_is_refused_too():
    def forward(m, x):
        m.reader.inner.memory.copy_(x)
        return m.reader(x), m.reader.inner.memory.zero_()

    model = Net(forward, reader=Entry(lambda m, x: m.fc(x + m.memory), fc=nn.Linear(8, 8), memory=torch.zeros(1, 8)))
    with pytest.raises(ModelError, match="changes outside"):
        quantize_submodules(model, ["reader"], [torch.randn(1, 8)])


def test_a_config_that_would_undo_the_sharing_is_refused():
    parts = quantize_submodules(Generator(), ["prefill", "decode"], prompts(2))
    with pytest.raises(ConfigError, match="share state"):
        parts.to_pte(backend_config=ExecutorchBackendConfig(do_quant_fusion_and_const_prop=True))


def test_one_module_under_two_names():
    tower = mlp(8, 8)
    model, x = Net(lambda m, x: m.query(x) + m.document(2 * x), query=tower, document=tower), torch.randn(4, 8)
    parts = quantize_submodules(model, ["query", "document"], [x])
    assert list(parts.parts) == ["query", "document"]
    assert 30 < sqnr(model(x), parts.model(x)) < 70


def test_qat_starts_a_weight_that_two_parts_read_alike_in_both():
    first = nn.Linear(8, 8)
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=chain(first), b=chain(first, nn.ReLU(), nn.Linear(8, 8)))
    data = [torch.randn(4, 8) for _ in range(16)]
    parts = quantize_submodules(model, ["a", "b"], data, qat=True, recovery=xnnquant.Recovery(True))
    a, b = (each.weights[f"{name}.0.weight"] for name, each in parts.parts.items())
    assert torch.equal(a.data, b.data) and torch.equal(a.scale, b.scale)
    assert torch.equal(parts.model.a.get_submodule("0").weight, first.weight)


def test_methods_do_not_train():
    with pytest.raises(ConfigError, match="'prefill' is a method"):
        quantize_submodules(Generator(), ["prefill", "decode"], prompts(2), qat=True)


def appending(m, x):
    m.cache[m.at] = m.fc(x)
    m.at.add_(1)
    return m.cache.sum(0)


def cached_model():
    return Net(appending, fc=nn.Linear(8, 8), cache=torch.zeros(6, 8), at=torch.zeros(1, dtype=torch.long))


def test_overrunning_a_cache_says_that_state_carries_over():
    data = [torch.randn(1, 8) for _ in range(8)]
    with pytest.raises(CalibrationError, match=r"state \('at', 'cache'\) carries over.* 6 before.*no more samples"):
        quantize(cached_model(), data[0], data)
    with pytest.raises(CalibrationError, match=r"sample 6.*carries over"):
        quantize_submodules(chain(cached_model()), ["0"], data)


def test_a_cache_is_updated_in_place():
    model, data = cached_model(), [(torch.randn(1, 8),) for _ in range(6)]
    program = quantize(model, data[0], data).to_pte()
    assert least_sqnr(model, program, data) > 35
    operators = summarize(program).operators_outside
    assert (operators["aten::index_put_"], operators["aten::copy_"]) == (1, 1)  # the copy is the position's


CACHE_WRITES = {  # each with whether it is done in place
    "a later dimension": (lambda cache, at, rows: cache.__setitem__((slice(None), at), rows[None]), True),
    "from the end": (lambda cache, at, rows: cache.__setitem__((slice(None), at - 6), rows), True),
    "broadcast": (lambda cache, at, rows: cache.__setitem__((slice(None), at), rows[:, :1]), False),
    "two indices": (lambda cache, at, rows: cache.index_put_((at * 0, at), rows), False),
    "a matrix of positions": (lambda cache, at, rows: cache.__setitem__((slice(None), at[None]), rows), False),
    "added": (lambda cache, at, rows: cache.index_put_((at * 0,), rows.repeat(6, 1), True), executorch_at_least("1.6")),
}


@pytest.mark.parametrize("name", CACHE_WRITES)
def test_a_write_is_in_place_only_where_the_kernel_can_do_it(name):
    write, is_in_place = CACHE_WRITES[name]

    def forward(m, x, at):
        write(m.cache, at, m.fc(x))
        return m.cache.cumsum(1)

    model = Net(forward, fc=nn.Linear(8, 8), cache=torch.zeros(1, 6, 8))
    data = [(torch.randn(1, 8), torch.tensor([at])) for at in range(6)]
    program = quantize(model, data[0], data).to_pte()
    assert least_sqnr(model, program, data) > 25
    assert ("aten::index_put" not in summarize(program).operators_outside) == is_in_place


def test_slices_of_a_cache_are_written_in_place():
    def forward(m, x):
        m.cache[:, 1:3] = m.fc(x)
        m.cache[-1] = x.sum()
        return m.cache.cumsum(1)

    model, data = (
        Net(forward, fc=nn.Linear(8, 8), cache=torch.randn(2, 5, 8)),
        [(torch.randn(2, 2, 8),) for _ in range(3)],
    )
    program = quantize(model, data[0], data).to_pte()
    assert least_sqnr(model, program, data) > 35
    assert "aten::copy_" not in summarize(program).operators_outside


def attention_over_a_cache():
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

    def forward(m, x):
        start = m.at.item()
        torch._check(start >= 0)
        query, key, value = (each.contiguous() for each in m.qkv(x).view(1, 1, 6, 16).split(2, 2))
        torch.ops.llama.update_cache(key, m.keys, start)
        torch.ops.llama.update_cache(value, m.values, start)
        m.at.add_(1)
        return m.out(torch.ops.llama.custom_sdpa(query, m.keys, m.values, start, None, 0.0, True).flatten(2))

    caches = {name: torch.zeros(1, 8, 2, 16) for name in ("keys", "values")}
    return Net(forward, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32), at=torch.zeros(1, dtype=torch.long), **caches)


@pytest.mark.parametrize("chosen", [DYNAMIC, STATIC])
def test_executorchs_cache_operators(chosen):
    model, data = attention_over_a_cache(), [(torch.randn(1, 1, 32),) for _ in range(8)]
    result = quantize(model, data[0], data, quantizer=everywhere(chosen))
    assert result.report.program.operators_outside["aten::copy_"] == 1  # the position's
    assert "custom_ops" in result.report.program.libraries
    assert min(sqnr(model(*sample), result(*sample)) for sample in data) > 28


def test_overrunning_executorchs_cache_is_an_error():
    data = [torch.randn(1, 1, 32) for _ in range(9)]
    with pytest.raises(CalibrationError, match="carries over"):
        quantize(attention_over_a_cache(), data[0], data)


def language_model(norm=nn.Identity):
    table, head, last = nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False), norm(64)
    head.weight = table.weight
    return chain(table, nn.Linear(64, 64), last, head), [(torch.randint(1000, (1, 24)),) for _ in range(16)]


def loud_norm(width):
    norm = nn.RMSNorm(width)
    norm.weight.data[:2] *= 6
    return norm


@pytest.mark.parametrize("norm", [nn.Identity, loud_norm])
def test_a_tied_table_is_stored_once(norm):
    model, data = language_model(norm)
    result = quantize(model, data[0], data)
    assert len(result.to_pte()) < 1.4 * 64_000
    assert least_sqnr(model, result.to_pte(), data[:2]) > 36
    assert any(gain.layer == "3" and "smoothing" in gain.technique for gain in result.report.recovery) == (
        norm is loud_norm
    )


def test_a_tied_table_in_4_bits_is_stored_twice_and_right():
    model, data = language_model()
    assert least_sqnr(model, quantize(model, data[0], data, quantizer=everywhere(FOUR_BIT)).to_pte(), data[:2]) > 14


def test_external_constants_are_verified_and_written_beside_the_program(tmp_path):
    model, data = chain(nn.Embedding(1000, 64), mlp(64, 8)), [(torch.randint(1000, (1, 4)),)]
    result, options = (
        quantize(model, data[0], data),
        {"backend_config": ExecutorchBackendConfig(external_constants=True)},
    )
    (tmp_path / "m.ptd").mkdir()
    with pytest.raises(FileFormatError, match=r"m\.ptd"):
        result.save(tmp_path / "m.pte", verify=False, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["m.ptd"]
    (tmp_path / "m.ptd").rmdir()
    result.save(tmp_path / "m.pte", verify_on=[target.name.split()[0] for target in TARGETS[1:]], **options)
    assert (tmp_path / "m.pte").stat().st_size < 10_000 < 64_000 < (tmp_path / "m.ptd").stat().st_size
    program = Runtime.get().load_program(tmp_path / "m.pte", data_path=tmp_path / "m.ptd")
    assert sqnr(model(*data[0]), program.load_method("forward").execute(data[0])[0]) > 35
    with pytest.warns(xnnquant.XnnquantWarning, match="Use save"):
        result.to_pte(verify=False, **options)
