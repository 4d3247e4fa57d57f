"""`python math_shapes.py ...` as a user runs it."""

import json
import shlex
import subprocess
import sys

import pytest

import math_shapes
from lab import math_cli


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lab.math_report._RANDOM_PATTERNS", 100)

    def output(command):
        math_cli.run(shlex.split(command))
        return " ".join(capsys.readouterr().out.split())

    return output


def test_the_script_runs_from_any_folder(tmp_path):
    command = [sys.executable, math_shapes.__file__, "ring"]
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout
    assert b"5 32 16 24 31 yes 24 to 31" in b" ".join(text.split())
    assert all(mark in text for mark in (b"[proved]", b"[numerical]", b"[cited]"))


@pytest.mark.parametrize(
    "command, expected",
    [
        ("closure", "x ≤ y, x ≤ 0.7, y ≥ 0.3 5 stable yes 0.09467"),
        ("pick", "gaps for 0 of 300"),
        ("hex", "rings 1, 3 20.41 6"),
        ("hex --radius 1", "ring 1 4.43 2"),
        ("pick --polygon '0,0 1000000000,0 0,1'", "too large"),
        ("pick --polygon '0,0 1,0 1000,1'", "your polygon 3 3 9 6 6"),  # x^2000 underflows
        ("ring --search drop-one --tries 2 --steps 5", "No exact fit"),
    ],
)
def test_tables(run, command, expected):
    assert expected in run(command)


@pytest.mark.parametrize(
    "command, expected",
    [
        ("closure --polygon '0,1 1/2,.5 1, 1'", "your polygon 3 stable"),
        ("pick --polygon '-2,0 2,0 -2,4' --lattice triangular", "15 12 225 45 45"),
        ("ring --k 4", "4 16 16 – 16 yes 16"),
        ("ring --search symmetric", "Found 7 terms"),
        ("hex --radius 2 --rings 1 4", "rings 1, 4"),
    ],
)
def test_the_users_own_case_is_printed_and_drawn(run, tmp_path, command, expected):
    assert expected in run(f"{command} --plot picture.svg")
    assert (tmp_path / "picture.svg").read_text(encoding="utf-8").count("<path") > 20


def test_a_search_saves_its_record(run, tmp_path):
    run("ring --search random --save record.json")
    record = json.loads((tmp_path / "record.json").read_text())
    assert record["rank"] == len(record["factors"][0]) == 7
    assert record["path"][0]["error"] < 1e-20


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
        ("hex --radius 17", "1 to 16"),
        ("hex --far 1000", "far links"),
        ("square", "invalid choice"),
    ],
)
def test_a_mistake_gets_one_line_and_no_table(run, capsys, command, reason):
    with pytest.raises(SystemExit) as stop:
        run(command)
    out, err = capsys.readouterr()
    assert stop.value.code == 2 and out == ""
    assert reason in err and err.count("\n") == 1
