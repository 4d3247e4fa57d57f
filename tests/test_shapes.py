import copy
import itertools
import math

import loops
import pytest
import torch
from torch import nn

from model_shapes import FFNS, GPT, GPTConfig, _few_bands

PROFILES = ["flat", "lowered", "lowered_mean1", "reversed", "reversed_mean1"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tokens(*shape):
    return torch.randn(*shape, 6, dtype=torch.float64, requires_grad=True)


def case(kind, **options):
    """A float64 layer of width 6, and its formula as loops."""
    layer = FFNS[kind](6, **options).double()
    options.pop("side", None)
    if kind == "hexconv":
        return layer, lambda h: loops.hexconv(h, **options)
    if kind == "triangle":
        options["strengths"] = [1] * options.pop("sweeps", 3)
    return layer, lambda h: getattr(loops, kind)(h, layer.weight, **options)


@pytest.mark.parametrize("side", [1, 2, 5, 6])
@pytest.mark.parametrize("layout", ["open", "wrap"])
@pytest.mark.parametrize("sweeps", [1, 3])
def test_triangle_matches_loops(side, layout, sweeps):
    loops.assert_matches(*case("triangle", side=side, layout=layout, sweeps=sweeps), tokens(2, 3))


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("layout", ["open", "wrap"])
def test_profiles_match_loops(profile, layout):
    loops.assert_matches(*case("triangle", side=5, layout=layout, profile=profile), tokens(3))


@pytest.mark.parametrize("kind", ["cube", "tetrahedron"])
@pytest.mark.parametrize("side", [1, 2, 5, 6])
@pytest.mark.parametrize("count", [1, 40])  # the cube has one path for few tokens, one for many
def test_solids_match_loops(kind, side, count):
    loops.assert_matches(*case(kind, side=side), tokens(2, count))


@pytest.mark.parametrize("radius", [1, 2, 3])
@pytest.mark.parametrize("wrap, power", [(False, 0), (False, 0.5), (False, 1), (True, 0)])
def test_fft_equals_direct_convolution(radius, wrap, power):
    layer, formula = case("hexconv", radius=radius, wrap=wrap, fan_in_power=power)
    loops.assert_matches(layer, formula, tokens(2, 3))
    assert layer.rings.tolist() == [loops.ring(*c) for c in loops.hexagon(radius * (2 - wrap))]


def test_baselines_match_their_formulas():
    def gelu(h):
        return [v * (1 + torch.erf(v / math.sqrt(2))) / 2 for v in h]

    formulas = dict(
        mlp=gelu,
        bilinear=lambda h: [h[i] * h[4 + i] for i in range(4)],
        swiglu=lambda h: [h[i] / (1 + torch.exp(-h[i])) * h[4 + i] for i in range(4)],
    )
    for kind, formula in formulas.items():
        loops.assert_matches(FFNS[kind](6, hidden=4).double(), formula, tokens(3))


def test_tokens_too_many_for_one_chunk():
    loops.assert_matches(*case("tetrahedron", side=7), tokens(9001))


@pytest.mark.slow
def test_inductor_matches_loops():
    # Lines this long become loops, as at full size. Shorter ones are unrolled, and compile slowly.
    cases = [case("triangle", side=16), case("tetrahedron", side=9), case("hexconv", radius=2)]
    loops.assert_compiled_matches(cases, "inductor", count=37)


@pytest.mark.slow
def test_traced_graphs_match_loops():
    cases = [
        case("triangle", side=37, profile="lowered_mean1", sweeps=1),
        case("tetrahedron", side=2),
        case("cube", side=3),
    ]
    assert (
        len(_few_bands(cases[0][0].sweep.lengths, torch.ones(1))) > 1
    )  # large enough to be cut into bands
    loops.assert_compiled_matches(cases, "aot_eager", count=65)


@pytest.mark.slow
@pytest.mark.parametrize(
    "radius, wrap, trim, ffts",
    [(1, False, 0, 0), (3, False, 2, 0), (2, True, 0, 0), (6, True, 0, 3)],
)
def test_compiled_hexconv_takes_sums_when_small_and_ffts_when_large(radius, wrap, trim, ffts):
    layer, x = case("hexconv", radius=radius, wrap=wrap)[0], tokens(3, 11)
    compiled = torch.compile(
        layer.trim(trim) if trim else layer, backend="aot_eager", fullgraph=True
    )
    with loops.formulas_only(layer):
        expected = layer(x)
    loops.assert_same(compiled(x), expected, [x, *layer.parameters()])
    with torch.profiler.profile() as profile:
        compiled(x)
    assert sum(event.name.startswith("aten::_fft") for event in profile.events()) == ffts


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_no_products_are_kept_for_the_backward_pass(compiled):
    layers = nn.Sequential(*(FFNS[kind](6, side=20) for kind in ("triangle", "cube")))
    if compiled:  # with the partitioner that decides for Inductor what to keep
        layers = torch.compile(layers, backend="aot_eager_decomp_partition", dynamic=False)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
        layers(torch.randn(4096, 6))
    assert max(sizes) == 4096 * 3 * 20  # the input of proj_out; the products would be 200 a token


@pytest.mark.parametrize(
    "kind, options, cells",
    [
        ("triangle", {}, loops.simplex_cells(5, 3)),
        ("triangle", {"layout": "wrap"}, loops.torus_cells(5)),
        ("tetrahedron", {}, loops.simplex_cells(5, 4)),
        ("cube", {}, list(itertools.product(range(5), repeat=3))),
    ],
)
def test_sweeps_sum_to_the_gradient_of_the_energy(kind, options, cells):
    layer = FFNS[kind](5, side=5, **options).double()
    layer.proj_in = layer.proj_out = nn.Identity()
    h = torch.randn(5, dtype=torch.float64, requires_grad=True)
    energy = sum(
        w * math.prod(h[c] for c in cell) for w, cell in zip(layer.weight.flatten(), cells)
    )
    (gradient,) = torch.autograd.grad(energy, h)
    torch.testing.assert_close(layer(h).view(layer.sweeps, 5).sum(0), gradient)


@pytest.mark.parametrize(
    "kind, options, size",
    [
        ("triangle", {}, 106),
        ("triangle", {"sweeps": 1}, 158),
        ("triangle", {"layout": "wrap"}, 94),
        ("cube", {}, 29),
        ("tetrahedron", {}, 46),
        ("hexconv", {}, 5),
        ("hexconv", {"wrap": True}, 7),
    ],
)
def test_default_sizes_are_the_pages(kind, options, size):
    layer = FFNS[kind](64, **options)
    assert (layer.radius if kind == "hexconv" else layer.side) == size


@pytest.mark.parametrize("kind", FFNS)
def test_a_layer_drops_in_anywhere(kind):
    layer = FFNS[kind](48)
    assert 0.8 < sum(p.numel() for p in layer.parameters()) / (8 * 48**2) < 1.01
    assert layer.state_dict().keys() == dict(layer.named_parameters()).keys()
    x = torch.randn(2, 7, 5, 48)
    y = layer(x)
    torch.testing.assert_close(layer(x[1, 2, 3]), y[1, 2, 3])
    torch.testing.assert_close(layer(x.transpose(0, 2)), y.transpose(0, 2))
    with torch.autocast("cpu", torch.bfloat16):
        rough = layer(x)
    assert (rough - y).norm() < 0.03 * y.norm()
    rough.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())
    assert (layer.bfloat16()(x.bfloat16()) - y).norm() < 0.03 * y.norm()


