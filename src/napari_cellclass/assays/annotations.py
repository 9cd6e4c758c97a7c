"""Reader annotations of one image."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from napari_cellclass.image.box import Box
from napari_cellclass.image.regions import Region
from napari_cellclass.pipeline.label_edits import LabelEdit


class Annotation(NamedTuple):
    """A class assigned to a cell or, without `point` and `label`, to a whole plane or image."""

    name: str
    reader: str = ""
    plane: int | None = None
    point: tuple[int, int] | None = None  # (y, x), so it stays valid after re-segmentation
    label: int | None = None  # in the image's mask
    origin: str = ""  # the file or table row that it was read from

    @property
    def targets_cell(self) -> bool:
        return self.label is not None or self.point is not None


class ReviewedCell(NamedTuple):
    """A cell reviewed in a centroblast count. It is a centroblast only if annotated as one."""

    y: int
    x: int
    audited: bool  # whether it was found in a random square


@dataclass(frozen=True)
class ImageAnnotations:
    classes: tuple[Annotation, ...] = ()
    regions: tuple[Region, ...] = ()  # restrict the analysis unless empty
    checks: tuple[ReviewedCell, ...] = ()
    squares: tuple[Box, ...] = ()  # squares searched in a centroblast count
    label_edits: tuple[LabelEdit, ...] = ()

    @property
    def changes_classes(self) -> bool:
        return bool(self.classes or self.checks)

    def clip_to_box(self, box: Box) -> Self:
        """Return a copy with only the `classes` and `checks` that can apply within `box`."""
        return replace(
            self,
            classes=tuple(
                annotation
                for annotation in self.classes
                if not annotation.point or box.contains_points(*annotation.point)
            ),
            checks=tuple(check for check in self.checks if box.contains_points(check.y, check.x)),
        )
