"""Learning a byte-level BPE vocabulary: the 256 bytes, and then the commonest merges of them."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator

import regex
import sentencepiece

from nanopoly.data.tokenizer import END_OF_TEXT, PIECES, Tokenizer, whole_pieces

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
