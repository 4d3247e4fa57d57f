"""Few-bit values, training under noise, packed checkpoints, and the pass with no floats."""

import math
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from commands import (
    ROOT,
    SMALL_PYRAMID,
    load_dataset,
    metrics_in,
    python,
    refusal,
    run,
    same_weights,
)
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nanopoly import evaluate, hardware, integer, probe, quantize, sample, train
from nanopoly.build import build_model
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.configurator import Config
from nanopoly.few_bits import few_bit_weights, with_few_bits
from nanopoly.files import load_json
from nanopoly.integer import IntegerGPT
from nanopoly.roles import parameters as weights
from nanopoly.scoring import score

IDX = torch.randint(11, (4, 16), generator=torch.Generator().manual_seed(0))
NOISES = ["--value_noise=0.3", "--value_dropout=0.2", "--weight_noise=0.1"]
FLAT = ["--model=pyramid", "--n_layer=3", "--ffn=[None, 'matrix', 'mlp']"]


def small(ffn="mlp", model="pyramid", **keys):
    """A model, and the network that a run with these keys would train."""
    sizes = dict(n_layer=2, n_head=2, n_embd=32, ffn=ffn)
    config = Config(model=model, block_size=16, model_args=sizes, **keys)
    model = build_model(config, 11)
    return model, with_few_bits(model, config)


def read_by(module, network):
    """The input and the weight that a module has while the network runs."""
    seen = []
    with module.register_forward_pre_hook(lambda m, args: seen.extend([args[0], m.weight])):
        network(IDX)
    return seen


@pytest.fixture(scope="module")
def few(tiny, tmp_path_factory):
    """A run with one-bit weights and 4-bit values that has learned its text, and is packed."""
    out_dir = tmp_path_factory.mktemp("few")
    bits = "--weight_bits=1", "--activation_bits=4", "--max_iters=120", "--eval_interval=120"
    run(train, *tiny, *FLAT, *bits, f"--out_dir={out_dir}")
    run(quantize, f"--out_dir={out_dir}")
    return out_dir


# ---- Rounded and noisy values ----


@pytest.mark.parametrize(
    "name, ffn", [("triplu", "triplu"), ("shapes", "cube"), ("pyramid", "mlp")]
)
def test_every_layer_reads_a_grid_out_to_three_sigma(name, ffn):
    model, network = small(ffn, name, activation_bits=3)
    for reader in (model.head, model.blocks[1].ffn.proj_in):
        values, _ = read_by(reader, network.eval())
        assert 3 < max(len(token.unique()) for token in values.flatten(0, 1)) <= 7
    x = torch.tensor([9.0, -3.0] + [1.0, -1.0] * 15)
    plain = F.layer_norm(x, [32])
    wanted = (plain / plain.std()).round().clamp(-3, 3) * plain.std()
    torch.testing.assert_close(model.norm(x), wanted)


def test_the_gradient_passes_straight_through_the_rounding():
    x, slope = torch.randn(2, 5, 32)
    x.requires_grad_()
    rounded, plain = (small(activation_bits=bits)[0].norm(x) for bits in (2, 0))
    assert not torch.allclose(rounded, plain)
    assert torch.equal(*(torch.autograd.grad(y, x, slope)[0] for y in (rounded, plain)))


def test_noise_has_its_stated_size():
    torch.manual_seed(0)
    x = torch.randn(500, 32)
    norms = [small(**keys)[0].norm for keys in ({}, dict(value_noise=0.5), dict(value_dropout=0.2))]
    for norm in norms:
        nn.init.constant_(norm.weight, 3)
    plain, noisy, dropped = (norm(x).detach() for norm in norms)
    assert (noisy - plain).std() / plain.std() == pytest.approx(0.5, abs=0.02)
    assert (dropped == 0).float().mean() == pytest.approx(0.2, abs=0.02)
    torch.testing.assert_close(dropped[dropped != 0], plain[dropped != 0] / 0.8)


