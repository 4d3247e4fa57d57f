"""The second lesson: its prose against its stored run, and its code in a shortened run."""

import ast
import re

import jupytext
import nbformat
import pytest
import torch
from commands import ROOT
from test_lesson import numbers, pictures, printed, run_in_a_checkout, shortened, tagged

from nanopoly import math_hex, model_pyramid

SOURCE = ROOT / "docs/lesson2.md"
STORED = nbformat.read(ROOT / "docs/lesson2.ipynb", 4)


def function_in(tag, name):
    cell = ast.parse(tagged(jupytext.read(SOURCE), tag).source)
    (function,) = (node for node in cell.body if getattr(node, "name", "") == name)
    return function


def test_the_pyramid_is_drawn_as_the_model_merges_its_cells():
    names = {}
    exec(ast.unparse(function_in("pyramid", "cells_read_by")), names)
    config = model_pyramid.GPTConfig(vocab_size=2, block_size=2, ffn=None)
    model = model_pyramid.GPT(config)
    for block, fine, coarse, channels in (1, 12, 6, 2), (3, 6, 3, 6):
        cells, merged = math_hex.hexagon(fine), math_hex.hexagon(coarse)
        one_cell_on = torch.eye(len(cells)).repeat_interleave(channels, dim=1)
        outputs = model.bottlenecks[block].formula(one_cell_on)
        reads = outputs.unflatten(1, (len(merged), -1)).any(2)  # (fine cell, coarse cell)
        for cell, column in zip(merged, reads.T):
            read = {cells[n] for n in column.nonzero().flatten()}
            assert read == names["cells_read_by"]([cell]) & set(cells)


def check_what_every_run_must_show(notebook):
    leads = numbers(notebook, "lead", r"[+-]\d+")
    bilinear, triplu = leads[: len(leads) // 2], leads[len(leads) // 2 :]
    assert all(seen > 1000 and abs(seen + unseen) <= 1 for seen, unseen in bilinear)
    assert all(unseen > 1000 for _, unseen in triplu)

    errors = [error for (error,) in numbers(notebook, "repeats", r"\d\.\d+")]
    assert len(errors) == 11 and max(errors[:8]) < 1e-5 < 0.01 < min(errors[8:])

    for right, purity in numbers(notebook, "two", r"(\d+)%"):
        assert right > 90 and purity > 50

    (trained,), kept = numbers(notebook, "checks", r"\d\.\d+")
    assert kept[0] > kept[3] > kept[-1] == pytest.approx(trained, abs=0.0011)

    for two_too_few, one_too_few, enough, _ in numbers(notebook, "ranks", r"units: (\d+)"):
        assert two_too_few == one_too_few == 0 < enough
    assert re.findall(r"\d+|True", printed(tagged(notebook, "exact"))) == ["7", "True", "6"]

    pyramid, _ = numbers(notebook, "pyramid", r"triangles (\d+)%")
    assert pyramid == [1]
    *pyramids, (flat_gap, flat_margin) = numbers(notebook, "study", r"-?\d\.\d+(?= ±|$)")[2:]
    assert len(pyramids) == 3 and all(abs(gap) < margin for gap, margin in pyramids)
    assert flat_gap + flat_margin < 0

    size, signs, units = numbers(notebook, "answers", r"-?\d+\.?\d*")
    assert (size[-2:], signs[-2:], units[-1]) == ([28_385_280, 24], [-1, 1], 3)


def test_the_prose_describes_the_stored_run():
    check_what_every_run_must_show(STORED)
    bilinear, mlp, swiglu, triplu = numbers(STORED, "three", r"(\d+)%")
    assert max(bilinear) < 100 / 11 < min(mlp + swiglu) and max(mlp + swiglu) < 90 < min(triplu)
    rates = [rate for (rate,) in numbers(STORED, "three", r"rate (\S+)")]
    assert min(rates) > 0.03 and max(rates) < 10  # none was at an end of those that were tried

    for_g, for_n, for_f = printed(tagged(STORED, "places")).splitlines()[::6]
    assert re.search(r"'g', 4\d [\w ]+ 'in'", for_g)
    assert re.search(r"'n', 2\d [\w ]+ 'me', 1\d [\w ]+ 'ue'", for_n)
    assert re.search(r"'f', 4\d [\w ]+ 're'", for_f)
    none, one, _, sixteen, _, whole = numbers(STORED, "checks", r"\d\.\d+")[1]
    assert (none - one) / (none - whole) == pytest.approx(0.3, abs=0.03)
    assert (none - sixteen) / (none - whole) == pytest.approx(0.9, abs=0.03)


# Every cell runs, but with less tuning, fewer seeds and a shorter run of the language model.
SHORTER = {
    "RATES = [0.03, 0.1, 0.3, 1, 3, 10]": "RATES = [0.1]",
    "SEEDS = [1, 2, 3]": "SEEDS = [1]",
    "max_iters=700": "max_iters=30, eval_tokens=1000",
    "enumerate(NAMES)": 'enumerate(["bilinear", "triplu"])',
    "steps=2000": "steps=600",
    '.splits["val"].copy()': '.splits["val"][:1000].copy()',
}
# A last cell, which prints what part 2's prose says of its picture.
WIRING = "print([joins.sum((1, 2)).tolist() for joins in wiring.values()])"


@pytest.mark.slow
def test_the_lesson_runs_and_its_numbers_are_right(tmp_path):
    notebook = shortened(SOURCE, SHORTER)
    notebook.cells.append(nbformat.v4.new_code_cell(WIRING))
    run_in_a_checkout(notebook, tmp_path / "checkout")
    assert len(pictures(notebook)) == len(pictures(STORED))
    check_what_every_run_must_show(notebook)
    assert printed(tagged(notebook, "study")) == printed(tagged(STORED, "study"))

    squares = ast.literal_eval(printed(notebook.cells[-1]))  # of each sum, in each picture
    bilinear, triangle, wrapped, cube, hexagons, matrix = squares
    assert (bilinear, triangle, wrapped) == ([2] * 4, [6, 5, 4, 3, 2, 1], [6] * 6)
    assert (cube, matrix) == ([16] * 12, [3, 4, 4, 3])
    assert (hexagons[9], hexagons[0], sum(hexagons)) == (2 * 7, 2 * 1, 2 * 49)
