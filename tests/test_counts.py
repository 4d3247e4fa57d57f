from collections import Counter

import numpy as np
import pytest
from commands import metrics_in, run
from hypothesis import given
from hypothesis import strategies as st

from nanopoly import probe, train
from nanopoly.files import load_json
from nanopoly.lab.probes import counts

TOKENS = st.lists(st.integers(0, 2), min_size=6, max_size=40)  # the token 3 is never trained on


def kneser_ney(train, context, token, is_longest=True):
    """The textbook's recursion, in plain loops."""
    shorter = kneser_ney(train, context[1:], token, False) if context else 1 / 4
    k = len(context)
    places = [i for i in range(k, len(train)) if train[i - k : i] == context]
    if is_longest:
        followers = Counter(train[i] for i in places)
    else:
        followers = Counter(b for _, b in {(train[i - k - 1], train[i]) for i in places if i > k})
    if not followers:
        return shorter
    return (max(followers[token] - 0.85, 0) + 0.85 * len(followers) * shorter) / followers.total()


@given(TOKENS, st.lists(st.integers(0, 3), min_size=2, max_size=12), st.integers(1, 5))
def test_the_loss_is_that_of_plain_loops_in_windows(train, text, window):
    table, nats = counts.chances(np.array(train), np.array(text), 4, 3), []
    for i in range(1, len(text)):
        start = (i - 1) // window * window
        nats.append(-np.log(kneser_ney(train, text[max(start, i - 3) : i], text[i])))
    assert counts.loss(table, 3, window) == pytest.approx(np.mean(nats))


@given(TOKENS, st.lists(st.integers(0, 3), min_size=3, max_size=3))
def test_the_chances_add_up_to_one(train, context):
    tables = [counts.chances(np.array(train), np.array([*context, t]), 4, 3) for t in range(4)]
    assert sum(tables)[:, -1] == pytest.approx(1)


def test_the_context_is_long_only_where_that_pays():
    noise = np.random.default_rng(0).integers(4, size=5000)
    assert counts.best_context(noise[:4500], noise[4500:], 4, 64) == 0
    pattern = np.tile([0, 0, 0, 1], 1000)
    assert counts.best_context(pattern, pattern[:400], 4, 64) >= 3


def test_a_training_text_that_repeats_does_not_earn_a_long_context():
    noise = np.random.default_rng(0).integers(4, size=2000)
    assert counts.best_context(np.tile(noise[:1000], 8), noise[1000:], 4, 64) == 0


@pytest.mark.parametrize("flags", [[], ["--line_documents"]])
def test_the_probe_scores_the_runs_own_tokens_and_says_how_many_it_counted(
    tiny, tmp_path, monkeypatch, flags
):
    monkeypatch.setattr(counts, "MOST_TOKENS", 5000)
    run(train, *tiny, *flags, f"--out_dir={tmp_path}")
    run(probe, "counts", f"--out_dir={tmp_path}", f"--save={tmp_path / 'c.json'}")
    own, windows, unbroken, _, counted = load_json(tmp_path / "c.json")["columns"][
        str(tmp_path)
    ].values()
    line = metrics_in(tmp_path)[-1]
    assert own == f"{line['val_loss']:.4f} nats, {line['val_bpc']:.4f} bits per character"
    assert unbroken < windows < "0.6" and counted.startswith("the first 5,000 of ")