@pytest.mark.parametrize("bits", [0, 1])
def test_weight_noise_multiplies_the_rounded_weights_and_a_shapes_own(bits):
    torch.manual_seed(0)
    model, network = small("triangle", weight_noise=0.2, weight_bits=bits)
    for module in (model.blocks[0].attn.qkv, model.blocks[0].ffn):
        (_, noisy), (_, quiet) = (read_by(module, network.train(mode)) for mode in (True, False))
        assert (noisy / quiet).detach().std() == pytest.approx(0.2, abs=0.02)
    assert read_by(model.norm, network.train())[1] is model.norm.weight


@pytest.mark.parametrize("key", ["value_noise", "value_dropout", "weight_noise"])
def test_noise_is_for_training_only(key):
    (_, plain), (_, noisy) = small(), small(**{key: 0.2})
    assert not torch.allclose(noisy.train()(IDX), plain(IDX), atol=0.01)
    assert torch.equal(noisy.eval()(IDX), plain(IDX))


@pytest.mark.slow
def test_one_graph_holds_it_all_and_no_other_models_graph_is_reused():
    noise = dict(value_noise=0.3, value_dropout=0.2, weight_noise=0.1, weight_bits=1)
    for keys in [{}, dict(activation_bits=3), dict(activation_bits=4), noise]:
        _, network = small(**keys)
        logits = []
        for forward in (network, torch.compile(network, fullgraph=True, backend="eager")):
            torch.manual_seed(0)
            logits.append(forward(IDX))
        assert torch.equal(*logits), keys


@pytest.mark.parametrize(
    "how", ["false", *(pytest.param(how, marks=pytest.mark.slow) for how in ("true", "blocks"))]
)
def test_resuming_is_exact(tiny, tmp_path, how):
    if how != "false" and hardware.why_not_compile(Config(compile=True), torch.device("cpu"), 1):
        pytest.skip("cannot compile here")
    flags = [*tiny, *NOISES, "--activation_bits=3", "--weight_bits=1", f"--compile={how}"]
    run(train, *flags, f"--out_dir={tmp_path / 'whole'}")
    run(train, *flags, f"--out_dir={tmp_path}", "--max_iters=3")
    run(train, *flags, f"--out_dir={tmp_path}", "--init_from=resume")
    assert same_weights(tmp_path, tmp_path / "whole")
    assert load_json(tmp_path / "result.json")["compiled"] == (how != "false")


@pytest.mark.slow
def test_a_checkpoint_loads_with_its_rounding_and_without_its_noise(tiny, tmp_path):
    run(train, *tiny, *NOISES, "--activation_bits=2", f"--out_dir={tmp_path}")
    saved = load_checkpoint(tmp_path / "ckpt.pt")
    val = load_dataset(saved["data"]["folder"]).splits["val"]

    def loss(bits):
        model, tokenizer = load_model(
            saved | {"config": saved["config"] | {"activation_bits": bits}}
        )
        return score(model, val, 16, tokenizer, 8 * 16)["loss"]

    assert loss(2) == metrics_in(tmp_path)[-1]["val_loss"] != loss(0)


@pytest.mark.slow
def test_fine_tuning_inherits_the_bits_unless_it_names_others(tiny, few, tmp_path):
    for flags, bits in [([], 4), (["--activation_bits=6"], 6)]:
        run(train, *tiny, *flags, f"--init_from={few}", f"--out_dir={tmp_path}")
        config = load_checkpoint(tmp_path)["config"]
        assert (config["weight_bits"], config["activation_bits"]) == (1, bits)


@pytest.mark.slow
def test_a_checkpoint_from_before_the_keys_had_them_off(tmp_path):
    old, data = ROOT / "tests/format1/pyramid", ROOT / "tests/format1/data"
    settings = load_checkpoint(old)["config"] | dict(dataset=str(data), out_dir=str(tmp_path))
    assert "activation_bits" not in settings
    shutil.copy(old / "ckpt.pt", tmp_path)
    with pytest.raises(ValueError, match="activation_bits was 0 and is now 4"):
        train.train(Config(**settings | dict(init_from="resume", activation_bits=4)))
    train.train(Config(**settings | dict(init_from=str(old), max_iters=1)))
    assert load_checkpoint(tmp_path)["config"]["activation_bits"] == 0


