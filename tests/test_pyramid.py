import ast
import inspect
import itertools
import re
import sys

import loops
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import model_shapes
from model_pyramid import FFNS, GPT, GPTConfig
from nanopoly import configurator
from nanopoly.lab.study.plan import multiplications_per_token

TWO_OF_THREE = [(1.5, 1.5, 0), (0, 1.5, 1.5), (1.5, 0, 1.5)]
OFFSETS = [(0, 0), (2, 1), (0, 1), (-1, 7)]
CHANGING = [
    dict(kind="triangle", side=4, layout="window", strengths=TWO_OF_THREE, order="random"),
    dict(kind="matrix", side=4, offsets=OFFSETS),
    dict(kind="staircase", side=4, tilts=[-1, 0, 1], anchor="cell"),
    dict(kind="local", side=7, offsets=OFFSETS, move="arms"),
    dict(kind="queens", side=7, sides=2),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def tokens(*shape, width=6):
    return torch.randn(*shape, width, dtype=torch.float64, requires_grad=True)


def flat(*ffn, seed=0):
    config = GPTConfig(11, 8, n_layer=len(ffn), n_head=1, n_embd=6, ffn=list(ffn), seed=seed)
    return GPT(config).double()


def in_every_state(states, resting=None, **spec):
    """Yields the layer and the state it should be in: over a cycle and a step, then at rest."""
    model = flat(spec)
    assert model.blocks[0].ffn.n_states == len(states)
    for step in [*range(len(states) + 1), None]:
        model.set_step(step)
        state = (resting or states[0]) if step is None else states[step % len(states)]
        yield model.blocks[0].ffn, state


def matches(layer, formula, *arguments):
    loops.assert_matches(layer, lambda h: formula(h, *arguments), tokens(2, 3))


@pytest.mark.parametrize("side", [1, 5, 6, 7, 8])
@pytest.mark.parametrize("layout", ["open", "wrap", "window"])
def test_triangle_matches_loops(side, layout):
    spec = dict(kind="triangle", side=side, layout=layout, strengths=TWO_OF_THREE)
    for layer, strengths in in_every_state(TWO_OF_THREE, resting=(1, 1, 1), **spec):
        matches(layer, loops.triangle, layer.weight, layout, "flat", strengths)
    if layout == "window":
        assert set(layer.fan_in.tolist()) == {side // 2 + 1}


def test_strengths_and_a_profile_multiply():
    spec = dict(kind="triangle", side=7, profile="lowered_mean1", strengths=TWO_OF_THREE)
    for layer, strengths in in_every_state(TWO_OF_THREE, resting=(1, 1, 1), **spec):
        matches(layer, loops.triangle, layer.weight, "open", "lowered_mean1", strengths)


@pytest.mark.parametrize("layout", ["open", "wrap"])
@pytest.mark.parametrize(
    "profile", ["flat", "lowered", "lowered_mean1", "reversed", "reversed_mean1"]
)
def test_triangle_equals_the_tiny_models(layout, profile):
    ours, theirs = (
        kinds["triangle"](6, layout=layout, profile=profile).double()
        for kinds in (FFNS, model_shapes.FFNS)
    )
    theirs.load_state_dict(ours.state_dict())
    x = tokens(5)
    loops.assert_same(ours(x), theirs(x), [x])
    assert torch.equal(ours.fan_in, theirs.fan_in)


@pytest.mark.parametrize("side", [1, 3, 5, 7])
@pytest.mark.parametrize("product", ["triple", "pairs"])
def test_square_matches_loops(side, product):
    layer = FFNS["square"](6, side=side, product=product).double()
    matches(layer, loops.square, layer.weight, product)


@pytest.mark.parametrize("side", [4, 5])
@pytest.mark.parametrize("offsets", [[(0, 0)], OFFSETS, [(1, 2)]])
def test_matrix_matches_loops(side, offsets):
    for layer, offset in in_every_state(offsets, kind="matrix", side=side, offsets=offsets):
        matches(layer, loops.matrix, *offset)


@pytest.mark.parametrize("side, run, rise", [(5, 2, 1), (6, 2, 1), (7, 3, 1), (7, 3, 2)])
@pytest.mark.parametrize("anchor", ["edge", "cell"])
def test_staircase_matches_loops(side, run, rise, anchor):
    spec = dict(kind="staircase", side=side, run=run, rise=rise, tilts=[-1, 0, 1], anchor=anchor)
    for layer, tilt in in_every_state([-1, 0, 1], **spec):
        matches(layer, loops.staircase, tilt, run, rise, anchor)


@pytest.mark.parametrize("run, distinct", [(2, 76), (3, 86)])
def test_staircases_through_the_cell_repeat_outputs_as_the_page_says(run, distinct):
    layer = FFNS["staircase"](6, side=10, run=run, anchor="cell").double()
    layer.proj_out = nn.Identity()
    assert len(layer(tokens()).unique()) == distinct


@pytest.mark.parametrize("side", [3, 10, 13])
@pytest.mark.parametrize("move", ["result", "arms"])
def test_local_matches_loops(side, move):
    spec = dict(kind="local", side=side, offsets=OFFSETS[:2], move=move)
    for layer, offset in in_every_state(OFFSETS[:2], **spec):
        matches(layer, loops.local, *offset, move)


@pytest.mark.parametrize("reach", [0, 3])
def test_the_local_products_reach(reach):
    matches(FFNS["local"](6, side=7, reach=reach).double(), loops.local, 0, 0, "result", reach)


@pytest.mark.parametrize("side", [4, 5])
@pytest.mark.parametrize("sides", [1, 2])
def test_queens_match_loops(side, sides):
    drawn = flat(dict(kind="queens", side=side, sides=sides))
    for step in (0, 1, 2, None):
        drawn.set_step(step)
        layer = drawn.blocks[0].ffn
        matches(layer, loops.queens, layer.states.now.tolist(), sides)
    for entry, p in enumerate(layer.states.table.tolist()):
        fixed = flat(dict(kind="queens", side=side, sides=sides, placement=entry))
        fixed.load_state_dict(drawn.state_dict())
        fixed.set_step(entry)
        matches(fixed.blocks[0].ffn, loops.queens, p, sides)


@pytest.mark.parametrize("side, least", [(4, 2), (6, 4), (8, 92), (9, 200), (10, 200), (13, 200)])
def test_the_queens_pool(side, least):
    pool = FFNS["queens"](6, side=side).states.table.tolist()
    assert len(set(map(tuple, pool))) == len(pool) >= least
    for p, (a, b) in itertools.product(pool, itertools.combinations(range(side), 2)):
        assert abs(p[a] - p[b]) not in (0, b - a)
    if side >= 8:
        assert len({cell for p in pool for cell in enumerate(p)}) == side * side


def hex_loops(layer, x, radius, shared, normalize):
    cells = loops.hexagon(radius)
    state = dict(zip(cells, x.chunk(len(cells), -1)))
    A, C = (
        [proj.weight] * len(cells) if shared else proj.weight.chunk(len(cells))
        for proj in (layer.proj_in, layer.proj_out)
    )
    steps = [(0, 0), (1, 0), (0, 1), (-1, 1), (-1, 0), (0, -1), (1, -1)]
    out = []
    for number, (q, r) in enumerate(cells):
        near = [(q + a, r + b) for a, b in steps]
        inputs = torch.cat([state.get(cell, 0 * state[0, 0]) for cell in near], -1)
        if normalize:
            inputs = inputs * loops.as_float32((7 / sum(cell in state for cell in near)) ** 0.5)
        a, b = (inputs @ A[number].T + layer.bias[number]).chunk(2, -1)
        out.append((F.silu(a) * b) @ C[number].T)
    return torch.cat(out, -1)


@pytest.mark.parametrize("shared, normalize", [(False, False), (True, False), (False, True)])
def test_hex_matches_loops(shared, normalize):
    layer = FFNS["hex"](38, radius=2, multiplier=3, shared=shared, normalize=normalize).double()
    nn.init.normal_(layer.bias)
    x = tokens(2, 3, width=38)
    expected = hex_loops(layer, x, 2, shared, normalize)
    loops.assert_same(layer(x), expected, [x, *layer.parameters()])
    loops.assert_same(layer.formula(x), layer(x), [x, *layer.parameters()])

    seen = []
    layer.proj_out.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].size(-1)))
    layer(x)
    assert seen == [len(layer.rings)]
    assert layer.rings.tolist() == [loops.ring(*c) for c in loops.hexagon(2) for _ in range(6)]


