"""The tensor of a layer, and `probe.py eigen`, against sums that are written out here."""

import re

import pytest
import torch
from commands import SMALL_PYRAMID, load_dataset, refusal, run
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import get_data_path
from matplotlib.figure import Figure
from matplotlib.font_manager import FontEntry, fontManager
from torch import nn

from nanopoly import model_pyramid, model_shapes, model_triplu, probe, train
from nanopoly.checkpoint import load_checkpoint, load_model
from nanopoly.files import load_json
from nanopoly.lab.probes import eigen as probe_eigen
from nanopoly.lab.probes.polynomial import directions_of, has_degree_two, tensor_of, with_constant
from nanopoly.scoring import score

DEGREE_TWO = {"bilinear", "triangle", "cube", "hexconv", "matrix", "staircase", "local", "queens"}
FILES = {"triplu": model_triplu, "shapes": model_shapes, "pyramid": model_pyramid}


@pytest.mark.parametrize(
    "file, kind", [(name, kind) for name, file in FILES.items() for kind in file.FFNS]
)
def test_exactly_the_kinds_of_degree_two_pass_and_their_tensors_repeat_them(file, kind):
    torch.manual_seed(0)
    options = dict(radius=1) if kind == "hex" else {}
    layer = FILES[file].FFNS[kind](14, **options).requires_grad_(False)
    x = torch.randn(32, 14)
    y = layer(x)
    assert has_degree_two(layer, x, y) == (kind in DEGREE_TWO)
    B = tensor_of(layer, 14)
    error = (torch.einsum("ti,oij,tj->to", x, B, x) - y).norm() / y.norm()
    assert (error < 1e-5) == (kind in DEGREE_TWO)
    assert torch.equal(B, B.mT)


def test_a_known_tensor_with_biases():
    def layer(x):  # (a + 2)(b − 3) = ab − 3a + 2b − 6
        return (x[:, :1] + 2) * (x[:, 1:] - 3)

    B = tensor_of(with_constant(layer, 2), 3)
    assert B.tolist() == [[[0, 0.5, -1.5], [0.5, 0, 1], [-1.5, 1, -6]]]


@pytest.mark.parametrize(
    "layer",
    [lambda x: 2 * x + 1, torch.zeros_like, lambda x: x * x.abs(), lambda x: x**2 + x**3 / 1000],
    ids=["linear", "zero", "scales like a square", "nearly a square"],
)
def test_look_alikes_are_not_of_degree_two(layer):
    x = torch.randn(32, 8)
    assert not has_degree_two(layer, x, layer(x))


def test_directions_are_ordered_by_magnitude():
    values, vectors = directions_of(torch.diag(torch.tensor([1.0, -3, 2])), 2)
    assert values.tolist() == [-3, 2] and vectors.abs().tolist() == [[0, 1, 0], [0, 0, 1]]


# ---- The command ----


@pytest.fixture(scope="module")
def train_one(tiny, tmp_path_factory):
    def train_one(*flags, steps=20):
        folder = tmp_path_factory.mktemp("run")
        short = (f"--max_iters={steps}", f"--eval_interval={steps}", "--eval_tokens=400")
        run(train, *tiny, *short, *flags, f"--out_dir={folder}")
        return folder

    return train_one


@pytest.fixture(scope="module")
def bilinear(train_one):
    return train_one("--ffn=bilinear", "--n_layer=2", steps=100)


@pytest.fixture
def eigen(tmp_path):
    def eigen(folder, *flags):
        path = tmp_path / "eigen.json"
        run(probe, "eigen", f"--out_dir={folder}", "--token=e", f"--save={path}", *flags)
        return load_json(path)["columns"][str(folder)]

    return eigen


def numbers(cell):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*(?:e-\d+)?", cell)]


def opened(folder):
    saved = load_checkpoint(folder)
    model, tokenizer = load_model(saved)
    tokens = load_dataset(saved["data"]["folder"]).splits["val"]
    return model.requires_grad_(False), tokenizer, tokens


def tensor_from_weights(ffn):
    left, right = ffn.proj_in.weight.chunk(2)
    B = ffn.alpha * torch.einsum("ou,ui,uj->oij", ffn.proj_out.weight, left, right)
    return (B + B.mT) / 2


