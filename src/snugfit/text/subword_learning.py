"""Learns a subword vocabulary of about a given size, by Tensor2Tensor's method."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from snugfit.text.subwords import ESCAPE_CHARACTERS, RESERVED, Subwords, escape, split_words

_LEAST_COUNTS = (1, 1000)
_TOLERANCE = 0.01
_PASSES = 4
_LONGEST_SUBWORD = 64  # or a long run, such as encoded data, would cost the square of its length


def learn_subwords(texts: Iterable[str], size: int) -> Subwords:
    """Bisects the count that a subword needs. A small text has too few subwords to reach `size`."""
    counts = Counter(word for text in texts for word in split_words(text))
    alphabet = ESCAPE_CHARACTERS.union(*counts, *RESERVED) - {"\n"}
    words = {escape(word, alphabet): count for word, count in counts.items()}
    letters = Subwords([*RESERVED, *alphabet])
    first_counts = _count_substrings(words, letters)
    best, (low, high) = letters, _LEAST_COUNTS
    while low <= high:
        least_count = (low + high) // 2
        trial = _choose(first_counts.copy(), alphabet, least_count)
        for _ in range(_PASSES - 1):
            trial = _choose(_count_substrings(words, trial), alphabet, least_count)
        if best is letters or abs(len(trial) - size) < abs(len(best) - size):
            best = trial
        if abs(len(trial) - size) < size * _TOLERANCE:
            break
        low, high = (least_count + 1, high) if len(trial) > size else (low, least_count - 1)
    return best


def _count_substrings(words: dict[str, int], present: Subwords) -> defaultdict[str, int]:
    """Only those that start where a present subword does."""
    counts: defaultdict[str, int] = defaultdict(int)
    for word, count in words.items():
        start = 0
        for piece in present.pieces(word):
            for end in range(start + 1, min(len(word), start + _LONGEST_SUBWORD) + 1):
                counts[word[start:end]] += count
            start += len(piece)
    return counts


def _choose(counts: defaultdict[str, int], alphabet: frozenset[str], least_count: int) -> Subwords:
    """Longest first, and what a chosen subword covers no longer counts for its prefixes."""
    candidates = [text for text, count in counts.items() if count >= least_count and len(text) > 1]
    chosen = list(alphabet)
    for text in sorted(candidates, key=len, reverse=True):
        if (count := counts[text]) >= least_count:
            chosen.append(text)
            for end in range(1, len(text)):
                counts[text[:end]] -= count
    return Subwords([*RESERVED, *sorted(chosen, key=lambda text: (counts[text], text), reverse=True)])
