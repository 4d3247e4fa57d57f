"""A layer trains as it is written, and its names and types say how each parameter is treated."""

import re
from pathlib import Path

import guest_layers
import pytest
import torch
from commands import load_dataset, metrics_in, refusal, run, same_weights, weights_in

from nanopoly import study, train
from nanopoly.build import aux_loss, build_model
from nanopoly.causality import check_before_training
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.configurator import Config
from nanopoly.files import load_json
from nanopoly.scoring import score, token_losses

FILE = guest_layers.__file__


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec(name, **options):
    return dict(kind=name if name == "swiglu" else f"{FILE}:{name}", **options)


def built(name, model="triplu", host=None, **options):
    settings = dict(n_layer=1, ffn=spec(name, **options)) | (host or {})
    return build_model(Config(model=model, block_size=16, model_args=settings), 11)


def kinds(model):
    return {name[13:]: role for name, role in model.roles.items() if ".ffn." in name}


@pytest.mark.parametrize("twin", ["Twin", "Apart"])
def test_a_rescaled_few_bit_guest_loads_as_it_trained(tiny, twin):
    run(train, *tiny, f"--ffn={spec(twin, hidden=48, rescale=1)}", "--weight_bits=1")
    saved = load_checkpoint("out/run/ckpt.pt")
    model, tokenizer = load_model(saved, ffn_file=[FILE])
    assert {len(p.unique()) for p in model.blocks[0].ffn.parameters()} == {2}
    val = load_dataset(saved["data"]["folder"]).splits["val"]
    assert score(model, val, 16, tokenizer, 128)["loss"] == metrics_in("out/run")[-1]["val_loss"]


@pytest.mark.parametrize("model", ["triplu", "shapes"])
def test_a_layer_trains_as_written(tiny, model):
    flags = ["--out_std=0"] if model == "triplu" else ["--model=shapes"]
    run(train, *tiny, *flags, f"--ffn={spec('Masked')}")
    weights = weights_in("out/run")
    assert weights["blocks.0.ffn.mask"].float().mean() == 0.5
    assert metrics_in("out/run")[-1]["val_loss"] < 2.9


def test_the_models_initialisation_goes_to_every_linear_and_nothing_else():
    host = dict(out_std=0.1, ffn_init="model")
    layer = built("Llama", host=host, hidden=400).blocks[0].ffn
    stds = [part.weight.std().item() for part in (layer.gate, layer.up, layer.proj_out)]
    assert stds == pytest.approx([0.02, 0.02, 0.1], rel=0.02) and not layer.gate.bias.any()
    assert built("Tucker", host=host).blocks[0].ffn.core.std() > 0.3
    own = built("Llama", host=dict(out_std=0), hidden=400).blocks[0].ffn
    assert own.proj_out.weight.abs().max().item() == pytest.approx(400**-0.5, rel=0.01)


@pytest.mark.parametrize("model", ["shapes", "pyramid"])
def test_the_other_models_initialisation_is_torchs(model):
    def largest(ffn_init):
        settings = dict(n_layer=1, n_embd=64, ffn="model_triplu:TriPLU", ffn_init=ffn_init)
        layer = build_model(Config(model=model, model_args=settings), 11).blocks[0].ffn
        return layer.proj_in.weight.abs().max().item()

    assert largest("model") == pytest.approx(64**-0.5, rel=0.01) and largest("own") < 0.1


def test_a_twin_of_swiglu_with_its_weights_trains_to_its_loss(tiny):
    for name in ("swiglu", "Twin"):
        flags = [*tiny, f"--ffn={spec(name, rescale=1)}", "--ffn_init=model", "--optimizer=muon"]
        run(train, *flags, "--max_iters=1", f"--out_dir={name}")
        if name == "Twin":
            saved = torch.load("Twin/best.pt") | {"model": weights_in("swiglu")}
            torch.save(saved, "Twin/best.pt")
        run(train, *flags, f"--init_from={name}", f"--ffn_file={FILE}", f"--out_dir={name}2")
    assert same_weights("swiglu2", "Twin2")


@pytest.mark.parametrize(
    "name, expected",
    [
        ("Twin", {"proj_in.weight": "proj_in", "proj_out.weight": "proj_out"}),
        ("Llama", {"up.weight": "matrix", "up.bias": "gain", "proj_out.weight": "proj_out"}),
        ("ProductKeys", {"keys": "unknown", "values.weight": "embedding"}),
        ("ChannelMix", {"mix_k": "gain", "value.weight": "matrix"}),
        ("Declared", {"proj_in": "unknown"}),
    ],
)
def test_names_and_types_give_the_roles(name, expected):
    assert expected.items() <= kinds(built(name)).items()


