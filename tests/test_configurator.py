from pathlib import Path

import pytest
from commands import refusal, run

import prepare
import sample
import train
from configurator import load_config, parse_flags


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
    assert config.model_args["ffn"] == "swiglu"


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
        ("--schedule=linear", "cosine"),
        ("--weight_bits=2.5", "weight_bits must be"),
        ("--model=gpt", "choose from"),
        ("--arm=none", "it has swiglu, triplu"),
        ("--seeds=1,2", "study.py"),
        ("--dataset=nowhere.txt", "nowhere.txt"),
        ("other.py", "one config file"),
    ],
)
def test_bad_flags_are_refused(flag, cause):
    assert cause in refusal(train, "config/quickstart.py", flag)


@pytest.mark.parametrize(
    "source, cause",
    [
        ("bach_size = 3", "did you mean 'batch_size'"),
        ("class Mine: pass\nffn = Mine", "FFNS"),
        ("arms = {'a': 3}", "dict of overrides"),
        ("max_iters = (", "SyntaxError"),
        ("ffn = swiglu", "NameError"),
        ("ffn = {'kind': object()}", "plain"),
        ("base = 'my.py'", "its own base"),
        ("base = 'nowhere.py'", "no config file nowhere.py"),
    ],
)
def test_bad_config_files_are_refused(tmp_path, source, cause):
    (tmp_path / "my.py").write_text(source)
    assert cause in refusal(train, tmp_path / "my.py")


@pytest.mark.parametrize(
    "script, word", [(train, "eval_interval"), (sample, "--top_k"), (prepare, "--heldout")]
)
def test_help(script, word, capsys):
    with pytest.raises(SystemExit) as stop:
        run(script, "--help")
    assert stop.value.code == 0 and word in capsys.readouterr().out
