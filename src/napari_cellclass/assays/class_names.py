"""Reserved class names and class presets."""

import re
from collections.abc import Iterable

NEGATIVE = "negative"
POSITIVE = "positive"
REVIEW = "review"
COUNTED = "counted"
CENTROBLAST = "centroblast"
MITOTIC = "mitotic"
ANNOTATED = "taught"  # the value of the column `source` for an annotated cell
ARTEFACT_CLASSES = ("artefact", "artifact")
NON_VOTING_CLASSES = (MITOTIC, *ARTEFACT_CLASSES)


TUMOUR = "tumour"
# The DAB scores 0 to 3, with their colours.
SCORE_COLOURS = {NEGATIVE: "#3d8bff", "1+": "#ffe600", "2+": "#ff8c00", "3+": "#e8112d"}
SCORE_CLASSES = tuple(SCORE_COLOURS)
CLASS_PRESETS = {
    "ANA patterns": (
        "homogeneous",
        "speckled",
        "centromere",
        "nucleolar",
        "nuclear dots",
        "nuclear membrane",
        MITOTIC,
        "artefact",
    ),
    "Follicular lymphoma": (CENTROBLAST, "centrocyte", "dendritic cell", "macrophage", "other"),
    "Tumour, lymphocyte and stroma": (TUMOUR, "lymphocyte", "stroma"),
    "Ki-67 and other DAB stains": ("positive", "negative"),
    "ANA cytoplasmic patterns": ("mitochondrial", "fibrillar", "cytoplasmic speckled", "Golgi"),
}


def normalize_name(name: str) -> str:
    """Normalize case and separators, so that `Fine_Speckled` equals `fine speckled`."""
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def is_centroblast(name: str) -> bool:
    return normalize_name(name) == CENTROBLAST


def is_voting_class(name: str) -> bool:
    return normalize_name(name) not in NON_VOTING_CLASSES


def is_tumour(name: str) -> bool:
    return bool(re.fullmatch(r"(tumou?r|carcinoma|cancer)( cells?)?", normalize_name(name)))


def parse_sign(name: str) -> bool | None:
    """Return whether a class is positive, such as `Ki-67+`, or negative. Otherwise return None."""
    match = re.search(r"\b(pos|neg)(itive?|ative?)?\b|[-+−]$", name, re.I)
    return None if match is None else match[0][0].lower() in "p+"


def is_positive_negative_pair(names: Iterable[str]) -> bool:
    """Return whether `names` is a positive and a negative class: `Ki-67+`, `Ki-67 negative`."""
    signs = list(map(parse_sign, names))
    return len(signs) == 2 and set(signs) == {False, True}
