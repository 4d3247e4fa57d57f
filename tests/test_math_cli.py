"""`python math_shapes.py ...` as a user runs it."""

import json
import shlex
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from commands import ROOT, refusal
from matplotlib.figure import Figure

import math_shapes
from nanopoly.lab.math import command_line as math_cli
from nanopoly.lab.math import pictures
from nanopoly.lab.math import tables as math_tables


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(math_tables, "_RANDOM_PATTERNS", 100)

    def output(command):
        math_cli.main(shlex.split(command))
        return " ".join(capsys.readouterr().out.replace("|", "").split())

    return output


@pytest.fixture
def figures(monkeypatch):
    """Each figure that is saved, by its file's name."""
    saved, save = {}, Figure.savefig

    def spy(figure, path, **options):
        save(figure, path, **options)
        saved[path.name] = figure

    monkeypatch.setattr(Figure, "savefig", spy)
    return saved


@pytest.mark.slow
def test_the_script_runs_from_any_folder(tmp_path):
    command = [sys.executable, math_shapes.__file__, "ring"]
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert b"5 32 16 24 31 yes 24 to 31" in b" ".join(text.replace(b"|", b"").split())
    assert all(mark in text for mark in (b"[proved]", b"[numerical]", b"[cited]"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, expected",
    [
        ("closure", "x ≤ y, x ≤ 0.7, y ≥ 0.3 5 stable yes 0.09467"),
        ("closure", "AB no (AB + BA)/2 yes A³ yes"),
        ("closure --polygon '0,1 1/2,.5 1, 1'", "your polygon 3 stable"),
        ("pick", "gaps for 0 of 300"),
        ("pick --polygon '0,0 1,0 0,1'", "shape ∣P∣ B naive 4∣P∣ − B − 3"),
        ("hex", "rings 1, 3 20.41 6"),
        ("hex --radius 1", "ring 1 4.43 2"),
        ("pick --polygon '0,0 1000000000,0 0,1'", "too large"),
        ("pick --polygon '0,0 1,0 1000,1'", "your polygon 3 3 9 6 6"),  # x^2000 underflows
        ("ring --search random", "Found 7 terms"),
        ("ring --search drop-one --tries 2 --steps 5", "No exact fit"),
    ],
)
def test_tables(run, command, expected):
    assert expected in run(command)


@pytest.mark.slow
def test_your_shape_is_drawn_with_its_powers(run, figures):
    assert "your polygon 3 nilpotent" in run("closure --polygon '0,1/4 0, 1 .75,1' --plot a.svg")
    panels = figures["a.svg"].axes
    for axes, gap in zip(panels, (0.25, 0.5, 0.75)):  # y ≥ x + gap, with columns to the right
        assert set(map(tuple, axes.patches[0].xy)) == {(gap, 0), (1, 0), (1, 1 - gap)}
    assert set(map(tuple, panels[0].collections[0].get_offsets())) == {(0.25, 0), (1, 0), (1, 0.75)}
    assert panels[3].get_xlabel() == "$R^8$, density 0.00"


@pytest.mark.slow
def test_your_polygon_is_drawn_with_its_points_on_your_lattice(run, figures):
    text = run("pick --polygon '-2,0 2,0 -2,4' --lattice triangular --plot a.png")
    assert "15 12 225 45 45" in text
    for axes, side, points in zip(figures["a.png"].axes, (4, 4, 8), (15, 15, 45), strict=True):
        assert np.hypot(*np.diff(axes.patches[0].xy, axis=0).T) == pytest.approx([side] * 3)
        colours = Counter(map(tuple, axes.collections[-1].get_facecolors()))
        assert sorted(colours.values()) == [points - 3 * side, 3 * side]  # inside, boundary


@pytest.mark.slow
def test_your_ring_is_drawn_with_coefficients_that_make_its_trace(run, figures):
    assert "4 16 16 – 16 yes 16" in run("ring --k 4 --plot a.pdf")
    wheel, table = figures["a.pdf"].axes
    assert len(wheel.texts) == 4 and "at least 16 products" in wheel.get_title()
    drawn = np.array(table.collections[0].get_array())  # (4k, rank)
    assert math_shapes.is_ring_decomposition(np.hsplit(drawn.T, 4))


@pytest.mark.slow
def test_a_search_saves_and_draws_its_record(run, figures, tmp_path):
    assert "Found 7 terms" in run("ring --search symmetric --save record.json --plot a.svg")
    record = json.loads((tmp_path / "record.json").read_text())
    (fit,) = record["path"]
    assert record["rank"] == len(record["factors"][0]) == 7 and fit["error"] < 1e-20
    restarts, probe = figures["a.svg"].axes
    assert list(restarts.lines[0].get_ydata()) == list(np.sqrt(record["restart_errors"]))
    assert probe.lines[0].get_xydata().tolist() == [[fit["norm"], np.sqrt(fit["error"])]]
    assert probe.get_legend() is None  # one point has no slope


@pytest.mark.slow
def test_the_pentagons_probe_is_drawn_with_the_articles_slope(figures, tmp_path):
    record = json.loads((ROOT / "results/math_pentagon.json").read_text())
    pictures.search(record, tmp_path / "a.svg")
    _, probe = figures["a.svg"].axes
    across, up = np.log(probe.lines[0].get_xydata()).T
    assert (up[-1] - up[0]) / (across[-1] - across[0]) == pytest.approx(-2.1, abs=0.05)
    assert "−2.1" in probe.get_legend().texts[0].get_text()


@pytest.mark.slow
def test_your_mask_is_drawn_under_the_products(run, figures):
    assert "rings 1, 3" in run("hex --radius 3 --rings 1 3 --plot a.svg")
    plain, wrapped, _, mask = (axes.collections[0] for axes in figures["a.svg"].axes)
    assert (plain.get_array().min(), plain.get_array().max()) == (1, 37)
    assert wrapped.get_array().tolist() == [37] * 37
    colours = Counter(map(tuple, mask.get_facecolors()))
    assert sorted(colours.values()) == [1, 12, 6 + 18]  # the cell, ring 2, rings 1 and 3


@pytest.mark.parametrize(
    "command, reason",
    [
        ("closure --polygon '0,0 1,0 .2,.2 0,1'", "not convex"),
        ("closure --polygon '0,0 2,0 0,1'", "unit square"),
        ("closure --polygon ''", "degenerate"),
        ("closure --polygon '0,0 1/0,0 0,1'", "cannot read"),
        ("pick --polygon '0,0 1e999999999,0 0,1'", "cannot read"),
        ("pick --polygon '0,0 1.5,0 0,1'", "off the lattice"),
        ("pick --lattice triangular", "needs --polygon"),
        ("pick --plot picture.txt", ".png"),
        ("pick --plot missing/picture.png", "folder"),
        ("ring --k 1000000000000", "3 to 17"),
        ("ring --k 0", "3 to 17"),
        ("ring --rank 6", "needs --search"),
        ("ring --search sat --tries 3", "does not apply"),
        ("ring --search random --k 7", "3 to 5"),
        ("ring --search random --k 99", "3 to 5"),
        ("ring --search random --seconds 0", "from 1 to"),
        ("ring --search random --tries 0", "from 1 to"),
        ("hex --radius 17", "1 to 16"),
        ("hex --far 1000", "far links"),
        ("square", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line_and_no_table(capsys, command, reason):
    message = refusal(math_cli, *shlex.split(command))
    assert reason in message and "\n" not in message
    assert capsys.readouterr() == ("", "")
