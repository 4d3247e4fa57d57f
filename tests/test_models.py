"""What all three model files promise, and what every config does."""

import ast
import shutil
import sys

import pytest
import torch
from commands import ROOT, SMALL_PYRAMID, metrics_in, python, run

from nanopoly import sample, train
from nanopoly.build import build_model
from nanopoly.checkpoint import load_checkpoint
from nanopoly.configurator import Config, load_config, read_config_file
from nanopoly.model_files import model_file, with_classes

MODELS = ["triplu", "shapes", "pyramid"]
KINDS = [(model, kind) for model in MODELS for kind in model_file(model).FFNS]
ANY_WIDTH = [(model, kind) for model, kind in KINDS if kind != "hex"]


def small_flags(tiny, model, kind):
    sizes = SMALL_PYRAMID if model == "pyramid" else []
    return [*tiny, *sizes, f"--model={model}", f"--ffn={kind}"]


@pytest.mark.parametrize("model, kind", ANY_WIDTH)
def test_a_layer_drops_into_any_transformer(model, kind):
    layer = model_file(model).FFNS[kind](64)
    assert sum(p.numel() for p in layer.parameters()) == pytest.approx(8 * 64**2, rel=0.12)
    for shape in [(64,), (3, 64), (2, 1, 3, 64)]:
        assert layer(torch.randn(shape)).shape == shape
    x = torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        rough = layer(x)
    precise = layer.double()(x.double())
    assert precise.dtype == torch.float64 and (rough - precise).norm() < 0.05 * precise.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, kind, count",
    [
        (model, kind, count)
        for model, kind in KINDS
        if model != "triplu" and kind not in ("mlp", "swiglu", "bilinear")
        # A sweep pads its tokens to whole blocks, unless they fill them already.
        for count in ([64, 100] if kind in ("triangle", "tetrahedron", "square") else [100])
    ],
)
def test_compiling_changes_no_gradient(model, kind, count):
    """Torch 2.11 silently zeroes the gradient of a Function that returns its own intermediate."""
    layer = model_file(model).FFNS[kind](14, **({"radius": 1} if kind == "hex" else {}))
    x = torch.randn(count, 14, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=False)
    expected, actual = (
        torch.autograd.grad(run(x).square().sum(), [x, *layer.parameters()])
        for run in (layer, compiled)
    )
    assert all((a - b).norm() < 1e-4 * b.norm() for a, b in zip(actual, expected))


@pytest.mark.slow
@pytest.mark.parametrize("model, kind", KINDS)
def test_every_kind_is_causal_trains_and_samples(tiny, tmp_path, capsys, model, kind):
    flags = [
        *small_flags(tiny, model, kind),
        "--eval_tokens=64",
        "--max_iters=8",
        "--weight_decay=0",
    ]
    run(train, *flags, "--eval_interval=4", f"--out_dir={tmp_path}")
    first, last = metrics_in(tmp_path)
    assert last["val_loss"] < first["val_loss"]
    saved = load_checkpoint(tmp_path / "ckpt.pt")
    fresh = build_model(Config(**saved["config"]), len(saved["tokenizer"]["tokens"]))
    for name, start in fresh.named_parameters():  # the rest of the model could learn without them
        assert (saved["model"][name] - start).abs().max() > 5e-3, name
    capsys.readouterr()
    run(sample, f"--out_dir={tmp_path}", "--max_new_tokens=3")
    assert len(capsys.readouterr().out) == 4

    network, _ = sample.load_model(sample.load_checkpoint(tmp_path))
    with torch.no_grad():
        logits = network(torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 6, 7]]))
    torch.testing.assert_close(logits[0, :3], logits[1, :3])
    assert not torch.allclose(logits[0, 3:], logits[1, 3:])


@pytest.mark.parametrize("model", MODELS)
def test_a_gain_for_each_channel_starts_at_zero(model):
    sizes = dict(n_layer=1, n_embd=8, ffn=dict(kind="mlp", rezero="channel"))
    block, x = (
        build_model(Config(model=model, model_args=sizes), 11).blocks[0],
        torch.randn(1, 3, 8),
    )
    assert not block.gain.any()
    without = block(x)
    block.gain.data[2] = 1
    assert (block(x) != without).any(1)[0].tolist() == [i == 2 for i in range(8)]


@pytest.mark.slow
def test_every_arm_builds():
    """Many arms share a model, which is then built once. Meta tensors have shapes but no values."""
    built = set()
    for path in (ROOT / "config").glob("*.py"):
        for arm in [None, *read_config_file(path).get("arms", {})]:
            config = load_config(path, arm)
            settings = repr([config.model, config.block_size, sorted(config.model_args.items())])
            if settings in built:
                continue
            built.add(settings)
            file = model_file(config.model)
            shape = config.model_args | dict(ffn=with_classes(config.ffn, file))
            with torch.device("meta"):
                model = file.GPT(file.GPTConfig(11, config.block_size, **shape))
            assert len(model.blocks) == model.config.n_layer, (path, arm)
    assert len(built) > 100


@pytest.mark.parametrize("model", MODELS)
def test_a_model_file_imports_only_torch_and_the_standard_library(model):
    nodes = list(ast.walk(ast.parse((ROOT / f"model_{model}.py").read_bytes())))
    names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


@pytest.mark.slow
def test_each_model_file_trains_when_copied_alone(tmp_path):
    for model in MODELS:
        (tmp_path / model).mkdir()
        shutil.copy(ROOT / f"model_{model}.py", tmp_path / model)
    script = """
import importlib, sys, torch
for name, kind in [("triplu", "triplu"), ("shapes", "triangle"), ("pyramid", "triangle")]:
    sys.path.insert(0, name)
    file = importlib.import_module(f"model_{name}")
    sys.path.pop(0)
    del sys.modules[f"model_{name}"]
    model = file.GPT(file.GPTConfig(vocab_size=5, block_size=8, ffn=kind))
    optimizer, ids = torch.optim.AdamW(model.parameters(), 3e-3), torch.arange(9) % 5
    for name, p in model.named_parameters():  # so that only the feed-forward layers can learn
        p.requires_grad_(".ffn." in name)
    for step in range(40):
        model.set_step(step)
        loss = torch.nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(loss.item())
"""
    losses = [float(line) for line in python("-I", "-c", script, cwd=tmp_path).split()]
    assert len(losses) == 3 and max(losses) < 0.5  # guessing scores 1.6