@pytest.mark.parametrize(
    "flag",
    ["activation_bits=1", "activation_bits=17", "activation_bits=2.5", "value_dropout=1"]
    + ["value_noise=-1", "weight_noise=1e39"],
)
def test_bad_settings_are_refused(tiny, tmp_path, flag):
    key = flag.partition("=")[0]
    assert f"{key} must be" in refusal(train, *tiny, f"--{flag}", f"--out_dir={tmp_path}")


# ---- Packing ----


@pytest.mark.slow
@pytest.mark.parametrize(
    "bits, to_a_byte, flags",
    [
        (1, 8, SMALL_PYRAMID),
        (1.58, 5, ["--tie_weights"]),
        (2, 5, ["--model=shapes", "--ffn=cube"]),
        (3, 2, ["--ffn={'kind': 'triplu', 'rescale': True}"]),
        (8, 1, ["--activation_bits=5"]),
    ],
)
def test_packing_keeps_the_logits_exactly(tiny, tmp_path, bits, to_a_byte, flags):
    run(train, *tiny, *flags, f"--weight_bits={bits}", f"--out_dir={tmp_path}")
    run(quantize, f"--out_dir={tmp_path / 'ckpt.pt'}")
    whole, packed = (load_checkpoint(tmp_path / name) for name in ("ckpt.pt", "ckpt.packed.pt"))
    (model, _), (unpacked, _) = load_model(whole), load_model(packed)
    assert torch.equal(model(IDX), unpacked(IDX))
    assert packed.keys() == whole.keys() - {"optimizers", "progress", "wandb_id"} | {"packed"}
    for name, weight in few_bit_weights(model, bits).items():
        assert packed["packed"][name]["bytes"].nbytes == math.ceil(weight.numel() / to_a_byte)
    assert not {"head.weight", *few_bit_weights(model, bits)} & packed["model"].keys()


@pytest.mark.slow
def test_a_folder_with_only_packed_weights_samples_scores_and_probes(
    few, text_file, tmp_path, capsys
):
    def outputs():
        run(sample, f"--out_dir={tmp_path}", "--max_new_tokens=30")
        run(evaluate, f"--out_dir={tmp_path}", f"--input={text_file}")
        run(probe, "ablate", f"--out_dir={tmp_path}", "--eval_tokens=64")
        return capsys.readouterr().out

    shutil.copy(few / "packed.pt", tmp_path)
    packed = outputs()
    shutil.copy(few / "best.pt", tmp_path)
    assert packed == outputs() and "FFN off" in packed


def test_what_cannot_be_packed_or_trained_further_is_refused(tiny, trained, few, tmp_path):
    assert "--weight_bits from 1 to 8, not 0" in refusal(quantize, f"--out_dir={trained}")
    assert "packed already" in refusal(quantize, f"--out_dir={few / 'packed.pt'}")
    assert "no checkpoint" in refusal(quantize, f"--out_dir={tmp_path}")
    tuning = f"--init_from={few / 'packed.pt'}", f"--out_dir={tmp_path}"
    assert "best.pt" in refusal(train, *tiny, *tuning)
    run(train, *tiny, "--weight_bits=9", f"--out_dir={tmp_path}")
    assert "not 9" in refusal(quantize, f"--out_dir={tmp_path}")


def test_a_packed_file_is_neither_replaced_by_another_models_nor_silently_stale(
    tiny, tmp_path, capsys
):
    flags = *tiny, "--weight_bits=1", f"--out_dir={tmp_path}"
    run(train, *flags)
    run(quantize, f"--out_dir={shutil.copy(tmp_path / 'best.pt', tmp_path / 'a.pt')}")
    assert [path.name for path in tmp_path.glob("*packed.pt")] == ["a.packed.pt"]
    run(quantize, f"--out_dir={tmp_path}")
    run(train, *flags, "--init_from=resume", "--max_iters=12")
    assert list(tmp_path.rglob("packed.pt")) == [tmp_path / "previous-1/packed.pt"]


