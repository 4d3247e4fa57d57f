import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from commands import ROOT, posix_only, refusal, run

from nanopoly import configurator, prepare, sample, train
from nanopoly.command_line import parse_flags
from nanopoly.configurator import Config, load_config, read_config_file
from nanopoly.errors import warn


def from_flags(*argv):
    path, flags = parse_flags([str(word) for word in argv], "")
    return load_config(path, flags.pop("arm", None), flags)


def test_flags_as_people_type_them():
    config = from_flags(
        *("--dropout=0", "--compile=false", "--max_iters=1e3", "--device", "cpu", "--decay_all"),
        *("--out_dir=123", "--dataset=a=b.txt", "--warmup_iters=None", "--learning_rate", "1"),
        "--ffn=[None, {'kind': 'triplu', 'norm': True}]",
    )
    assert config.compile is False and config.decay_all is True and config.warmup_iters is None
    assert (config.device, config.out_dir, config.dataset) == ("cpu", "123", "a=b.txt")
    assert type(config.max_iters) is int and config.max_iters == 1000
    assert config.model_args == {"dropout": 0.0, "ffn": [None, {"kind": "triplu", "norm": True}]}
    assert from_flags('--ffn={"kind": "triplu", "norm": true}').model_args["ffn"]["norm"] is True


def test_a_tilde_is_the_home_folder_and_flags_may_come_first():
    config = from_flags("--decay_all", "config/quickstart.py", "--out_dir=~/runs")
    assert Path(config.out_dir) == Path.home() / "runs" and config.decay_all


def test_later_wins(tmp_path):
    (tmp_path / "first.py").write_text("seed = 2\nmax_iters = 2\nbatch_size = 2\nblock_size = 2")
    (tmp_path / "my.py").write_bytes(
        b"\xef\xbb\xbfimport math\r\nbase = 'first.py'\r\n_n = math.isqrt(9)\r\n"
        b"max_iters = batch_size = block_size = _n\r\n"
        b"arms = {'a': dict(batch_size=4, block_size=4)}"
    )
    config = from_flags(tmp_path / "my.py", "--arm=a", "--block_size=5")
    assert (config.seed, config.max_iters, config.batch_size, config.block_size) == (2, 3, 4, 5)
    assert config.out_dir == "out/my-a"


def test_another_model_drops_only_what_it_cannot_read():
    config = from_flags("config/quickstart.py", "--model=shapes")
    assert config.model_args == {"n_layer": 2, "n_head": 2, "n_embd": 96}
    config = from_flags("config/quickstart.py", "--model=shapes", "--arm=swiglu")
    assert config.model_args["ffn"]["kind"] == "swiglu"


@pytest.mark.parametrize(
    "flag, cause",
    [
        ("--learning_rat=1", "did you mean 'learning_rate'"),
        ("--n_layers=1", "did you mean 'n_layer'"),
        ("--max_iters=1.5", "max_iters must be int"),
        ("--max_iters=0", "max_iters must be above 0"),
        ("--max_iters", "max_iters must be int"),
        ("--learning_rate=NaN", "finite"),
        ("--compile=maybe", "compile must be"),
        ("--schedule=wavy", "cosine"),
        ("--weight_bits=2.5", "weight_bits must be"),
        ("--model=gpt", "choose from"),
        ("--arm=none", "it has swiglu, triplu"),
        ("--seeds=1,2", "study.py"),
        ("--dataset=nowhere.txt", "nowhere.txt"),
        ("other.py", "one config file"),
        ("--n_embd=1e20", "n_embd must be at most 16,384"),
        ("--n_layer=1e6", "n_layer must be at most 1,000"),
        ("--seed=1e30", "seed must be at most 18,446,744,073,709,551,615"),
        ("--learning_rate=1e39", "learning_rate must be at most 1e+30"),
        ("--weight_decay=1e39", "weight_decay must be at most"),
        ("--batch_size=1e20", "batch_size must be at most"),
        ("--max_iters=1e30", "max_iters must be at most"),
        pytest.param("--beta2=" + "9" * 400, "beta2 must be float", id="400 digits"),
        ("--init_from=resum", "scratch, resume, or a run folder"),
        ("--init_from=gpt2-xl", "GPT-2's weights do not fit"),
        ("--eval_iters=200", "set eval_tokens"),
        ("--eval_only", "evaluate.py"),
        ("--always_save_checkpoint=False", "best.pt"),
        ("--bias=False", "no counterpart"),
        ("--decay_lr=False", "set schedule"),
        ("--lr_decay_iters=9", "until max_iters"),
        ("--backend=gloo", "follows device"),
        ("--vocab_size=512", "prepare.py"),
    ],
)
def test_bad_flags_are_refused(flag, cause):
    assert cause in refusal(train, "config/quickstart.py", flag)


@pytest.mark.parametrize(
    "source, cause",
    [
        ("bach_size = 3", "did you mean 'batch_size'"),
        ("class Mine: pass\nffn = Mine", "mine.py:MyLayer"),
        ("arms = {'a': 3}", "dict of overrides"),
        ("ffn = {'kind': object()}", "plain"),
        ("max_iters: 3\nseed = 2", "must assign its keys"),
        ("class Settings:\n    max_iters = 3", "must assign its keys"),
        ("my_setting = 3", "a field of Config, in " + configurator.__file__),
        ("eval_iters = 9\ndecay_lr = True", "block_size); decay_lr (set schedule"),
        ("base = 'my.py'", "its own base"),
        ("base = 'nowhere.py'", "no config file nowhere.py"),
    ],
)
def test_bad_config_files_are_refused(tmp_path, source, cause):
    (tmp_path / "my.py").write_text(source)
    assert cause in refusal(train, tmp_path / "my.py")


