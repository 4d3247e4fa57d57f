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
    """Entry [k, i] is the chance of text[i], given the k tokens before it. It holds for i >= k."""
    tokens = np.concatenate([train, text]).astype(np.int64)
    n_train = len(train)

    # Each place gets a number for the k tokens before it (its context), and one for those tokens
    # together with its own (its n-gram). Equal runs of tokens have equal numbers.
    contexts = np.zeros_like(tokens)
    grams = _number_runs(contexts, tokens, vocab_size)
    shorter = np.full(len(text), 1 / vocab_size)
    rows = []
    for k in range(longest + 1):
        every_place = np.arange(k, n_train)
        rows.append(_interpolate(contexts, grams, every_place, shorter))

        # As a fallback for longer contexts, an n-gram counts once for each token that it follows.
        longer_contexts = np.roll(grams, 1)
        longer_grams = _number_runs(longer_contexts, tokens, vocab_size)
        distinct_places = _first_of_each(longer_grams, every_place[1:])
        shorter = _interpolate(contexts, grams, distinct_places, shorter)
        contexts = longer_contexts
        grams = longer_grams
    return np.array(rows)


def _number_runs(contexts: np.ndarray, tokens: np.ndarray, vocab_size: int) -> np.ndarray:
    """A small number for each different pair of a context and the token that follows it."""
    _, numbers = np.unique(contexts * vocab_size + tokens, return_inverse=True)
    return numbers


def _first_of_each(grams: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Those of the places at which an n-gram occurs for the first time."""
    _, firsts = np.unique(grams[places], return_index=True)
    return places[firsts]


def _interpolate(
    contexts: np.ndarray, grams: np.ndarray, counted: np.ndarray, shorter: np.ndarray
) -> np.ndarray:
    """The formula at the top, for each token of the text, from what is at the `counted` places."""
    text = slice(len(grams) - len(shorter), None)

    def occurrences(numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
        return np.bincount(numbers[places], minlength=len(numbers))[numbers[text]]

    count = occurrences(grams, counted)
    total = occurrences(contexts, counted)
    kinds = occurrences(contexts, _first_of_each(grams, counted))
    share = np.maximum(count - DISCOUNT, 0) + DISCOUNT * kinds * shorter
    return np.where(total > 0, share / np.maximum(total, 1), shorter)


def loss(table: np.ndarray, context: int, window: int) -> float:
    """Nats per token after the first. As for our models, each window begins with no context."""
    places = np.arange(1, table.shape[1])
    tokens_in_view = (places - 1) % window + 1
    contexts = np.minimum(tokens_in_view, context)
    return float(-np.log(table[contexts, places]).mean())


def best_context(train: np.ndarray, val: np.ndarray, vocab_size: int, window: int) -> int:
    """How many tokens of context to use, chosen on text that the table has not counted.

    The last tenth of the training text chooses, so as not to fit the choice to the scored text.
    But if the training text repeats, the table has seen that tenth, and long contexts look better
    than they are. So no context may be longer than the best one for the validation text.
    """

    def best(counted: np.ndarray, text: np.ndarray, longest: int) -> int:
        table = chances(counted, text, vocab_size, longest)
        return min(range(longest + 1), key=lambda context: loss(table, context, window))

    longest = best(train, val[: MOST_TOKENS // 10], LONGEST)
    cut = len(train) * 9 // 10
    return best(train[:cut], train[cut:], longest)
