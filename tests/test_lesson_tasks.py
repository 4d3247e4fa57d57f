"""Each check passes the lesson's answer, and tells a typical mistake what is off."""

import ast
import math

import jupytext
import pytest
import torch
from commands import ROOT

from nanopoly.lab import tasks


def sources(tag):
    """The source of each function in the cells that have this tag, by its name."""
    cells = [c for n in ("lesson", "lesson2") for c in jupytext.read(ROOT / f"docs/{n}.md").cells]
    code = "\n".join(cell.source for cell in cells if tag in cell.metadata.get("tags", []))
    functions = [node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef)]
    return {node.name.removesuffix("_answer"): ast.unparse(node) for node in functions}


def function_from(source):
    defined = {}
    exec(source, dict(torch=torch, math=math), defined)
    (function,) = defined.values()
    return function


BLANKS, ANSWERS = sources("task"), sources("solutions")
# Each mistake is an edit of the answer. They are in the order of the task's hints.
MISTAKES = {
    "triplu": [
        ("alpha * a", "a"),
        ("alpha * a", "alpha**3 * a"),
        ("a * b * c", "(a + b + c)"),
        (" @ W_out.T", ""),
        ("return ", "return x + "),
    ],
    "alpha_for": [
        ("s / 2", "s"),
        ("s / 2", "1 / 2"),
        ("** factors", "** 3"),
        ("math.sqrt(width)", "width"),
    ],
    "sweep_j": [
        ("y1[j] += weight * h[i]", "y1[i] += weight * h[j]"),
        ("y1[j] += weight * h[i] * h[k]", "y1[k] += weight * h[i] * h[j]"),
        ("h[i]", "h[i] * h[j]"),
        ("+=", "="),
        ("weight * h", "h"),
        ("h[i]", "h[j]"),
    ],
    "paired_interval": [
        ("differences.mean()", "-differences.mean()"),
        (" / math.sqrt(len(differences))", ""),
        (".std()", ".std(correction=0)"),
        ("differences.std()", "torch.tensor([ours, theirs]).var(1).sum().sqrt()"),
        ("t * ", ""),
        ("differences.mean(), margin", "differences.mean() + torch.stack([-margin, margin])"),
    ],
    "degree_of": [(".log2()", ""), ("round(growth.log2().item())", "growth.log()")],
    "tensor_of": [
        (" / 2", ""),
        ("for j in range(width)", "for j in range(i, width)"),
        ("for j in range(width)", "for j in set(range(width)) - {i}"),
        ("basis[i] + basis[j]", "basis[i].maximum(basis[j])"),
        ("return B", "return B.permute(1, 2, 0)"),
    ],
    "keep_strongest": [
        (".abs()", ""),
        ("values[n]", "values[n].abs()"),
        ("vectors[:, n]", "vectors[n]"),
        (".abs()", ".abs().neg()"),
        ("values[n] * ", ""),
    ],
    "multiplications": [
        ("(i + u, j + v)", "(i, j, u, v)"),
        ("(i + u, j + v)", "frozenset([(i, j), (u, v)])"),
        ("in points}", "in points if (i, j) != (u, v)}"),
    ],
}
each_task = pytest.mark.parametrize("task", tasks.TASKS)


def test_every_task_has_a_blank_and_an_answer():
    assert list(BLANKS) == list(ANSWERS) == list(tasks.TASKS)


@each_task
def test_the_answer_passes_and_the_blank_does_not(task):
    random_state = torch.get_rng_state()
    assert tasks.fault(task, function_from(ANSWERS[task])) is None
    assert tasks.fault(task, function_from(BLANKS[task]))
    assert torch.equal(torch.get_rng_state(), random_state)  # later cells draw what they would have


@each_task
def test_each_typical_mistake_gets_its_own_hint_and_no_other(task):
    with torch.no_grad():
        hints = list(next(tasks.TASKS[task]()).mistakes)
    for (right, wrong), hint in zip(MISTAKES[task], hints, strict=True):
        message = tasks.fault(task, function_from(ANSWERS[task].replace(right, wrong)))
        assert [each for each in hints if each in message] == [hint]


@each_task
def test_a_result_that_is_slightly_off_or_no_number_fails(task):
    answer = function_from(ANSWERS[task])
    assert tasks.fault(task, lambda *given: 1.01 * torch.as_tensor(answer(*given)))
    assert tasks.fault(task, lambda *given: math.nan * torch.as_tensor(answer(*given)))
    assert "set" in tasks.fault(task, lambda *_: {(0, 0)})


def test_a_mistake_with_no_hint_is_shown_its_worst_value(capsys):
    subtracts = function_from(ANSWERS["sweep_j"].replace("+=", "-="))
    tasks.check("sweep_j", subtracts)
    words = capsys.readouterr().out.replace(",", "").split()
    assert {"result[0]", "37", "-37."} <= set(words)


def test_an_answer_for_the_first_case_alone_fails():
    assert tasks.fault("degree_of", lambda *_: 3)
    assert tasks.fault("multiplications", lambda *_: 19)
