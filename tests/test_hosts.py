"""Every layer inside other people's models, and under the rest of PyTorch."""

import ast
import copy
import itertools
import re
from pydoc_data.topics import topics

import pytest
import torch
from commands import ROOT
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import model_pyramid
from nanopoly.model_files import model_file

WIDTH = 28  # a hexagon of radius 1, with 4 channels
OPTIONS = {
    "hex": dict(radius=1, normalize=True),
    "hexconv": dict(fan_in_power=0.5),
    "triangle": dict(side=7, profile="lowered", heads=2),
    "tetrahedron": dict(side=5),
    "square": dict(side=5),
    "matrix": dict(offsets=[(1, 2), (0, 1)]),
}
MODELS = ["triplu", "shapes", "pyramid"]
KINDS = [(m, kind) for m in MODELS for kind in model_file(m).FFNS]
every_kind = pytest.mark.parametrize("model, kind", KINDS)
# The other kinds are made of nn.Linear alone, as TriPLU is, so a host treats them alike.
DISTINCT = [
    (model, kind)
    for model, kind in KINDS
    if kind in ("triplu", "power")
    or (model != "triplu" and kind not in ("mlp", "swiglu", "bilinear"))
]
HOSTED = [(*pair, host) for pair, host in zip(DISTINCT, itertools.cycle(["GPT2", "Llama"]))]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make(model, kind):
    return model_file(model).FFNS[kind](WIDTH, **OPTIONS.get(kind, {}))


def size(y):
    """Of the median token."""
    return y.std(-1).median().item()


def assert_close(actual, expected):
    assert expected.norm() > 0 and (actual - expected).norm() < 1e-6 * expected.norm()


@every_kind
@pytest.mark.parametrize("way", ["to_empty", "assign", "parameters", "inference mode"])
def test_any_way_of_loading_gives_the_same_layer(model, kind, way):
    with torch.device("meta"), torch.inference_mode(way == "inference mode"):
        loaded = make(model, kind)
        assert loaded(torch.empty(3, WIDTH)).shape == (3, WIDTH)
    layer, x = make(model, kind), torch.randn(70, WIDTH, requires_grad=True)
    if way == "to_empty":
        loaded.to("meta").to_empty(device="cpu").load_state_dict(layer.state_dict())
    elif way == "assign":
        loaded.load_state_dict(layer.state_dict(), assign=True)
    elif way == "parameters":
        for name, parameter in layer.named_parameters():
            owner, _, own = name.rpartition(".")
            setattr(loaded.get_submodule(owner), own, parameter)
    else:  # the tables that it built are shared with `layer`, which must still train
        loaded = layer
    assert not list(loaded.buffers())
    assert torch.equal(loaded(x), layer(x))
    assert torch.equal(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (loaded, layer)))


@every_kind
def test_torch_func_agrees_with_autograd(model, kind):
    layer = make(model, kind).double()
    x, direction = torch.randn(2, 70, WIDTH, dtype=torch.float64)
    assert_close(torch.func.vmap(layer)(x), layer(x))
    numeric = (layer(x + 1e-7 * direction) - layer(x - 1e-7 * direction)) / 2e-7
    if kind != "power":  # its signs jump
        assert_close(torch.func.jvp(layer, (x,), (direction,))[1], numeric)

    def loss(weights, x):
        return torch.func.functional_call(layer, weights, x).square().sum()

    weights = dict(layer.named_parameters())
    by_token = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    for name, whole in zip(weights, torch.autograd.grad(loss(weights, x), weights.values())):
        assert_close(by_token[name].sum(0), whole)


@every_kind
def test_second_derivatives(model, kind):
    layer = make(model, kind).double()
    x = torch.randn(70, WIDTH, dtype=torch.float64, requires_grad=True)
    weights = dict(layer.named_parameters())

    def penalty(weights):  # by torch.func, which runs the plain formula
        call = torch.func.functional_call
        return torch.func.grad(lambda x: call(layer, weights, x).square().sum())(x).square().sum()

    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    actual = torch.autograd.grad(slope.square().sum(), weights.values())
    for ours, expected in zip(actual, torch.func.grad(penalty)(weights).values()):
        assert_close(ours, expected)