@pytest.mark.slow
def test_packing_the_latest_weights_leaves_the_best_and_two_packings_both_finish(few, tmp_path):
    shutil.copytree(few, tmp_path, dirs_exist_ok=True)
    best = (tmp_path / "packed.pt").read_bytes()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(quantize.main, [[f"--out_dir={tmp_path / 'ckpt.pt'}"]] * 8))
    assert (tmp_path / "packed.pt").read_bytes() == best
    assert "packed" in load_checkpoint(tmp_path / "ckpt.packed.pt")


def test_a_new_run_sets_the_old_packed_file_aside(tiny, few, tmp_path):
    shutil.copy(few / "packed.pt", tmp_path)
    run(train, *tiny, f"--out_dir={tmp_path}")
    assert list(tmp_path.rglob("packed.pt")) == [tmp_path / "previous-1/packed.pt"]


@pytest.mark.slow
def test_the_installed_command_packs_and_reports_the_real_size(few, tmp_path):
    shutil.copy(few / "best.pt", tmp_path)
    out = python(
        "-c",
        "from nanopoly import command_line; command_line.main()",
        "quantize",
        f"--out_dir={tmp_path}",
    )
    assert f"{(tmp_path / 'packed.pt').stat().st_size:,} bytes" in out


# ---- No floats ----


class Watch(TorchDispatchMode):
    """Sees every operation of torch, and redoes those that can overflow in float64."""

    def __init__(self):
        super().__init__()
        self.names, self.floats, self.largest = set(), set(), 0.0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        self.names.add(name)
        for x in tree_leaves([args, kwargs, result]):
            if isinstance(x, float) or (torch.is_tensor(x) and x.is_floating_point()):
                self.floats.add(name)
        if name in ("add", "sub", "mul", "pow", "sum", "mm", "bmm"):
            sizes = [x.double().abs() if torch.is_tensor(x) else x for x in args]
            exact = (torch.add if name == "sub" else op)(*sizes, **kwargs or {})
            self.largest = max(self.largest, exact.max().item())
            assert result.dtype == torch.int64
        return result


def in_integers(model, weight_bits=0, activation_bits=0):
    return IntegerGPT(model, dict(weight_bits=weight_bits, activation_bits=activation_bits))


@pytest.mark.parametrize("activation_bits", [0, 4])
def test_no_operation_touches_a_float(few, activation_bits):
    model, _ = load_model(load_checkpoint(few / "packed.pt"))
    whole = in_integers(model, 1, activation_bits)
    with Watch() as watch:
        logits = whole.logits(IDX)
    assert not watch.floats and {"mm", "bmm", "index"} <= watch.names
    assert torch.equal(whole(IDX) * 4096, logits.float())
    assert {n for w in weights(whole.gpt).values() for n in w.unique().tolist()} == {-1, 1}
    with Watch() as watch:  # the watch does see floats
        whole(IDX)
    assert watch.floats == {"div"}


@pytest.mark.parametrize(
    "ffn, weight_bits, activation_bits, error",
    [
        ("mlp", 1, 0, 0.005),
        ("matrix", 1.58, 0, 0.005),
        ([None, dict(kind="matrix", rezero=True, rescale=3)], 4, 0, 0.005),
        (dict(kind="mlp", rezero="channel"), 8, 16, 0.005),
        ("matrix", 0, 0, 0.05),  # its weights are rounded to 8 bits
    ],
)
@torch.no_grad()
def test_integer_logits_are_the_float_ones(ffn, weight_bits, activation_bits, error):
    model, _ = small(ffn, activation_bits=activation_bits)
    for p in model.parameters():  # so that gains, biases and attention all matter
        p += 0.2 * torch.randn_like(p)
    if weight_bits:
        model.load_state_dict(few_bit_weights(model, weight_bits), strict=False)
    whole, logits = in_integers(model, weight_bits, activation_bits), model.eval()(IDX)
    assert (whole(IDX) - logits).norm() < error * logits.norm()
    assert torch.equal(whole(IDX[:1, :5]), whole(IDX)[:1, :5])  # exactly, whatever the batch


