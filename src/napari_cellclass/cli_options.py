"""The arguments and options of the `cellclass` command, each declared once."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from napari_cellclass.recipes import RECIPES, Recipe

# The choices of the Python functions, repeated so that --help imports none of their modules.
Split = Literal["specimen", "random"]
StackKind = Literal["z", "time", "planes", "max"]
TableFormat = Literal["csv", "parquet", "h5ad"]
PublishedMethod = Literal["tlbc", "centroblast"]
Experiment = Literal["levels", "tau", "confusion", "holdout", "features"]


def create_option(help_text: str | None, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help_text, show_default=False, **settings)


def _create_setting_option(name: str) -> Any:
    return create_option(Recipe.model_fields[name].description)


Inputs = Annotated[list[Path], typer.Argument(help="Image files, folders, or a table of images.")]
DatasetPath = Annotated[
    Path, typer.Argument(help="A table, or a folder with a subfolder per class.")
]
Output = Annotated[Path, create_option("The folder for the results.", "--output", "-o")]
RecipeName = Annotated[
    str | None,
    create_option(f"{', '.join(RECIPES)}, or a recipe file. Default: chosen from the first image."),
]
Crops = Annotated[bool, create_option("Each image shows one cell.", "--crops")]
PixelSize = Annotated[
    float | None, create_option("Pixel size in µm. Overrides the files' metadata.")
]
Channel = Annotated[str | None, _create_setting_option("channel")]
SegmentChannel = Annotated[str | None, _create_setting_option("segment_channel")]
Segmenter = Annotated[
    str | None, create_option("The segmentation method, such as 'membranes' for a membrane stain.")
]
CellSize = Annotated[float | None, _create_setting_option("cell_size")]
Sensitivity = Annotated[float | None, _create_setting_option("sensitivity")]
Masks = Annotated[
    str | None,
    create_option("Existing labels, matched by file name: their folder or suffix (_masks)."),
]
CellMasks = Annotated[
    str | None,
    create_option("Whole-cell labels, for measuring the cytoplasm. Matched like --masks."),
]
Regions = Annotated[
    str | None,
    create_option(
        "Analyse only inside QuPath annotations: a GeoJSON file, or files matched like --masks."
    ),
]
Stack = Annotated[
    StackKind | None,
    create_option(
        "Read a stack as a z-stack (3-D cells), a time series, separate planes, or the "
        "maximum projection of a z-stack. "
        "Overrides the files' metadata."
    ),
]
ZStep = Annotated[float | None, create_option("Z spacing in µm. Overrides the files' metadata.")]
UserColumns = Annotated[
    list[str] | None, create_option("A column of your table to train on. Repeatable.", "--column")
]
ExcludedFeatures = Annotated[
    list[str] | None,
    create_option("A feature to exclude from training, such as 'intensity_*'. Repeatable."),
]
SpecimenFrom = Annotated[
    str | None,
    create_option(
        "How images are grouped into specimens: 'image', 'folder', 'well', or a regular expression "
        "that matches the specimen in each file name. Default: the sites of a well are one."
    ),
]
Layout = Annotated[
    str | None,
    create_option(
        "A regular expression for the files' paths, with any of the named groups plate, well, "
        "row, column, site, channel, z and time; or 'none' to join no planes. Default: "
        "Operetta, ImageXpress, ScanR and Yokogawa names."
    ),
]
ChannelNames = Annotated[
    str | None, create_option("The channels' names, in order, such as DAPI,CD3,Ki67.")
]
PlateTable = Annotated[
    Path | None,
    create_option("A table with a column 'well', whose other columns are joined to the results."),
]
FrameInterval = Annotated[
    float | None, create_option("Seconds between time points. Overrides the files' metadata.")
]
Features = Annotated[
    str | None,
    create_option(
        "The feature families, each with its channels if not all: shape,intensity,pattern:DAPI+CD3."
    ),
]
TableFormatOption = Annotated[
    TableFormat, typer.Option(help="Also write cells.parquet, or cells.h5ad for scanpy.")
]
ChannelsFrom = Annotated[
    str | None,
    create_option(
        "How files are combined as channels: a regular expression that matches the channel in "
        "each file name, or 'none'. Default: by common suffixes, such as _w1, _ch1 or _DAPI."
    ),
]
Workers = Annotated[int | None, create_option("Number of CPU cores to use. Default: all.", min=1)]
SchedulerAddress = Annotated[
    str | None, create_option("The address of a dask.distributed scheduler.")
]
TileSize = Annotated[
    int | None, create_option("Tile size in pixels, a power of two. Forces tiling for any image.")
]
SplitOption = Annotated[
    Split,
    typer.Option(
        help="Test on specimens left out of training, or on random cells, "
        "which overestimates accuracy."
    ),
]


@dataclass(frozen=True)
class InputOptions:
    """How files are paired, read and segmented. The fields are keywords of the Python functions."""

    crops: Crops = False
    pixel_size: PixelSize = None
    channel: Channel = None
    segment_channel: SegmentChannel = None
    segmenter: Segmenter = None
    cell_size: CellSize = None
    sensitivity: Sensitivity = None
    stack: Stack = None
    z_step: ZStep = None
    masks: Masks = None
    cell_masks: CellMasks = None
    regions: Regions = None
    specimen_from: SpecimenFrom = None
    channels_from: ChannelsFrom = None
    layout: Layout = None
    channel_names: ChannelNames = None
    plate_table: PlateTable = None
    frame_interval: FrameInterval = None


@dataclass(frozen=True)
class FeatureOptions:
    features: Features = None
    columns: UserColumns = None
    leave_out: ExcludedFeatures = None


@dataclass(frozen=True)
class ExecutionOptions:
    workers: Workers = None
    scheduler: SchedulerAddress = None
    tile: TileSize = None
    table_format: TableFormatOption = "csv"


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expand each dataclass parameter of `command` into one Typer option per field."""
    groups = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[name] = group
            fields = inspect.signature(group).parameters.values()
            parameters += [field.replace(kind=field.KEYWORD_ONLY) for field in fields]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(
                **{key: arguments.pop(key) for key in group.__dataclass_fields__}
            )
        command(**arguments)

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {option.name: option.annotation for option in parameters}
    return run_command
