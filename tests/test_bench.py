import numpy as np
import pytest
import torch

import bench
import configurator


def rows(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [line.strip("| ").split(" | ") for line in lines]


@pytest.mark.parametrize("shape", ["open", "wrap", "square", "cube", "tetrahedron"])
def test_both_sides_of_a_race_do_the_same_sums(shape):
    torch.manual_seed(0)
    layer, cells = bench._bare_sweep(shape, 5, torch.device("cpu"))
    h = torch.randn(3, 5)
    torch.testing.assert_close(layer(h), bench._gather_sweeps(h, layer.weight, cells))


def test_jobs_take_turns():
    calls = []
    times, first = bench._race([lambda: calls.append("a"), lambda: calls.append("b")], 3, calls=2)
    assert "".join(calls) == "ab" + "aabb" * 4
    assert times.shape == (2, 3) and len(first) == 2


def test_peak_memory_is_the_most_held_at_once():
    def job():
        kept = torch.empty(1000)
        for _ in range(3):
            torch.empty(5000)
        return kept

    assert bench._peak_bytes(job) == 4 * 6000


def test_spread_gives_the_median_and_quantiles():
    assert bench._spread(np.linspace(1, 2, 11), "x") == "1.50x (1.10-1.90)"


def test_every_named_arm_exists():
    for name in bench._STEPS:
        arms = bench._arms(name)
        configs = [configurator.load_config(path, arm) for path, arm in arms]
        assert len({(c.model, c.batch_size, c.block_size) for c in configs}) == 1


def test_sweeps_are_reported(monkeypatch, capsys):
    monkeypatch.setattr(bench, "_SWEEPS", [("wrap", 5)])
    bench.main(["sweeps", "--rounds=1", "--compile=false"])
    header, row = rows(capsys)
    assert len(row) == len(header) and row[:2] == ["wrap triangle, side 5", "no"]


def test_any_config_can_be_timed(tmp_path, capsys):
    config = tmp_path / "mine.py"
    arms = {"plain": {"ffn": "mlp"}, "cubed": {"ffn": "cube"}}
    config.write_text(f"model = 'shapes'\nn_embd = 8\nbatch_size = 2\narms = {arms}")
    bench.main([str(config), "--rounds=2", "--compile=false"])
    _, plain, cubed = rows(capsys)
    assert (plain[0], plain[-1], cubed[0]) == ("plain", "1.00x (1.00-1.00)", "cubed")


@pytest.mark.parametrize(
    "argv, message",
    [
        (["sweeps", "triangles"], "choose from sweeps, tiny"),
        (["absent.py"], "no config file"),
        (["--rounds=0"], "at least 1"),
    ],
)
def test_mistakes_are_named_before_anything_runs(argv, message, capsys):
    with pytest.raises(ValueError, match=message):
        bench.main(argv)
    assert not capsys.readouterr().out
