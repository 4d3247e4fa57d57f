import numpy as np
import pytest
import torch

from nanopoly import bench, configurator


def rows(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "---" not in line]


def test_jobs_take_turns():
    calls, timer = [], bench._Bench(torch.device("cpu"), "auto", 3, [False])
    times = timer.race([lambda: calls.append("a"), lambda: calls.append("b")], calls=2)
    assert "".join(calls) == "aabb" * 5
    assert times.shape == (2, 3)


@pytest.mark.slow
def test_peak_memory_is_the_most_held_at_once():
    def job():
        kept = torch.empty(1000)
        for _ in range(3):
            torch.empty(5000)
        return kept

    assert bench._peak_bytes(job) == 4 * 6000


def test_spread_gives_the_median_and_not_the_mean_and_fewer_digits_as_it_grows():
    skewed = np.array([9, 1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 3, 1.8])
    spreads = [bench._spread(scale * skewed, "x") for scale in (1, 10, 100)]
    assert spreads == ["1.50x (1.10-3.00)", "15.0x (11.0-30.0)", "150x (110-300)"]


def test_every_named_arm_exists():
    for name in bench._STEPS:
        arms = bench._arms(name)
        configs = [configurator.load_config(path, arm) for path, arm in arms]
        assert len({(c.model, c.batch_size, c.block_size) for c in configs}) == 1


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a Linear runs, by a millisecond for each of its weights."""
    now = [0.0]

    def tick(module, inputs):
        now[0] += module.weight.numel() / 1e3 if isinstance(module, torch.nn.Linear) else 1e-12

    monkeypatch.setattr(bench, "_now", lambda device: now[0])
    with torch.nn.modules.module.register_module_forward_pre_hook(tick):
        yield


def test_sweeps_are_reported(monkeypatch, capsys):
    monkeypatch.setattr(bench, "_SWEEPS", [("shapes", "tetrahedron", dict(side=12))])
    bench.main(["sweeps", "--rounds=1", "--compile=false"])
    _, (name, _, _, peaks) = rows(capsys)
    formula, ours = map(float, peaks.split("/"))
    assert name == "tetrahedron, side 12" and formula > 3 * ours > 0


def test_each_arm_is_timed_against_the_first(tmp_path, capsys, clock):
    config = tmp_path / "mine.py"
    arms = {name: dict(ffn=dict(kind="mlp", hidden=n)) for name, n in dict(a=1, b=70, c=3).items()}
    config.write_text(f"model = 'shapes'\nn_layer = 1\nn_embd = 8\nbatch_size = 2\narms = {arms}")
    bench.main([str(config), "--rounds=2", "--compile=false", "--arms=a,b"])
    rest = 4 * 8 * 8 + 8 * 105  # attention and the head
    assert rows(capsys)[1:] == [
        ["a", f"{rest + 16}.0 ms", "1.00x (1.00-1.00)"],
        ["b", f"{rest + 16 * 70}.0 ms", "1.99x (1.99-1.99)"],
    ]


@pytest.mark.slow
def test_a_layer_is_timed_against_the_mlp_at_both_widths(clock):
    timer = bench._Bench(torch.device("cpu"), "auto", 1, [False])
    (row,) = bench._against_the_mlp(timer, [("shapes", "mlp", dict(hidden=768), 0)])
    assert [row["Width 384"][:5], row["Width 768"][:5]] == ["0.50x", "0.25x"]


@pytest.mark.parametrize(
    "argv, message",
    [
        (["sweeps", "triangles"], "choose from sweeps"),
        (["tiny", "--arms=mlp,ball"], "no arm 'ball'"),
        (["absent.py"], "no config file"),
        (["--rounds=0"], "at least 1"),
    ],
)
def test_mistakes_are_named_before_anything_runs(argv, message, capsys):
    with pytest.raises(ValueError, match=message):
        bench.main(argv)
    assert not capsys.readouterr().out
