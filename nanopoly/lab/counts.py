"""The baseline that a small model must beat: a table of counts (interpolated Kneser-Ney).

    P(token | context) = (max(count - D, 0) + D · kinds · P(token | a shorter context)) / total

`count` is how often the token followed that context, `total` how often any did, and `kinds` how
many different ones did. For the shorter contexts, what is counted is not how often, but after how
many different tokens: "Francisco" is common, but is a poor guess unless "San" came first.
"""

import numpy as np

DISCOUNT = 0.85
LONGEST = 12  # the most tokens of context that are tried
MOST_TOKENS = 4_000_000  # of a longer training text, only so much is counted


def chances(train: np.ndarray, text: np.ndarray, vocab_size: int, longest: int) -> np.ndarray:
    """[k, i]: the chance of text[i], given the k tokens before it. It holds where i >= k."""
    tokens, n = np.concatenate([train, text]).astype(np.int64), len(train)

    def extended(grams: np.ndarray) -> np.ndarray:
        """Number the runs that end at each place, when they are one token longer."""
        return np.unique(np.roll(grams, 1) * vocab_size + tokens, return_inverse=True)[1]

    def mixed(places: np.ndarray) -> np.ndarray:
        """The formula, from the counts of the runs that end at these places."""
        count = np.bincount(grams[places], minlength=len(tokens))
        total = np.bincount(contexts[places], minlength=len(tokens))[contexts[n:]]
        once = places[np.unique(grams[places], return_index=True)[1]]
        kinds = np.bincount(contexts[once], minlength=len(tokens))[contexts[n:]]
        share = np.maximum(count[grams[n:]] - DISCOUNT, 0) + DISCOUNT * kinds * shorter
        return np.where(total > 0, share / np.maximum(total, 1), shorter)

    contexts, grams = np.zeros_like(tokens), extended(np.zeros_like(tokens))
    shorter, rows = np.full(len(text), 1 / vocab_size), []
    for k in range(longest + 1):
        rows.append(mixed(np.arange(k, n)))
        longer = extended(grams)
        shorter = mixed(k + 1 + np.unique(longer[k + 1 : n], return_index=True)[1])
        contexts, grams = np.roll(grams, 1), longer
    return np.array(rows)


def loss(table: np.ndarray, context: int, window: int) -> float:
    """Nats a token after the first. As for our models, each window starts with no context."""
    places = np.arange(1, table.shape[1])
    return float(-np.log(table[np.minimum((places - 1) % window + 1, context), places]).mean())


def best_context(train: np.ndarray, vocab_size: int, window: int) -> int:
    """Chosen on the last tenth of the training text, so never on the text that is scored."""
    cut = len(train) * 9 // 10
    table = chances(train[:cut], train[cut:], vocab_size, LONGEST)
    return min(range(LONGEST + 1), key=lambda context: loss(table, context, window))