@pytest.mark.parametrize(
    "script, word", [(train, "wandb_run_name"), (sample, "--top_k"), (prepare, "--heldout")]
)
def test_help(script, word, capsys):
    with pytest.raises(SystemExit) as stop:
        run(script, "--help")
    assert stop.value.code == 0 and word in capsys.readouterr().out


@pytest.mark.parametrize(
    "name, source",
    [
        ("cfg.json", '{"max_iters": 3}'),
        ("cfg.json", '[{"compile": false}]'),
        ("cfg.yaml", "max_iters: 3\nseed: 2"),
        ("cfg.yaml", "model:\n  n_layer: 3"),
    ],
)
def test_a_config_in_another_language_is_refused(tmp_path, name, source):
    (tmp_path / name).write_text(source)
    with pytest.raises(ValueError, match="a Python file"):
        load_config(tmp_path / name)


def test_a_python_file_can_be_the_dataset():
    assert parse_flags(["--dataset", "corpus.py"], "") == (None, {"dataset": "corpus.py"})
    assert parse_flags(["--solo", "my.py", "--dataset", "corpus.py"], "") == (
        "my.py",
        {"solo": True, "dataset": "corpus.py"},
    )


def test_a_repeated_list_flag_adds_and_any_other_replaces():
    argv = "--seeds=1,2 --seeds 3 --arms=a --arms=b --max_iters=1 --max_iters=2"
    assert parse_flags(argv.split(), "")[1] == dict(seeds="1,2,3", arms="a,b", max_iters="2")


def test_text_fields_add_up_and_are_always_names():
    assert from_flags("--text_field=a", "--text_field", "2").text_field == ["a", "2"]
    assert from_flags('--text_field=["a", "2"]').text_field == ["a", "2"]  # as a study spells it
    assert from_flags("--text_field=2024").text_field == "2024"


@pytest.fixture
def warnings(capsys):
    warn.cache_clear()
    return lambda: capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(
    "idle, cure",
    [
        (["--min_lr=1e-5"], "--schedule=cosine"),
        (["--beta1=0.8", "--schedule=one_cycle"], "--schedule=cosine"),
        (["--decay_all=true", "--weight_decay=0"], "--weight_decay=1"),
        (["--wandb_project=mine"], "--wandb_log"),
        (["--line_documents=true"], "--dataset=a.txt"),
        (["--line_documents=true", "--dataset=a.jsonl"], "--dataset=."),
        (["--encoding=cp1252", f"--dataset={ROOT / 'tests/format1/data'}"], "--dataset=a.txt"),
        (["--line_documents=true", "--dataset=a.csv"], "--dataset=a.txt"),
        (["--text_field=story"], "--dataset=a.csv"),
        (["--tokenizer=gpt2", "--init_from=."], "--init_from=scratch"),
    ],
)
def test_a_key_with_no_effect_gets_one_warning(idle, cure, warnings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").touch(), Path("a.jsonl").touch(), Path("a.csv").touch()
    from_flags(*idle, cure)
    assert not warnings()
    from_flags(*idle), from_flags(*idle)
    (line,) = warnings()
    assert line.startswith(f"warning: {idle[0][2:].split('=')[0]} has no effect with")


@pytest.mark.slow
def test_no_built_in_arm_warns_even_with_every_key_spelt_out(warnings):
    for path in (ROOT / "config").glob("*.py"):
        for arm in [None, *read_config_file(path).get("arms", {})]:
            settings = asdict(load_config(path, arm))
            load_config(None, None, settings.pop("model_args") | settings)
    assert not warnings()


@posix_only
@pytest.mark.parametrize("call", ["print(1)", "argparse.ArgumentParser().parse_args(['-h'])"])
def test_a_closed_pipe_is_not_an_error_message(call):
    reader, writer = os.pipe()
    os.close(reader)
    code = f"import argparse; from nanopoly import errors; errors.run_command(lambda argv: {call})"
    env = os.environ | {"PYTHONUNBUFFERED": ""}
    pipes = dict(stdout=writer, stderr=subprocess.PIPE)
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, **pipes)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    "line, tuned",
    [
        ("n_layer = 1", ["learning_rate"]),
        ("learning_rate = 1e-3", []),
        ("arms = dict(hot=dict(learning_rate=1))", []),
    ],
)
def test_a_base_does_not_tune_what_a_config_sets(tmp_path, line, tuned):
    (tmp_path / "my.py").write_text(f"base = 'quickstart.py'\n{line}")
    assert list(read_config_file(tmp_path / "my.py")["tune"]) == tuned


@pytest.mark.parametrize("line", ["learning_rate = lambda step: 1e-5", "def dropout(): return 0.1"])
def test_a_function_in_place_of_a_setting_is_refused(tmp_path, line):
    (tmp_path / "my.py").write_text(f"max_iters = 3\ndef helper(): pass\n{line}")
    assert "takes a plain value" in refusal(train, tmp_path / "my.py")


def test_help_lists_every_key(capsys):
    with pytest.raises(SystemExit):
        run(train, "--help")
    out = capsys.readouterr().out
    assert "learning_rate" in out and "def " not in out
    assert [key for key in vars(Config()) if f"\n    {key}: " not in out] == ["model_args"]
