import os
import random

import pytest
import torch
from commands import TINY, run, run_inline
from hypothesis import settings

from nanopoly import train

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# Some machines report a GPU that does not work. A test of a device asks for it by name.
os.environ["NANOPOLY_DEVICE"] = "cpu"
torch.set_num_threads(1)  # the models are too small to gain from more


@pytest.fixture(autouse=True)
def no_compiled_code():
    """Torch keeps 8 versions of a function at most, and would count those of earlier tests."""
    torch.compiler.reset()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """About 12,000 characters that a tiny model can learn something about."""
    rng = random.Random(0)
    nouns, verbs = ["cat", "dog", "owl", "café", "robot"], ["sees", "likes", "follows"]
    lines = [
        f"the {rng.choice(nouns)} {rng.choice(verbs)} the {rng.choice(nouns)}.\n"
        for _ in range(500)
    ]
    path = tmp_path_factory.mktemp("text") / "animals.txt"
    path.write_text("".join(lines), encoding="utf-8", newline="")
    return path


@pytest.fixture(scope="session")
def tiny(text_file, tmp_path_factory):
    """The flags of a run that takes a tenth of a second."""
    return [*TINY, f"--dataset={text_file}", f"--data_dir={tmp_path_factory.mktemp('data')}"]


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """The folder of a TriPLU run that has learned its text. Tests must not change it."""
    out_dir = tmp_path_factory.mktemp("trained")
    run(
        train, *tiny, f"--out_dir={out_dir}", "--max_iters=150", "--eval_interval=50", "--n_layer=2"
    )
    return out_dir


@pytest.fixture
def launched(monkeypatch):
    """Run train.py in this process, which spares each run the seconds that importing takes."""
    return run_inline(monkeypatch)
