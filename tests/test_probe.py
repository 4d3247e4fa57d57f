import re
import shutil

import pytest
import torch
from commands import SMALL_PYRAMID, load_dataset, metrics_in, refusal, run, weights_in

from nanopoly import prepare, probe, train
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.few_bits import round_with_best_clip
from nanopoly.files import load_json
from nanopoly.scoring import score


@pytest.fixture
def probed(capsys):
    def probed(name, *folders_and_flags):
        """{label: the numbers in that row}"""
        capsys.readouterr()
        run(probe, name, "--out_dir", *folders_and_flags)
        rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines()[4:]]
        numbers = re.compile(r"-?\d[\d,.]*")
        return {
            label.strip(): [float(n.replace(",", "")) for n in numbers.findall(" ".join(cells))]
            for label, *cells in rows
        }

    return probed


@pytest.fixture
def train_one(tiny, tmp_path):
    def train_one(*flags):
        short = ("--max_iters=40", "--eval_interval=40", "--eval_tokens=400")
        run(train, *tiny, *short, *flags, f"--out_dir={tmp_path}")
        return tmp_path

    return train_one


def rise(folder, edit=lambda model: None, **model_args):
    """What a probe should report, by editing the model itself."""
    saved = load_checkpoint(folder)
    tokens = load_dataset(saved["data"]["folder"]).splits["val"][
        : saved["config"]["eval_tokens"] + 1
    ]
    before, tokenizer = load_model(saved)
    after = type(before)(type(before.config)(**vars(before.config) | model_args))
    assert not after.load_state_dict(saved["model"], strict=False).missing_keys
    with torch.no_grad():
        edit(after)
    losses = [score(model, tokens, 16, tokenizer)["bpc"] for model in (before, after)]
    assert abs(losses[1] - losses[0]) > 3e-4  # or a probe that does nothing would pass
    return pytest.approx(losses[1] - losses[0], abs=1e-4)


def test_pmi_slices_recombine_to_the_whole_loss(trained, probed):
    rows = probed("pmi", trained)
    counts = {label: int(label.split()[-2].replace(",", "")) for label in rows}
    *slices, whole = (label for label in rows if counts[label])
    loss = min(line["val_loss"] for line in metrics_in(trained))
    assert len(slices) > 2 and sum(counts[label] for label in slices) == counts[whole]
    assert rows[whole][0] == pytest.approx(loss, abs=1e-4)
    recombined = sum(rows[label][0] * counts[label] for label in slices) / counts[whole]
    assert recombined == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
def test_pmi_gives_paired_differences(trained, train_one, probed):
    *_, whole = probed("pmi", trained, train_one(), trained / "best.pt").values()
    first, _, second, _, gap, margin, third, _, no_gap, no_margin = whole
    assert gap == pytest.approx(second - first, abs=2e-4) and 0 < margin < gap
    assert (third, no_gap, no_margin) == (first, 0, 0)


@pytest.mark.slow
def test_sixteen_bits_change_almost_nothing_and_two_bits_a_lot(trained, probed):
    before = {path: path.read_bytes() for path in trained.rglob("*.*")}
    rows = probed("round", trained, "--bits=2", "--bits=16")  # so the 2 must have been undone
    assert abs(rows["16 bits: all weights"][0]) < 1e-3 < 0.05 < rows["2 bits: all weights"][0]
    assert abs(rows["16 bits: activations"][0]) < 0.01 < rows["2 bits: activations"][0]
    assert rows["2 bits: FFN weights"][1] == 2 * 2 * 8 * 16**2
    assert rows["2 bits: FFN weights, input projections at 8"][1] == 2 * (8 * 6 + 2 * 2) * 16**2

    def round_outputs(model):
        for block in model.blocks:
            block.ffn.proj_out.weight.copy_(round_with_best_clip(block.ffn.proj_out.weight, 2))

    assert rows["2 bits: output projections"][0] == rise(trained, round_outputs)

    def by_the_largest(model):
        for weight in (block.ffn.proj_out.weight for block in model.blocks):
            weight.copy_((weight / weight.abs().max()).round() * weight.abs().max())

    rows = probed("round", trained, "--bits=2", "--clip=max")
    assert rows["2 bits: output projections"][0] == rise(trained, by_the_largest)
    assert before == {path: path.read_bytes() for path in trained.rglob("*.*")}


def test_the_best_clip_gives_up_an_outlier():
    weight = torch.tensor([1.0, -1.0] * 50 + [5.0])
    assert round_with_best_clip(weight, 2).tolist() == pytest.approx([1, -1] * 50 + [1])


@pytest.mark.slow
def test_noise_is_seeded_and_none_costs_nothing(trained, probed):
    _, *quiet = probed("noise", trained, "--weight_noise=0", "--value_noise=0", "--drop=0").values()
    _, *loud = probed("noise", trained, trained / "best.pt").values()
    assert quiet == [[0]] * 3 and all(a == b > 0.005 for a, b in loud)


