"""Controls that adapt the segmenter, shown after a label edit or under 'more settings'."""

from qtpy.QtWidgets import QHBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.recipes import NETWORK_SEGMENTERS
from napari_cellclass.widgets import components
from napari_cellclass.widgets.find_cells import FindCellsWidget
from napari_cellclass.widgets.panel.regions_pane import DrawButton

_INSTRUCTIONS = (
    "Correct every outline in a few boxes: click a missed nucleus to add it; with Shift, "
    "right-click to delete, or drag to split or merge."
)


class AdaptationPane(QWidget):
    def __init__(self, form: FindCellsWidget) -> None:
        super().__init__()
        self._form = form
        self.draw = DrawButton(
            form.status, "Draw boxes", operation=layers.draw_boxes, tooltip=_INSTRUCTIONS
        )
        self.learn = components.create_button(
            "Learn from corrections",
            self._start_adaptation,
            "Adapt the segmenter to your corrected outlines, if that helps on held-out ones.",
        )
        self.draw.button.clicked.connect(lambda: form.status.report_result(_INSTRUCTIONS))
        components.set_layout(self, self.draw, self.learn, layout_type=QHBoxLayout).setStretch(1, 1)
        form.status.changed.connect(self._update_visibility)
        form.advanced.changed.connect(self._update_visibility)
        self._update_visibility()

    def _update_visibility(self) -> None:
        view = self._form.get_binding()
        self.setVisible(
            view is not None
            and (self._form.advanced.value or view.image.has_label_edits)
            and (view.labels_layer is not None or view.image.segments_viewport)
            and view.study.recipe.segmenter in NETWORK_SEGMENTERS
            and not view.image.record.options.crops
            and len(view.image.stack.planes) == 1
        )

    def _start_adaptation(self) -> None:
        status = self._form.status
        status.run_step("Learning", layers.adapt_segmenter)
