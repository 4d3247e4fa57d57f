"""Made-up text, and ways to see how it is read and split."""

import json
import random
from pathlib import Path

from commands import load_dataset, run

from nanopoly import prepare
from nanopoly.data.reading import Reader
from nanopoly.data.splitting import hold_out_a_tenth
from nanopoly.data.tokenizer import END_OF_TEXT


def prose(seed, size):
    """Lines of made-up words, of which no passage recurs."""
    rng = random.Random(seed)
    return "".join(rng.choices("abcdefghé \n", [9] * 9 + [15, 1], k=size - 2)).join("a.")


def rows(texts, field="text", **options):
    return "".join(json.dumps({"id": 1, field: text}, **options) + "\n" for text in texts)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def documents_in(chunks):
    return "".join(chunks).removesuffix(END_OF_TEXT).split(END_OF_TEXT)


def documents_of(data):
    return {name: documents_in(data.text(name)) for name in data.splits}


def read(path, max_bytes=None, **flags):
    """The documents of a file or a folder, sorted, before any of them validate."""
    splits = Reader(**flags).splits({"train": [Path(path)]}, {"train": max_bytes})
    assert list(splits) == ["train"]
    return sorted(documents_in(splits["train"]))


def split(train="in", val="", heldout="", **flags):
    """Each split's documents, or its one text. This spares the time that tokens take."""
    given = dict(train=train, val=val, heldout=heldout)
    paths = {name: list(map(Path, words.split())) for name, words in given.items() if words}
    splits = Reader(**flags).splits(paths, {})
    if "val" not in splits:
        splits |= hold_out_a_tenth(splits["train"], Path())
    return {name: documents_in(chunks) for name, chunks in splits.items()}


def prepared(*flags):
    """The same, from the command and its tokens."""
    run(prepare, "--out_dir=out", *flags)
    return documents_of(load_dataset("out"))
