"""The centroblast count. Predictions are only candidates; a grade comes from a reader's audit."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from napari_cellclass._utils.arrays import Mask
from napari_cellclass.assays.annotations import ImageAnnotations
from napari_cellclass.assays.audit import GRADING_EDITION, CentroblastCount
from napari_cellclass.assays.base import Call
from napari_cellclass.assays.cell_counts import CellCounts
from napari_cellclass.assays.class_names import ANNOTATED, CENTROBLAST, REVIEW, is_centroblast
from napari_cellclass.assays.counts import CountAssay, describe_missed_nuclei
from napari_cellclass.assays.follicle_audit import FollicleAudit
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.regions import select_follicles
from napari_cellclass.image.stack import Stack

RULED_OUT = "not a centroblast"  # a value of the column `source`
CANDIDATE_SUFFIX = " candidate"  # class name suffix, until a reader confirms the cell


class CentroblastAssay(CountAssay):
    has_audit = True
    region_name = "follicle"

    def call_specimen(
        self,
        cell_counts: CellCounts,
        errors: Sequence[str] = (),
        count: CentroblastCount | None = None,
    ) -> Call:
        call = super().call_specimen(cell_counts, errors)
        if count is None or errors:
            return call
        if count.grade:  # based on the reader's annotations, so the training data is irrelevant
            return Call(
                f"grade {count.grade}",
                f"graded by the {GRADING_EDITION}, whose grades the ICC also uses",
            )
        return Call(REVIEW, f"no grade: {count.reason}")

    def start_audit(
        self, stack: Stack, annotations: ImageAnnotations, classes: Sequence[str]
    ) -> FollicleAudit | None:
        if not select_follicles(annotations.regions) or len(stack.planes) > 1:
            return None
        return FollicleAudit(stack.planes[0], annotations, get_centroblast_class(classes))

    def apply_reviews(self, predicted: pd.DataFrame, is_reviewed: Mask) -> pd.DataFrame:
        """Assign the most probable other class to each reviewed, unconfirmed cell."""
        names = [name[2:] for name in predicted if name.startswith("p_")]
        other_classes = [name for name in names if not is_centroblast(name)]
        probabilities = predicted[[f"p_{name}" for name in other_classes]].to_numpy() + 1e-30
        replacements = {
            "class": np.array(other_classes, object)[probabilities.argmax(axis=1)],
            "confidence": probabilities.max(axis=1) / probabilities.sum(axis=1),
            "source": RULED_OUT,
        }
        return predicted.assign(
            **{
                name: np.where(is_reviewed, replacement, predicted[name])
                for name, replacement in replacements.items()
            }
        )

    def add_row_columns(self, cells: pd.DataFrame) -> pd.DataFrame:
        cells = cells.copy(deep=False)
        cells.insert(cells.columns.get_loc("class") + 1, "candidate", self.find_candidates(cells))
        return cells

    def find_candidates(self, cells: pd.DataFrame) -> Mask:
        names = [name for name in cells["class"].unique() if is_centroblast(str(name))]
        return np.asarray(cells["class"].isin(names) & (cells.get("source", "") != ANNOTATED))

    def get_count_columns(self, count: CentroblastCount) -> dict[str, object]:
        density = count.overall and count.overall.compute_density()
        names = ("centroblasts_per_hpf", "per_hpf_low", "per_hpf_high")
        grade = {"grade": count.grade, "grade_edition": count.grade and GRADING_EDITION}
        return grade | dict(zip(names, density or (), strict=False))

    def get_caption(self, name: str) -> str:
        return name + CANDIDATE_SUFFIX if is_centroblast(name) else name

    def list_reported_counts(
        self, cell_counts: CellCounts, classes: Iterable[str]
    ) -> list[tuple[str, str, int]]:
        rows = []
        for _, name, count in super().list_reported_counts(cell_counts, classes):
            if is_centroblast(name):
                confirmed_count = cell_counts.taught.get(name, 0)
                rows.append((self.get_caption(name), name, count - confirmed_count))
                rows.append((f"{name} confirmed", name, confirmed_count + cell_counts.unlabelled))
            else:
                rows.append((name, name, count))
        return rows

    def get_column_suffix(self, caption: str) -> str:
        words = caption.rsplit(" ", 1)
        return "_".join(words) if is_centroblast(words[0]) else caption

    def _decide_call(self, cell_counts: CellCounts, vote_result: Call) -> Call:
        if not cell_counts.cells or describe_missed_nuclei(cell_counts):
            return super()._decide_call(cell_counts, vote_result)
        reason = "no grade: centroblasts are only candidates until a reader has counted them"
        if not cell_counts.area_mm2:
            reason += ", and the pixel size is unknown"
        return replace(vote_result, reason=reason)


def get_centroblast_class(names: Iterable[str]) -> str:
    for name in filter(is_centroblast, names):
        return name
    raise CellClassError(
        f"A count needs a class called '{CENTROBLAST}', with some cells annotated."
    )