def test_eigenvalues_and_places_are_those_of_the_weights(bilinear, eigen, monkeypatch):
    model, tokenizer, tokens = opened(bilinear)
    model.norm = nn.Identity()  # so that the head's row is exactly the readout
    monkeypatch.setattr(probe, "load_model", lambda *_: (model, tokenizer))
    monkeypatch.setattr(probe_eigen, "_SEARCHED", 128)  # more than the 64 tokens that are scored
    readout = model.head.weight[tokenizer.encode("e")[0]] - model.head.weight.mean(0)
    for number in (1, 2):  # the readout of block 1 must not pass through block 2
        ffn = model.blocks[number - 1].ffn
        values, vectors = torch.linalg.eigh(torch.tensordot(readout, tensor_from_weights(ffn), 1))
        order = values.abs().argsort(descending=True)
        rows = eigen(bilinear, f"--blocks={number}", "--eval_tokens=64", "--directions=5")
        expected = values[order[:5]].tolist()
        assert numbers(rows["largest eigenvalues"]) == pytest.approx(expected, rel=0.01)

    inputs = []
    with ffn.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        model(torch.tensor(tokens[:128].tolist()).view(8, 16))
    x = inputs[0].flatten(0, 1)
    term = values[order[0]] * (x @ vectors[:, order[0]]) ** 2
    places = term.abs().argsort(descending=True).tolist()
    text = tokenizer.decode(tokens).replace("\n", "↵")
    before, after = text[: places[0] + 1][-24:], text[places[0] + 1]
    assert rows["direction 1, place 1"] == f'{term[places[0]]:+.2f} at "{before}" → "{after}"'
    hits = sum(text[place + 1] == "e" for place in places[:50])
    assert numbers(rows["direction 1: the token comes next"]) == [hits, 50]
    added = ffn(x) @ readout
    share = 100 * (1 - (added - term).var() / added.var()).item()
    assert numbers(rows["variance explained by the top 1"]) == [pytest.approx(share, abs=0.06)]


def test_the_losses_are_those_of_a_truncated_tensor(bilinear, eigen, tmp_path):
    before = {path: path.read_bytes() for path in bilinear.rglob("*.*")}
    rows = eigen(bilinear, f"--plot={tmp_path / 'eigen.png'}")
    model, tokenizer, tokens = opened(bilinear)
    losses = [score(model, tokens, 16, tokenizer)["bpc"]]
    assert float(rows["loss as trained"]) == pytest.approx(losses[0], abs=1e-4)
    ffn = model.blocks[1].ffn  # the last block is the default
    U, S, V = torch.linalg.svd(tensor_from_weights(ffn))
    for count in (0, 1, 4):
        B = U[..., :count] * S[:, None, :count] @ V[:, :count]
        ffn.forward = lambda x, B=B: torch.einsum("bti,oij,btj->bto", x, B, x)
        losses.append(score(model, tokens, 16, tokenizer)["bpc"])
        cell = rows[f"loss with the top {count} for each output"]
        assert float(cell) == pytest.approx(losses[-1], abs=1e-4)
    assert len({round(loss, 3) for loss in losses}) == 4  # or a probe that did nothing would pass
    assert (tmp_path / "eigen.png").read_bytes().startswith(b"\x89PNG")
    assert before == {path: path.read_bytes() for path in bilinear.rglob("*.*")}


def test_the_readout_takes_in_a_gain_and_any_norm(train_one, eigen, monkeypatch):
    folder = train_one("--ffn={'kind': 'bilinear', 'rezero': True}")
    model, tokenizer, _ = opened(folder)
    monkeypatch.setattr(probe, "load_model", lambda *_: (model, tokenizer))
    model.norm = nn.RMSNorm(16)
    model.blocks[0].gain.fill_(1e-4)  # too small to change what the norm reads
    plain = numbers(eigen(folder)["largest eigenvalues"])
    model.blocks[0].gain.fill_(-2e-4)
    model.norm.weight.fill_(3)
    scaled = numbers(eigen(folder)["largest eigenvalues"])
    assert scaled == pytest.approx([-6 * value for value in plain], rel=0.02) and all(plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--model=shapes", "--ffn={'kind': 'triangle', 'rescale': True, 'rezero': 'channel'}"],
        ["--ffn=bilinear", "--look_back=2"],
        ["--ffn=bilinear", "--weight_bits=1.58", "--activation_bits=4"],
        [*SMALL_PYRAMID, "--ffn=['queens', None]"],  # 38 wide, under a head that reads 28
    ],
    ids=["rescale and rezero", "look_back", "few bits", "pyramid"],
)
def test_all_directions_together_repeat_the_layer(train_one, eigen, flags):
    rows = eigen(train_one(*flags), "--eval_tokens=200")
    assert rows["block"] == "1" and rows["variance explained by all"] == "100.0%"
    assert numbers(rows["variance explained by the top 1"])[0] < 99


