"""The demo's data: words from a text, their hashed subwords, and skip-gram batches."""

import collections
import gzip
import re
import unicodedata
import warnings
import zlib
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

SUBWORDS = 16
NEGATIVES = 5
WINDOW = 4
MAX_VOCABULARY = 50_000
# Scripts written without spaces: each character counts as a word.
UNSPACED = "CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR"


class Batch(NamedTuple):
    """For each example, a word's subwords, then one true neighbour and some random words."""

    subwords: np.ndarray
    candidates: np.ndarray


def read_text(path: Path | None, encoding: str = "utf-8") -> str:
    """A plain or gzip file, or Python's own reference manual."""
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    text = data.decode(encoding, errors="replace")  # Corpora have stray bytes.
    if text.count("\0") > len(text) / 100:
        raise ValueError(f"it is not {encoding} text; name its --encoding, such as utf-16")
    word = re.search(r"\w\N{REPLACEMENT CHARACTER}|\N{REPLACEMENT CHARACTER}\w", text)
    if word:
        near = text[max(word.start() - 10, 0) : word.end() + 10]
        raise ValueError(f"{near!r} is not {encoding} text; name its --encoding, such as cp1252")
    lost = text.count("\N{REPLACEMENT CHARACTER}")
    if lost:
        message = f"{path} has {lost:,} characters that are not {encoding}; check --encoding."
        warnings.warn(message, stacklevel=2)
    return text


def split_words(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).lower()
    letters = {c for c in set(text) if unicodedata.category(c)[0] in "LM"} | {"a"}
    spaced = "".join(c for c in letters if not unicodedata.name(c, "").startswith(UNSPACED))
    return re.findall(f"[{spaced}]+|[{''.join(letters)}]", text)


def hash_subwords(word: str, buckets: int) -> np.ndarray:
    """The word and its 3- to 5-grams, as in fastText, repeated or thinned to a fixed number."""
    word = f"<{word}>"
    grams = [word] + [word[i : i + n] for n in (3, 4, 5) for i in range(len(word) - n + 1)]
    picks = np.arange(SUBWORDS) * len(grams) // SUBWORDS
    return np.array([zlib.crc32(grams[i].encode()) % buckets for i in picks], np.int32)


class Corpus:
    """A text as word ids, with every tenth passage held out."""

    def __init__(self, text: str, buckets: int) -> None:
        words = split_words(text)
        if len(words) < 100 or len(set(words)) < 10:
            raise ValueError(f"it has {len(words)} words; the demo needs 100, 10 of them different")
        self.size = len(words)
        self.vocabulary = [w for w, _ in collections.Counter(words).most_common(MAX_VOCABULARY)]
        self.subwords = np.stack([hash_subwords(word, buckets) for word in self.vocabulary])
        ids = {word: i for i, word in enumerate(self.vocabulary)}
        tokens = np.array([ids[word] for word in words if word in ids], np.int32)
        # As in word2vec, most occurrences of the commonest words are dropped.
        counts = np.bincount(tokens)
        rng = np.random.default_rng(0)
        tokens = tokens[rng.random(len(tokens)) ** 2 < max(len(tokens) / 2000, 50) / counts[tokens]]
        held_out = np.arange(len(tokens)) // min(100, len(tokens) // 10) % 10 == 9
        self._parts = tokens[~held_out], tokens[held_out]

    def batch(self, rng: np.random.Generator, size: int, *, held_out: bool = False) -> Batch:
        tokens = self._parts[held_out]
        centers = rng.integers(len(tokens), size=size)
        offsets = rng.integers(1, WINDOW + 1, size) * rng.choice([-1, 1], size)
        neighbours = tokens[(centers + offsets) % len(tokens)]
        noise = tokens[rng.integers(len(tokens), size=(size, NEGATIVES))]
        return Batch(self.subwords[tokens[centers]], np.column_stack([neighbours, noise]))
