"""The file is the model: edits to a copy take effect, and checkpoints load into it alone."""

import copy
import inspect
import io
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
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

import model_triplu
from nanopoly import sample, study, train
from nanopoly.build import build_model
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.configurator import load_config
from nanopoly.model_files import BUILT_IN, model_file
from nanopoly.reporting import describe_parameters
from nanopoly.scoring import score

KINDS = [(model, kind) for model in BUILT_IN for kind in model_file(model).FFNS]
END_OF_GPT = "        if config.tie_weights:\n"
END_OF_ATTENTION = "        self.multiplications = 2 * config.block_size * config.n_embd\n"
END_OF_CONFIG = "    def __post_init__(self) -> None:\n"
LAYER_NORM = "nn.LayerNorm(config.n_embd, bias=False)"
OWN_NORM = """
class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.g = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.g * x / x.square().mean(-1, keepdim=True).sqrt()
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "model_mine", raising=False)


def mine(*edits, ending=""):
    source = (ROOT / "model_triplu.py").read_text(encoding="utf-8")
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    Path("model_mine.py").write_text(source + ending, encoding="utf-8")


def before(line, new):
    return line, f"        {new}\n{line}"


def built(model="mine", **settings):
    """In the quickstart, which starts every proj_out at zero."""
    return build_model(load_config("quickstart.py", None, dict(model=model, **settings)), 50)


# ---- Initialisation ----


SHAPES = dict(
    triplu=dict(n_embd=16, out_std=0, look_back=1),
    shapes=dict(n_embd=16),
    pyramid=dict(n_layer=2, levels=[[2, 2], [1, 4]]),
)


@pytest.mark.parametrize("ffn_init", ["own", "model"])
@pytest.mark.parametrize("model", BUILT_IN)
def test_the_seed_and_the_file_alone_give_the_weights_that_train(
    tiny, model, ffn_init, monkeypatch
):
    first_weights = {}

    def get_batch(*args):
        first_weights.update(
            copy.deepcopy(inspect.currentframe().f_back.f_locals["model"].state_dict())
        )
        raise KeyboardInterrupt

    monkeypatch.setattr(train, "get_batch", get_batch)
    settings = SHAPES[model] | dict(ffn=dict(kind="mlp", rescale=2), ffn_init=ffn_init)
    dataset, data_dir = (flag.partition("=")[2] for flag in tiny[-2:])
    run_settings = dict(model=model, seed=7, block_size=16, dataset=dataset, data_dir=data_dir)
    with pytest.raises(KeyboardInterrupt):
        train.train(load_config(overrides=settings | run_settings))
    file = model_file(model)
    torch.manual_seed(7)
    alone = file.GPT(file.GPTConfig(20, 16, **settings))
    torch.testing.assert_close(first_weights, alone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("model", BUILT_IN)
def test_another_ffn_leaves_all_other_weights_as_they_were(model):
    def weights(seed, ffn):
        torch.manual_seed(seed)
        file = model_file(model)
        return file.GPT(file.GPTConfig(11, 8, ffn=ffn, **SHAPES[model])).state_dict()

    a = weights(1, "mlp")
    b = weights(1, [None, dict(kind="mlp", hidden=3, rescale=1)])
    shared = [name for name in b if ".ffn." not in name]
    assert len(shared) > 8 and all(torch.equal(a[name], b[name]) for name in shared)
    first, second = (a[f"blocks.{n}.ffn.proj_in.weight"].flatten()[:9] for n in (0, 1))
    reseeded = weights(2, "mlp")["blocks.0.ffn.proj_in.weight"].flatten()[:9]
    assert not torch.allclose(first / first[0], second / second[0])
    assert not torch.equal(first, reseeded)


def test_training_and_loading_leave_the_generators_and_torchs_settings_as_they_were(tiny):
    def state():
        generators = (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
        )
        fills = torch.utils.deterministic.fill_uninitialized_memory
        return generators, fills, torch.get_deterministic_debug_mode()

    torch.manual_seed(123)
    earlier = state()
    run(train, *tiny, "--dropout=0.1")
    load_model(load_checkpoint("out/run"))
    assert state() == earlier


def test_what_an_author_initialises_is_kept_and_nothing_else_moves():
    mine(before(END_OF_GPT, "self.blocks[1].ffn.proj_out.weight.data.normal_(std=0.1)"))
    ours, stock = built().state_dict(), built("triplu").state_dict()
    assert ours.pop("blocks.1.ffn.proj_out.weight").std().item() == pytest.approx(0.1, rel=0.05)
    assert all(torch.equal(ours[key], stock[key]) for key in ours)


def test_a_block_outside_the_list_of_blocks_trains(tiny):
    coda = before(END_OF_GPT, "self.coda = _Block(config, ffn_options[-1])")
    mine(coda, ("self.head(self.norm(x))", "self.head(self.norm(self.coda(x)))"))
    run(train, *tiny, "--model=mine", "--optimizer=muon", "--out_std=0")
    assert load_checkpoint("out/run")["model"]["coda.ffn.proj_out.weight"].any()


# ---- Edits to GPTConfig ----


def test_a_derived_setting_is_applied_once(tiny):
    fields = (
        "    logit_scale: float = 1.0\n"
        "    head_size: int = field(init=False)\n"
        "    squash: Callable = torch.tanh\n"
    )
    derived = (
        "        self.logit_scale *= 64 / self.n_embd\n"
        "        self.head_size = self.n_embd // self.n_head\n"
        "        self.vocab_size += -self.vocab_size % 64\n"
    )
    mine(
        ("import dataclass", "import dataclass, field"),
        (END_OF_CONFIG, fields + END_OF_CONFIG + derived),
        ("self.head(self.norm(x))", "self.config.logit_scale * self.head(self.norm(x))"),
    )
    flags = [*tiny, "--model=mine", "--logit_scale=0.5"]
    run(train, *flags, "--max_iters=3")
    run(train, *flags, "--init_from=resume")
    saved = load_checkpoint("out/run/ckpt.pt")
    model, tokenizer = load_model(saved, ffn_file=["model_mine.py"])
    assert (saved["config"]["model_args"]["logit_scale"], model.config.logit_scale) == (0.5, 2)
    val = load_dataset(saved["data"]["folder"]).splits["val"]
    assert score(model, val, 16, tokenizer, 128)["loss"] == metrics_in("out/run")[-1]["val_loss"]
    # At this temperature, most draws would be of the padding.
    assert len("".join(sample.generate_text(model, tokenizer, "the", 50, temperature=99))) == 50


# ---- Edits outside the FFN ----


@pytest.mark.parametrize("model, kind", KINDS)
def test_a_built_in_model_has_no_parameter_to_point_out(model, kind):
    config = load_config(
        overrides=SHAPES[model] | dict(model=model, ffn=dict(kind=kind, rezero=True))
    )
    network = build_model(config, 11)
    assert not describe_parameters(network, train.build_optimizers(network, config), config)


def test_only_a_new_parameter_is_pointed_out(tiny, capsys):
    mine(before(END_OF_ATTENTION, "self.heat = nn.Parameter(torch.ones(config.n_head, 1, 1))"))
    run(train, *tiny, "--model=mine")
    rows = re.findall(r"(?m)^  (\S+) +(\S+) +AdamW", capsys.readouterr().out)
    assert rows == [("attn.heat", "gain")]


def test_a_bare_gate_in_attention_trains(tiny, capsys):
    gate = "self.gate = nn.Parameter(torch.full((config.n_embd, config.n_embd), 0.01))"
    output = "        return self.proj_out(y)\n"
    mine(before(END_OF_ATTENTION, gate), before(output, "y = y * (x @ self.gate).sigmoid()"))
    assert (built().blocks[0].attn.gate == 0.01).all()
    run(train, *tiny, "--model=mine", "--optimizer=muon")
    assert re.search(r"attn\.gate +unknown +AdamW +decay 0.1", capsys.readouterr().out)
    assert load_checkpoint("out/run")["model"]["blocks.0.attn.gate"].std() > 1e-3


@pytest.mark.parametrize("norm", ["Norm(config.n_embd)", "nn.RMSNorm(config.n_embd)"])
def test_another_norm_trains_and_is_rounded_and_disturbed(tiny, norm):
    mine((LAYER_NORM, norm), ending=OWN_NORM)
    model = built(activation_bits=2, ffn=dict(kind="triplu", rescale=1))
    for part in (model.norm, model.blocks[0].attn_norm, model.blocks[1].ffn_norm):
        assert len(part(torch.randn(96)).unique()) <= 3
    assert {role for name, role in model.roles.items() if "norm" in name} == {"gain"}
    run(train, *tiny, "--model=mine", "--out_dir=plain")
    run(train, *tiny, "--model=mine", "--out_dir=noisy", "--value_noise=0.5")
    assert not same_weights("plain", "noisy")


def test_rounding_is_refused_if_it_would_do_nothing(tiny):
    renamed = [(f"self.{name}norm", f"self.{name}ln") for name in ("attn_", "ffn_", "")]
    mine((LAYER_NORM, "Norm(config.n_embd)"), *renamed, ending=OWN_NORM)
    assert "has no norm" in refusal(train, *tiny, "--model=mine", "--activation_bits=4")


def test_a_renamed_embedding_and_head_train_and_grow(tiny, text_file):
    mine(("self.tokens", "self.wte"), ("self.head", "self.lm_head"))
    run(train, *tiny, "--model=mine")
    Path("new.txt").write_bytes(text_file.read_bytes().replace(b".", b"!"))
    flags = "--init_from=out/run", "--dataset=new.txt", "--learning_rate=1e-12", "--out_dir=tuned"
    run(train, *tiny, "--model=mine", *flags)
    old, new = (load_checkpoint(folder)["model"]["wte.weight"] for folder in ("out/run", "tuned"))
    assert len(new) == len(old) + 1 and torch.allclose(new[:-1], old)


def test_attention_that_reads_ahead_is_named(tiny):
    mine(("is_causal=True", "is_causal=False"))
    assert "blocks.0.attn (_Attention) reads ahead" in refusal(train, *tiny, "--model=mine")


# ---- A copy as a model of one's own ----


def test_an_edited_file_with_a_built_in_name_is_not_passed_over(tiny):
    mine(("(a * b * c)", "(a * b * c).tanh()"))
    Path("model_mine.py").rename("model_triplu.py")
    assert "--model=" in refusal(train, *tiny)
    shutil.copy(ROOT / "model_triplu.py", ".")
    run(train, *tiny)


def test_the_first_ideas_run_loads_and_resumes_after_the_file_is_edited_for_a_second(tiny):
    mine()
    run(train, *tiny, "--model=mine", "--max_iters=9", "--out_dir=whole")
    run(train, *tiny, "--model=mine")
    mine(before(END_OF_ATTENTION, "self.heat = nn.Parameter(torch.ones(()))"))
    resume = [*tiny, "--model=mine", "--max_iters=9", "--init_from=resume"]
    for command in [(sample, "--out_dir=out/run", "--ffn_file=model_mine.py"), (train, *resume)]:
        (flag,) = re.findall(r"--ffn_file=\S+", refusal(*command))
    run(sample, "--out_dir=out/run", flag, "--max_new_tokens=1")
    run(train, *resume, flag)
    assert same_weights("out/run", "whole")
    Path("model_mine.py").unlink()
    run(train, *tiny, "--init_from=out/run", flag, "--out_dir=tuned")
    run(
        sample, "--out_dir=tuned", "--ffn_file=tuned/model_code/model_mine.py", "--max_new_tokens=1"
    )


@pytest.mark.slow
def test_a_copy_trains_resumes_samples_and_enters_a_study(tiny, launched, capsys):
    mine(("(a * b * c)", "(a * b * c).tanh()"))
    flags = ["shakespeare_base.py", *tiny, "--model=mine"]
    run(train, *flags, "--schedule=constant", "--out_dir=parts")
    run(
        train,
        *flags,
        "--schedule=constant",
        "--out_dir=parts",
        "--max_iters=9",
        "--init_from=resume",
    )
    run(train, *flags, "--schedule=constant", "--out_dir=whole", "--max_iters=9")
    assert same_weights("parts", "whole") and "drops" not in capsys.readouterr().err
    assert load_checkpoint("whole")["config"]["model_args"]["ffn"]["rescale"] == 1

    # Outside the checkout, a checkpoint alone must not make us run a file.
    assert "--ffn_file=model_mine.py" in refusal(sample, "--out_dir=whole")
    run(sample, "--out_dir=whole", "--ffn_file=model_mine.py", "--max_new_tokens=9")
    assert len(capsys.readouterr().out) == 10

    Path("q.py").write_text("seeds = [1]\narms = dict(stock={}, mine=dict(model='mine'))")
    run(study, "q.py", *tiny)
    losses = [metrics_in(f"out/q/{arm}-seed1")[-1]["val_loss"] for arm in ("stock", "mine")]
    assert 0 < abs(losses[0] - losses[1]) < 0.05


# ---- A checkpoint in the model file alone ----


def in_the_file_alone(file, path):
    saved = torch.load(path)
    config = saved["config"]
    sizes = len(saved["tokenizer"]["tokens"]), config["block_size"]
    model = file.GPT(file.GPTConfig(*sizes, seed=config["seed"], **config["model_args"])).eval()
    model.load_state_dict(saved["model"])
    return model


@pytest.mark.slow
@pytest.mark.parametrize("model, kind", KINDS)
def test_a_checkpoint_loads_into_the_file_alone_and_can_be_copied(tiny, model, kind):
    flags = [*tiny, *(SMALL_PYRAMID if model == "pyramid" else []), f"--model={model}"]
    run(
        train,
        *flags,
        f"--ffn={dict(kind=kind, rescale=2, rezero=True)}",
        "--max_iters=2",
        "--eval_tokens=16",
    )
    ours, _ = load_model(load_checkpoint("out/run"))
    torch.save(ours, pickled := io.BytesIO())
    pickled.seek(0)
    alone = in_the_file_alone(model_file(model), "out/run/best.pt")
    ids = torch.tensor([[1, 2, 3, 4]])
    for other in (alone, copy.deepcopy(ours), torch.load(pickled, weights_only=False)):
        assert torch.equal(other(ids), ours(ids))


def test_a_released_checkpoint_with_rescale_loads_into_the_file_alone():
    path, ids = ROOT / "tests/format3/rescaled/triplu.pt", torch.tensor([[1, 2, 3]])
    ours, _ = load_model(load_checkpoint(path))
    assert torch.equal(in_the_file_alone(model_triplu, path)(ids), ours(ids))


@pytest.mark.parametrize("model", BUILT_IN)
def test_the_file_alone_measures_its_multiplier(model):
    file = model_file(model)
    torch.manual_seed(0)
    config = file.GPTConfig(11, 8, n_layer=1, n_embd=64, ffn=dict(kind="mlp", rescale=3))
    assert file.GPT(config).blocks[0].ffn.proj_out.alpha.item() == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("flag", ["--weight_bits=1", "--activation_bits=4"])
def test_a_few_bit_checkpoint_fails_loudly_in_the_file_alone(tiny, flag):
    run(train, *tiny, flag)
    with pytest.raises(RuntimeError, match="rounds to few bits; load it with nanopoly"):
        in_the_file_alone(model_triplu, "out/run/best.pt")


@pytest.mark.parametrize("model", BUILT_IN)
def test_generate_follows_the_logits(model):
    torch.manual_seed(0)
    file = model_file(model)
    network = file.GPT(file.GPTConfig(5, 4, n_layer=1, n_embd=8, ffn="mlp")).eval()
    network.head.weight.data.normal_(std=0.5)
    prompt = torch.tensor([[1, 2, 3]])
    greedy = [1, 2, 3, *sample.generate(network, [1, 2, 3], 6, temperature=0)]
    for how in (dict(temperature=0), dict(top_k=1), dict(temperature=1e-40, top_k=99)):
        assert network.generate(prompt, 6, **how).tolist() == [greedy]
    drawn = network.generate(prompt.expand(4000, -1), 1, temperature=2)[:, -1]
    expected = (network(prompt)[0, -1] / 2).softmax(0)
    torch.testing.assert_close(drawn.bincount(minlength=5) / 4000, expected, atol=0.03, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_the_manuals_script_prints_text_with_only_the_model_file(tiny, tokenizer):
    words = torch.randint(10**6, (3000,), generator=torch.Generator().manual_seed(0)).tolist()
    Path("play.txt").write_text("".join(f"ROMEO:\nçà {word}\n" for word in words), encoding="utf-8")
    flags = ["--dataset=play.txt", f"--tokenizer={tokenizer}", "--max_iters=150", "--n_embd=32"]
    run(train, "shakespeare_best.py", *tiny, *flags, "--eval_interval=150", "--out_dir=run")
    page = (ROOT / "docs/your_own_model.md").read_text(encoding="utf-8")
    (script,) = (code for code in re.findall(r"(?s)```python\n(.*?)```", page) if "best.pt" in code)
    Path("alone").mkdir()
    Path("alone/speak.py").write_text(script, encoding="utf-8")
    for file in (ROOT / "model_triplu.py", "run/best.pt"):
        shutil.copy(file, "alone")
    text = python("speak.py", cwd="alone", env=dict(PYTHONUTF8="1"))
    assert text.startswith("ROMEO:") and re.search(r"çà \d", text)


def test_the_readmes_three_lines_are_the_layers_own():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    shown = re.search(r"(?s)```py\n(.*?)```", readme)[1].splitlines()
    source = (ROOT / "model_triplu.py").read_text(encoding="utf-8")
    first_class = source.split("\nclass ")[1]
    forward = first_class.partition("-> Tensor:\n")[2].partition("\n\n")[0].splitlines()
    assert first_class.startswith("TriPLU(")
    assert [x.partition("#")[0].strip() for x in shown] == [
        x.partition("#")[0].strip() for x in forward
    ]
