"""What both lessons share, and the first one. `make lesson` runs each .md into its .ipynb."""

import ast
import base64
import math
import re
import shutil
import timeit

import jupytext
import nbformat
import pytest
import torch
from commands import ROOT, start
from nbclient import NotebookClient

import minimal
from nanopoly import model_shapes, model_triplu
from nanopoly.files import load_json
from nanopoly.lab.study.report import best_arms

SOURCE, STORED = ROOT / "docs/lesson.md", ROOT / "docs/lesson.ipynb"
both_lessons = pytest.mark.parametrize("name", ["lesson", "lesson2"])


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", []))
    return cell


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def numbers(notebook, tag, pattern):
    """For each line that the cell printed, the numbers that the pattern finds in it."""
    lines = printed(tagged(notebook, tag)).replace(",", "").splitlines()
    return [[float(number) for number in re.findall(pattern, line)] for line in lines]


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return [output.data["image/png"] for output in outputs if "image/png" in output.get("data", {})]


@both_lessons
def test_the_notebook_is_made_from_its_source(name):
    def cells(path):
        return [(c.cell_type, c.source, c.metadata.get("tags")) for c in jupytext.read(path).cells]

    assert cells(ROOT / f"docs/{name}.ipynb") == cells(ROOT / f"docs/{name}.md"), (
        "run `make lesson`"
    )


@both_lessons
def test_the_notebook_is_stored_as_run_with_its_pictures(name):
    path = ROOT / f"docs/{name}.ipynb"
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert len(pictures(notebook)) == sum("plt.show()" in cell.source for cell in code)
    assert path.stat().st_size < 1_000_000
    words = re.sub(r'"image/png": ".*"', "", path.read_text(encoding="utf-8"))
    assert not re.findall(r'"stderr"|[\s"\']/\w+/|\b[A-Z]:\\\\', words)  # no warning, and no path


def test_the_readmes_picture_is_the_notebooks():
    picture = tagged(nbformat.read(STORED, 4), "readme").outputs[0].data["image/png"]
    assert (ROOT / "docs/img/why_multiply.png").read_bytes() == base64.b64decode(picture)


@both_lessons
def test_the_first_cell_finds_a_clone_as_in_colab_and_installs_nothing(name, tmp_path):
    setup = tagged(jupytext.read(ROOT / f"docs/{name}.md"), "setup").source
    finding, _ = setup.split("import matplotlib")
    script = finding + "from nanopoly import TOP; print(TOP)"
    content = tmp_path / "content"
    content.mkdir()
    _, error = start("-I", "-S", "-c", script, cwd=content).communicate()  # sees nothing installed
    assert "%cd" in error.splitlines()[-1]

    clone = content / "nanopoly"
    (clone / "docs").mkdir(parents=True)
    shutil.copytree(ROOT / "nanopoly", clone / "nanopoly")
    # Colab keeps its first folder on the path. From there, the clone looks like an empty package.
    script = f"import sys; sys.path.insert(0, {str(content)!r})\n{script}"
    for folder in content, clone, clone / "docs":
        found, _ = start("-I", "-S", "-c", script, cwd=folder).communicate()
        assert found.strip() == str(clone.resolve())


def test_the_lessons_loop_ends_on_the_weights_of_minimal_py(text_file, monkeypatch):
    lesson = dict(torch=torch, F=torch.nn.functional, math=math, model_triplu=model_triplu)
    lesson["topics"] = {"animals": text_file.read_text(encoding="utf-8")}
    for cell in jupytext.read(SOURCE).cells:
        if "loop" in cell.metadata.get("tags", []):
            exec(cell.source, lesson)
    assert lesson["STEPS"] == minimal.STEPS
    lesson["STEPS"] = 4
    ours, _ = lesson["train"]("triplu", minimal.LEARNING_RATE, seed=1)

    trained = []
    monkeypatch.setattr(minimal, "STEPS", 4)
    monkeypatch.setattr(minimal.GPT, "generate", lambda gpt, ids, **_: trained.append(gpt) or ids)
    minimal.main(text_file)
    torch.testing.assert_close(ours.state_dict(), trained[0].state_dict())


# ---- The stored studies that it quotes ----


def test_the_lesson_trains_at_the_learning_rates_that_the_league_chose():
    runs = load_json(ROOT / "results/league/study.json")["runs"]
    text = SOURCE.read_text(encoding="utf-8")
    rates = ast.literal_eval(re.search(r"(?m)^learning_rates = (\{.*\})", text)[1])
    assert rates == {run["arm"]: run["learning_rate"] for run in runs if run["arm"] in rates}


def test_the_triangle_beat_the_mlp_and_lost_to_swiglu():
    arms = {arm.name: arm for arm in best_arms(load_json(ROOT / "results/league/study.json"))}
    assert max(arms["triangle"].differences(arms["mlp"], "nats")) < 0
    assert min(arms["triangle"].differences(arms["swiglu"], "nats")) > 0


# ---- Running it ----


def shortened(source, edits):
    text = source.read_text(encoding="utf-8")
    for full, short in edits.items():
        assert text.count(full) == 1
        text = text.replace(full, short)
    return jupytext.reads(text, "md")


