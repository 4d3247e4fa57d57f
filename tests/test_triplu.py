import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from model_triplu import FFNS, GPT, GPTConfig, TriPLU
from nanopoly.build import build_model
from nanopoly.configurator import Config


def silu(z):
    return z / (1 + torch.exp(-z))


def gelu(z):
    return z * (1 + torch.erf(z / math.sqrt(2))) / 2


def sign(z):
    return torch.sign(z).detach()


# kind, options, and one hidden unit from its streams z, its powers p and the layer's α
UNITS = [
    ("mlp", {}, lambda z, p, a: gelu(z[0])),
    ("relu2", {}, lambda z, p, a: z[0] ** 2 * (z[0] > 0)),
    ("swiglu", {}, lambda z, p, a: silu(z[0]) * z[1]),
    ("swiglu", dict(alpha=5), lambda z, p, a: 5 * silu(z[0]) * z[1]),
    ("geglu", {}, lambda z, p, a: gelu(z[0]) * z[1]),
    ("product", dict(degree=2, alpha=3), lambda z, p, a: 3 * z[0] * z[1]),
    ("triplu", dict(alpha=5), lambda z, p, a: 5 * z[0] * z[1] * z[2]),
    ("triplu", dict(learn_alpha=True), lambda z, p, a: a * z[0] * z[1] * z[2]),
    ("product", dict(degree=4, alpha=2), lambda z, p, a: 2 * z[0] * z[1] * z[2] * z[3]),
    ("triplu", dict(norm=True), lambda z, p, a: z[0] * z[1] * z[2]),
    ("gated_product", dict(alpha=2), lambda z, p, a: 2 * silu(z[0]) * z[1] * z[2]),
    ("power", dict(alpha=1), lambda z, p, a: math.prod((abs(u) + 1e-6) ** q for u, q in zip(z, p))),
    (
        "power",
        dict(alpha=1, form="hard_sign"),
        lambda z, p, a: math.prod(sign(u) * (abs(u) + 1e-6) ** q for u, q in zip(z, p)),
    ),
    (
        "power",
        dict(alpha=1, form="integer"),
        lambda z, p, a: math.prod(
            sign(u) ** round(q.item()) * (abs(u) + 1e-6) ** (q - q.item() + round(q.item()))
            for u, q in zip(z, p)
        ),
    ),
]


@pytest.mark.parametrize("kind, options, unit", UNITS)
def test_outputs_and_gradients_match_the_formula(kind, options, unit):
    torch.manual_seed(0)
    layer = FFNS[kind](5, hidden=7, **options).double()
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.6)
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    rows = layer.proj_in.weight
    units = []
    for j in range(7):
        streams = [(rows[i] * x).sum() for i in range(j, len(rows), 7)]
        powers = 1 + layer.weight[:, j] if kind == "power" else None
        units.append(unit(streams, powers, getattr(layer, "alpha", None)))
    if options.get("norm"):
        units = [u / torch.sqrt(sum(v**2 for v in units) / 7 + 1e-8) for u in units]
    expected = sum(layer.proj_out.weight[:, j] * units[j] for j in range(7))

    actual, inputs, upstream = layer(x), [x, *layer.parameters()], torch.randn(5).double()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
    )


def count(module):
    return sum(p.numel() for p in module.parameters())


def test_the_papers_sizes():
    ffns = ["swiglu", *(dict(kind="product", degree=degree) for degree in (2, 3, 4))]
    models = [GPT(GPTConfig(vocab_size=80, ffn=ffn)) for ffn in ffns]
    assert [m.blocks[0].ffn.proj_out.in_features for m in models] == [256, 256, 192, 153]
    assert max(map(count, models)) - min(map(count, models)) == 576
    assert (
        count(FFNS["swiglu"](256, hidden=768)) == count(FFNS["triplu"](256, hidden=576)) == 589824
    )
    assert FFNS["triplu"](256).alpha == pytest.approx(5, abs=0.15)


@given(width=st.integers(64, 400), degree=st.integers(2, 4))
def test_the_default_alpha_starts_a_product_near_an_mlps_size(width, degree):
    torch.manual_seed(0)
    x = torch.randn(64, width)
    ratio = FFNS["product"](width, degree=degree)(x).std() / FFNS["mlp"](width)(x).std()
    assert 0.45 < ratio < 0.9  # it has fewer hidden units than the MLP


@pytest.mark.slow
def test_no_graph_breaks():
    ffn = [dict(kind=kind, **options) for kind, options, _ in UNITS[3:]] + ["relu2", "mlp", None]
    extras = dict(rotary=True, qk_norm=True, attn_product=True, tie_weights=True, look_back=2)
    model = GPT(GPTConfig(11, 8, n_layer=len(ffn), n_embd=8, ffn=ffn, **extras))
    idx = torch.randint(11, (2, 8))
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(idx), model(idx))


