"""What both lessons share, and the first one. `make lesson` runs each .md into its .ipynb."""

import ast
import base64
import re
import shutil

import jupytext
import nbformat
import pytest
from commands import ROOT, start
from nbclient import NotebookClient

from nanopoly.files import load_json
from nanopoly.lab.study.report import best_arms

SOURCE, STORED = ROOT / "docs/lesson.md", ROOT / "docs/lesson.ipynb"
both_lessons = pytest.mark.parametrize("name", ["lesson", "lesson2"])


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", []))
    return cell


def printed(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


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
def test_opened_alone_it_says_how_to_install_and_finds_a_clone_beside_it(name, tmp_path):
    notebook = jupytext.read(ROOT / f"docs/{name}.md")
    assert "%pip install git+URL" in notebook.cells[0].source
    finding, _ = tagged(notebook, "setup").source.split("import matplotlib")
    script = finding + "from nanopoly import TOP; print(TOP)"
    folder = tmp_path / "content"
    folder.mkdir()
    _, error = start("-I", "-S", "-c", script, cwd=folder).communicate()  # sees nothing installed
    assert "pip install" in error.splitlines()[-1]
    (folder / "nanopoly").mkdir()
    shutil.copytree(ROOT / "nanopoly", folder / "nanopoly/nanopoly")
    found, _ = start("-E", "-S", "-c", script, cwd=folder).communicate()
    assert found.strip() == str((folder / "nanopoly").resolve())


# ---- The stored studies that it quotes ----


def test_the_lesson_trains_at_the_learning_rates_that_the_league_chose():
    runs = load_json(ROOT / "results/league/study.json")["runs"]
    text = SOURCE.read_text(encoding="utf-8")
    rates = ast.literal_eval(re.search(r"(?m)^rates = (\{.*\})", text)[1])
    assert rates == {run["arm"]: run["learning_rate"] for run in runs if run["arm"] in rates}


def test_the_triangle_beat_the_mlp_and_lost_to_swiglu():
    arms = {arm.name: arm for arm in best_arms(load_json(ROOT / "results/league/study.json"))}
    assert max(arms["triangle"].differences(arms["mlp"], "nats")) < 0
    assert min(arms["triangle"].differences(arms["swiglu"], "nats")) > 0


# ---- Running it ----


def run_in_a_checkout(notebook, folder):
    """In a copy of the code, which the lesson must leave as it found it."""
    skipped = shutil.ignore_patterns(".*", "__pycache__", "data", "out")
    shutil.copytree(ROOT, folder, ignore=skipped)
    before = set(folder.rglob("*"))
    NotebookClient(notebook, resources=dict(metadata=dict(path=folder / "docs"))).execute()
    assert not [path for path in set(folder.rglob("*")) - before if "__pycache__" not in path.parts]


# A last cell, which prints what the prose relies on.
NUMBERS = """
print(dict(
    ffn_share=count(block.ffn) / count(block),
    toy_weights={count(ffns[0]) for ffns in fits.values()},
    inside={key: [error(f, targets[key[0]], inside) for f in ffns] for key, ffns in fits.items()},
    outside={key: [error(f, targets[key[0]], ~inside) for f in ffns] for key, ffns in fits.items()},
    alpha=layer.alpha,
    slopes=list(slopes.values()),
    scales=[each(tokens).std().item() for each, _, _ in fresh.values()],
    sums=sums.tolist(),
    losses=[history[-1]["val_loss"] for history in histories.values()],
    duel=[len(differences), mean, margin],
    trials=list(study["tuning"]["learning_rate"].values()),
))
"""


@pytest.mark.slow
def test_the_lesson_runs_with_no_compiler_and_its_numbers_are_right(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "nothing_compiled"))
    notebook, stored = jupytext.read(SOURCE), nbformat.read(STORED, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(NUMBERS))
    run_in_a_checkout(notebook, tmp_path / "checkout")
    found = ast.literal_eval(printed(notebook.cells[-1]))
    assert len(pictures(notebook)) == len(pictures(stored))

    assert found["ffn_share"] == pytest.approx(2 / 3, abs=0.01)

    assert tagged(notebook, "triplu").outputs[0].data["text/plain"] == "True"
    assert len(found["toy_weights"]) == 1
    inside, outside = found["inside"], found["outside"]
    assert max(outside["x · y", "triplu"]) < 0.02
    assert max(inside["x · y", "mlp"]) < 0.15 and min(outside["x · y", "mlp"]) > 1
    mlp, swiglu, triplu = (sum(inside["|x − y|", kind]) for kind in ("mlp", "swiglu", "triplu"))
    assert mlp < swiglu < triplu

    assert round(found["alpha"]) == 13
    assert found["slopes"] == pytest.approx([1, 2, 3, 3], abs=0.15)
    mlp, _, triplu, without_alpha = found["scales"]
    assert without_alpha < mlp / 10 and mlp / 1.5 < triplu < mlp * 1.5

    assert found["sums"] == [[20, 18, 6], [37, 14, 3], [47, 12, 1]]
    assert re.fullmatch(r"Skipped: .*\n", printed(tagged(notebook, "fused")))

    # Loosely, since each version of Python has its own text. On 3.11, both are near 1.45.
    swiglu, triplu = found["losses"]
    assert 1.1 < swiglu < 1.8 and abs(swiglu - triplu) < 0.06

    seeds, mean, margin = found["duel"]
    assert seeds == 24 and mean + margin < 0
    for (_, too_low), (_, best), (_, too_high) in found["trials"]:
        assert min(too_low, too_high) - best > abs(mean)

    answers = printed(tagged(notebook, "answers"))
    assert answers == printed(tagged(stored, "answers"))
    gradient = "[104.0, 44.0, 10.0] [104.0, 44.0, 10.0]"
    right = "[8, -1]", "4.9", "192 192", "74.0 74.0", gradient, "line 3", "-0.010 ± 0.020"
    assert all(map(str.endswith, answers.splitlines(), right)) and answers.count("\n") == len(right)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_optional_cell_fuses_where_there_is_a_compiler(tmp_path):
    notebook = jupytext.read(SOURCE)
    notebook.cells = [tagged(notebook, "setup"), tagged(notebook, "fused")]
    run_in_a_checkout(notebook, tmp_path / "checkout")
    assert printed(notebook.cells[-1]).endswith("the same sums: True\n")