def test_rescaling_keeps_the_mean_of_dropped_values(trained, probed, monkeypatch):
    monkeypatch.setattr(torch, "rand_like", torch.ones_like)  # so nothing is dropped

    def doubled(model):
        for norm in (m for m in model.modules() if isinstance(m, torch.nn.LayerNorm)):
            norm.weight *= 2

    rows = probed("noise", trained, "--drop=0.5", "--rescale")
    assert rows["50% of values dropped"] == [rise(trained, doubled)]


@pytest.mark.slow
def test_sweeps_of_several_heads_and_gains_of_channels(train_one, probed):
    layer = dict(kind="triangle", side=4, heads=2, rezero="channel")
    folder = train_one("--model=shapes", f"--ffn={layer}")

    def two_of_three(model):
        model.blocks[0].ffn.proj_out.weight.view(16, 2, 3, 4).mul_(
            torch.tensor([[1.5], [0], [1.5]])
        )

    rows, gain = probed("ablate", folder), load_checkpoint(folder)["model"]["blocks.0.gain"]
    assert rows["the others make up for sweep 2"] == [rise(folder, two_of_three)]
    assert rows["gains in block 1 (RMS)"] == [pytest.approx(gain.norm().item() / 4, abs=1e-4)]


@pytest.mark.slow
def test_rings_of_the_hidden_state(train_one, probed):
    def keep_the_centre(model):
        centre = (torch.arange(7) == 3).repeat_interleave(4)
        model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] * centre)

    folder = train_one(*SMALL_PYRAMID, "--ffn=matrix")
    row = probed("trim", folder)["hidden state's outer ring, after block 2"]
    assert row[:2] == [rise(folder, keep_the_centre), 86]


def test_an_ablated_layer_equals_a_removed_one(trained, probed):
    rows = probed("ablate", trained)
    assert rows["FFN off in block 2"] == [rise(trained, ffn=["triplu", None])]
    assert rows["FFN off in block 1, 2"] == [rise(trained, ffn=None)]
    assert "no block 3" in refusal(probe, "ablate", "--out_dir", trained, "--blocks=3")


@pytest.mark.slow
def test_sweeps_gains_and_lines_of_a_triangle(train_one, probed):
    folder = train_one("--model=shapes", "--ffn={'kind': 'triangle', 'side': 10, 'rezero': True}")

    def without(columns):
        return lambda model: model.blocks[0].ffn.proj_out.weight.index_fill_(1, columns, 0)

    rows, block = probed("ablate", folder), load_model(load_checkpoint(folder))[0].blocks[0]
    assert rows["sweep 2 off"] == [rise(folder, without(torch.arange(10, 20)))]
    assert rows["gain in block 1"] == [pytest.approx(block.gain.item(), abs=1e-4)]
    rows = probed("trim", folder)  # line i of each sweep holds 10 - i weights
    assert rows["longest 10% of lines"][0] == rise(folder, without(torch.tensor([0, 10, 20])))
    longest = block.ffn.proj_out.weight[:, [0, 1, 10, 11, 20, 21]].square().mean().sqrt().item()
    assert rows["lines in length quarter 4 (RMS)"][1] == pytest.approx(longest, abs=1e-4)
    assert "2 bits: own weights" in probed("round", folder, "--bits=2")


