"""Inter-rater agreement between two readings of the same cells."""

from dataclasses import dataclass

import numpy as np

from napari_cellclass._utils.arrays import Array, Int64
from napari_cellclass.errors import CellClassError


@dataclass(frozen=True)
class Agreement:
    classes: tuple[str, ...]
    matrix: Int64  # confusion matrix; rows are the classes of the first reading

    @classmethod
    def from_ratings(cls, first: Array, second: Array) -> Agreement:
        if not len(first):
            raise CellClassError(
                "The two readings have no cell in common. Annotate the same cells in both."
            )
        classes, class_indices = np.unique(np.r_[first, second].astype(str), return_inverse=True)
        matrix = np.zeros((len(classes), len(classes)), np.int64)
        np.add.at(matrix, (class_indices[: len(first)], class_indices[len(first) :]), 1)
        return cls(tuple(classes.tolist()), matrix)

    @property
    def cell_count(self) -> int:
        return int(self.matrix.sum())

    @property
    def disagreement(self) -> float:
        return float(1 - self.matrix.trace() / self.cell_count)

    @property
    def kappa(self) -> float | None:
        """Cohen's kappa; None if both readings assign the same single class."""
        chance_agreement = self.matrix.sum(axis=0) @ self.matrix.sum(axis=1) / self.cell_count**2
        return (
            None if chance_agreement == 1 else float(1 - self.disagreement / (1 - chance_agreement))
        )

    def format_summary(self) -> str:
        kappa = "undefined" if self.kappa is None else f"{self.kappa:.2f}"
        return (
            f"{self.disagreement:.1%} disagreement on {self.cell_count:,} cells; "
            f"Cohen's kappa {kappa}."
        )