def run_in_a_checkout(notebook, folder):
    """In a copy of the code, which the lesson must leave as it found it."""
    skipped = shutil.ignore_patterns(".*", "out", "data")
    shutil.copytree(ROOT, folder, ignore=skipped)
    shutil.copytree(ROOT / "nanopoly/data", folder / "nanopoly/data")  # this one is code
    before = set(folder.rglob("*"))
    NotebookClient(notebook, resources=dict(metadata=dict(path=folder / "docs"))).execute()
    assert not [path for path in set(folder.rglob("*")) - before if "__pycache__" not in path.parts]


def check_what_every_run_must_show(notebook):
    _, *rows = numbers(notebook, "toy", r"\d\.\d+(?= |$)")
    inside = [row[-6:-3] for row in rows]  # of the MLP, SwiGLU and TriPLU, for each target
    outside = [row[-3:] for row in rows]
    assert max(outside[2]) < 0.02
    assert max(inside[0]) < 0.15 and min(outside[0]) > 1
    mlp, swiglu, triplu = map(sum, inside[3:])
    assert mlp < swiglu < triplu

    answers = numbers(notebook, "answers", r"(?<=[ \[])-?[\d.]+")
    units, totals, gradients, wrapped, interval = answers
    assert (units, totals, wrapped) == ([192], [74, 74], [9, 3])
    assert (gradients, interval) == ([104, 44, 10] * 2, [-0.01, 0.02])


def test_the_prose_describes_the_stored_run():
    stored = nbformat.read(STORED, 4)
    check_what_every_run_must_show(stored)
    (swiglu,), (triplu,) = numbers(stored, "race", r"\d\.\d+")
    assert 1.1 < swiglu < 1.8 and abs(swiglu - triplu) < 0.03
    assert printed(tagged(stored, "fused")).endswith("True\n")


# Every cell runs, but with one learning rate for the small layers, and briefly for the GPTs.
SHORTER = {
    "[0.003, 0.01, 0.03, 0.1, 0.3, 1]": "[0.1]",
    "STEPS = 700": "STEPS = 5",
    "ids[cut:]": "ids[-1000:]",
    "max_new_tokens=150": "max_new_tokens=5",
}
# A last cell, which prints what the prose relies on.
NUMBERS = """
unpaired = torch.tensor(pairs).var(1).sum().sqrt()
print(dict(
    ffn_share=count(block.ffn) / count(block),
    toy_weights={count(ffns[0]) for ffns in fits.values()},
    alpha=FFNS["triplu"](96).alpha,
    slopes=list(slopes.values()),
    scales=[each(tokens).std().item() for each, _, _ in fresh.values()],
    sums=sums.tolist(),
    multipliers=[model.blocks[0].ffn.proj_out.alpha.item() for model in models.values()],
    duel=[len(differences), mean, margin],
    noise=[unpaired.item(), torch.tensor(differences).std().item()],
    trials=list(study["tuning"]["learning_rate"].values()),
))
"""


@pytest.mark.slow
def test_the_lesson_runs_with_no_compiler_and_its_numbers_are_right(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "nothing_compiled"))
    notebook = shortened(SOURCE, SHORTER)
    notebook.cells.append(nbformat.v4.new_code_cell(NUMBERS))
    run_in_a_checkout(notebook, tmp_path / "checkout")
    found = ast.literal_eval(printed(notebook.cells[-1]))
    assert len(pictures(notebook)) == len(pictures(nbformat.read(STORED, 4)))
    check_what_every_run_must_show(notebook)

    assert found["ffn_share"] == pytest.approx(2 / 3, abs=0.01)
    assert len(found["toy_weights"]) == 1

    assert round(found["alpha"]) == 13
    assert found["slopes"] == pytest.approx([1, 2, 3, 3], abs=0.15)
    mlp, _, triplu, without_alpha = found["scales"]
    assert without_alpha < mlp / 10 and mlp / 1.5 < triplu < mlp * 1.5

    assert found["sums"] == [[20, 18, 6], [37, 14, 3], [47, 12, 1]]
    assert printed(tagged(notebook, "fused")).startswith("Skipped")

    swiglu, triplu = found["multipliers"]
    assert round(swiglu / triplu) == 5

    seeds, mean, margin = found["duel"]
    assert seeds == 24 and mean + margin < 0
    assert found["noise"] == pytest.approx([0.0063, 0.0048], abs=5e-5)
    costs_of_doubling = []
    for (_, too_low), (_, best), (_, too_high) in found["trials"]:
        assert min(too_low, too_high) - best > abs(mean)
        costs_of_doubling.append(too_high - best)
    swiglu, triplu = costs_of_doubling
    assert triplu / swiglu == pytest.approx(1.5, abs=0.1)


@pytest.mark.slow
def test_the_optional_cell_compares_the_two_forms_where_compiling_works(monkeypatch, capsys):
    """test_shapes.py compiles the sweep for real."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    source = tagged(jupytext.read(SOURCE), "fused").source
    exec(source, dict(torch=torch, timeit=timeit, model_shapes=model_shapes))
    assert capsys.readouterr().out.endswith("True\n")
