"""The file is the model: edits to a copy take effect, and checkpoints load into it alone."""

import copy
import io
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from commands import ROOT, SMALL_PYRAMID, metrics_in, python, refusal, run, same_weights

import model_triplu
from nanopoly import sample, study, train
from nanopoly.build import build_model
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.configurator import load_config
from nanopoly.models import BUILT_IN, model_file

KINDS = [(model, kind) for model in BUILT_IN for kind in model_file(model).FFNS]
END_OF_GPT = "        if config.tie_weights:\n"
END_OF_ATTENTION = "        self.multiplications = 2 * config.block_size * config.n_embd\n"
END_OF_TRIPLU = "        # For study.py's report: how many multiplications"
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


def test_threads_that_build_at_once_get_the_same_weights_and_leave_torch_as_it_was():
    reset_parameters = torch.nn.Linear.reset_parameters
    alone = built("triplu").state_dict()
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(built, ["triplu"] * 3))
    for model in models:
        torch.testing.assert_close(model.state_dict(), alone, rtol=0, atol=0)
    assert torch.nn.Linear.reset_parameters is reset_parameters


@pytest.mark.parametrize(
    "place, line, name",
    [
        (END_OF_GPT, "nn.init.normal_(self.head.weight, std=0.1)", "head"),
        (END_OF_GPT, "self.tokens.weight.data.mul_(5)", "tokens"),
        (END_OF_GPT, "self.head.std = 0.1; self.head.reset_parameters()", "head"),
        (END_OF_GPT, "self.blocks[1].ffn.proj_out.weight.data.normal_(std=0.1)", "1.ffn.proj_out"),
        (END_OF_ATTENTION, "nn.init.normal_(self.qkv.weight, std=0.1)", "attn.qkv"),
        (END_OF_ATTENTION, "nn.init.normal_(self.proj_out.weight, std=0.1)", "attn.proj_out"),
        (END_OF_TRIPLU, "nn.init.normal_(self.proj_out.weight, std=0.1)", "ffn.proj_out"),
        (
            END_OF_TRIPLU,
            "self.proj_in.weight = nn.Parameter(5 * self.proj_in.weight)",
            "ffn.proj_in",
        ),
        (END_OF_TRIPLU, "self.proj_out = _Linear(hidden, n_embd, std=0.1)", "ffn.proj_out"),
    ],
)
def test_what_an_author_initialises_is_kept_and_nothing_else_moves(place, line, name):
    mine(before(place, line))
    stock = built("triplu").state_dict()
    for key, weight in built().state_dict().items():
        if key.endswith(f"{name}.weight"):
            assert weight.std().item() == pytest.approx(0.1, rel=0.05), key
        else:
            assert torch.equal(weight, stock[key]), key


@pytest.mark.parametrize("std", [0.02, 0.0201])
def test_nanogpts_own_way_is_kept_exactly_even_when_it_looks_like_the_default(std):
    draw = f"isinstance(m, nn.Linear | nn.Embedding) and nn.init.normal_(m.weight, std={std})"
    mine(before(END_OF_GPT, f"self.apply(lambda m: {draw})"))
    model, file = built(seed=7), model_file("mine")
    torch.manual_seed(7)
    alone = file.GPT(model.config)
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)
    # Every layer gets this initialisation, so a study has no other one to try.
    assert {role.start for role in model.roles.values()} == {"the model's"}


def test_a_head_that_is_copied_from_the_embedding_stays_its_copy():
    mine(before(END_OF_GPT, "self.head.weight.data.copy_(self.tokens.weight)"))
    assert torch.equal(built().head.weight, built("triplu").tokens.weight)


def test_a_block_outside_the_list_of_blocks_trains(tiny):
    coda = before(END_OF_GPT, "self.coda = _Block(config, ffn_options[-1])")
    mine(coda, ("self.head(self.norm(x))", "self.head(self.norm(self.coda(x)))"))
    run(train, *tiny, "--model=mine", "--optimizer=muon", "--out_std=0")
    assert load_checkpoint("out/run")["model"]["coda.ffn.proj_out.weight"].any()


def test_a_reset_that_scales_what_was_there_is_not_applied_twice():
    method = "    def reset_parameters(self):\n        self.proj_in.weight.data.mul_(5)\n\n"
    forward = "    def forward(self, x: Tensor) -> Tensor:\n        a, b, c ="
    mine(before(END_OF_TRIPLU, "self.reset_parameters()"), (forward, method + forward))
    assert built().blocks[0].ffn.proj_in.weight.std().item() == pytest.approx(0.1, rel=0.05)


def test_the_file_alone_does_not_leave_a_layer_dead_behind_a_gain():
    ffn = dict(kind="triplu", rezero=True)
    model = model_triplu.GPT(model_triplu.GPTConfig(11, out_std=0, ffn=ffn))
    model(torch.tensor([[1, 2]])).square().sum().backward()
    assert model.blocks[0].gain.grad != 0


# ---- Edits outside the FFN ----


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
    assert {role.kind for name, role in model.roles.items() if "norm" in name} == {"gain"}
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
@pytest.mark.parametrize("options", [{}, dict(rescale=2, rezero=True)], ids=str)
@pytest.mark.parametrize("model, kind", KINDS)
def test_a_checkpoint_loads_into_the_file_alone_and_can_be_copied(tiny, model, kind, options):
    flags = [*tiny, *(SMALL_PYRAMID if model == "pyramid" else []), f"--model={model}"]
    run(train, *flags, f"--ffn={dict(options, kind=kind)}", "--max_iters=2", "--eval_tokens=16")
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
