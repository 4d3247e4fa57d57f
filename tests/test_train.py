import gc
import json
import math
import os
import pickle
import re
import shutil
import signal
import sys
import weakref
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from commands import (
    ROOT,
    load_dataset,
    metrics_in,
    posix_only,
    python,
    refusal,
    run,
    same_weights,
    start,
    weights_in,
)
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from nanopoly.train import beta1_at, learning_rate_at
from torch.optim.optimizer import register_optimizer_step_pre_hook

import minimal
import model_triplu
from nanopoly import hardware, prepare, probe, sample, train
from nanopoly.build import build_model
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.configurator import Config, load_config
from nanopoly.few_bits import FewBit, quantize
from nanopoly.optimizers import Muon
from nanopoly.roles import parameters as weights
from nanopoly.scoring import score, token_losses


def test_a_run_learns_and_leaves_its_files(trained):
    lines = metrics_in(trained)
    assert [line["step"] for line in lines] == [50, 100, 150]
    assert lines[-1]["val_loss"] < 0.7 < lines[0]["train_loss"]
    assert 0 < lines[0]["seconds"] < lines[1]["seconds"]
    best = min(lines, key=lambda line: line["val_loss"])
    assert load_checkpoint(trained)["step"] == best["step"]


def test_heldout_is_scored_at_the_best_checkpoint(tiny, text_file, tmp_path):
    # Validation is unlike the training text, so it gets worse and the best step is not the last.
    (tmp_path / "val.txt").write_text("tttteeee....hhhh" * 9)
    (tmp_path / "h.txt").write_text("the owl sees the dog.\n" * 50)
    inputs = ("--input", text_file, "--val", tmp_path / "val.txt", "--heldout", tmp_path / "h.txt")
    run(prepare, *inputs, "--out_dir", tmp_path / "data")
    flags = (f"--dataset={tmp_path / 'data'}", "--max_iters=40", "--eval_tokens=999", "--plot")
    run(train, *tiny, *flags, f"--out_dir={tmp_path}")
    best = json.loads((tmp_path / "result.json").read_text())["best"]
    model, tokenizer = load_model(load_checkpoint(tmp_path))
    heldout = load_dataset(tmp_path / "data").splits["heldout"][:1000]
    assert best["step"] < 40
    assert best["heldout_loss"] == score(model, heldout, 16, tokenizer)["loss"]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("length", [2, 16, 17, 18, 50])