@every_kind
def test_no_tokens_and_changes_in_place(model, kind):
    layer, x = make(model, kind), torch.randn(70, WIDTH, requires_grad=True)
    nothing = layer(x[:0].view(2, 0, WIDTH))
    nothing.sum().backward()
    assert nothing.shape == (2, 0, WIDTH) and not x.grad.any()
    (plain,) = torch.autograd.grad(layer(x).sum(), x)
    if hasattr(layer, "sweep"):
        layer.sweep.register_forward_hook(lambda _, inputs, y: y.mul_(1))
    assert_close(torch.autograd.grad(layer(x).mul_(2).sum(), x)[0], 2 * plain)


@pytest.mark.slow
@pytest.mark.parametrize("model, kind", DISTINCT)
def test_a_whole_model_exports_for_any_length(model, kind):
    file, ffn = model_file(model), dict(OPTIONS.get(kind, {}), kind=kind)
    sizes = dict(n_layer=1, n_embd=WIDTH)
    if model == "pyramid":
        sizes, ffn = dict(n_layer=2, levels=[(1, 4), (0, 8)]), [ffn, None]
    network = file.GPT(file.GPTConfig(11, 128, ffn=ffn, **sizes)).double().eval()
    length = {1: torch.export.Dim("length", max=128)}
    exported = torch.export.export(network, (torch.randint(11, (2, 9)),), dynamic_shapes=[length])
    for ids in (torch.randint(11, (2, n)) for n in (3, 100)):
        assert_close(exported.module()(ids), network(ids))


@pytest.mark.parametrize(
    "model, kind",
    [("shapes", k) for k in ("triangle", "cube", "tetrahedron")]
    + [("pyramid", k) for k in ("triangle", "square")],
)
def test_heads_are_small_shapes_that_share_their_weights(model, kind):
    build = model_file(model).FFNS[kind]
    many, one = build(15, side=5, heads=3).double(), build(5, side=5).double()
    one.weight = many.weight
    many.proj_in = many.proj_out = one.proj_in = one.proj_out = nn.Identity()
    h = torch.randn(40, 15, dtype=torch.float64)
    assert_close(many(h), torch.cat([one(part) for part in h.chunk(3, 1)], 1))
    assert many.multiplications == 3 * one.multiplications
    fitted = build(384, heads=20)
    assert 0.93 < sum(p.numel() for p in fitted.parameters()) / (8 * 384**2) < 1.005


def test_decoding_sees_every_change_to_the_weights():
    layer, x = model_file("shapes").Triangle(8, side=40).requires_grad_(False), torch.randn(2, 8)
    for change in (
        lambda: layer.weight.data.mul_(2),
        layer.double,
        lambda: layer.weight[3].add_(1),
    ):
        with torch.no_grad():
            layer(x[:1].to(layer.weight))
            change()
            torch.testing.assert_close(*(layer(x[:n].to(layer.weight))[0] for n in (1, 2)))


def test_blocks_of_one_shape_share_their_tables():
    first, second = model_pyramid.GPT(model_pyramid.GPTConfig(11, 8)).blocks[:2]
    assert first.ffn.sweep.uses.values is second.ffn.sweep.uses.values


def test_one_call_sets_the_step_of_every_layer_in_a_host():
    host = nn.Sequential(make("pyramid", "matrix"), *(make("pyramid", "queens") for _ in "ab"))
    states = []
    for step in (None, 1, None):
        model_pyramid.set_step(host, step)
        states.append([layer.states.now.tolist() for layer in host])
    assert states[0] == states[2] and [row[0] for row in states[:2]] == [[1, 2], [0, 1]]
    assert states[0][1] != states[1][1] != states[1][2]


class Operations(TorchDispatchMode):
    """Lists (operation, its arguments, its result) for all that runs, in the backward pass too."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.seen.append((operation, args, result))
        return result


@every_kind
def test_a_float32_layer_neither_holds_nor_makes_a_float64_tensor(model, kind):
    """Apple's GPUs have none."""
    layer, x = make(model, kind), torch.randn(70, WIDTH, requires_grad=True)
    with Operations() as operations:
        model_pyramid.set_step(layer, 1)
        layer(x).sum().backward()
        torch.func.vmap(layer)(x)  # the plain formula
        with torch.no_grad():
            layer(x[:1])
    leaves = tree_leaves([operations.seen, [vars(module) for module in layer.modules()]])
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)}
    assert torch.float32 in dtypes and not dtypes & {torch.float64, torch.complex128}