def test_fan_in_counts_the_products():
    assert FFNS["triangle"](8, side=3).fan_in.tolist() == [3, 2, 1] * 3
    hexconv = FFNS["hexconv"](8, radius=2)
    assert (hexconv.fan_in.max(), hexconv.fan_in.min(), hexconv.fan_in.sum()) == (19, 1, 19 * 19)
    assert set(FFNS["hexconv"](8, radius=2, wrap=True).fan_in.tolist()) == {19}


def test_ring_dropout_cuts_whole_outer_rings_in_training_only():
    layer = FFNS["hexconv"](8, radius=2, ring_dropout=0.25)
    layer.proj_out = nn.Identity()
    x = torch.randn(2000, 8)
    cut, whole = layer(x), layer.eval()(x)
    last_ring = (layer.rings * (cut != 0)).amax(1, keepdim=True)
    assert torch.equal(cut, whole * (layer.rings <= last_ring))
    assert last_ring.unique().tolist() == [0, 1, 2, 3, 4]
    assert (last_ring < 4).float().mean() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize("wrap, rings", [(False, 1), (False, 3), (False, 7), (True, 2)])
def test_a_trimmed_hexagon_is_the_whole_one_with_zeros_in_its_outer_rings(wrap, rings):
    whole, x = FFNS["hexconv"](6, radius=4, wrap=wrap, fan_in_power=0.5).double(), tokens(3)
    trimmed = copy.deepcopy(whole).trim(rings)
    whole.proj_out.weight.data[:, whole.rings > whole.outer_ring - rings] = 0
    loops.assert_same(trimmed(x), whole(x), [x])
    assert trimmed.proj_out.weight.all() and (wrap or trimmed.length < whole.length)