@pytest.mark.parametrize("length", [1, 2, 7])
def test_look_back_matches_loops(length):
    torch.manual_seed(0)
    mix = GPT(GPTConfig(11, 8, n_embd=4, look_back=3)).blocks[0].ffn_mix.double()
    x = torch.randn(2, length, 4, dtype=torch.float64, requires_grad=True)
    mix.shares.data.normal_()
    rows = [
        x[:, t] + sum(5 * mix.shares[-d] * x[:, t - d] for d in (1, 2, 3) if d <= t)
        for t in range(length)
    ]
    ours, loops = mix(x), torch.stack(rows, 1) + 0 * mix.shares.sum()
    grads = (torch.autograd.grad(y.square().sum(), [x, mix.shares]) for y in (ours, loops))
    torch.testing.assert_close(ours, loops)
    torch.testing.assert_close(*grads)


def test_look_back_starts_as_the_plain_model_and_reaches_both_parts_of_a_block():
    plain, model = (build_model(Config(model_args=dict(look_back=n)), 11) for n in (0, 2))
    idx = torch.randint(11, (2, 8))
    assert torch.equal(model(idx), plain(idx))
    model(idx).square().sum().backward()
    shares = [p for name, p in model.named_parameters() if name.endswith("shares")]
    assert len(shares) == 4 and all(p.grad.any() for p in shares)
    with pytest.raises(ValueError, match="look_back must be from 0 to 16"):
        GPTConfig(11, look_back=-1)


def test_rotary_attention_sees_distances_and_not_places():
    torch.manual_seed(0)
    from model_triplu import _rotate

    q, k = (_rotate(torch.randn(8).expand(1, 1, 6, 8))[0, 0] for _ in range(2))
    scores = q @ k.T
    torch.testing.assert_close(scores[1:, 1:], scores[:-1, :-1])
    assert not torch.isclose(scores[1, 0], scores[2, 0])


@pytest.mark.parametrize("qk_norm, attn_product", [(False, False), (True, False), (False, True)])
def test_attention_matches_loops(qk_norm, attn_product):
    torch.manual_seed(0)
    config = GPTConfig(11, 8, n_head=1, n_embd=4, qk_norm=qk_norm, attn_product=attn_product)
    layer, x = GPT(config).blocks[0].attn.double(), torch.randn(3, 4, dtype=torch.float64)
    for parameter in layer.parameters():
        parameter.data.normal_()
    q, k, v = layer.qkv(x).chunk(3, -1)
    if qk_norm:
        q, k = (z / (z.square().mean(-1, keepdim=True) + 1e-6).sqrt() for z in (q, k))
    y = torch.stack([(k[: t + 1] @ q[t] / 2).softmax(0) @ v[: t + 1] for t in range(3)])
    if attn_product:
        y = y * (x @ layer.factor.weight.T) / (0.02 * 2)
    torch.testing.assert_close(layer(x[None])[0], layer.proj_out(y))


@pytest.mark.parametrize("build", ["alone", "for a run"])
def test_out_std_sets_the_projections_that_write_to_the_stream(build):
    config = Config(model_args=dict(out_std=0.005))
    model = GPT(GPTConfig(99, out_std=0.005)) if build == "alone" else build_model(config, 99)
    for name, p in model.named_parameters():
        expected = 0 if "norm" in name else 0.005 if "proj_out" in name else 0.02
        assert p.std().item() == pytest.approx(expected, rel=0.05), name


def test_a_layers_own_out_std_wins_over_the_models():
    model = GPT(GPTConfig(99, out_std=0, ffn=dict(kind=TriPLU, out_std=0.5)))
    assert model.blocks[0].ffn.proj_out.weight.std().item() == pytest.approx(0.5, rel=0.05)
    assert not model.blocks[0].attn.proj_out.weight.any()


def test_a_gain_of_zero_equals_no_layer():
    gained = GPT(GPTConfig(11, 8, n_embd=8, ffn=[dict(kind="triplu", rezero=True), "mlp"]))
    removed = GPT(GPTConfig(11, 8, n_embd=8, ffn=[None, "mlp"]))
    assert not removed.load_state_dict(gained.state_dict(), strict=False).missing_keys
    idx = torch.randint(11, (2, 8))
    assert torch.equal(gained(idx), removed(idx))


@pytest.mark.parametrize(
    "options, cause",
    [
        (dict(ffn="triplo"), "choose from mlp"),
        (dict(ffn=dict(hidden=3)), "unknown ffn kind"),
        (dict(ffn=dict(kind="mlp", alpha=2)), "no option 'alpha'"),
        (dict(ffn=dict(kind="triplu", degree=2)), "no option 'degree'"),
        (dict(ffn=dict(kind="triplu", hidden=0)), "hidden must be"),
        (dict(ffn=dict(kind="triplu", norm="false")), "True or False"),
        (dict(ffn=["mlp"]), "n_layer is 2"),
        (dict(n_head=5), "multiple of 5"),
    ],
)
def test_bad_models_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        GPT(GPTConfig(vocab_size=11, **options))
