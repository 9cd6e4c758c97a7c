"""Controls that draw, import, rename and delete the regions of an image."""

from collections.abc import Callable

from qtpy.QtWidgets import QCheckBox, QComboBox, QWidget

from napari_cellclass import layers
from napari_cellclass.image.regions import select_follicles
from napari_cellclass.widgets import components
from napari_cellclass.widgets.form import Form
from napari_cellclass.widgets.status import StatusBar


class DrawButton(QWidget):
    """Button that toggles the drawing of shapes, during which clicks do not annotate cells."""

    def __init__(
        self,
        status: StatusBar,
        caption: str,
        before_drawing: Callable[[], None] | None = None,
        operation: Callable[..., object] = layers.draw_regions,
        tooltip: str = "Only cells inside the regions are analysed.",
    ) -> None:
        super().__init__()
        self._status = status
        self._caption = caption
        self._before_drawing = before_drawing
        self._operation = operation
        self.button = components.create_button(caption, self._toggle_drawing, tooltip)
        components.set_layout(self, self.button)
        status.changed.connect(self._update_caption)

    def _toggle_drawing(self) -> None:
        workspace = self._status.workspace
        if workspace.is_drawing:
            workspace.stop_drawing()
        else:
            if self._before_drawing is not None:
                self._before_drawing()
            self._status.call_operation(self._operation)
        workspace.changed.emit()

    def _update_caption(self) -> None:
        self.button.setText("Stop drawing" if self._status.workspace.is_drawing else self._caption)


class RegionsPane(QWidget):
    def __init__(self, form: Form) -> None:
        super().__init__()
        self._form = form
        self._status = form.status
        self.draw = DrawButton(form.status, "Draw regions", self._select_image)
        self.open = components.create_button(
            "Open regions…", self._open_regions, "Import QuPath annotations (GeoJSON)."
        )
        self.names = components.limit_width(QComboBox())
        self.rename = components.create_button("Rename", self._rename_region)
        self.delete = components.create_button("Delete", self._delete_region)
        self.follicle = QCheckBox("follicle")
        self.follicle.setToolTip("Centroblasts are counted in the regions that are follicles.")
        self.follicle.clicked.connect(self._mark_follicle)
        self.names.currentIndexChanged.connect(self._show_follicle)
        self._region_row = components.create_row(
            self.names, self.follicle, self.rename, self.delete
        )
        self._region_row.layout().setStretch(0, 1)
        components.set_layout(self, components.create_row(self.draw, self.open), self._region_row)
        form.status.changed.connect(self._refresh_regions)
        form.image.changed.connect(self._refresh_regions)
        self._refresh_regions()

    def _refresh_regions(self) -> None:
        form = self._form
        view = self._form.get_binding()
        names = [region.name for region in view.image.record.regions] if view else []
        is_field = form.get_stack() is not None and not form.is_single_cell_crop()
        self.setVisible(bool(names) or (is_field and form.get_recipe().answer != "ana"))
        components.set_entries(self.names, names)
        self._region_row.setVisible(bool(names))
        self._show_follicle()

    def _show_follicle(self) -> None:
        view = self._form.get_binding()
        follicles = select_follicles(view.image.record.regions) if view else []
        self.follicle.setVisible(view is not None and view.study.state.assay.has_audit)
        self.follicle.setChecked(self.names.currentText() in [region.name for region in follicles])

    def _mark_follicle(self, is_checked: bool) -> None:
        self._status.call_operation(layers.mark_follicle, self.names.currentText(), is_checked)

    def _select_image(self) -> None:
        self._status.call_operation(layers.pick_image, self._form.image.value)

    def _open_regions(self) -> None:
        if path := components.select_file(
            self, "Open QuPath annotations", "GeoJSON (*.geojson *.json)"
        ):
            self._select_image()
            self._status.call_operation(layers.open_regions, path)

    def _rename_region(self) -> None:
        old_name = self.names.currentText()
        if new_name := components.request_text(self, "New region name:", old_name):
            self._status.call_operation(layers.rename_region, old_name, new_name)

    def _delete_region(self) -> None:
        self._status.call_operation(layers.rename_region, self.names.currentText(), None)