def test_the_pages_own_hex_starts_louder_and_adds_its_bias_last():
    x = torch.randn(64, 592)
    ours, pages = FFNS["hex"](592), FFNS["hex"](592, start="normal", bias="after")
    assert ours(x).std() < 0.12 and 0.5 < pages(x).std() < 0.65
    ours.load_state_dict(pages.state_dict() | {"bias": ours.bias})
    nn.init.normal_(pages.bias)
    torch.testing.assert_close(pages(x), ours(x) + pages.bias.flatten())
    torch.testing.assert_close(torch.func.vmap(pages)(x), pages(x))


@pytest.mark.parametrize("block, fine, coarse, read", [(1, 12, 6, 377), (3, 6, 3, 107)])
def test_bottleneck_matches_loops(block, fine, coarse, read):
    layer = GPT(GPTConfig(11, 8, ffn=None)).bottlenecks[block].double()
    nn.init.normal_(layer.bias)
    cells = loops.hexagon(fine)
    x = tokens(1, 2, width=len(cells) * layer.channels)
    state = dict(zip(cells, x.chunk(len(cells), -1)))
    merged = {}
    for q, r in loops.hexagon(2 * fine):
        c, remainder = divmod(q - r, 3)
        if remainder == 0:
            three = [state.get(cell, 0 * state[0, 0]) for cell in [(q, r), (q + 1, r), (q, r + 1)]]
            merged[r + 2 * c, -c] = torch.cat(three, -1) @ layer.merge.weight.T
    out = [merged[cell] + bias for cell, bias in zip(loops.hexagon(coarse), layer.bias)]
    loops.assert_same(layer(x), layer.norm(torch.cat(out, -1)), [x, *layer.parameters()])
    with loops.formulas_only(layer):
        plain = layer(x)
    loops.assert_same(plain, layer(x), [x, *layer.parameters()])
    (gradient,) = torch.autograd.grad(layer(x)[..., 0].sum(), x)
    assert gradient[0, 0].view(len(cells), -1).any(1).sum() == read


