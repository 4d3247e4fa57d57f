"""A layer from the user's own file gets a verdict that can be trusted."""

import json
import random
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from commands import metrics_in, python, refusal, run, same_weights

import model_triplu
from nanopoly import bench, code_hashes, evaluate, probe, sample, study, train
from nanopoly.build import build_model
from nanopoly.causality import refuse_reading_ahead
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.command_line import parse_flags
from nanopoly.configurator import Config, load_config
from nanopoly.errors import warn
from nanopoly.model_files import model_file
from nanopoly.start import code_of

LAYERS = """
import pathlib, random, torch
from torch import nn
from torch.nn import functional as F

pathlib.Path("was run").touch()

class Twin(nn.Module):
    def __init__(self, n_embd):
        super().__init__()
        self.proj_in = nn.Linear(n_embd, 96, bias=False)
        self.proj_out = nn.Linear(48, n_embd, bias=False)
    def forward(self, x):
        a, b = self.proj_in(x).chunk(2, -1)
        return self.proj_out(F.silu(a) * b)

class Llama(nn.Module):
    def __init__(self, n_embd):
        super().__init__()
        self.proj_out = nn.Linear(48, n_embd, bias=False)
        self.gate, self.up = (nn.Linear(n_embd, 48, bias=False) for _ in "ab")
    def forward(self, x):
        return self.proj_out(F.silu(self.gate(x)) * self.up(x))

def picky(n_embd):
    first = nn.Linear(n_embd, n_embd)
    nn.init.eye_(first.weight)
    layer = nn.Sequential(first, nn.Linear(n_embd, n_embd))
    layer[1].bias.data.fill_(7)
    return layer

class Mixer(Twin):
    def __init__(self, n_embd, how):
        super().__init__(n_embd)
        self.how, self.conv, self.norm = how, nn.Conv1d(n_embd, n_embd, 3), nn.BatchNorm1d(n_embd)
        self.gain = nn.Parameter(torch.tensor(1e-7))
    def forward(self, x):
        if self.how in ("ahead", "causal", "quietly"):
            y = self.conv(F.pad(x.mT, (2, 0) if self.how == "causal" else (1, 1))).mT
            x = x + self.gain * y if self.how == "quietly" else y
        if self.how == "batch norm":
            x = self.norm(x.mT).mT
        if self.how == "in evaluation" and not self.training:
            x = x + x.roll(-5, 1).detach()
        return super().forward(F.dropout(x, 0.2, self.training) * (1 + random.random()))
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(LAYERS)


def built(ffn, model="triplu", **settings):
    return build_model(Config(model=model, block_size=16, model_args=dict(ffn=ffn, **settings)), 11)


def test_an_edit_to_a_packages_inner_file_is_noticed(monkeypatch):
    Path("pkg").mkdir()
    Path("mine.py").rename("pkg/layers.py")
    Path("pkg/__init__.py").write_text("from .layers import Twin")
    monkeypatch.syspath_prepend(Path.cwd())
    config = Config(model_args=dict(ffn="pkg:Twin"))
    before = code_of(config)
    Path("pkg/layers.py").write_text(LAYERS.replace("silu", "relu"))
    assert code_of(config) != before


def test_the_code_of_a_run_is_what_it_imports_however_deep_and_not_its_comments():
    Path("deep").mkdir()
    files = {
        "mine.py": "import torch, helper\ndef make(n):\n    from deep import a",
        "helper.py": "from nanopoly.model_shapes import Cube",
        "deep/a.py": "from .b import *",
        "deep/b.py": "X = 1",
        "unused.py": "X = 1",
    }
    for name, source in files.items():
        Path(name).write_text(source)
    config = Config(model_args=dict(ffn="mine.py:make"))
    before = code_of(config)
    ours = {"train.py", "model_triplu.py", "model_shapes.py", "nanopoly/optimizers.py"}
    assert ours | files.keys() - {"unused.py"} <= before.keys()
    assert not {"unused.py", "study.py", "model_pyramid.py", "study/report.py"} & before.keys()
    assert len(before) < 30  # so nothing of torch's
    Path("deep/b.py").write_text("X  =  1  # one")
    assert code_of(config) == before
    Path("deep/b.py").write_text("X = 2")
    assert code_hashes.edited(before, code_of(config)) == ["deep/b.py"]


@pytest.mark.parametrize("folder", ["shared/site-packages", "usr/dist-packages", "target"])
def test_a_library_is_no_part_of_a_runs_code_wherever_it_was_installed(folder, monkeypatch):
    Path(folder).mkdir(parents=True)
    Path(folder, "a_library.py").write_text("X = 1")
    if folder == "target":
        Path(folder, "a_library-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(Path(folder).resolve())
    Path("mine.py").write_text("import a_library")
    assert list(code_hashes.hashes([Path("mine.py")])) == ["mine.py"]


def test_two_guests_each_get_their_own_neighbour():
    for folder, width in dict(a=3, b=5).items():
        Path(folder).mkdir()
        Path(folder, "sizes.py").write_text(f"WIDTH = {width}")
        Path(folder, "layer.py").write_text(
            "import sizes, model_triplu\n"
            "def make(n): return model_triplu.Product(n, hidden=sizes.WIDTH)"
        )
    blocks = built(["a/layer.py:make", "b/layer.py:make"]).blocks
    assert [block.ffn.proj_out.in_features for block in blocks] == [3, 5]


def test_fine_tuning_names_the_keys_that_it_overrules(tiny, trained, capsys):
    run(train, *tiny, f"--init_from={trained}", "--ffn=geglu", "--n_layer=2", "--out_dir=run")
    assert "so ffn will have no effect" in capsys.readouterr().err


def test_values_that_a_layer_sets_are_kept():
    first, second = built("mine.py:picky", out_std=0).blocks[0].ffn
    assert torch.equal(first.weight, torch.eye(96)) and (second.bias == 7).all()


@pytest.mark.parametrize("host", ["triplu", "shapes"])
def test_any_kind_runs_in_any_transformer_with_its_states(tiny, host):
    run(train, *tiny, f"--model={host}", "--ffn=model_pyramid:Staircase", "--out_dir=run")
    model, _ = load_model(load_checkpoint("run"))  # ours need no flag
    tilts = []
    for step in (0, 1, None):
        model.set_step(step)
        tilts.append(model.blocks[0].ffn.states.now.item())
    assert tilts == [1, -1, 1] and metrics_in("run")[-1]["val_loss"] < 2.8


@pytest.mark.parametrize("model", ["triplu", "shapes", "pyramid"])
def test_a_model_file_takes_a_class(model):
    file = model_file(model)
    ffn = dict(kind=model_triplu.Product, degree=4)
    network = file.GPT(file.GPTConfig(11, 8, n_layer=1, n_embd=8, ffn=ffn))
    assert network.blocks[0].ffn.degree == 4


def test_another_model_says_which_keys_it_drops(tiny, capsys):
    run(train, "quickstart.py", *tiny, "--model=shapes", "--ffn=mlp", "--out_dir=run")
    assert "drops the config's rotary, qk_norm, out_std" in capsys.readouterr().err


@pytest.mark.parametrize("factor", [True, 2])
@pytest.mark.parametrize("kind", ["swiglu", "model_shapes:tetrahedron", "mine.py:Llama"])
def test_rescale_makes_what_proj_out_reads_as_large_as_a_gelus_output(kind, factor):
    def size(ffn):
        block = built(ffn, out_std=0, ffn_init="model").blocks[0]
        layer = block.ffn
        last = layer.proj_out
        last.weight = torch.nn.Parameter(torch.eye(last.in_features))  # so it gives what it reads
        return ((block.rescale or 1) * layer(torch.randn(500, 96))).square().mean().sqrt().item()

    assert size(dict(kind=kind, rescale=factor)) == pytest.approx(factor * size("mlp"), rel=0.1)
    assert size(kind) < 0.3 * size("mlp")


def test_a_rescaled_layer_does_not_get_the_compiled_code_of_a_plain_one():
    x = torch.randn(5, 96)
    for ffn in ("swiglu", dict(kind="swiglu", rescale=True)):
        layer = built(ffn).blocks[0].ffn
        assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))


def test_the_multiplier_is_fixed_and_stored(tiny):
    run(train, *tiny, "--ffn={'kind': 'swiglu', 'rescale': True}", "--out_dir=run")
    saved = load_checkpoint("run")
    fresh = build_model(Config(**saved["config"]), 20).blocks[0].ffn.proj_out.alpha
    assert saved["model"]["blocks.0.ffn.proj_out.alpha"] == fresh > 5


@pytest.mark.parametrize(
    "how, mode",
    [(how, "training") for how in ("ahead", "quietly", "batch norm")]
    + [("in evaluation", "evaluation")],
)
def test_a_layer_that_reads_ahead_is_refused(tiny, how, mode):
    ffn = ["mlp", dict(kind="mine.py:Mixer", how=how, rezero=True)]
    message = refusal(train, *tiny, "--n_layer=2", "--out_std=0", f"--ffn={ffn}", "--out_dir=run")
    part = "blocks.1.ffn.norm (BatchNorm1d)" if how == "batch norm" else "blocks.1.ffn (Mixer)"
    assert f"{part} reads ahead in {mode}" in message
    assert not Path("run").exists()


def test_a_causal_layer_passes_and_the_streams_stay():
    model = built(dict(kind="mine.py:Mixer", how="causal"), dropout=0.3)
    before = torch.get_rng_state(), random.getstate()
    refuse_reading_ahead(model, 0)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def test_a_checkpoint_runs_no_code_until_its_file_is_named(tiny, text_file, capsys):
    run(train, *tiny, "--ffn=mine.py:Twin", "--out_dir=run")
    Path("was run").unlink(missing_ok=True)
    Path("mine.py").write_text(LAYERS + "NEVER = 'seen before'")
    commands = [
        (sample, "--out_dir=run", "--max_new_tokens=5"),
        (evaluate, "--out_dir=run", "--input", text_file),
        (probe, "ablate", "--out_dir=run"),
        (train, *tiny, "--init_from=run", "--out_dir=tuned"),
    ]
    for command in commands:
        assert "'mine.py'" in (message := refusal(*command)) and "--ffn_file" in message
    assert not Path("was run").exists()
    shutil.move("mine.py", "moved.py")
    for command in commands:
        run(*command, "--ffn_file=moved.py")
    assert Path("was run").exists()
    assert "moved.py changed after this model was trained" in capsys.readouterr().err
    assert load_checkpoint("tuned")["config"]["model_args"]["ffn"] == "moved.py:Twin"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model_shapes:checkpoint", "model_triplu:partial"])
def test_a_checkpoint_can_name_only_the_layers_of_our_files(trained, kind):
    saved = load_checkpoint(trained)
    saved["config"]["model_args"]["ffn"] = kind
    with pytest.raises(ValueError, match="has no layer"):
        load_model(saved)


def test_a_guest_resumes_exactly_and_can_be_timed(tiny, capsys):
    flags = [*tiny, "--ffn=mine.py:Llama"]
    run(train, *flags, "--out_dir=whole", "--max_iters=9")
    run(train, *flags, "--out_dir=parts")
    run(train, *flags, "--out_dir=parts", "--max_iters=9", "--init_from=resume")
    assert same_weights("whole", "parts")
    Path("timed.py").write_text("batch_size = 1\narms = {'guest': dict(ffn='mine.py:Llama')}")
    run(bench, "timed.py", "--rounds=1", "--compile=false")
    assert "| guest" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["mine.py:Twin", "elsewhere:Twin", "registered"])
def test_an_edit_changes_the_runs_that_use_the_file_and_no_others(kind, monkeypatch):
    shutil.copy("mine.py", "elsewhere.py")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(__import__("sys").modules, "elsewhere", raising=False)
    monkeypatch.setitem(model_triplu.FFNS, "registered", __import__("elsewhere").Twin)

    def identities():
        return [code_of(Config(model_args=dict(ffn=ffn))) for ffn in (kind, "swiglu")]

    before = identities()
    for name in ("mine.py", "elsewhere.py"):
        Path(name).write_text(LAYERS.replace("silu", "relu"))
    assert [a == b for a, b in zip(before, identities())] == [False, True]


@pytest.mark.parametrize(
    "ffn, cause",
    [
        ("absent.py:Twin", "no layer file"),
        ("mine:Twin", "write mine.py:NAME"),
        ("mine.py:Triplet", "no layer 'Triplet'"),
        ("mine.py:Mixer", "must take n_embd and its options"),
        ("odd.py:number", "must give an nn.Module"),
        ("odd.py:nothing", "must give an nn.Module"),
        ("triangle", "model_shapes:Triangle"),
        ("odd.py:narrow", "its input's shape"),
        (json.dumps(dict(kind="swiglu", rescale="yes")), "rescale must be"),
        (json.dumps(dict(kind="swiglu", hidden=10**20)), "at most 1,000,000"),
        (json.dumps(dict(kind="product", degree=1000)), "from 2 to 16"),
    ],
)
def test_mistakes_are_named(tiny, ffn, cause):
    Path("odd.py").write_text(
        "import torch\nnumber = abs\nnothing = lambda n: None\n"
        "narrow = lambda n: torch.nn.Linear(n, 3)"
    )
    assert cause in refusal(train, *tiny, f"--ffn={ffn}", "--out_dir=run")


def test_a_class_from_a_notebook_trains_and_loads(tiny):
    def configured(activation, out_dir):
        class Mine(torch.nn.Sequential):
            def __init__(self, n):
                super().__init__(torch.nn.Linear(n, 8), activation(), torch.nn.Linear(8, n))

        overrides = parse_flags(tiny, "")[1] | dict(ffn=dict(kind=Mine), out_dir=out_dir)
        return load_config(overrides=overrides)

    # The cell is run again, edited, before the first config trains.
    for config in [configured(torch.nn.ReLU, "ReLU"), configured(torch.nn.Tanh, "Tanh")]:
        assert train.train(config)["status"] == "finished"
        model, _ = load_model(load_checkpoint(config.out_dir))
        assert type(model.blocks[0].ffn[1]).__name__ == config.out_dir
    again = replace(configured(torch.nn.Tanh, "Tanh"), init_from="resume", max_iters=7)
    assert train.train(again)["step"] == 7


@pytest.mark.slow
def test_a_class_from_a_notebook_loads_after_a_restart(tiny):
    start = f"""