@pytest.mark.slow
def test_rings_of_a_hexagon(train_one, probed):
    folder = train_one("--model=shapes", "--ffn={'kind': 'hexconv', 'radius': 1}")

    def without_rim(model):
        ffn = model.blocks[0].ffn
        ffn.proj_out.weight[:, ffn.rings == 2] = 0

    rows = probed("trim", folder)
    assert rows["outer rings dropped: 1"][:2] == [rise(folder, without_rim), 63]  # 12 of 19 cells
    assert rows["ring 0 (RMS)"][0] > rows["ring 2 (RMS)"][0]  # it collects 7 products, not 1 or 2
    plans = [row for label, row in probed("round", folder, "--bits=8").items() if "thirds" in label]
    assert [stored for _, stored in plans] == pytest.approx([3 * 19 * 16] * 3, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_rings_of_the_pyramid(train_one, probed, shared):
    folder = train_one(*SMALL_PYRAMID, f"--ffn={dict(kind='hex', shared=shared)}")
    rows = probed("trim", folder, "--blocks=2")
    assert rows["outer rings dropped: 1"][1] == 86  # 6 of 7 cells
    assert len(rows["ring 1 (RMS)"]) == (1 if shared else 2)
    if not shared:  # each of the 7 cells has its own rows of proj_out, and the middle one is ring 0
        by_cell = weights_in(folder)["blocks.1.ffn.proj_out.weight"].view(7, -1)
        size = by_cell[3].square().mean().sqrt().item()
        assert rows["ring 0 (RMS)"][1] == pytest.approx(size, abs=1e-4)


@pytest.mark.slow
def test_trained_states_and_unseen_shifts(train_one, probed):
    layer = dict(kind="matrix", side=4, offsets=[(0, 0), (1, 1)])
    folder = train_one("--model=pyramid", f"--ffn={layer}")
    rows = probed("states", folder)
    assert rows["trained state 1"] == [0] and "unseen shift (1, 1) in block 1" not in rows
    assert rows["trained state 2"] == [rise(folder, lambda model: model.set_step(1))]
    moved = rise(folder, ffn=layer | dict(offsets=[(3, 1)]))
    assert rows["unseen shift (3, 1) in block 1"] == [moved]


@pytest.mark.slow
def test_a_fixed_queens_mask_suffers_from_another(train_one, probed):
    folder = train_one("--model=pyramid", f"--ffn={dict(kind='queens', side=6, placement=0)}")
    assert probed("states", folder)["unseen queens placement 1"][0] > 0.05


@pytest.mark.slow
def test_exact_match_counts_only_whole_answers_to_unseen_problems(train_one, tmp_path, probed):
    # The model learns that everything is 7, since the training text says so.
    seen = "".join(f"{a}{sign}{b}=7\n" for a in range(1, 9) for b in range(1, 9) for sign in "+*")
    (tmp_path / "train.txt").write_text(
        seen.replace("3+4=7\n", "").replace("7*7=7\n", "").replace("2+2=7\n", "")
    )
    (tmp_path / "val.txt").write_text("3+4=7\n2+2=4\n7*7=77\n1+6=7\n")
    files = ("--input", tmp_path / "train.txt", "--val", tmp_path / "val.txt")
    run(prepare, *files, "--out_dir", tmp_path / "data")
    folder = train_one(f"--dataset={tmp_path / 'data'}", "--max_iters=150", "--eval_interval=150")
    expected = {"addition": [50, 1, 2], "multiplication": [0, 0, 1], "all": [33.3, 1, 3]}
    expected |= {"2-digit addition": [0, 0, 100], "2-digit multiplication": [0, 0, 100]}
    assert probed("arithmetic", folder) == expected


def test_larger_numbers_are_asked_and_marked(train_one, tmp_path, probed, monkeypatch):
    def adder(model, prompt, *args, **options):  # it adds, whatever the sign
        a, b = map(int, re.findall(r"\d+", tokenizer.decode(prompt)))
        return tokenizer.encode(f"{a + b}\n").tolist()

    lines = (f"{a}+{b}={a + b}\n{a}*{b}={a * b}\n" for a in range(10) for b in range(10))
    (tmp_path / "sums.txt").write_text("".join(lines))
    folder = train_one(f"--dataset={tmp_path / 'sums.txt'}", "--max_iters=1")
    _, tokenizer = load_model(load_checkpoint(folder))
    monkeypatch.setattr("nanopoly.lab.probes.text._greedy", adder)
    rows = probed("arithmetic", folder)
    assert (rows["2-digit addition"][0], rows["2-digit multiplication"][0]) == (100, 0)


@pytest.mark.parametrize(
    "name, why", [("trim", "only hexagons"), ("states", "changes with"), ("arithmetic", "12+34")]
)
def test_a_probe_that_does_not_apply_says_why(trained, name, why):
    assert why in refusal(probe, name, "--out_dir", trained)


def test_data_that_has_moved_can_be_named(train_one, tmp_path, probed):
    folder = train_one(f"--data_dir={tmp_path / 'data'}")
    expected, (stored,) = probed("pmi", folder), (tmp_path / "data").glob("text-*")
    shutil.move(stored, tmp_path / "moved")
    assert "--dataset" in refusal(probe, "pmi", "--out_dir", folder)
    assert probed("pmi", folder, "--dataset", tmp_path / "moved") == expected


def test_a_saved_table_is_the_printed_one(trained, probed, tmp_path):
    path = tmp_path / "table.json"
    probed("noise", trained, "--eval_tokens=200", f"--save={path}")
    printed = probed("ablate", trained, "--eval_tokens=200", f"--save={path}")
    saved = load_json(path)
    assert saved["probe"] == "ablate" and "--eval_tokens=200" in saved["command"]
    cells = saved["columns"][str(trained)]
    assert {label: [float(cell)] for label, cell in cells.items()} == printed


def test_saving_replaces_nothing_but_a_probes_table(trained, tmp_path):
    shutil.copy(trained / "result.json", tmp_path)
    (tmp_path / "mine.json").write_text("[1]")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in [*before, tmp_path / "best.pt", tmp_path / "missing/table.json"]:
        assert path.name in refusal(probe, "noise", "--out_dir", trained, f"--save={path}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