def arm(file, name):
    config = configurator.load_config(f"config/{file}.py", name)
    return GPT(GPTConfig(vocab_size=105, block_size=64, **config.model_args))


@pytest.mark.parametrize(
    "file, name, count",
    [
        ("pyramid", "transformer", 2_245_536),
        ("pyramid_offsets", "matrix", 2_268_916),
        ("pyramid", "triangle_wrap", 2_326_616),
        ("pyramid_sweeps", "square", 2_327_754),
    ],
)
def test_parameter_counts_are_the_pages(file, name, count):
    assert sum(p.numel() for p in arm(file, name).parameters()) == count


@pytest.mark.parametrize(
    "spec",
    [
        dict(kind="matrix", side=5),
        dict(kind="staircase", side=5),
        dict(kind="hex", radius=1, shared=True),
        dict(kind="hex", radius=1),
    ],
)
def test_multiplications_are_those_that_pytorch_counts(spec):
    options = dict(spec)
    layer = FFNS[options.pop("kind")](14, **options)
    with FlopCounterMode(display=False) as counter:
        layer(torch.randn(1, 14))

    gating = len(layer.rings) if spec["kind"] == "hex" else 0  # it counts matrix products alone
    assert multiplications_per_token(layer) == counter.get_total_flops() // 2 + gating


def states_at(model, steps):
    rows = []
    for step in steps:
        model.set_step(step)
        rows.append([block.ffn.states.now.tolist() for block in model.blocks])
    return rows


def test_states_depend_on_seed_block_and_step_alone():
    specs = [CHANGING[0], CHANGING[0], CHANGING[4], CHANGING[4]]
    steps = [None, *range(30)]
    model, generator = flat(*specs), torch.get_rng_state()
    states = states_at(model, steps)
    assert torch.equal(generator, torch.get_rng_state())
    assert states_at(flat(*specs), steps[::-1]) == states[::-1]
    assert states_at(flat(*specs, seed=1), steps) != states
    assert all(row[0] == row[1] for row in states)  # triangles skip the same sweep
    assert {tuple(row[0][::4]) for row in states[1:]} == set(TWO_OF_THREE)
    assert sum(row[2] != row[3] for row in states) > 20  # queens are drawn block by block


@pytest.mark.slow
def test_one_graph_serves_every_step():
    ffn = [*CHANGING, dict(kind="hex", rezero=True)]
    model = GPT(GPTConfig(11, 8, n_head=1, attn_width=4, levels=[(2, 1), (1, 2)], ffn=ffn)).double()
    nn.init.ones_(model.blocks[-1].gain)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    idx, seen = torch.randint(11, (2, 5)), set()
    for step in (0, 1, 2, None):
        model.set_step(step)
        with torch.compiler.set_stance("fail_on_recompile" if seen else "default"):
            logits = compiled(idx)
        loops.assert_same(logits, model(idx), list(model.parameters()))
        seen.add(logits.sum().item())
    assert len(seen) == 4