@pytest.mark.parametrize(
    "kind, options",
    [
        ("triangle", dict(strengths=[(1, 2, 0), (0, 1.5, 1)], profile="lowered")),
        ("triangle", dict(strengths=[(1, 2, 0), (0, 1.5, 1)], order="random")),
        ("matrix", dict(offsets=[(1, 2), (0, 1)])),
        ("local", dict(offsets=[(1, 2), (0, 1)])),
        ("staircase", {}),
        ("queens", {}),
    ],
)
def test_a_state_is_copied_from_a_contiguous_row(kind, options):
    """On Apple's GPUs, torch 2.10 to 2.12 corrupt a non-blocking copy of any other."""
    layer = model_pyramid.FFNS[kind](WIDTH, **options)
    with Operations() as operations:
        for step in (None, 0, 1):
            model_pyramid.set_step(layer, step)
    rows = [args[1] for name, args, _ in operations.seen if name is torch.ops.aten.copy_.default]
    assert len(rows) == 3 and all(row.is_contiguous() for row in rows)


@every_kind
def test_a_layer_starts_at_its_hosts_scale(model, kind):
    host, layer = model_file("triplu").FFNS["mlp"](WIDTH), make(model, kind)
    x = torch.randn(2000, WIDTH)
    assert model_file(model).match_scale(layer, host, WIDTH) is layer
    assert size(layer(x)) / size(host(x)) == pytest.approx(1, rel=0.3)


@pytest.mark.parametrize("model", MODELS)
def test_a_class_opens_with_init_and_has_forward_on_the_same_screen(model):
    tree = ast.parse((ROOT / f"model_{model}.py").read_bytes())
    for cls in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        methods = {node.name: node for node in cls.body if isinstance(node, ast.FunctionDef)}
        if init := methods.get("__init__"):
            assert next(iter(methods)) == "__init__", cls.name
            assert methods.get("forward", init).end_lineno - init.lineno < 50, cls.name


# ---- The recipes of docs/your_own_model.md ----


def recipe(number):
    page = (ROOT / "docs/your_own_model.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)[number]


def test_the_recipe_for_nanogpt():
    """On a stand-in that has nanoGPT's names."""
    mlp = nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))
    host = nn.Module()
    host.transformer = nn.ModuleDict(dict(h=nn.ModuleList([nn.ModuleDict(dict(mlp=mlp))])))
    names = dict(model=host, torch=torch)
    exec(recipe(0), names)
    layer, x = host.transformer.h[0].mlp, torch.randn(64, 384)
    assert layer.side == 32 and size(layer(x)) / size(mlp(x)) == pytest.approx(1, rel=0.2)
    host.packed, host.norm = model_file("shapes").Triangle(8), nn.LayerNorm(8)
    exec(recipe(1), names)
    assert {id(p) for p in names["decayed"]} == {id(p) for p in host.parameters()} - {
        id(p) for p in host.norm.parameters()
    }


def hugging_face(model, kind, host):
    """The recipe's class, with this kind in this host, and a small config for it."""
    transformers = pytest.importorskip("transformers")
    text = recipe(2).replace("model_shapes", f"model_{model}")
    text = re.sub(r"FFNS\[.*\)", "make()", text)
    if host == "Llama":
        text = text.replace("GPT2LMHeadModel", "LlamaForCausalLM")
        text = text.replace("self.transformer.h", "self.model.layers")
    names = dict(make=lambda: make(model, kind), __name__=__name__)
    exec(text, names)
    sizes = dict(hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=2, vocab_size=11)
    sizes |= dict(bos_token_id=None, eos_token_id=None, max_position_embeddings=32)
    return names["Mine"], getattr(transformers, f"{host}Config")(**sizes)


def mlps(network):
    return [module for name, module in network.named_modules() if name.endswith(".mlp")]


