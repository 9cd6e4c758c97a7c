"""Aggregate cell statistics for a specimen's call, additive over fields and tiles."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from napari_cellclass._utils.arrays import Array, Mask
from napari_cellclass.assays.class_names import (
    ANNOTATED,
    MITOTIC,
    is_voting_class,
    normalize_name,
)
from napari_cellclass.assays.hot_spot import HotSpot
from napari_cellclass.assays.off_channel_signal import OffChannelSignal
from napari_cellclass.assays.staining import Staining
from napari_cellclass.classification.novelty import SPECIMEN_NOVELTY_THRESHOLD

# The columns that `CellCounts` reads. Only some models produce the last three.
COUNTED_COLUMNS = (
    "class",
    "source",
    "plane",
    "y",
    "x",
    "on_border",
    "novelty",
    "uncertain",
    "brightness",
    "breach",
    "mitotic",
    "profile",
    "is_extranuclear",
)


class CellCounts(BaseModel):
    counts: dict[str, int] = {}
    votes: dict[str, int] = {}  # interior interphase cells only
    taught: dict[str, int] = {}  # the annotated subset of `counts`
    uncertain: int = 0
    unfamiliar: int = 0  # number of novel voting cells
    mitotic: int = 0
    profile: str = ""  # mean features of the voting cells; see `encode_profiles`
    profiles: dict[str, str] = {}  # the same, of each class's voters
    extranuclear: int = 0  # cells with more DAB outside the nucleus, if that is what is scored
    hot_spot: HotSpot | None = None
    unlabelled: int = 0  # confirmed centroblasts that have no label, and so are not in `counts`
    brightness: float = 0.0  # summed over cells
    stainings: list[Staining] = []
    strays: list[OffChannelSignal] = []
    area_mm2: float | None = 0.0  # None once any field lacks a pixel size
    tissue_mm2: float | None = None  # for a region, whose `area_mm2` is that of its polygon
    # In pixels. They are 0 unless our segmenter found the nuclei, in stained tissue.
    tissue_area: float = 0.0
    nuclear_area: float = 0.0
    regions: dict[str, CellCounts] = {}  # of one image
    stated_positive: bool | None = None
    all_samples: bool = True
    breach: str = ""  # why a field is outside the range of the training images
    affected: int = 0  # the number of cells whose class that may change
    frames: list[CellCounts] = []  # of one time-lapse

    @classmethod
    def from_cells(cls, cells: Any, **fields: object) -> Self:
        """Count `cells`, a DataFrame or a dict of columns. `fields` sets the remaining fields."""
        names = np.asarray(cells["class"])
        non_voting_classes = [name for name in set(names) if not is_voting_class(name)]
        mitotic = is_mitotic(cells)
        is_voting = ~np.isin(names, non_voting_classes) & ~np.asarray(cells["on_border"]) & ~mitotic
        profiles = np.asarray(cells["profile"])[is_voting].tolist() if "profile" in cells else []
        by_class = (
            (name, profile, 1) for name, profile in zip(names[is_voting], profiles, strict=False)
        )
        is_novel = np.asarray(cells["novelty"]) > SPECIMEN_NOVELTY_THRESHOLD
        return cls.model_validate(
            {
                "counts": Counter(names),
                "votes": Counter(names[is_voting]),
                "taught": Counter(names[cells["source"] == ANNOTATED] if "source" in cells else ()),
                "uncertain": int(np.asarray(cells["uncertain"]).sum()),
                "unfamiliar": int((is_novel & is_voting).sum()),
                "mitotic": int(mitotic.sum()),
                "profile": _average_profiles(profiles, [1] * len(profiles)),
                "profiles": _average_by_class(by_class),
                "extranuclear": int(np.sum(cells.get("is_extranuclear", 0))),
                "brightness": np.asarray(cells["brightness"]).sum(),
                "breach": max(cells["breach"], default=""),
                "affected": int(np.count_nonzero(np.asarray(cells["breach"]) != "")),
                **fields,
            }
        )

    @classmethod
    def from_sum(cls, summands: Iterable[Self]) -> Self:
        items = list(summands)
        areas = [item.area_mm2 for item in items]
        with_profile = [item for item in items if item.profile]
        tissue_areas = [item.tissue_mm2 for item in items if item.tissue_mm2 is not None]
        hot_spots = [item.hot_spot for item in items if item.hot_spot]
        by_region = defaultdict(list)
        for name, region_counts in (entry for item in items for entry in item.regions.items()):
            by_region[name].append(region_counts)
        positive_flags = {item.stated_positive for item in items}
        return cls(
            counts=sum((Counter(item.counts) for item in items), Counter()),
            votes=sum((Counter(item.votes) for item in items), Counter()),
            taught=sum((Counter(item.taught) for item in items), Counter()),
            tissue_mm2=sum(tissue_areas) if tissue_areas else None,
            tissue_area=sum(item.tissue_area for item in items),
            nuclear_area=sum(item.nuclear_area for item in items),
            regions={
                name: CellCounts.from_sum(region_counts)
                for name, region_counts in by_region.items()
            },
            uncertain=sum(item.uncertain for item in items),
            unfamiliar=sum(item.unfamiliar for item in items),
            mitotic=sum(item.mitotic for item in items),
            profile=_average_profiles(
                [item.profile for item in with_profile], [item.voter_count for item in with_profile]
            ),
            profiles=_average_by_class(
                (name, profile, item.votes[name])
                for item in items
                for name, profile in item.profiles.items()
            ),
            extranuclear=sum(item.extranuclear for item in items),
            unlabelled=sum(item.unlabelled for item in items),
            hot_spot=max(hot_spots, key=lambda hot_spot: hot_spot.index, default=None),
            brightness=sum(item.brightness for item in items),
            stainings=[staining for item in items for staining in item.stainings],
            strays=list(dict.fromkeys(signal for item in items for signal in item.strays)),
            area_mm2=None if None in areas else sum(area or 0 for area in areas),
            stated_positive=positive_flags.pop() if len(positive_flags) == 1 else None,
            all_samples=all(item.all_samples for item in items),
            breach=max((item.breach for item in items), default=""),
            affected=sum(item.affected for item in items),
        )

    @classmethod
    def from_planes(cls, planes: Iterable[Self], frames: Sequence[int | None]) -> Self:
        """Sum the `planes` of one field. They may show the same cells, so only the best one votes.

        `frames` has the time index of each plane, or None. A time-lapse counts as its last frame.
        """
        plane_counts = list(planes)
        best = max(
            plane_counts,
            key=lambda counts: (counts.voter_count - counts.unfamiliar, -counts.uncertain),
        )
        by_frame = defaultdict(list)
        for frame, counts in zip(frames, plane_counts, strict=True):
            by_frame[frame].append(counts)
        by_frame.pop(None, None)
        frame_counts = [
            cls.from_planes(group, [None] * len(group)) for _, group in sorted(by_frame.items())
        ]
        if frame_counts:
            # A region may apply to earlier frames only.
            regions = dict(entry for counts in frame_counts for entry in counts.regions.items())
            return frame_counts[-1].model_copy(update={"frames": frame_counts, "regions": regions})
        return cls.from_sum(plane_counts).model_copy(update=best.get_vote_fields())

    def get_vote_fields(self) -> dict[str, object]:
        """Return the fields that depend on which cells vote."""
        names = ("votes", "unfamiliar", "mitotic", "profile", "profiles")
        return {name: getattr(self, name) for name in names}

    @property
    def cells(self) -> int:
        return sum(self.counts.values())

    @property
    def voter_count(self) -> int:
        return sum(self.votes.values())


def is_mitotic(cells: Any) -> Mask:
    """Return a mask of the `cells` that are proposed or classified as mitotic."""
    names = np.asarray(cells["class"])
    has_mitotic_class = np.isin(
        names, [name for name in set(names) if normalize_name(str(name)) == MITOTIC]
    )
    return np.asarray(
        has_mitotic_class | np.asarray(cells["mitotic"])
        if "mitotic" in cells
        else has_mitotic_class
    )


def encode_profiles(profiles: Array) -> list[str]:
    """Encode each row of `profiles` as hexadecimal float16, to fit in one string column."""
    return [row.tobytes().hex() for row in profiles.astype("<f2")]


def decode_profiles(*profiles: str) -> Array:
    return (
        np.frombuffer(bytes.fromhex("".join(profiles)), "<f2")
        .reshape(len(profiles), -1)
        .astype(float)
    )


def _average_by_class(entries: Iterable[tuple[str, str, int]]) -> dict[str, str]:
    """Return each class's mean profile, from `entries` of class, profile and weight."""
    by_class = defaultdict(list)
    for name, profile, weight in entries:
        by_class[name].append((profile, weight))
    return {name: _average_profiles(*zip(*pairs, strict=True)) for name, pairs in by_class.items()}


def _average_profiles(profiles: Sequence[str], weights: Sequence[int]) -> str:
    if len(profiles) < 2:
        return "".join(profiles)
    return encode_profiles(np.average(decode_profiles(*profiles), 0, weights, keepdims=True))[0]
