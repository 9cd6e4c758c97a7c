"""Rejection of overlapping stage positions, whose shared cells would be counted twice."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from napari_cellclass.datasets.image_record import ImageRecord
from napari_cellclass.datasets.layouts import NO_LAYOUT
from napari_cellclass.errors import CellClassError
from napari_cellclass.io.image_reader import read_stage_boxes
from napari_cellclass.io.mosaic import StageBox, group_overlapping

_MICRO_MANAGER_INFIX = "_MMStack"  # follows the acquisition's name in each of its files


def validate_stage_positions(records: Sequence[ImageRecord]) -> None:
    """Raise if `records` has overlapping positions of one ND2 or Micro-Manager acquisition.

    They are not stitched, since these files may not state how the camera is oriented.
    """
    files = defaultdict(list)
    for record in records:
        has_stage = record.path.suffix.lower() == ".nd2" or _MICRO_MANAGER_INFIX in record.path.name
        if has_stage and record.source.layout != NO_LAYOUT:
            files[record.path].append(record)
    acquisitions: dict[Path, list[tuple[str, StageBox]]] = defaultdict(list)
    for path, scenes in files.items():
        with suppress(CellClassError):  # reported when the pixels are read
            boxes = read_stage_boxes(path, [record.source.scene for record in scenes])
            acquisitions[path.parent / path.name.partition(_MICRO_MANAGER_INFIX)[0]] += (
                (record.name, box) for record, box in zip(scenes, boxes, strict=True) if box
            )
    for positions in filter(None, acquisitions.values()):
        footprints = [np.array([box]) for _, box in positions]
        for first, *others in group_overlapping(footprints, [None] * len(positions)):
            if others:
                raise CellClassError(
                    f"The stage position {positions[first][0]} overlaps others, so the cells that "
                    "they share would be counted twice. Stitch them in NIS-Elements or Fiji or, "
                    "to analyse each alone, give --layout none."
                )
