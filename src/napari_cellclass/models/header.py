"""The header of a model file."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from napari_cellclass import __version__
from napari_cellclass._utils.records import Record
from napari_cellclass.assays.staining import CutOff
from napari_cellclass.assays.training_wells import CallValidation
from napari_cellclass.classification.cross_validation import Validation
from napari_cellclass.classification.training_set import MAX_CLASSES
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.archives import CORRUPT_ZIP_ERRORS, read_archive
from napari_cellclass.io.filesystem import PathLike
from napari_cellclass.pipeline.acquisition_statistics import AcquisitionRange
from napari_cellclass.pipeline.preprocessing import InputSpec
from napari_cellclass.recipes import Recipe

FORMAT = 2
SUFFIX = ".cellclass"
MIN_POSITIVE_VALUE = 1e-9  # lower bound on the parameters that must be positive


class ClassInfo(Record):
    name: str = Field(min_length=1)
    colour: str = Field(pattern="^#[0-9a-f]{6}$")
    cells: int
    specimens: int
    waived: tuple[str, ...] = ()  # disabled pattern rules; see `TrainingWells`


class HeaderPrefix(BaseModel):
    """The header fields that all format versions share."""

    kind: Literal["napari-cellclass model"]
    format: int


class ModelHeader(Record):
    """The model file's header. It names no image, path or specimen, so it is safe to share."""

    kind: Literal["napari-cellclass model"] = "napari-cellclass model"
    format: Literal[1, 2] = 2
    version: str = __version__
    recipe: Recipe
    # Segmenters of the training cells; empty for user-supplied labels.
    finders: tuple[str, ...] = ()
    input_spec: InputSpec = Field(alias="standard")
    conditions: AcquisitionRange | None = None  # acquisition statistics of the training images
    classes: tuple[ClassInfo, ...] = Field(max_length=MAX_CLASSES)
    columns: tuple[str, ...]
    temperature: float = Field(ge=MIN_POSITIVE_VALUE)
    calibrated: bool
    validation: Validation | None
    calls: CallValidation | None = None
    cut_off: CutOff | None
    synthetic: bool


def validate_model_path(path: PathLike) -> None:
    """Raise `CellClassError` if `path` is a directory, or an existing file that is not a model."""
    target = Path(path)
    if target.is_dir():
        raise CellClassError(f"{path} is a folder. Name a file, such as model{SUFFIX}.")
    if target.exists() and target.suffix != SUFFIX and target.stat().st_size:
        try:
            HeaderPrefix.model_validate_json(read_archive(target)[0])
        except CORRUPT_ZIP_ERRORS:
            raise CellClassError(
                f"{path} exists and is not a model file. Choose another name."
            ) from None