@pytest.mark.slow
def test_inductor_matches_loops():
    square = FFNS["square"](6, side=9).double()
    local = FFNS["local"](6, side=5, reach=2).double()
    cases = [
        (square, lambda h: loops.square(h, square.weight)),
        (local, lambda h: loops.local(h, 0, 0, "result", 2)),
    ]
    loops.assert_compiled_matches(cases, "inductor", count=70)


def test_both_model_files_hold_one_fast_path():
    """So what tests/test_shapes.py shows of its copy holds here too."""

    def fast_path(file):
        nodes = ast.parse(inspect.getsource(sys.modules[file])).body
        names = [getattr(node, "name", "") for node in nodes]
        code = ast.unparse(
            ast.Module(nodes[names.index("_Polynomial") : names.index("_wide") + 1], [])
        )
        return re.sub(r'(?s)""".*?"""', "", code)

    assert fast_path("model_shapes") == fast_path("model_pyramid")
    assert "class _Fused" in fast_path("model_pyramid")


def test_sizes_past_the_limits_are_refused_and_never_capped():
    with pytest.raises(ValueError, match="at most 1023"):
        FFNS["square"](1600)
    with pytest.raises(ValueError, match="radii up to 64"):
        GPTConfig(11, 8, levels=[(938, 2), (762, 6)])


@pytest.mark.parametrize("kind", FFNS)
def test_a_layer_drops_in_anywhere(kind):
    width = 592 if kind == "hex" else 48
    layer = FFNS[kind](width)
    if kind != "hex":
        assert 0.8 < sum(p.numel() for p in layer.parameters()) / (8 * width**2) < 1.01
    assert layer.state_dict().keys() == dict(layer.named_parameters()).keys()
    x = torch.randn(2, 3, 5, width)
    y = layer(x)
    torch.testing.assert_close(layer(x[1, 2, 3]), y[1, 2, 3])
    torch.testing.assert_close(layer(x.transpose(0, 2)), y.transpose(0, 2))
    assert layer(x[:0]).shape == x[:0].shape
    with torch.autocast("cpu", torch.bfloat16):
        rough = layer(x)
    assert (rough - y).norm() < 0.03 * y.norm()
    rough.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())


def test_a_gain_of_zero_equals_a_removed_layer():
    gained, removed = flat(dict(kind="matrix", rezero=True), "mlp"), flat(None, "mlp")
    assert not removed.load_state_dict(gained.state_dict(), strict=False).missing_keys
    idx = torch.randint(11, (2, 5))
    assert torch.equal(gained(idx), removed(idx))
    gained(idx).square().sum().backward()
    assert gained.blocks[0].gain.grad != 0
    assert removed.blocks[0].ffn is None and removed.blocks[1].gain is None


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(ffn="cube"), "mlp, hex, triangle"),
        (dict(ffn={"kind": "matrix", "tilts": [1]}), "side, offsets, rezero, rescale, not 'tilts'"),
        (dict(ffn={"kind": "matrix", "offsets": [1, 2]}), r"one or more \(x, y\)"),
        (dict(ffn={"kind": "matrix", "offsets": []}), r"one or more \(x, y\)"),
        (dict(ffn={"kind": "local", "offsets": [(0.5, 1)]}), r"one or more \(x, y\)"),
        (dict(ffn={"kind": "matrix", "side": 10**5}), "at most"),
        (dict(ffn={"kind": "triangle", "strengths": [(1, 1)]}), "strengths"),
        (dict(ffn={"kind": "triangle", "order": "random"}), "several strengths"),
        (dict(ffn={"kind": "square", "side": 4}), "odd"),
        (dict(ffn={"kind": "staircase", "tilts": [2]}), "-1, 0, 1"),
        (dict(ffn={"kind": "staircase", "run": 0}), "run"),
        (dict(ffn={"kind": "local", "reach": 5}), "below half"),
        (dict(ffn={"kind": "queens", "side": 3}), "at least 4"),
        (dict(ffn={"kind": "queens", "side": 4, "placement": 2}), "at most 1"),
        (dict(ffn="hex", n_embd=184), "pyramid"),
        (dict(n_embd=184, levels=[(3, 2)]), "not both"),
        (dict(levels=[(3, 0)]), "channels"),
        (dict(n_layer=2), "number of levels"),
        (dict(n_head=5), "must divide"),
        (dict(ffn=["mlp"] * 3), "3 layers for 6 blocks"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        GPT(GPTConfig(11, 8, **settings))
