"""Normalization of spelling variants in class, specimen, reader and file names."""

import unicodedata
from collections import Counter
from collections.abc import Iterable


def normalize_file_name(name: str) -> str:
    """Return a key under which file names match in any letter case and Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def normalize_spelling(text: str) -> str:
    """Return `text` in NFKC, casefolded, with whitespace collapsed and no trailing period."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".") or text


def map_canonical_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each of `texts` to the most frequent spelling with the same normalized form."""
    counts = Counter(texts)
    ranked = sorted(counts, key=lambda text: (counts[text], -len(text), text.isascii(), text))
    canonical = {
        normalize_spelling(text): unicodedata.normalize("NFC", " ".join(text.split()))
        for text in ranked
    }
    return {text: canonical[normalize_spelling(text)] for text in counts}
