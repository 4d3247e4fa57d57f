"""Where a tokenizer comes from: a run, the merges that BPE learns, or GPT-2."""

import hashlib
import io
import json
import multiprocessing.pool
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import regex
import sentencepiece
import tiktoken

from nanopoly.data.tokenizer import END_OF_TEXT, PIECES, Tokenizer, whole_pieces


def choose_tokenizer(kind: str, source: str | Path | None) -> str | Tokenizer:
    """What --tokenizer and --tokenizer_from ask for: a tokenizer, or the kind of one to make."""
    if not source:
        return load_gpt2() if kind == "gpt2" else kind
    path = Path(source)
    if (path / "vocab.json").exists():
        tokenizer = load_gpt2(path)
    elif path.is_file() or any(path.glob("*.pt")):
        from nanopoly.checkpoint import load_checkpoint  # only here, since importing torch is slow

        tokenizer = Tokenizer.from_dict(load_checkpoint(path)["tokenizer"])
    else:
        raise ValueError(f"--tokenizer_from={source} holds no checkpoint, nor GPT-2's vocab.json")
    if kind not in ("auto", tokenizer.kind):
        raise ValueError(f"--tokenizer is {kind}, but that of {source} is {tokenizer.kind}")
    return tokenizer


# ---- Learning BPE: the 256 bytes, and then the commonest merges of them ----

_FIRST_LETTER = 0x4E00  # SentencePiece reads letters, so we write byte b as the letter 4E00 + b
_N_SPECIAL = 3  # SentencePiece begins its vocabulary with tokens of its own, which we leave out

# These two bound the memory that learning takes, by dropping the rarest pieces.
_MOST_PIECES = 500_000
_MOST_PIECE_BYTES = 4_000_000


def train_bpe(chunks: Iterable[str], vocab_size: int) -> Tokenizer:
    single_bytes = [bytes([byte]) for byte in range(256)]
    tokens = single_bytes + _learn_merges(_count_pieces(chunks), vocab_size)
    if len(tokens) < vocab_size:
        cause = f"the training text has enough for {len(tokens)} tokens, not {vocab_size}"
        raise ValueError(f"{cause}; give more text or a smaller --vocab_size")
    return Tokenizer("bpe", tokens[:vocab_size], PIECES)


def _count_pieces(chunks: Iterable[str]) -> Counter[str]:
    pattern = regex.compile(PIECES)
    counts = Counter[str]()
    for chunk in whole_pieces(chunks):
        for document in chunk.split(END_OF_TEXT):
            counts.update(pattern.findall(document))
        if len(counts) > 2 * _MOST_PIECES:
            counts = Counter(dict(counts.most_common(_MOST_PIECES)))
    return counts


def _learn_merges(counts: Counter[str], vocab_size: int) -> list[bytes]:
    """The tokens of more than one byte, in the order in which SentencePiece merges them."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_rows(counts),
        model_writer=model,
        input_format="tsv",
        model_type="bpe",
        vocab_size=vocab_size + _N_SPECIAL,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        max_sentencepiece_length=64,
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    merges = []
    for token_id in range(_N_SPECIAL, learned.get_piece_size()):
        letters = learned.id_to_piece(token_id)
        if len(letters) > 1:
            merges.append(bytes(ord(letter) - _FIRST_LETTER for letter in letters))
    return merges


def _rows(counts: Counter[str]) -> Iterator[str]:
    """The commonest pieces as SentencePiece takes them: the letters, a tab, and the count."""
    n_bytes = 0
    for piece, count in counts.most_common():
        data = piece.encode()
        n_bytes += len(data)
        if n_bytes > _MOST_PIECE_BYTES:
            return
        letters = "".join(chr(_FIRST_LETTER + byte) for byte in data)
        yield f"{letters}\t{count}"


# ---- GPT-2's tokens ----

# GPT-2's own pattern, except that it takes spaces 256 at a time. That finds the same pieces, but
# a million spaces do not overflow tiktoken's matcher.
_GPT2_PIECES = (
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++"
    r"|(?:\s{256}(?=\s\s))*\s+(?!\S)|\s"
)
_GPT2_SHA256 = "7db3ecccc3244b0f6caf9087f7d9c8224cbb8bdc6d01888e547329c0e064260f"  # of its tokens
_TIMEOUT = 120  # seconds, to download 1.5 MB


def load_gpt2(folder: str | Path | None = None) -> Tokenizer:
    """GPT-2's tokens: from its vocab.json if `folder` holds one, or else from tiktoken."""
    if folder is not None and (Path(folder) / "vocab.json").exists():
        tokens = _read_vocabulary(Path(folder) / "vocab.json")
    else:
        tokens = _download_vocabulary()
    return Tokenizer("gpt2", tokens, _GPT2_PIECES)


def _download_vocabulary() -> list[bytes]:
    try:
        with multiprocessing.pool.ThreadPool(1) as pool:  # tiktoken itself would wait for ever
            encoding = pool.apply_async(tiktoken.get_encoding, ["gpt2"]).get(_TIMEOUT)
    except (OSError, multiprocessing.TimeoutError) as error:
        raise OSError(
            f"cannot download GPT-2's vocabulary ({type(error).__name__}); put vocab.json from "
            "Hugging Face's openai-community/gpt2 in a folder, and give --tokenizer_from FOLDER"
        ) from error
    return [encoding.decode_single_token_bytes(i) for i in range(encoding.n_vocab)]


def _read_vocabulary(path: Path) -> list[bytes]:
    # The file writes each byte as a character, and those that do not print as 256, 257 and so on.
    unprintable = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    as_bytes = dict(enumerate(unprintable, start=256))
    try:
        ids = json.loads(path.read_bytes())
        words = sorted(ids, key=ids.get)
        tokens = [word.translate(as_bytes).encode("latin-1") for word in words]
    except (ValueError, TypeError, AttributeError):
        tokens = []
    if hashlib.sha256(b"\n".join(tokens)).hexdigest() != _GPT2_SHA256:
        raise ValueError(f"{path} is damaged, or is not GPT-2's; take openai-community/gpt2's")
    return tokens
