import doctest
import re
import shutil

import pytest
from commands import ROOT

from nanopoly.files import load_json

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "results/README.md"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_lesson_runs_and_its_numbers_are_right():
    path = str(ROOT / "docs/lesson.md")
    outcome = doctest.testfile(path, module_relative=False, encoding="utf-8")
    assert outcome.failed == 0 and outcome.attempted > 40


@pytest.mark.parametrize(
    "study, arm",
    [("triplu_char", "swiglu"), ("triplu_char", "triplu"), ("triplu_best_rates", "swiglu")],
)
def test_the_lesson_quotes_stored_runs(study, arm):
    runs = load_json(ROOT / f"results/{study}/study.json")["runs"]
    losses = ", ".join(f"{run['best']['val_loss']:.4f}" for run in runs if run["arm"] == arm)
    assert f"[{losses}]" in (ROOT / "docs/lesson.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
