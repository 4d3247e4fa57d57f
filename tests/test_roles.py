"""How a layer is written decides nothing: every valid layer trains, and twins train alike."""

import re
from pathlib import Path

import guest_layers
import pytest
import torch
from commands import load_dataset, metrics_in, refusal, run, same_weights, weights_in

from nanopoly import roles, study, train
from nanopoly.build import aux_loss, build_model
from nanopoly.causality import check_before_training
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.configurator import Config
from nanopoly.lab.study.plan import multiplications_per_token
from nanopoly.scoring import score, token_losses

FILE = guest_layers.__file__
TWINS = guest_layers.ORDINARY_TWINS + guest_layers.SELF_INITIALISED_TWINS
KAN_PARTS = "base_weight", "spline_weight", "spline_scaler"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spec(name, **options):
    return dict(kind=name if name == "swiglu" else f"{FILE}:{name}", **options)


def built(name, model="triplu", host=None, ffn_init="auto", **options):
    settings = dict(n_layer=1, ffn=spec(name, **options)) | (host or {})
    return build_model(
        Config(model=model, block_size=16, ffn_init=ffn_init, model_args=settings), 11
    )


def kinds(model):
    return {name[13:]: role.kind for name, role in model.roles.items() if ".ffn." in name}


@pytest.mark.parametrize(
    "host, hidden",
    [
        (["--optimizer=muon", "--out_std=0"], 48),
        (["--optimizer=muon", "--out_std=0.05"], 16),  # square, so that shapes tell nothing
        (["--weight_bits=8", "--weight_decay=5"], 48),
        (["--model=shapes", "--optimizer=muon"], 48),
    ],
)
@pytest.mark.parametrize("twin", TWINS)
def test_every_spelling_of_swiglu_gets_its_loss(tiny, twin, host, hidden):
    if twin in guest_layers.SELF_INITIALISED_TWINS:  # a study tries this for them
        host = [*host, "--ffn_init=model"]
    for name in ("swiglu", twin):
        run(train, *tiny, *host, f"--ffn={spec(name, hidden=hidden)}", f"--out_dir={name}")
    ours, theirs = (metrics_in(folder)[-1]["val_loss"] for folder in ("swiglu", twin))
    # Each tensor is rounded on a grid of its own.
    assert theirs == pytest.approx(ours, abs=2e-3 if "--weight_bits=8" in host else 2e-5)


@pytest.mark.parametrize("twin", TWINS)
def test_every_spelling_is_rescaled_rounded_and_counted_alike(twin):
    ours, theirs = (built(n, hidden=256, rescale=2, ffn_init="model") for n in ("swiglu", twin))
    x, block = torch.randn(4, 16, 96), theirs.blocks[0]
    expected = ours.blocks[0].ffn(x)
    assert ((block.rescale or 1) * block.ffn(x) - expected).norm() < 0.02 * expected.norm()
    sizes = (
        sum(p.numel() for p in roles.parameters(m, *roles.MATRICES).values())
        for m in (ours, theirs)
    )
    assert len(set(sizes)) == 1
    assert multiplications_per_token(theirs) == multiplications_per_token(ours) - 256


@pytest.mark.parametrize("twin", ["Functional", "Apart", "Halves"])
def test_a_rescaled_few_bit_guest_loads_as_it_trained(tiny, twin):
    run(train, *tiny, f"--ffn={spec(twin, hidden=48, rescale=1)}", "--weight_bits=1")
    saved = load_checkpoint("out/run/ckpt.pt")
    model, tokenizer = load_model(saved, ffn_file=[FILE])
    assert {len(p.unique()) for p in model.blocks[0].ffn.parameters()} == {2}
    val = load_dataset(saved["data"]["folder"]).splits["val"]
    assert score(model, val, 16, tokenizer, 128)["loss"] == metrics_in("out/run")[-1]["val_loss"]


@pytest.mark.parametrize(
    "name, outputs",
    [
        ("Experts", [f"experts.{n}.down.weight" for n in range(4)]),
        ("ChannelMix", ["value.weight"]),
        ("PolyNormFFN", ["2.weight"]),
        ("Declared", ["proj_out"]),
    ],
)
def test_every_output_projection_is_zeroed_and_nothing_else(name, outputs):
    model = built(name, host=dict(out_std=0), ffn_init="model")
    zeroed = [name for name, p in model.blocks[0].ffn.named_parameters() if not p.any()]
    assert [name for name in zeroed if "bias" not in name] == outputs
    assert [name for name, kind in kinds(model).items() if kind == "proj_out"] == outputs


@pytest.mark.parametrize(
    "name, options, unknown",
    [
        ("TwoFactors", {}, []),
        ("EndsInANorm", {}, []),
        ("Residual", dict(hidden=48), []),
        ("InSeries", {}, []),
        ("Deep", dict(hidden=48), ["w3"]),
        ("Tucker", {}, ["core"]),
        ("ProductKeys", {}, ["keys"]),
        ("ChebyshevKAN", {}, []),  # its coefficients are a matrix that writes the output
        ("KAN", {}, [f"{n}.{x}" for n in "01" for x in KAN_PARTS]),
    ],
)
@pytest.mark.parametrize("rescale", [False, 1])
def test_every_valid_layer_trains(tiny, capsys, name, options, unknown, rescale):
    ffn = spec(name, rescale=rescale, **options)
    run(train, *tiny, f"--ffn={ffn}", "--optimizer=muon", "--out_std=0", "--weight_decay=0")
    assert re.findall(r"ffn\.(\S+) +unknown +AdamW .* its own", capsys.readouterr().out) == [
        re.sub(r"\d+(?=\.\w+\.)", "*", name) for name in sorted(unknown)
    ]
    saved = load_checkpoint("out/run/ckpt.pt")
    for key, before in build_model(Config(**saved["config"]), 20).named_parameters():
        is_idle = name == "TwoFactors" and "mix" in key
        assert is_idle or (saved["model"][key] - before).abs().max() > 1e-3, key
    load_model(saved, ffn_file=[FILE])