@pytest.mark.slow
def test_a_trained_model_is_probed_and_sampled_in_integers(few, capsys, monkeypatch):
    saved = load_checkpoint(few / "packed.pt")
    (model, _), data = load_model(saved), load_dataset(saved["data"]["folder"])
    whole = IntegerGPT(model, saved["config"])
    assert (whole(IDX) - model(IDX)).abs().median() < 0.005  # some values round the other way
    run(probe, "integer", f"--out_dir={few}", f"--save={few / 'integer.json'}")
    loss, rise = map(float, load_json(few / "integer.json")["columns"][str(few)].values())
    assert loss < 1.5 and abs(rise) < 0.02 and "integers only" in capsys.readouterr().out

    monkeypatch.setattr(type(model), "forward", lambda *args: sys.exit("floats were used"))
    run(sample, f"--out_dir={few}", "--temperature=0", "--max_new_tokens=20", "--integer")
    text = "".join(sample.generate_text(whole, data.tokenizer, "", 20, temperature=0))
    assert capsys.readouterr().out == text + "\n" and "the " in text


def test_the_square_root_is_exact():
    numbers = [n * n + d for n in (1, 2, 3, 4095, 2**24, 2**25 - 1) for d in (-1, 0, 1, 2 * n)]
    assert integer._square_root(torch.tensor(numbers)).tolist() == [*map(math.isqrt, numbers)]


@pytest.mark.slow
@torch.no_grad()
def test_nothing_overflows_before_too_large_a_value_is_refused():
    model, _ = small()
    model.blocks[0].attn_norm.weight.zero_()
    model.blocks[0].attn_norm.bias.fill_(2047)
    for w in (model.blocks[0].attn.qkv.weight, model.head.weight):
        w.fill_(0.999 * 2**15 / w.size(1))
    whole = in_integers(model, 8)
    with Watch() as watch, pytest.raises(ValueError, match="passes ±2,048"):
        whole.logits(IDX)
    assert 2**61 < watch.largest < 2**62.01
    model.head.weight *= 1.01
    with pytest.raises(ValueError, match="could overflow: a row"):
        in_integers(model, 8)


@pytest.mark.parametrize("part", ["token_embedding", "blocks.0.attn.qkv", "blocks.1.ffn.proj_in"])
@torch.no_grad()
def test_a_model_with_large_values_is_right_or_refused(part):
    model, _ = small("matrix")
    outcomes = []
    for _ in range(4):
        model.load_state_dict(few_bit_weights(model, 8), strict=False)
        try:
            logits = in_integers(model, 8)(IDX)
            outcomes.append((logits.argmax(-1) == model(IDX).argmax(-1)).float().mean() > 0.95)
        except ValueError:
            outcomes.append("refused")
        model.get_submodule(part).weight *= 15
    assert all(outcomes) and outcomes[0] != "refused" == outcomes[-1]


def test_too_long_a_sum_is_refused():
    with pytest.raises(ValueError, match="could overflow: a width"):
        in_integers(small(dict(kind="mlp", hidden=2**14 + 1))[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--model=shapes", "--ffn=mlp"],
        [*SMALL_PYRAMID, "--ffn=matrix"],
        ["--model=pyramid", "--ffn=staircase"],
        ["--model=pyramid", "--ffn={'kind': 'matrix', 'offsets': [[1, 0]]}"],
    ],
)
def test_other_models_are_refused(tiny, tmp_path, flags):
    run(train, *tiny, *flags, f"--out_dir={tmp_path}")
    assert "integers need" in refusal(sample, f"--out_dir={tmp_path}", "--integer")