def test_every_token_is_scored_once(trained, length):
    model, tokenizer = load_model(load_checkpoint(trained))
    ids = tokenizer.encode("the café sees the owl.\n" * 3)[:length]
    expected = [
        -model(torch.tensor(ids[None, (t - 1) // 16 * 16 : t]))[0, -1].log_softmax(0)[ids[t]].item()
        for t in range(1, length)
    ]
    assert token_losses(model, ids, 16) == pytest.approx(expected, abs=1e-5)
    bits, text = sum(expected) / math.log(2), tokenizer.decode(ids[1:])
    assert score(model, ids, 16, tokenizer) == pytest.approx(
        dict(loss=np.mean(expected), bpc=bits / len(text), bpb=bits / len(text.encode())), abs=1e-5
    )


def test_a_users_own_starting_values_are_kept(monkeypatch):
    class Mine(torch.nn.Module):
        def __init__(self, n_embd):
            super().__init__()
            self.proj_in, self.proj_out = (torch.nn.Linear(n_embd, n_embd) for _ in range(2))
            torch.nn.init.eye_(self.proj_out.weight)

        def forward(self, x):
            return self.proj_out(self.proj_in(x))

    monkeypatch.setitem(model_triplu.FFNS, "mine", Mine)
    a, b = (
        build_model(Config(model_args=dict(ffn=[first, "mine"])), 11).blocks[1].ffn
        for first in ("mlp", None)
    )
    assert torch.equal(a.proj_out.weight, torch.eye(96))
    assert torch.equal(a.proj_in.weight, b.proj_in.weight)


def test_batches_depend_on_the_seed_and_step_and_reach_the_last_token():
    tokens, config = np.arange(20, dtype=np.uint16), Config(block_size=16, batch_size=64)
    x, y = train.get_batch(tokens, 3, config)
    assert torch.equal(y, x + 1) and (x.min(), y.max()) == (0, 19)
    assert torch.equal(x, train.get_batch(tokens, 3, config)[0])
    assert not torch.equal(x, train.get_batch(tokens, 4, config)[0])


@pytest.mark.parametrize("seed", range(4))
def test_even_batches_read_every_token_about_equally_often(seed):
    tokens = np.arange(5000)

    def reads(**settings):
        config = Config(seed=seed, block_size=50, **settings)
        batches = [train.get_batch(tokens, step, config) for step in range(50)]
        assert all(torch.equal(y, x + 1) for x, y in batches)
        return torch.cat([x for x, _ in batches])

    even, random = reads(batch_size=8, even_batches=True), reads(batch_size=8)
    counts = [x.flatten().bincount(minlength=5000)[50:-50] for x in (even, random)]  # 4 passes
    assert 3 <= counts[0].min() <= counts[0].max() <= 6 and counts[1].min() == 0
    assert torch.equal(even, reads(batch_size=2, gradient_accumulation_steps=4, even_batches=True))
    other = Config(seed=seed + 1, block_size=50, batch_size=8, even_batches=True)
    assert not torch.equal(even[:8], train.get_batch(tokens, 0, other)[0])


@pytest.fixture
def training_calls(monkeypatch):
    """The input and the dropout mask of each training step's forward pass."""
    calls, real = [], train.aux_loss

    def with_few_bits(model, config):
        model.register_forward_pre_hook(lambda _, args: setattr(model, "ids", args[0]))
        model.dropout.register_forward_hook(lambda _, x, y: setattr(model, "kept", y != 0))
        return model

    monkeypatch.setattr(train, "with_few_bits", with_few_bits)
    monkeypatch.setattr(train, "aux_loss", lambda m: calls.append((m.ids, m.kept)) or real(m))
    return calls


def test_every_step_and_every_seed_has_a_dropout_mask_of_its_own(tiny, tmp_path, training_calls):
    for seed in (1, 2):
        run(train, *tiny, "--dropout=0.5", f"--seed={seed}", f"--out_dir={tmp_path}")
    assert len({mask.numpy().tobytes() for _, mask in training_calls}) == 12


def test_short_windows_are_the_long_ones_cut_into_four(tiny, tmp_path, training_calls):
    for share in (0, 0.6):
        run(train, *tiny, f"--short_windows={share}", f"--out_dir={tmp_path}")
    inputs = [ids for ids, _ in training_calls]
    assert [ids.shape for ids in inputs[6:]] == [(32, 4)] * 4 + [(8, 16)] * 2
    assert all(torch.equal(a.flatten(), b.flatten()) for a, b in zip(inputs[:6], inputs[6:]))
    assert "block_size" in refusal(train, *tiny, "--short_windows=1", "--block_size=6")


# ---- Schedules and optimizers ----

SCHEDULES = ["constant", "cosine", "linear", "one_cycle"]


@given(st.sampled_from(SCHEDULES), st.integers(1, 30), st.none() | st.integers(0, 40))
def test_the_rate_is_always_positive_and_at_most_the_peak(schedule, max_iters, warmup):
    config = Config(schedule=schedule, max_iters=max_iters, warmup_iters=warmup, learning_rate=1)
    assert all(0 < learning_rate_at(step, config) <= 1 for step in range(max_iters))


def test_one_cycle_is_pytorchs():
    config = Config(schedule="one_cycle", max_iters=55, learning_rate=3e-3)
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=55, pct_start=0.1)
    for step in range(55):
        group = optimizer.param_groups[0]
        assert learning_rate_at(step, config) == pytest.approx(group["lr"])
        assert beta1_at(step, config) == pytest.approx(group["betas"][0])
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize("schedule, early", [("cosine", 0.6 + 0.4 * 0.5**0.5), ("linear", 0.8)])
def test_the_rate_warms_up_then_falls_to_its_floor(schedule, early, capsys):
    settings = dict(schedule=schedule, max_iters=109, warmup_iters=9, learning_rate=1, min_lr=0.2)
    config = load_config(overrides=settings)
    rates = [learning_rate_at(step, config) for step in (0, 9, 34, 59, 109)]
    assert rates == pytest.approx([0.1, 1, early, 0.6, 0.2]) and not capsys.readouterr().err


@pytest.mark.parametrize("shape", [(12, 5), (5, 12)])
def test_muon_is_pytorchs_up_to_bfloat16(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    mine = Muon({ours: 1}, 0.5)
    mine.param_groups[0].update(lr=0.1)
    reference = torch.optim.Muon([theirs], 0.1, 0.5, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        mine.step()
        reference.step()
    torch.testing.assert_close(ours, theirs, atol=3e-3, rtol=0)  # each step moves about 2e-2


def test_batched_muon_is_the_plain_one():
    torch.manual_seed(0)
    shapes, parts = [(12, 5), (5, 12), (12, 5), (5, 5), (12, 5), (12, 5)], [1, 1, 1, 1, 3, 3]
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    plain = [(p.detach().clone(), torch.zeros_like(p)) for p in ours]
    muon = Muon(dict(zip(ours, parts)), minimal.WEIGHT_DECAY)
    muon.param_groups[0].update(lr=0.1, betas=(minimal.MOMENTUM, None))
    for step in range(3):
        for number, p in enumerate(ours):
            p.grad = None if (step, number) == (1, 2) else 10**number * torch.randn_like(p)
            if p.grad is None:
                continue
            pieces = (tensor.chunk(parts[number]) for tensor in (*plain[number], p.grad))
            for weight, average, gradient in zip(*pieces):
                weight.grad = gradient
                minimal.muon_step(weight, average, 0.1)
        muon.step()
    torch.testing.assert_close(ours, [weight for weight, _ in plain], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "ffn, factors", [("triplu", 3), ("swiglu", 2), ("mlp", 1), ("model_shapes:Triangle", 1)]
)
def test_muon_in_parts_cuts_qkv_and_the_factors_apart(ffn, factors):
    def parts(**settings):
        config = Config(optimizer="muon", model_args=dict(n_layer=1, ffn=ffn), **settings)
        _, muon = train.build_optimizers(build_model(config, 11), config)
        return list(muon.parts.values())  # of qkv, attention's proj_out, proj_in and proj_out

    assert parts(muon_in_parts=True) == [3, 1, factors, 1] and parts() == [1] * 4


@pytest.mark.parametrize(
    "schedule, flags",
    [
        ("constant", ["--eval_interval=99"]),
        ("cosine", ["--warmup_iters=6"]),
        ("linear", ["--warmup_iters=0"]),
        ("one_cycle", ["--max_iters=1"]),
    ],
)
def test_short_runs_make_every_update_and_a_checkpoint(tiny, tmp_path, schedule, flags):
    run(train, *tiny, *flags, f"--schedule={schedule}", f"--out_dir={tmp_path}")
    saved = load_checkpoint(tmp_path / "ckpt.pt")
    updates = saved["optimizers"][0]["state"][0]["step"]
    assert updates == saved["config"]["max_iters"] == metrics_in(tmp_path)[-1]["step"]


def test_weights_are_chosen_by_role():
    ffn = [dict(kind="triangle", layout="open", rezero=True), dict(kind="triangle", layout="wrap")]
    chosen = weights(build_model(Config(model="shapes", model_args=dict(ffn=ffn)), 11))
    assert {"blocks.0.ffn.weight", "blocks.1.ffn.weight"} <= chosen.keys()
    assert not [name for name in chosen if "norm" in name or "gain" in name or "bias" in name]


@pytest.fixture
def one_step(tiny, tmp_path):
    """The gradient that the optimizer saw, and the weights before and after it."""

    def one_step(**settings):
        seen = []

        def note(optimizer, *_):
            seen.extend(p.grad.flatten() for g in optimizer.param_groups for p in g["params"])

        flags = [f"--{key}={value}" for key, value in settings.items()]
        with register_optimizer_step_pre_hook(note):
            run(
                train,
                *tiny,
                "--max_iters=1",
                "--learning_rate=0.1",
                *flags,
                f"--out_dir={tmp_path}",
            )
        before = build_model(Config(**load_checkpoint(tmp_path)["config"]), 20).state_dict()
        return torch.cat(seen), before, weights_in(tmp_path)

    return one_step


def test_clipping_shortens_the_gradient_and_keeps_its_direction(one_step):
    whole, clipped, loose = (one_step(grad_clip=limit)[0] for limit in (0, 0.01, 1e6))
    assert whole.norm() > 0.1 and torch.equal(whole, loose)
    torch.testing.assert_close(100 * clipped, whole / whole.norm())


@pytest.mark.parametrize("decay_all", [False, True])
def test_norms_decay_only_if_all_do(one_step, decay_all):
    _, start, plain = one_step(weight_decay=0)
    _, _, decayed = one_step(weight_decay=2, decay_all=decay_all)
    for name in start:
        share = 0.1 * 2 * (decay_all or "norm" not in name)
        torch.testing.assert_close(plain[name] - decayed[name], share * start[name])


def test_accumulation_equals_a_larger_batch(tiny, tmp_path):
    tiny = [*tiny, "--short_windows=0.5"]
    run(train, *tiny, f"--out_dir={tmp_path / 'a'}")
    parts = ("--batch_size=2", "--gradient_accumulation_steps=4")
    run(train, *tiny, *parts, f"--out_dir={tmp_path / 'b'}")
    torch.testing.assert_close(weights_in(tmp_path / "a"), weights_in(tmp_path / "b"), **ROUNDING)


ROUNDING = dict(atol=2e-4, rtol=0)  # an update moves a weight by about 1e-2


@pytest.mark.slow
def test_two_processes_equal_one(tiny, tmp_path):
    flags = [*tiny, "--batch_size=2", "--gradient_accumulation_steps=3"]
    run(train, *flags, f"--out_dir={tmp_path / 'a'}")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    out = python(*torchrun, "--nproc_per_node=2", "train.py", *flags, f"--out_dir={tmp_path / 'b'}")
    torch.testing.assert_close(weights_in(tmp_path / "a"), weights_in(tmp_path / "b"), **ROUNDING)
    one, two = (metrics_in(tmp_path / name)[-1] | {"seconds": 0} for name in "ab")
    assert one == pytest.approx(two, abs=2e-4) and out.count("best:") == 1


@pytest.mark.slow
@posix_only
def test_processes_share_the_work_and_all_save_at_a_schedulers_sigterm(tiny, tmp_path):
    (tmp_path / "worker.py").write_text(
        """
import os, signal, sys
from nanopoly import scoring, train
def spy(module, name, note):
    real = getattr(module, name)
    setattr(module, name, lambda *args: (note(*args), real(*args))[1])
def say(text):
    with open(f"{sys.argv[1]}/{os.environ['RANK']}.txt", "a") as file:
        print(text, file=file)
spy(scoring, "token_losses", lambda model, tokens, *rest: say(len(tokens) - 1))
twice = lambda: [os.kill(os.getpid(), signal.SIGTERM) for _ in range(2)]
spy(train, "get_batch", lambda tokens, step, config: step == 3 and twice())
train.main(sys.argv[2:])
"""
    )
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    flags = [tmp_path, *tiny, "--eval_tokens=150", f"--out_dir={tmp_path}"]
    env = {"PYTHONPATH": str(ROOT)}
    start(*torchrun, "--nproc_per_node=2", tmp_path / "worker.py", *flags, env=env).communicate()
    assert load_checkpoint(tmp_path / "ckpt.pt")["step"] == 4
    first, second = ((tmp_path / f"{rank}.txt").read_text().split() for rank in (0, 1))
    assert (first, second) == (["80"], ["70"])


# ---- Watching and fine-tuning ----


def test_log_interval_prints_without_a_terminal(tiny, tmp_path, capsys):
    flags = "--log_interval=1", "--warmup_iters=1", "--eval_interval=1"
    run(train, *tiny, *flags, f"--out_dir={tmp_path}")
    line = r"step +\d  loss (\S+)  learning rate (\S+)  gradient norm (\S+)  (\S+) tokens/s"
    rows = re.findall(line, capsys.readouterr().out.replace(",", ""))
    losses, rates, norms, speeds = np.array(rows, float).T
    lines = metrics_in(tmp_path)
    assert losses == pytest.approx([line["train_loss"] for line in lines], abs=1e-4)
    assert rates.tolist() == [0.005] + [0.01] * 5 and len(set(norms)) > 3
    seconds = np.diff([line["seconds"] for line in lines], prepend=0)
    assert speeds == pytest.approx(8 * 16 / seconds, abs=1)


@pytest.mark.slow
def test_wandb_gets_the_same_numbers_offline(tiny, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name, value in dict(MODE="offline", ERROR_REPORTING="false", CACHE_DIR=tmp_path).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    flags = "--wandb_log", "--wandb_project=my-project", "--wandb_run_name=my-run"
    run(train, *tiny, *flags, "--log_interval=2", f"--out_dir={tmp_path}")
    wandb.teardown()
    (stored,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-*/*.wandb"))
    loss = str(metrics_in(tmp_path)[-1]["val_loss"])[:12]
    assert all(word.encode() in stored for word in ("my-project", "my-run", "gradient_norm", loss))


def test_a_resumed_run_goes_on_with_its_curve_in_wandb(tiny, tmp_path, monkeypatch):
    curves = {}

    def init(id, resume, **_):
        id = id if resume else f"run {len(curves)}"
        steps = curves.setdefault(id, [])
        return nullcontext(SimpleNamespace(id=id, log=lambda numbers, step: steps.append(step)))

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    for flags in [[], ["--init_from=resume", "--max_iters=9"], []]:
        run(train, *tiny, *flags, "--wandb_log", f"--out_dir={tmp_path}")
    assert list(curves.values()) == [[3, 6, 9], [3, 6]]


@pytest.mark.parametrize("rotary, asked, got", [(False, 8, 8), (False, 32, 16), (True, 32, 32)])
def test_fine_tuning_takes_any_block_size_that_the_positions_allow(
    tiny, tmp_path, rotary, asked, got
):
    run(train, *tiny, f"--rotary={rotary}", f"--out_dir={tmp_path / 'old'}")
    flags = f"--init_from={tmp_path / 'old'}", f"--block_size={asked}", "--learning_rate=1e-12"
    run(train, *tiny, *flags, f"--out_dir={tmp_path}")
    old, new = (load_model(load_checkpoint(path))[0] for path in (tmp_path / "old", tmp_path))
    assert new.config.block_size == got
    torch.testing.assert_close(new(torch.arange(8)[None]), old(torch.arange(8)[None]))


def test_fine_tuning_divides_a_grown_file_as_its_run_did(tiny, tmp_path):
    poems = [f"poem {n}\nof two lines" for n in range(900)]
    flags = [*tiny, f"--dataset={tmp_path / 'poems.txt'}", "--eval_tokens=32"]

    def documents(count, split, *own):
        (tmp_path / "poems.txt").write_text("\n\n".join(poems[:count][::-1]))
        run(train, *flags, *own, f"--out_dir={tmp_path / split}")
        data = load_dataset(load_checkpoint(tmp_path / split)["data"]["folder"])
        return set(re.findall(r"poem \d+\n", data.tokenizer.decode(data.splits[split])))

    trained = documents(800, "train", r"--separator=\r\n\r\n")
    validating = documents(900, "val", f"--init_from={tmp_path / 'train'}")
    assert len(validating) > 50 and not trained & validating


def test_wandb_is_optional(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in refusal(train, *tiny, "--wandb_log", f"--out_dir={tmp_path}")


@pytest.mark.slow
def test_fine_tuning_takes_the_shape_grows_the_tokens_and_resumes(
    tiny, trained, text_file, tmp_path
):
    before = {path: path.read_bytes() for path in trained.rglob("*.*")}
    (tmp_path / "new.txt").write_bytes(text_file.read_bytes().replace(b".", b"!?"))
    flags = [*tiny, f"--dataset={tmp_path / 'new.txt'}", "--n_embd=8", "--block_size=32"]
    tuning = [*flags, f"--init_from={trained}"]
    run(train, *tuning, "--learning_rate=1e-12", f"--out_dir={tmp_path / 'still'}")
    (old, old_tokens), (new, tokens) = (
        load_model(load_checkpoint(folder)) for folder in (trained, tmp_path / "still")
    )
    assert tokens.tokens == [*old_tokens.tokens, b"!", b"?"] and new.config.block_size == 16
    ids = torch.tensor(tokens.encode("the cat"))[None]
    torch.testing.assert_close(new(ids)[..., :-2], old(ids))

    run(train, *tuning, "--max_iters=9", f"--out_dir={tmp_path / 'whole'}")
    run(train, *tuning, f"--out_dir={tmp_path}")
    run(train, *flags, "--max_iters=9", "--init_from=resume", f"--out_dir={tmp_path}")
    assert same_weights(tmp_path, tmp_path / "whole")
    assert load_checkpoint(tmp_path / "ckpt.pt")["optimizers"][0]["state"][0]["step"] == 9
    for source in (trained, trained / "best.pt"):
        message = refusal(train, *flags, f"--init_from={source}", f"--out_dir={trained}")
        assert "another --out_dir" in message
    assert before == {path: path.read_bytes() for path in trained.rglob("*.*")}


# ---- Few bits ----


def test_few_bit_formulas():
    w = torch.tensor([-3.0, -0.2, 0.0, 0.8, 1.0])  # mean |w| is 1
    assert quantize(w, 1).tolist() == [-1, -1, 1, 1, 1]
    assert quantize(w, 1.58).tolist() == [-1, 0, 0, 1, 1]
    assert quantize(w, 3).tolist() == pytest.approx([-2.4, 0, 0, 0.8, 0.8])
    assert quantize(torch.zeros(3), 1.58).tolist() == [0, 0, 0]


@pytest.mark.parametrize("bits, values", [(1, 2), (1.58, 3), (3, 7)])
def test_few_bit_runs_load_rounded_and_learn_straight_through(tiny, tmp_path, bits, values):
    run(train, *tiny, f"--weight_bits={bits}", "--tie_weights", f"--out_dir={tmp_path}")
    saved = load_checkpoint(tmp_path / "ckpt.pt")
    rounded, tokenizer = load_model(saved)
    assert max(len(w.unique()) for w in weights(rounded).values()) == values
    val = load_dataset(saved["data"]["folder"]).splits["val"]
    assert score(rounded, val, 16, tokenizer)["loss"] == metrics_in(tmp_path)[-1]["val_loss"]

    precise, _ = load_model(saved | {"config": saved["config"] | {"weight_bits": 0}})
    idx = torch.randint(9, (2, 16))
    FewBit(precise, bits)(idx).square().sum().backward()
    rounded(idx).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (precise, rounded)))


def test_more_bits_round_more_finely():
    w = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    errors = [(quantize(w, bits) - w).square().mean() for bits in (1, 1.58, 2, 3, 4, 8, 16)]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 1e-8


@pytest.mark.slow
def test_few_bit_weights_compile_as_one_graph():
    sizes = dict(n_layer=1, n_embd=8, tie_weights=True)
    network, idx = FewBit(build_model(Config(model_args=sizes), 11), 1), torch.tensor([[1, 2, 3]])
    assert torch.equal(torch.compile(network, fullgraph=True, backend="eager")(idx), network(idx))


# ---- Stopping and resuming ----

NOISY = {
    "triplu": ["--dropout=0.2", "--optimizer=muon", "--schedule=cosine", "--weight_bits=1.58"]
    + ["--short_windows=0.7"],
    "shapes": ["--model=shapes", "--ffn={'kind': 'hexconv', 'radius': 2, 'ring_dropout': 0.5}"],
    "pyramid": ["--model=pyramid", "--ffn={'kind': 'queens', 'side': 5}", "--dropout=0.1"],
}


def during_step(monkeypatch, number, action):
    real = train.get_batch

    def get_batch(tokens, step, config):
        if step == number:
            action()
        return real(tokens, step, config)

    monkeypatch.setattr(train, "get_batch", get_batch)


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize(
    "model, number", [*zip(NOISY, [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", 0)])]
)
def test_resuming_after_a_signal_is_exact(tiny, tmp_path, monkeypatch, model, number):
    flags = [*tiny, *NOISY[model], "--max_iters=8"]
    run(train, *flags, f"--out_dir={tmp_path / 'whole'}")
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        during_step(patch, 3, lambda: os.kill(os.getpid(), number))
        run(train, *flags, f"--out_dir={tmp_path}")
    assert stop.value.code == 128 + number and load_checkpoint(tmp_path / "ckpt.pt")["step"] == 4
    run(train, *flags, f"--out_dir={tmp_path}", "--init_from=resume")
    assert same_weights(tmp_path, tmp_path / "whole")
    timeless = [[m | {"seconds": 0} for m in metrics_in(d)] for d in (tmp_path, tmp_path / "whole")]
    assert timeless[0] == timeless[1]


@pytest.mark.slow
@posix_only
def test_resuming_after_sigkill_while_saving_is_exact(tiny, tmp_path):
    flags = [*tiny, *NOISY["triplu"], "--max_iters=9"]
    killed_midway = """
import os, train, sys
def die_in_the_second_checkpoint(descriptor):
    folder = sys.argv[-1].partition("=")[2]
    if {"ckpt.pt", "ckpt.pt.partial"} <= set(os.listdir(folder)):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), 9)
os.fsync = die_in_the_second_checkpoint
train.main(sys.argv[1:])
"""
    victim = start("-c", killed_midway, *flags, f"--out_dir={tmp_path}")
    run(train, *flags, f"--out_dir={tmp_path / 'whole'}")
    victim.communicate()
    assert (tmp_path / "ckpt.pt.partial").stat().st_size == 100
    assert victim.returncode == -9 and load_checkpoint(tmp_path / "ckpt.pt")["step"] == 3
    run(train, *flags, f"--out_dir={tmp_path}", "--init_from=resume")
    assert same_weights(tmp_path, tmp_path / "whole")
    assert [line["step"] for line in metrics_in(tmp_path)] == [3, 6, 9]


@pytest.mark.slow
@pytest.mark.parametrize("model", NOISY)
def test_evaluating_does_not_move_training(tiny, tmp_path, model):
    for interval in (1, 4):
        flags = (f"--eval_interval={interval}", f"--out_dir={tmp_path / str(interval)}")
        run(train, *tiny, *NOISY[model], *flags)
    assert same_weights(tmp_path / "1", tmp_path / "4")


def test_fine_tuning_that_only_harms_keeps_the_starting_weights_as_the_best(
    tiny, trained, tmp_path
):
    run(train, *tiny, f"--init_from={trained}", "--learning_rate=1", f"--out_dir={tmp_path}")
    best, before = (
        json.loads((f / "result.json").read_text())["best"] for f in (tmp_path, trained)
    )
    assert (best["step"], best["val_loss"]) == (0, before["val_loss"])
    torch.testing.assert_close(weights_in(tmp_path, "best.pt"), weights_in(trained, "best.pt"))


def test_a_setting_that_was_taken_out_again_is_named_and_ignored(tiny, trained, tmp_path, capsys):
    saved = load_checkpoint(trained)
    saved["config"] |= dict(z_loss=0.1, model_args=saved["config"]["model_args"] | dict(norm="rms"))
    torch.save(saved, path := tmp_path / "old.pt")
    run(sample, f"--out_dir={path}", "--max_new_tokens=3")
    run(probe, "ablate", f"--out_dir={path}", "--eval_tokens=32")
    run(train, *tiny, f"--init_from={path}", f"--out_dir={tmp_path / 'tuned'}")
    err = capsys.readouterr().err
    assert "z_loss=0.1" in err and "norm='rms'" in err


def test_on_windows_a_save_waits_for_a_program_that_has_the_file_open(tiny, tmp_path, monkeypatch):
    real, refusals = Path.replace, [PermissionError()] * 2

    def replace(path, target):
        if refusals and Path(target).name == "ckpt.pt":
            raise refusals.pop()
        return real(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr("nanopoly.files.sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr("nanopoly.files.time", SimpleNamespace(sleep=lambda seconds: None))
    run(train, *tiny, f"--out_dir={tmp_path}")
    assert not refusals and load_checkpoint(tmp_path / "ckpt.pt")["step"] == 6


def test_a_finished_run_can_be_extended(tiny, tmp_path):
    run(train, *tiny, f"--out_dir={tmp_path / 'whole'}", "--max_iters=9")
    run(train, *tiny, f"--out_dir={tmp_path}")
    run(train, *tiny, f"--out_dir={tmp_path}", "--max_iters=9", "--init_from=resume")
    assert same_weights(tmp_path, tmp_path / "whole")


def test_only_scores_of_the_same_text_are_compared(tiny, tmp_path):
    run(train, *tiny, f"--out_dir={tmp_path}", "--eval_tokens=1")
    saved = load_checkpoint(tmp_path / "ckpt.pt")
    saved["progress"]["best"]["val_loss"] = 0.001  # as a lucky token might score
    torch.save(saved, tmp_path / "ckpt.pt")
    run(train, *tiny, f"--out_dir={tmp_path}", "--init_from=resume", "--max_iters=12")
    best = json.loads((tmp_path / "result.json").read_text())["best"]
    assert best == metrics_in(tmp_path)[-1] and load_checkpoint(tmp_path)["step"] == 12


def test_an_evaluation_that_fails_loses_no_training(tiny, tmp_path, monkeypatch):
    run(train, *tiny, f"--out_dir={tmp_path / 'whole'}")
    with monkeypatch.context() as patch:
        patch.setattr("nanopoly.run.score", lambda *args: torch.empty(2**60, dtype=torch.uint8))
        assert "out of memory" in refusal(train, *tiny, f"--out_dir={tmp_path}")
    assert load_checkpoint(tmp_path)["step"] == 3
    run(train, *tiny, f"--out_dir={tmp_path}", "--init_from=resume")
    assert same_weights(tmp_path, tmp_path / "whole") and len(metrics_in(tmp_path)) == 2


@posix_only
def test_a_second_ctrl_c_stops_at_once(tiny, tmp_path, monkeypatch):
    during_step(monkeypatch, 4, lambda: [os.kill(os.getpid(), signal.SIGINT) for _ in range(2)])
    with pytest.raises(SystemExit):
        run(train, *tiny, f"--out_dir={tmp_path}")
    assert load_checkpoint(tmp_path / "ckpt.pt")["step"] == 4  # and not 5: that step was not begun


def test_a_new_run_sets_the_old_one_aside(tiny, tmp_path, capsys):
    run(train, *tiny, f"--out_dir={tmp_path}")
    old = (tmp_path / "ckpt.pt").read_bytes()
    refusal(train, *tiny, f"--out_dir={tmp_path}", "--ffn=typo")
    assert (tmp_path / "ckpt.pt").read_bytes() == old
    for _ in range(2):
        run(train, *tiny, f"--out_dir={tmp_path}", "--seed=2")
    assert (tmp_path / "previous-1/ckpt.pt").read_bytes() == old
    assert "previous-2" in capsys.readouterr().out and len(metrics_in(tmp_path)) == 2


def test_two_runs_cannot_share_a_folder(tiny, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "another run" in refusal(train, *tiny, f"--out_dir={tmp_path}")


def test_resume_refuses_what_changed(tiny, text_file, tmp_path):
    run(train, *tiny, f"--out_dir={tmp_path}")
    old = (tmp_path / "ckpt.pt").read_bytes()
    (tmp_path / "other.txt").write_bytes(text_file.read_bytes().replace(b"cat", b"act", 1))
    for flag, cause in [
        (f"--dataset={tmp_path / 'other.txt'}", "the dataset has changed"),
        ("--n_embd=32", "n_embd was 16 and is now 32"),
        ("--ffn={'kind': 'triplu', 'alpha': 1}", "ffn was 'triplu'"),
        ("--model=shapes", "model was 'triplu'"),
        ("--weight_bits=1", "weight_bits was"),
        ("--max_iters=2", "at step 6"),
        (f"--out_dir={tmp_path / 'empty'}", "no checkpoint"),
    ]:
        assert cause in refusal(train, *tiny, f"--out_dir={tmp_path}", "--init_from=resume", flag)
    assert (tmp_path / "ckpt.pt").read_bytes() == old
    shutil.copy(tmp_path / "best.pt", tmp_path / "ckpt.pt")
    assert "weights only" in refusal(train, *tiny, f"--out_dir={tmp_path}", "--init_from=resume")


def test_even_batches_resume_only_with_as_many_windows_in_a_step(tiny, tmp_path):
    flags = [*tiny, "--even_batches", f"--out_dir={tmp_path}"]
    run(train, *flags, "--max_iters=3")
    flags += ["--init_from=resume", "--batch_size=4"]
    assert "gradient_accumulation_steps" in refusal(train, *flags)
    run(train, *flags, "--gradient_accumulation_steps=2")


def test_a_batch_past_all_memory_is_refused(tiny, tmp_path):
    huge = "--batch_size=1e6", "--gradient_accumulation_steps=1e6"
    assert "--batch_size" in refusal(train, *tiny, f"--out_dir={tmp_path}", *huge)


@pytest.mark.parametrize(
    "damage", ["truncated", "overwritten", "empty", "code", "pickled code", "foreign"]
)
def test_bad_checkpoints_are_refused(tiny, trained, tmp_path, damage):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, good = tmp_path / "ckpt.pt", (trained / "ckpt.pt").read_bytes()
    if damage in ("code", "foreign"):
        torch.save({"format": 1, "model": Code()} if damage == "code" else {"model": {}}, path)
    else:
        at = good.index(weights_in(trained)["head.weight"].numpy().tobytes())
        contents = {"truncated": good[:5000], "empty": b""}
        contents["overwritten"] = good[:at] + bytes(8) + good[at + 8 :]
        path.write_bytes(contents.get(damage, pickle.dumps(Code(), protocol=2)))
    assert "ckpt.pt" in refusal(sample, f"--out_dir={tmp_path}")
    assert "ckpt.pt" in refusal(train, *tiny, f"--out_dir={tmp_path}", "--init_from=resume")
    assert not (tmp_path / "ran").exists()


def test_divergence_stops_and_keeps_the_last_good_checkpoint(tiny, tmp_path):
    run(train, *tiny, f"--out_dir={tmp_path}")
    good = (tmp_path / "ckpt.pt").read_bytes()
    hot = ("--init_from=resume", "--max_iters=50", "--learning_rate=1e30")
    assert "nan at step 8" in refusal(train, *tiny, f"--out_dir={tmp_path}", *hot)
    assert (tmp_path / "ckpt.pt").read_bytes() == good
    assert json.loads((tmp_path / "result.json").read_text())["status"] == "diverged"


def test_a_split_shorter_than_a_block_gives_both_sizes(tiny, tmp_path):
    (tmp_path / "short.txt").write_text("abcdefghij" * 10)
    message = refusal(train, *tiny, f"--dataset={tmp_path / 'short.txt'}", f"--out_dir={tmp_path}")
    assert "val split has 10 tokens" in message and "needs 17" in message


# ---- Hardware ----


def test_without_a_gpu_or_a_compiler(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.delenv("NANOPOLY_DEVICE")
    run(train, *tiny, "--device=auto", "--compile=true", f"--out_dir={tmp_path}")
    assert "on cpu, float32, not compiled (no C++ compiler was found)" in capsys.readouterr().out
    assert "choose from cpu" in refusal(train, *tiny, "--device=cuda", f"--out_dir={tmp_path}")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_only_long_cpu_runs_compile_by_default():
    def compiles(path, n_parameters):
        return not hardware.why_not_compile(load_config(path), torch.device("cpu"), n_parameters)

    assert compiles("shapes.py", 120_000) and compiles("pyramid_map.py", 1_700_000)
    assert not compiles("quickstart.py", 250_000) and not compiles("shakespeare_best.py", 350_000)


@pytest.mark.parametrize("steps", [10, 10**6])
def test_a_cpu_trains_in_float32_however_long_the_run(steps, monkeypatch):
    for name in ("avx512_bf16", "amx_tile"):
        monkeypatch.setattr(torch.cpu, f"_is_{name}_supported", lambda: True, raising=False)
    config = load_config(overrides=dict(max_iters=steps, device="cpu"))
    assert hardware.choose_machine(config, build_model(config, 20)).dtype == torch.float32


def test_resuming_keeps_the_precision_unless_another_is_asked_for(tiny, tmp_path):
    def precision(*flags):
        run(train, *tiny, *flags, f"--out_dir={tmp_path}")
        return json.loads((tmp_path / "result.json").read_text())["dtype"]

    assert precision("--dtype=bfloat16") == "bfloat16"
    assert precision("--init_from=resume", "--max_iters=7") == "bfloat16"
    assert precision("--init_from=resume", "--max_iters=8") == "bfloat16"
    assert precision("--init_from=resume", "--max_iters=9", "--dtype=float32") == "float32"


def test_apple_and_windows_run_uncompiled(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert hardware.choose_device().type == "cpu"  # as conftest.py's NANOPOLY_DEVICE asks
    monkeypatch.delenv("NANOPOLY_DEVICE")
    device = hardware.choose_device()
    assert device.type == "mps" and "MPS" in hardware.why_not_compile(Config(), device, 10**9)
    assert hardware.choose_dtype("auto", device) == torch.float32
    monkeypatch.setattr(sys, "platform", "win32")
    assert "Windows" in hardware.why_not_compile(Config(), torch.device("cpu"), 10**9)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model", NOISY)
def test_a_gpu_trains_resumes_and_agrees_with_the_cpu(tiny, tmp_path, model):
    flags = [*tiny, *NOISY[model], "--device=cuda", f"--out_dir={tmp_path}"]
    run(train, *flags)
    run(train, *flags, "--init_from=resume", "--max_iters=30")
    saved, lines = load_checkpoint(tmp_path / "ckpt.pt"), metrics_in(tmp_path)
    network, tokenizer = load_model(saved, "cpu")
    on_cpu = score(network, load_dataset(saved["data"]["folder"]).splits["val"], 16, tokenizer)
    assert lines[0]["val_loss"] > lines[-1]["val_loss"] == pytest.approx(on_cpu["loss"], abs=1e-2)


@pytest.mark.slow
def test_blocks_of_one_shape_compile_once(tiny, tmp_path, monkeypatch):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(hardware, "why_not_compile", lambda config, *_: not config.compile)
    monkeypatch.setattr(torch, "compile", lambda f, **how: real(f, backend=backend, **how))
    flags = [*tiny, "--model=shapes", "--n_layer=3", "--ffn=triangle", "--dtype=float32"]
    for how in ("blocks", "false"):
        run(train, *flags, f"--compile={how}", f"--out_dir={tmp_path / how}")
    assert len(graphs) == 1  # and none for evaluation
    torch.testing.assert_close(
        *(weights_in(tmp_path / how) for how in ("blocks", "false")), **ROUNDING
    )


def test_bfloat16_trains_nearly_as_float32_does(tiny, tmp_path):
    for dtype in ("float32", "bfloat16"):
        run(train, *tiny, f"--dtype={dtype}", f"--out_dir={tmp_path / dtype}")
    full, half = (metrics_in(tmp_path / dtype)[-1]["val_loss"] for dtype in ("float32", "bfloat16"))
    assert 0 < abs(full - half) < 0.02


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_train_compiled_then_sample_with_the_dataset_deleted(tiny, tmp_path, capsys):
    flags = [*tiny, f"--data_dir={tmp_path / 'data'}"]
    run(train, *flags, "--compile=false", f"--out_dir={tmp_path / 'eager'}")
    run(train, *flags, "--compile=true", f"--out_dir={tmp_path}")
    assert json.loads((tmp_path / "result.json").read_text())["compiled"]
    losses = [metrics_in(folder)[-1]["val_loss"] for folder in (tmp_path, tmp_path / "eager")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-2)
    shutil.rmtree(tmp_path / "data")
    capsys.readouterr()
    run(sample, f"--out_dir={tmp_path}", "--max_new_tokens=20")
    assert len(capsys.readouterr().out) == 21


# ---- What a run says, and what it leaves behind ----


def test_a_run_that_overfits_says_so(tiny, text_file, tmp_path, capsys):
    run(train, *tiny, "--max_iters=40", f"--out_dir={tmp_path / 'good'}")
    assert "overfitted" not in capsys.readouterr().out
    noise = np.random.default_rng(0).choice(list("abcdefgh"), 300)  # it can only be memorised
    (tmp_path / "noise.txt").write_text("".join(noise))
    flags = f"--dataset={tmp_path / 'noise.txt'}", "--max_iters=120", "--eval_interval=20"
    run(train, *tiny, *flags, f"--out_dir={tmp_path / 'bad'}")
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert first.startswith("The model overfitted") and "--dropout" in second
    assert f"best.pt holds the best step, {load_checkpoint(tmp_path / 'bad')['step']}." in second


@pytest.mark.parametrize("fails", ["best.pt", "ckpt.pt", "metrics.jsonl", "result.json"])
def test_a_full_disk_names_the_file_and_loses_nothing(tiny, tmp_path, monkeypatch, fails):
    run(train, *tiny, f"--out_dir={tmp_path}")
    result, real = (tmp_path / "result.json").read_bytes(), os.fsync

    def fsync(descriptor):
        if (tmp_path / f"{fails}.partial").exists():
            raise OSError(28, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr("nanopoly.errors.is_refusal", lambda error: isinstance(error, OSError))
    message = refusal(train, *tiny, f"--out_dir={tmp_path}", "--init_from=resume", "--max_iters=9")
    assert "No space left" in message and fails in message
    assert [path.read_bytes() for path in tmp_path.rglob("result.json")] == [result]
    assert load_checkpoint(tmp_path / "ckpt.pt")["step"] >= 6 and load_checkpoint(tmp_path)
    assert not list(tmp_path.glob("*.partial"))


def test_the_model_and_its_data_are_freed_when_training_returns(tiny, tmp_path, monkeypatch):
    run(train, *tiny, f"--out_dir={tmp_path}")  # torch's own first imports keep their callers alive
    references, real = [], train.open_run

    def open_run(start, data, model, *rest):
        references.extend(map(weakref.ref, [data.splits["train"], model, model.head.weight]))
        return real(start, data, model, *rest)

    monkeypatch.setattr(train, "open_run", open_run)
    gc.disable()  # a cycle of references would wait for the collector
    try:
        run(train, *tiny, "--optimizer=muon", f"--out_dir={tmp_path}")
        assert [reference() is None for reference in references] == [True] * 3
    finally:
        gc.enable()


@pytest.fixture
def graphs_run(monkeypatch):
    """Compile without building kernels, and count the calls of compiled code."""
    calls, real = [], torch.compile

    def backend(graph, inputs):
        return lambda *args: (calls.append(graph), graph(*args))[1]

    monkeypatch.setattr(hardware, "why_not_compile", lambda *_: None)
    monkeypatch.setattr(torch, "compile", lambda f, **how: real(f, backend=backend, **how))
    return calls


@pytest.mark.slow
def test_the_ninth_model_in_one_process_is_compiled_too(tiny, tmp_path, graphs_run):
    for width in range(2, 20, 2):
        graphs_run.clear()
        run(train, *tiny, f"--n_embd={width}", f"--out_dir={tmp_path}")
        assert len(graphs_run) == 6 and len(set(graphs_run)) == 1


@pytest.mark.slow
def test_a_layer_that_needs_compiling_at_every_step_is_reported(tiny, tmp_path, graphs_run, capsys):
    ffn = dict(kind=f"{ROOT}/tests/guest_layers.py:Scheduled", hidden=8)
    run(train, *tiny, f"--ffn={ffn}", "--max_iters=12", f"--out_dir={tmp_path}")
    result = json.loads((tmp_path / "result.json").read_text())
    assert len(graphs_run) == 8 and "not compiled (the model changes" in capsys.readouterr().out
    assert not result["compiled"] and result["seconds"] < result["compile_seconds"]


@pytest.mark.slow
def test_a_run_exits_cleanly(tiny, tmp_path):
    """With torch 2.16, objects that outlive the collector make Triton report leaks at exit."""
    process = start("train.py", *tiny, f"--out_dir={tmp_path}")
    assert process.communicate()[1] == "" and process.returncode == 0