def test_an_expert_that_gets_no_tokens_has_no_role():
    found = kinds(built("IdleExpert", hidden=48))
    assert (found["down.weight"], found["rare.down.weight"]) == ("proj_out", "unknown")


def test_only_a_bias_that_torch_drew_is_zeroed():
    layer = built("Phases").blocks[0].ffn
    assert layer.up.bias.std() > 1.5 and not layer.gate.bias.any()


def test_a_weight_that_is_copied_from_another_stays_its_copy():
    layer = built("Mirrored", host=dict(out_std=0)).blocks[0].ffn
    assert torch.equal(layer.down.weight, layer.up.weight.T)
    assert layer.up.weight.std().item() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize("rescale", [False, 1])
def test_trying_a_layer_out_does_not_advance_its_schedule(rescale):
    assert built("Pruned", rescale=rescale).blocks[0].ffn.mask.all()


def test_a_router_is_a_matrix_by_itself():
    found = kinds(built("Experts"))
    assert (found["router.weight"], found["experts.2.up.weight"]) == ("matrix", "proj_in")


@pytest.mark.parametrize(
    "ffn, cause",
    [
        (spec("FromAConfig"), "a layer is given n_embd"),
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
    assert (kinds(model)["1.weight"], kinds(model)["0.down.weight"]) == ("gain", "proj_out")


@pytest.mark.parametrize("ffn", [spec("swiglu", rezero=True), spec("Scaled", start=0)])
def test_a_gain_of_zero_and_a_hosts_proj_out_of_zeros_do_not_kill_a_layer(ffn):
    model = build_model(Config(model_args=dict(ffn=ffn, out_std=0)), 11)
    model(torch.tensor([[1, 2]])).square().sum().backward()
    block = model.blocks[0]
    assert (block.ffn[1].weight if block.gain is None else block.gain).grad.any()


@pytest.mark.slow
def test_no_spelling_of_swiglu_loses_by_its_initialisation(tiny, launched, capsys):
    arms = {name: dict(ffn=spec(name, hidden=48)) for name in ("swiglu", "Apart", "Functional")}
    arms["pinned"] = arms["Functional"] | dict(ffn_init="own")
    Path("twins.py").write_text(f"seeds = [0, 1]\narms = {arms}")
    run(study, "twins.py", *tiny, "--optimizer=muon", "--out_std=0")
    trials = [(c["seed"], c["ffn_init"]) for c in launched if "ffn_init=" in c["out_dir"]]
    assert trials == [("2", "own"), ("2", "model")]
    table = capsys.readouterr().out
    assert re.search(r"\| Functional .* [+-]0\.0000 ± 0\.0000 ", table)
    assert "Functional is judged with the model's initialisation" in table
    assert "pinned is judged with its own" in table and "Apart is judged" not in table


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_layer_that_muon_cannot_train_gets_a_difference_and_no_verdict(
    tiny, launched, capsys, optimizer
):
    arms = dict(swiglu=dict(ffn="swiglu"), tucker=dict(ffn=spec("Tucker")))
    Path("tucker.py").write_text(f"seeds = [1, 2]\narms = {arms}")
    run(study, "tucker.py", *tiny, f"--optimizer={optimizer}")
    table = capsys.readouterr().out
    assert re.search(r"\| tucker .* [+-]0\.\d{4} ± ", table)
    assert "In tucker, the role of ffn.core could not be read" in table
    assert ("no verdict" in table) == ("--optimizer=adamw" in table) == (optimizer == "muon")


def test_a_classs_name_decides_nothing():
    source = Path(FILE).read_text(encoding="utf-8")
    Path("renamed.py").write_text(source.replace("PolyNorm", "Poly"), encoding="utf-8")
    other = build_model(Config(model_args=dict(n_layer=1, ffn="renamed.py:PolyFFN")), 11)
    assert kinds(other) == kinds(built("PolyNormFFN"))
    assert kinds(other)["1.weight"] == "gain"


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
        " ffn.key.weight proj_in Muon decay 0.1 initialisation: the model's",
        " ffn.mix_k gain AdamW decay 0 initialisation: its own",
        " ffn.mix_r gain AdamW decay 0 initialisation: its own",
        " ffn.receptance.weight matrix Muon decay 0.1 initialisation: the model's",
        " ffn.value.weight proj_out Muon decay 0.1 initialisation: the model's",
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


@pytest.mark.parametrize(
    "ffn", [spec("Shared", hidden=48), spec("SharedInARow"), spec("WeightNormed")]
)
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


def test_a_checkpoint_without_roles_opens_and_resumes_with_those_that_it_had(
    tiny, monkeypatch, capsys
):
    flags = [*tiny, f"--ffn={spec('Residual', hidden=48)}", "--optimizer=muon"]
    with monkeypatch.context() as patch:
        patch.setattr("nanopoly.build.find_roles", lambda model, _: roles.declared_roles(model))
        run(train, *flags, "--max_iters=9", "--out_dir=whole")
        run(train, *flags)
    saved = torch.load("out/run/ckpt.pt")
    torch.save({key: saved[key] for key in saved.keys() - {"roles", "code"}}, "out/run/ckpt.pt")
    load_model(load_checkpoint("out/run/ckpt.pt"), ffn_file=[FILE])
    assert "changed" not in capsys.readouterr().err
    run(train, *flags, "--max_iters=9", "--init_from=resume")
    assert same_weights("whole", "out/run")