from nanopoly import checkpoint, command_line, configurator, train
from torch import nn
def Mine(n): return nn.Sequential(nn.Linear(n, 8), nn.ReLU(), nn.Linear(8, n))
flags = command_line.parse_flags({tiny}, "")[1] | dict(ffn=Mine, out_dir={str(Path.cwd())!r})
config = configurator.load_config(overrides=flags)
"""
    python("-c", start + "train.train(config)")
    load = "print(checkpoint.load_model(checkpoint.load_checkpoint(config.out_dir))[0])"
    assert "ReLU" in python("-c", start + load)


# ---- Code and tables that change after a run ----

READS_A_TABLE = """
import json, pathlib, model_triplu
{at_import}
def make(n):
    {at_build}
    return model_triplu.TriPLU(n, alpha=alpha)
"""
READ = "alpha = json.loads(pathlib.Path('alpha.json').read_text())"


@pytest.mark.parametrize("when", ["at_import", "at_build"])
def test_a_changed_table_retrains_a_study_and_is_named_when_loading(tiny, launched, capsys, when):
    Path("tabled.py").write_text(
        READS_A_TABLE.format(**dict(at_import="", at_build="") | {when: READ})
    )
    Path("one.py").write_text("seeds, ffn, ffn_init = [1], 'tabled.py:make', 'own'")
    losses = []
    for alpha in (1, 1, 50):
        Path("alpha.json").write_text(str(alpha))
        run(study, "one.py", *tiny)
        losses.append(metrics_in("out/one/one-seed1")[-1]["val_loss"])
    assert len(launched) == 2 and losses[0] == losses[1] != losses[2]
    warn.cache_clear()
    capsys.readouterr()
    load_model(load_checkpoint("out/one/one-seed1"), ffn_file=["tabled.py"])
    assert not capsys.readouterr().err
    load_model(load_checkpoint("out/one/one-seed1/previous-1"), ffn_file=["tabled.py"])
    assert "alpha.json changed" in capsys.readouterr().err


def test_a_runs_copy_of_its_layer_loads_after_the_files_have_changed(tiny):
    Path("sizes.py").write_text("HIDDEN = 5")
    Path("layer.py").write_text(
        "import sizes, model_triplu\ndef make(n): return model_triplu.TriPLU(n, sizes.HIDDEN)"
    )
    run(train, *tiny, "--ffn=layer.py:make")
    Path("sizes.py").write_text("HIDDEN = 66")
    message = refusal(sample, "--out_dir=out/run", "--ffn_file=layer.py")
    run(sample, "--out_dir=out/run", "--max_new_tokens=1", *re.findall(r"--ffn_file=\S+", message))


def test_a_layer_that_counts_its_instances_is_built_once_by_each_command(tiny):
    Path("deep.py").write_text(
        "import model_triplu\n"
        "made = []\n"
        "def make(n):\n"
        "    made.append(n)\n"
        "    return model_triplu.TriPLU(n, alpha=len(made))"
    )
    run(train, *tiny, "--n_layer=2", "--ffn=deep.py:make")
    (module,) = (sys.modules[name] for name in list(sys.modules) if name.startswith("deep_"))
    assert len(module.made) == 2
    load_model(load_checkpoint("out/run"), ffn_file=["deep.py"])
    assert len(module.made) == 4


def test_no_command_runs_a_model_file_that_only_a_checkpoint_names(tiny, trained, text_file):
    Path("theirs").mkdir()
    Path("theirs/model_x.py").write_text(LAYERS)
    saved = torch.load(trained / "best.pt")
    saved["config"]["model"] = "theirs/model_x.py"
    torch.save(saved, "theirs/best.pt")
    for command in [
        (sample, "--out_dir=theirs"),
        (evaluate, "--out_dir=theirs", "--input", text_file),
        (probe, "counts", "--out_dir=theirs"),
        (train, *tiny, "--init_from=theirs"),
    ]:
        assert "--ffn_file" in refusal(*command) and not Path("was run").exists()


def test_resuming_after_an_edit_keeps_the_code_of_the_earlier_checkpoint(tiny, capsys):
    run(train, *tiny, "--ffn=mine.py:Twin")
    shutil.copy("out/run/best.pt", "out/run/first.pt")
    Path("mine.py").write_text(LAYERS.replace("silu", "relu"))
    run(train, *tiny, "--ffn=mine.py:Twin", "--init_from=resume", "--max_iters=9")
    assert "relu" in Path("out/run/model_code/mine.py").read_text()
    warn.cache_clear()
    load_model(load_checkpoint("out/run/first.pt"), ffn_file=["mine.py"])
    (copy,) = re.findall(r"--ffn_file=(\S+mine.py)", capsys.readouterr().err)
    assert Path(copy).read_text() == LAYERS