@pytest.mark.parametrize(
    "name, options, unknown",
    [
        ("Functional", dict(hidden=48), ["w1", "w2", "w3"]),
        ("Tucker", {}, ["core"]),
        ("ProductKeys", {}, ["keys"]),
        ("ChannelMix", {}, []),
    ],
)
def test_every_valid_layer_trains(tiny, capsys, name, options, unknown):
    ffn = spec(name, rescale=1, **options)
    run(train, *tiny, f"--ffn={ffn}", "--optimizer=muon", "--out_std=0", "--weight_decay=0")
    assert re.findall(r"ffn\.(\S+) +unknown +AdamW", capsys.readouterr().out) == unknown
    saved = load_checkpoint("out/run/ckpt.pt")
    for key, before in build_model(Config(**saved["config"]), 20).named_parameters():
        assert (saved["model"][key] - before).abs().max() > 1e-3, key
    load_model(saved, ffn_file=[FILE])


@pytest.mark.parametrize("name", ["Pruned", "Counting"])
def test_the_check_for_reading_ahead_leaves_the_model_as_it_was(name):
    checked, untouched = built(name), built(name)
    check_before_training(checked, 100)
    torch.testing.assert_close(checked.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(checked(ids), untouched(ids))


@pytest.mark.parametrize(
    "ffn, cause",
    [
        (spec("FromAConfig"), "a layer is given n_embd"),
        (spec("FromADict"), "a layer is given n_embd"),
        (spec("WithItsLoss"), "goes in self.aux_loss"),
        (spec("Scaled", start=None), "ffn.1.weight was never initialised"),
    ],
)
def test_a_pasted_layer_that_does_not_fit_is_refused_in_a_line(tiny, ffn, cause):
    assert cause in refusal(train, *tiny, f"--ffn={ffn}", "--out_std=0")


@pytest.mark.parametrize("name", ["NoisyExperts", "Counting", "Switch", "Spectral"])
def test_unusual_layers_are_not_taken_for_reading_ahead_and_train_repeatably(tiny, name):
    for interval in (1, 6):
        run(
            train,
            *tiny,
            f"--ffn={spec(name)}",
            f"--eval_interval={interval}",
            f"--out_dir={interval}",
        )
    assert same_weights("1", "6")


def test_a_part_may_keep_its_loss_in_a_buffer():
    model = built("Scaled", start=2)
    model(torch.tensor([[1, 2]]))
    assert aux_loss(model) == 2 * 96 and aux_loss(model).requires_grad
    assert kinds(model)["1.weight"] == "gain"


@pytest.mark.parametrize("name", ["swiglu", "Twin"])
def test_rezero_and_a_proj_out_of_zeros_do_not_kill_a_layer(name):
    model = built(name, host=dict(out_std=0, ffn_init="model"), rezero=True)
    model(torch.tensor([[1, 2]])).square().sum().backward()
    assert model.blocks[0].gain.grad != 0


@pytest.mark.slow
def test_a_study_tries_both_initialisations_of_a_guest(tiny, launched, capsys):
    arms = {name: dict(ffn=spec(name)) for name in ("swiglu", "Twin")}
    arms["pinned"] = arms["Twin"] | dict(ffn_init="own")
    Path("twins.py").write_text(f"seeds = [0, 1]\narms = {arms}")
    run(study, "twins.py", *tiny, "--optimizer=muon", "--out_std=0")
    trials = [(c["seed"], c["ffn_init"]) for c in launched if "ffn_init=" in c["out_dir"]]
    assert trials == [("2", "own"), ("2", "model")]
    losses = dict(load_json(Path("out/twins/study.json"))["tuning"]["ffn_init"]["Twin"])
    judged = {c["ffn_init"] for c in launched if "Twin-seed" in c["out_dir"]}
    assert judged == {min(losses, key=losses.get)}
    table = capsys.readouterr().out
    assert "pinned is judged with its own" in table and "no verdict" not in table


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_an_arm_that_is_treated_otherwise_gets_a_difference_and_no_verdict(
    tiny, launched, capsys, optimizer
):
    Path("cored.py").write_text(
        "import torch, model_triplu\n"
        "def make(n):\n"
        "    layer = model_triplu.TriPLU(n)\n"
        "    layer.alpha = torch.nn.Parameter(torch.ones(1, 16, 2 * n))\n"
        "    return layer"
    )
    ffns = dict(swiglu="swiglu", apart=spec("Apart", hidden=8), cored="cored.py:make")
    arms = {name: dict(ffn=ffn, ffn_init="own") for name, ffn in ffns.items()}
    Path("others.py").write_text(f"seeds = [1, 2]\narms = {arms}")
    run(study, "others.py", *tiny, f"--optimizer={optimizer}", "--eval_tokens=32")
    table = capsys.readouterr().out
    assert re.search(r"\| apart .* [+-]0\.\d{4} ± .* no verdict", table)
    assert re.search("In apart, .*proj_out", table)
    assert bool(re.search(r"\| cored .* ± .* no verdict", table)) == (optimizer == "muon")
    assert bool(re.search(r"In cored, .*ffn\.alpha.* gain", table)) == (optimizer == "muon")


@pytest.mark.parametrize("kind", ["Triangle", "Cube", "HexConv"])
def test_a_copied_shape_inside_a_wrapper_keeps_its_roles(kind):
    Path("mine.py").write_text(
        f"import torch, model_shapes\n"
        f"def make(n): return torch.nn.Sequential(model_shapes.{kind}(n))"
    )
    inside, alone = (
        kinds(build_model(Config(model_args=dict(n_layer=1, ffn=ffn)), 11))
        for ffn in ("mine.py:make", f"model_shapes:{kind}")
    )
    assert inside == {f"0.{name}": kind for name, kind in alone.items()}


def test_a_run_prints_how_a_guest_is_treated(tiny, capsys):
    run(train, *tiny, "--optimizer=muon", f"--ffn={spec('ChannelMix')}", "--n_layer=2")
    assert re.sub(" +", " ", capsys.readouterr().out).splitlines()[-8:-3] == [
        " ffn.key.weight matrix Muon decay 0.1",
        " ffn.mix_k gain AdamW decay 0",
        " ffn.mix_r gain AdamW decay 0",
        " ffn.receptance.weight matrix Muon decay 0.1",
        " ffn.value.weight matrix Muon decay 0.1",
    ]


def test_an_auxiliary_loss_trains_and_is_not_reported(tiny):
    for balance in (0, 9):
        ffn = spec("Experts", balance=balance)
        run(train, *tiny, f"--ffn={ffn}", "--max_iters=1", f"--out_dir={balance}")
    assert metrics_in("0")[0]["train_loss"] == metrics_in("9")[0]["train_loss"]
    routers = (weights_in(folder)["blocks.0.ffn.router.weight"] for folder in "09")
    assert not torch.allclose(*routers)


def test_dropout_inside_experts_is_not_taken_for_reading_ahead():
    model = built("Experts")
    model.blocks[0].ffn.drop.p = 0.5
    check_before_training(model, 10)
    assert model.blocks[0].ffn.drop.training


@pytest.mark.parametrize("ffn", [spec("Shared", hidden=48), spec("SharedInARow")])
def test_muon_steps_each_matrix_once(tiny, ffn):
    run(train, *tiny, "--optimizer=muon", f"--ffn={ffn}", "--max_iters=1", "--weight_decay=0")
    saved = load_checkpoint("out/run")
    for name, p in build_model(Config(**saved["config"]), 20).named_parameters():
        if ".ffn." in name and p.size(1) > 1:  # no singular value of a step is much above 1
            step = torch.linalg.matrix_norm(saved["model"][name] - p, 2)
            assert 0.6 < step / (1e-2 * 0.2 * max(p.shape) ** 0.5) < 1.25, name


@pytest.mark.parametrize("when, saved_step", [("late", None), ("near", None), ("midway", 3)])
def test_a_layer_that_reads_ahead_only_sometimes_gets_no_score(tiny, when, saved_step):
    assert "reads ahead" in refusal(train, *tiny, f"--ffn={spec('Cheat', hidden=8, when=when)}")
    assert not any(Path("out/run", name).exists() for name in ("best.pt", "result.json"))
    assert saved_step is None or load_checkpoint("out/run")["step"] == saved_step


def test_a_loaded_layer_is_where_its_schedule_ended(tiny):
    flags = [*tiny, f"--ffn={spec('Scheduled', hidden=48)}"]
    run(train, *flags)
    saved = load_checkpoint("out/run/ckpt.pt")
    model, tokenizer = load_model(saved, ffn_file=[FILE])
    val = load_dataset(saved["data"]["folder"]).splits["val"]
    assert model.blocks[0].ffn.loudness == 5
    assert score(model, val, 16, tokenizer, 128)["loss"] == metrics_in("out/run")[-1]["val_loss"]


def test_scoring_leaves_each_part_in_its_mode():
    model = built("swiglu", host=dict(dropout=0.5))
    model.blocks[0].attn.eval()
    tokens = torch.arange(40).numpy() % 11
    assert (token_losses(model, tokens, 16) == token_losses(model, tokens, 16)).all()
    assert model.training and model.blocks[0].ffn.training and not model.blocks[0].attn.training


def test_a_checkpoint_is_rounded_by_the_roles_that_it_was_trained_with(tiny):
    run(train, *tiny, f"--ffn={spec('Functional', hidden=8)}", "--weight_bits=1")
    saved = torch.load("out/run/best.pt")
    saved["roles"] = {name: dict(kind=kind) for name, kind in saved["roles"].items()}
    saved["roles"]["blocks.0.ffn.w1"] = dict(kind="proj_in", axis=1, start="its own")
    torch.save(saved | {"format": 4}, "old.pt")  # which could give a bare matrix that role
    layer = load_model(load_checkpoint("old.pt"), ffn_file=[FILE])[0].blocks[0].ffn
    assert len(layer.w1.unique()) == 2 < len(layer.w2.unique())


def test_tuning_does_not_overrule_an_arms_own_value(tiny):
    arms = dict(slow=dict(learning_rate=1e-3), fast=dict(learning_rate=1e-2))
    Path("rates.py").write_text(f"tune = dict(learning_rate=[1e-3, 2e-3])\narms = {arms}")
    flags = [flag for flag in tiny if "learning_rate" not in flag]
    assert "'slow' sets learning_rate" in refusal(study, "rates.py", *flags)
