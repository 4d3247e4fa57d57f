import argparse
import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
from commands import ROOT, run

from nanopoly import train
from nanopoly.lab.study import plan

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "results/README.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text(encoding="utf-8"))
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


# ---- What the manual shows, works ----

TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES).replace("\\\n", " ")
SHOWN = re.findall(r"(?m)(?:^python |`python |\[`(?=study))(\w+)\.py (?!\.\.\.)([^`\n>]+)", TEXT)
SHOWN = [(name, words) for name, words in SHOWN if name != "minimal"]  # it has no flags
GUEST_PAGE = ROOT / "docs/add_your_own_ffn.md"


class Accepted(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, words", sorted({pair for pair in SHOWN if not re.search("FILE|NAME", pair[1])})
)
def test_a_command_takes_the_words_that_the_manual_shows(name, words, tmp_path, monkeypatch):
    """Each is stopped where its real work would begin."""

    def accept(*args, **_):
        raise Accepted

    monkeypatch.chdir(tmp_path)
    for folder in ("out/quickstart", "results", "docs/img", "tests"):
        Path(folder).mkdir(parents=True)
    shutil.copy(ROOT / "tests/guest_layers.py", "tests")
    shutil.copy(ROOT / "model_triplu.py", "model_mine.py")
    Path("squashed.py").write_text("base = 'quickstart.py'")
    examples = re.findall(r"(?s)```python\n(.*?)```", GUEST_PAGE.read_text(encoding="utf-8"))
    Path("mine.py").write_text(examples[0], encoding="utf-8")
    Path("activations.py").write_text(examples[-1], encoding="utf-8")
    script = importlib.import_module(
        f"nanopoly.{name}".replace("math_shapes", "lab.math.command_line")
    )
    if name in ("train", "study"):
        monkeypatch.setattr(train if name == "train" else plan, "starting_point", accept)
    else:
        for method in ("parse_args", "parse_intermixed_args"):
            real = getattr(argparse.ArgumentParser, method)
            monkeypatch.setattr(argparse.ArgumentParser, method, lambda *a, f=real: accept(f(*a)))
    with pytest.raises(SystemExit if "--help" in words else Accepted):
        run(script, *shlex.split(words, comments=True))


@pytest.mark.parametrize("page", ["README.md", "docs/layers.md", "docs/mathematics.md"])
def test_the_examples_run(page):
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))
    assert examples
    for example in examples:
        exec(example, {})