@pytest.mark.slow
@pytest.mark.parametrize("model, kind, host", HOSTED)
def test_a_hugging_face_model_trains_saves_reloads_and_generates(model, kind, host, tmp_path):
    Mine, config = hugging_face(model, kind, host)
    network = Mine(config)
    layer = mlps(network)[0]
    untrained = copy.deepcopy(layer)
    optimizer, ids = torch.optim.AdamW(network.parameters(), 1e-2), torch.arange(22)[None] % 11
    for _ in range(30):
        network(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert type(layer).__module__.endswith(f"model_{model}")
    assert all((a - b).norm() > 0.01 for a, b in zip(layer.parameters(), untrained.parameters()))

    network.eval().save_pretrained(tmp_path)
    loaded = Mine.from_pretrained(tmp_path)
    assert torch.equal(loaded(ids).logits, network(ids).logits)
    assert torch.equal(loaded.generate(ids[:, :3], max_new_tokens=6), ids[:, :9])


@pytest.mark.slow
@pytest.mark.parametrize("model, kind, host", HOSTED)
def test_layers_that_a_checkpoint_lacks_start_at_a_fresh_hosts_scale(model, kind, host, tmp_path):
    Mine, config = hugging_face(model, kind, host)
    plain = Mine.__base__(config).eval()
    plain.save_pretrained(tmp_path)
    loaded, x = Mine.from_pretrained(tmp_path), torch.randn(2000, WIDTH)
    for ours, theirs in zip(mlps(loaded), mlps(plain), strict=True):
        assert size(ours(x)) / size(theirs(x)) == pytest.approx(1, rel=0.3)
    saved = plain.state_dict()
    assert all(torch.equal(p, saved[n]) for n, p in loaded.state_dict().items() if ".mlp." not in n)


@pytest.mark.slow
def test_the_recipe_for_a_pretrained_model():
    """On the first block of distilgpt2, which is downloaded once, and on Python's manual."""
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    network = transformers.GPT2LMHeadModel.from_pretrained(name, n_layer=1)
    words = " ".join(" ".join(topics.values()).split())[:40_000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(words, return_tensors="pt").input_ids
    windows = tokens[0].unfold(0, 64, 64)
    ids, other_ids = windows[torch.randperm(len(windows))[:16]].chunk(2)
    (theirs,), seen = mlps(network), []
    shortened = recipe(3).replace("range(100)", "range(20)").replace("(256,)", "(64,)")
    exec(shortened, dict(model=network, ids=ids))

    (layer,) = mlps(network)
    assert type(layer).__name__ == "Triangle"
    layer.register_forward_hook(lambda _, x, y: seen.extend([*x, y]))
    with torch.no_grad():
        network.transformer(other_ids)
        x, y = seen
        assert (y - theirs(x)).norm() < 1.25 * theirs(x).norm()  # before fitting, it is √2


@pytest.mark.parametrize("file", [*map(model_file, MODELS)])
def test_match_scale_measures_on_the_input_that_it_is_given(file):
    host, (x, other) = nn.Linear(64, 64, bias=False), 0.15 * torch.randn(2, 500, 64)
    layer = file.FFNS[file.GPTConfig.ffn](64)
    x[0] *= 100  # one loud token must not set the scale of all
    file.match_scale(layer, host, 64, x=x)
    assert size(layer(other)) / size(host(other)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("file", [*map(model_file, MODELS)])
def test_match_scale_follows_the_hosts_precision_and_ignores_its_dropout(file):
    torch.manual_seed(0)
    host = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.5)).double()
    layer, x = file.match_scale(file.FFNS["mlp"](64), host, 64), torch.randn(500, 64).double()
    assert host.training
    assert size(layer(x)) / size(host.eval()(x)) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    "model, kind", [("triplu", "triplu"), ("shapes", "cube"), ("pyramid", "square")]
)
def test_match_scale_where_a_layer_starts_at_zero(model, kind):
    file, x = model_file(model), torch.randn(50, 16)
    silent, usual = nn.Linear(16, 16, bias=False), nn.Linear(16, 16)
    nn.init.zeros_(silent.weight)
    layer = file.match_scale(file.FFNS[kind](16), silent, 16)
    assert not layer(x).any()
    for host in (silent, usual):  # now the new layer is the one that starts at zero
        with pytest.raises(ValueError, match="cannot match the scales"):
            file.match_scale(layer, host, 16)

    before = [p.clone() for p in layer.parameters()]
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for _ in range(2):
        (layer(x) - x).square().mean().backward()
        optimizer.step()
    assert all(
        p.isfinite().all() and (p != old).any() for p, old in zip(layer.parameters(), before)
    )
