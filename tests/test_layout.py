import ast
import graphlib

import pytest
from commands import ROOT, python

COMMANDS = {"prepare", "train", "sample", "evaluate", "quantize", "study", "probe", "bench"}
FILES = {path.stem: path for path in ROOT.glob("*.py")}
for path in ROOT.glob("nanopoly/**/[a-z]*.py"):
    FILES[".".join(path.relative_to(ROOT / "nanopoly").with_suffix("").parts)] = path


def imports(name):
    """Those of our files, also inside functions."""
    words = set()
    for node in ast.walk(ast.parse(FILES[name].read_bytes())):
        if isinstance(node, ast.ImportFrom):
            words |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            words |= {alias.name for alias in node.names}
    return {word.removeprefix("nanopoly.") for word in words} & FILES.keys()


def test_imports_run_one_way():
    def level(name):
        if name in COMMANDS:
            return 3
        if name.startswith("lab."):
            return 2
        return 0 if FILES[name].parent == ROOT else 1

    graph = {name: imports(name) for name in FILES}
    assert "run" in graph["train"] and "lab.study.plan" in graph["study"]
    graphlib.TopologicalSorter(graph).prepare()  # raises at a circle
    assert not [(a, b) for a in graph for b in graph[a] if level(b) > level(a)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [
        "import model_pyramid",
        "from nanopoly import model_pyramid",
    ],
)
def test_a_model_file_is_one_module_under_both_its_names(first):
    script = f"""{first}
import sys, train, sample
model = train.build_model(train.Config(model="pyramid", model_args=dict(n_embd=8)), 11)
import model_pyramid
from nanopoly.model_pyramid import GPT
assert type(model) is GPT is model_pyramid.GPT
print("nanopoly.lab" in sys.modules)
"""
    assert python("-c", script) == "False\n"  # training and sampling need nothing of the lab