MINE = """
from torch import nn

class Biased(nn.Module):
    def __init__(self, n_embd):
        super().__init__()
        self.proj_in, self.proj_out = nn.Linear(n_embd, 32), nn.Linear(32, n_embd)

    def forward(self, x):
        return self.proj_out(self.proj_in(x) * (self.proj_in(x) + 1))

class Bilinear(Biased):  # in name only
    def forward(self, x):
        return self.proj_out(self.proj_in(x).relu() ** 2)

class Neighbourly(Biased):
    def forward(self, x):
        return super().forward(x.cumsum(1))
"""


@pytest.mark.slow
def test_a_users_layer_is_judged_by_its_outputs(train_one, eigen, tmp_path):
    mine = tmp_path / "mine.py"
    mine.write_text(MINE)
    rows = eigen(train_one(f"--ffn={mine}:Biased"), f"--ffn_file={mine}")
    assert rows["variance explained by all"] == "100.0%"
    for name in ("Bilinear", "Neighbourly"):
        flags = f"--out_dir={train_one(f'--ffn={mine}:{name}')}", f"--ffn_file={mine}"
        assert "degree two" in refusal(probe, "eigen", "--token=e", *flags)


def test_triplu_is_refused_in_one_line(trained):
    message = refusal(probe, "eigen", f"--out_dir={trained}", "--token=e")
    assert "degree two" in message and "\n" not in message


@pytest.mark.parametrize(
    "words, cause",
    [
        ("eigen", "--token=h"),
        ("eigen --token=the", "is 3; try 't'"),
        ("eigen --token=Z", "not in its vocabulary"),
        ("eigen --token=e --blocks=1,2", "one block"),
        ("eigen --token=e --blocks=3", "no block 3"),
        ("eigen --token=e --directions=0", "at least 1"),
        ("eigen --token=e --plot=best.pt", ".png"),
        ("eigen --token=e --plot=missing/a.png", "folder that exists"),
        ("eigen --token=e --plot=a.png --out_dir=other", "one folder"),
        ("ablate --plot=a.png", "do not apply"),
    ],
)
def test_a_mistake_is_named(bilinear, words, cause):
    assert cause in refusal(probe, *words.split(), f"--out_dir={bilinear}")


def test_a_layer_too_wide_for_memory_is_refused_before_the_work(bilinear, monkeypatch):
    monkeypatch.setattr(probe_eigen, "_WIDEST", 15)
    monkeypatch.delattr("nanopoly.lab.probes.polynomial.tensor_of")
    assert "16 wide" in refusal(probe, "eigen", "--token=e", f"--out_dir={bilinear}")


def chinese_font(path):
    """It has ASCII and one Chinese character, all of them blank."""
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "blank"])
    builder.setupCharacterMap(dict.fromkeys([*range(32, 127), ord("猫")], "blank"))
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in (".notdef", "blank")})
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "blank"], (500, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Blank", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return FontEntry(str(path), "Blank")


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("has_font, shown", [(True, "'猫'"), (False, r"'\u732b'")])
def test_the_title_shows_a_character_if_a_font_has_it(has_font, shown, tmp_path, monkeypatch):
    fonts = [font for font in fontManager.ttflist if font.fname.startswith(get_data_path())]
    if has_font:
        fonts.append(chinese_font(tmp_path / "blank.ttf"))
    monkeypatch.setattr(fontManager, "ttflist", fonts)
    figure = Figure()
    monkeypatch.setattr(probe_eigen, "Figure", lambda **_: figure)
    probe_eigen._plot(tmp_path / "a.png", "'猫'", torch.ones(2), {0: 1.0}, 1.0)
    assert figure.get_suptitle() == shown
