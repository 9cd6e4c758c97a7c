"""A detail of the current well, beside the negative control and an example of its pattern."""

from qtpy.QtWidgets import QAbstractItemView

from napari_cellclass.assays.class_names import NEGATIVE
from napari_cellclass.assays.icap import split_patterns
from napari_cellclass.layers.display_settings import get_display_settings
from napari_cellclass.results.rendering import DisplaySettings
from napari_cellclass.results.specimens import Specimen
from napari_cellclass.study import thumbnails, worklist
from napari_cellclass.study.image import StudyImage
from napari_cellclass.widgets.panel.thumbnail_grid import ThumbnailSource, ThumbnailView
from napari_cellclass.widgets.status import StatusBar

_TILE_SIZE = 92  # screen pixels; three fit across a dock


class WellComparison(ThumbnailView):
    def __init__(self, status: StatusBar) -> None:
        super().__init__(tile_size=_TILE_SIZE)
        self._workspace = status.workspace
        self.tiles: list[tuple[str, StudyImage, DisplaySettings | None]] = []
        self.setFixedHeight(self.minimumHeight() - 8)
        self.setSelectionMode(QAbstractItemView.SelectionMode.NoSelection)
        self.setToolTip("The control has the contrast of this well; an example has its own.")

    def show_well(self, well: Specimen | None) -> None:
        state = self._workspace.state
        image = state.current_image
        tiles = []
        if well is not None and image is not None:
            display = get_display_settings(self._workspace, image)
            dilution = image.record.options.dilution
            tiles.append((f"1:{dilution} {image.name}" if dilution else image.name, image, display))
            for name, kind in worklist.get_control_kinds(state).items():
                if kind == NEGATIVE:
                    controls = worklist.list_well_images(state, name)[:1]
                    tiles += [("negative control", control, display) for control in controls]
            training = self._workspace.studies.find_annotated_wells()
            states = [training.state, state] if training else [state]
            call = well.call
            is_pattern = call.call not in state.assay.calls
            names = split_patterns(call.call if is_pattern else call.suggestion or call.leading)
            for pattern in [name for name in names if name not in state.assay.calls][:1]:
                if example := worklist.find_example(states, pattern, well.name):
                    tiles.append((f"example: {pattern}", example, None))
        keys = [(caption, tile.key, display) for caption, tile, display in tiles]
        if keys != [(caption, tile.key, display) for caption, tile, display in self.tiles]:
            self.tiles = tiles
            self.thumbnail_model.set_items(
                ThumbnailSource(
                    len(tiles),
                    key=lambda index: keys[index][1:],
                    render=lambda index, _: thumbnails.render_well_detail(*tiles[index][1:]),
                    caption=lambda index: tiles[index][0],
                    colour=lambda index: None,
                )
            )
