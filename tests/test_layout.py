import ast
import graphlib

import pytest
from commands import ROOT, python

FILES = {path.stem: path for path in [*ROOT.glob("*.py"), *ROOT.glob("nanopoly/**/[a-z]*.py")]}
COMMANDS = {"prepare", "train", "sample", "evaluate", "quantize", "study", "probe", "bench"}


def imports(name):
    """Those of our files, also inside functions."""
    words = set()
    for node in ast.walk(ast.parse(FILES[name].read_bytes())):
        if isinstance(node, ast.ImportFrom):
            is_package = node.module in ("nanopoly", "nanopoly.lab")
            words |= {alias.name for alias in node.names} if is_package else {node.module}
        elif isinstance(node, ast.Import):
            words |= {alias.name for alias in node.names}
    return {word.removeprefix("nanopoly.").removeprefix("lab.") for word in words} & FILES.keys()


def test_imports_run_one_way():
    def level(name):
        return 3 if name in COMMANDS else len(FILES[name].relative_to(ROOT).parts) - 1

    graph = {name: imports(name) for name in FILES}
    assert "run" in graph["train"]
    graphlib.TopologicalSorter(graph).prepare()  # raises at a circle
    assert not [(a, b) for a in graph for b in graph[a] if level(b) > level(a)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "first",
    [
        "import model_pyramid",
        "from nanopoly import model_pyramid",
        "import sample, model_pyramid",
        "import model_pyramid, nanopoly.model_pyramid",
        "import nanopoly.model_pyramid, model_pyramid",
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