def test_blocks_take_their_own_layers():
    ffn = [None, {"kind": "cube", "side": 3, "rezero": True}, "swiglu"]
    model = GPT(GPTConfig(11, 8, n_layer=3, n_embd=8, ffn=ffn))
    assert model.blocks[0].ffn is None and model.blocks[2].gain is None
    idx = torch.randint(11, (2, 5))
    logits = model(idx)
    logits.square().sum().backward()
    assert all(p.grad is not None for p in model.parameters())
    assert model.blocks[1].gain.grad != 0
    model.blocks[1].ffn = None
    assert torch.equal(model(idx), logits)


def test_a_users_layer_needs_one_line(monkeypatch):
    class Cubed(nn.Module):
        def __init__(self, n_embd):
            super().__init__()
            self.linear = nn.Linear(n_embd, n_embd)

        def forward(self, x):
            return self.linear(x) ** 3

    monkeypatch.setitem(FFNS, "cubed", Cubed)
    assert GPT(GPTConfig(11, 8, ffn="cubed"))(torch.randint(11, (2, 5))).shape == (2, 5, 11)


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(ffn="pentagon"), "mlp, swiglu, bilinear, triangle"),
        (dict(ffn={"side": 3}), "kind"),
        (
            dict(ffn={"kind": "cube", "layout": "wrap"}),
            "side, heads, rezero, rescale, not 'layout'",
        ),
        (dict(ffn={"kind": "triangle", "layout": "window"}), "open, wrap"),
        (dict(ffn={"kind": "triangle", "sweeps": 2}), "1, 3"),
        (dict(ffn={"kind": "cube", "heads": 0}), "heads must be"),
        (dict(ffn={"kind": "triangle", "heads": 10**9}), "at most 256"),
        (dict(ffn={"kind": "triangle", "side": 0}), "at least 1"),
        (dict(ffn={"kind": "triangle", "side": 2.5}), "whole number"),
        (dict(ffn={"kind": "tetrahedron", "side": 10**4}), "the limit is"),
        (dict(ffn={"kind": "hexconv", "wrap": "no"}), "False, True"),
        (dict(ffn={"kind": "hexconv", "radius": 10**4}), "at most"),
        (dict(ffn={"kind": "hexconv", "ring_dropout": 2}), "0 to 1"),
        (dict(ffn=["mlp"] * 3), "3 layers for 2 blocks"),
        (dict(n_head=5), "must divide"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        GPT(GPTConfig(11, 8, **settings))
