"""The centroblast count: pages of candidate cells, then audit squares on the canvas."""

from functools import partial
from typing import Any

from qtpy.compat import isalive
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.study import status_text
from napari_cellclass.study.centroblast_audit import AuditState, can_count_centroblasts
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.gallery import ACCEPT, REJECT, UNDO, Gallery
from napari_cellclass.widgets.panel.regions_pane import DrawButton
from napari_cellclass.widgets.status import StatusBar

_PAGE_HELP = "Select the centroblasts and press Y. Then Ctrl+A and N for the rest in view."
_SQUARE_HELP = (
    "Click each unmarked centroblast that lies inside or touches the frame; right-click removes "
    "a mark. Then press Enter."
)


class CentroblastPane(QWidget):
    def __init__(self, status: StatusBar) -> None:
        super().__init__()
        self._status = status
        self._workspace = status.workspace
        self._viewer = status.viewer
        self.audit_state: AuditState | None = None
        self._cache_key: object = None
        self._is_reviewing = False
        self.draw = DrawButton(status, "Draw follicles", self._hide_square)
        self.density = components.create_button("Density map", self._show_density)
        self.reader = components.LineEdit(placeholderText="Reader's name, for the report")
        self.summary = components.create_label()
        self.key_help = components.create_label()
        self.follicles = components.Table(10)
        self.gallery = Gallery(status, is_detailed=True)
        self.previous = components.create_button(
            "Previous square", partial(status.call_operation, layers.previous_square)
        )
        self.next = components.create_button(
            "Next square (Enter)", partial(status.call_operation, layers.finish_square)
        )
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        for widget in (
            components.create_row(self.draw, self.density),
            self.reader,
            self.summary,
            self.gallery,
            self.key_help,
            components.create_row(self.previous, self.next),
            self.follicles,
        ):
            layout.addWidget(widget, 100 if widget is self.gallery else 0)
        layout.addStretch(1)
        self.reader.editingFinished.connect(self._set_reader)
        self.reader.returnPressed.connect(status.focus_canvas)
        self.gallery.command_entered.connect(self._on_command)
        status.changed.connect(self._refresh_count)
        self._show_count(None)

    def showEvent(self, event: Any) -> None:
        super().showEvent(event)
        self._cache_key = None
        self._refresh_count()

    def hideEvent(self, event: Any) -> None:
        super().hideEvent(event)
        if not event.spontaneous():
            self._hide_square()

    def _hide_square(self) -> None:
        if self._workspace.audit_square is not None and self._workspace.viewer is not None:
            layers.show_square(self._workspace.viewer, None)

    def _refresh_count(self) -> None:
        state = self._workspace.state
        image = self._workspace.state.current_image
        if not self.reader.hasFocus():
            self.reader.setText(state.reader)
        model = state.counting_model or state.model
        is_drawing = self._workspace.is_drawing
        specimen = image and image.record.specimen
        cache_key = state.id, self._workspace.revision, model, specimen, is_drawing
        if not self.isVisible() or cache_key == self._cache_key:
            return
        self._cache_key = cache_key
        records = (study_image.record for study_image in state.images)
        has_regions = any(record.regions for record in records if record.specimen == specimen)
        if can_count_centroblasts(state) and has_regions and not is_drawing:
            self._status.run_operation("Counting", self._compute_count, live=True)
        else:
            self._show_count(None)

    def _compute_count(self) -> StepCoroutine[None]:
        audit_state = yield from layers.count_centroblasts.work(self._viewer)
        if not isalive(self) or not self.isVisible() or self._workspace.is_drawing:
            return
        # Do not replace a page that the reader has partly reviewed.
        if not (self._is_reviewing and self.gallery.cells):
            self._show_count(audit_state)
            yield from layers.show_square.work(self._viewer, audit_state.search)

    def _show_count(self, audit_state: AuditState | None) -> None:
        auditing = bool(audit_state and audit_state.auditing)
        had_focus = self.gallery.hasFocus()
        self.gallery.setVisible(not auditing)
        self.next.setVisible(bool(audit_state and audit_state.search))
        self.previous.setVisible(bool(audit_state and audit_state.previous_square))
        is_finished = bool(
            audit_state and auditing and not audit_state.count.estimate_remaining_squares()
        )
        self.next.setText("Search more (Enter)" if is_finished else "Next square (Enter)")
        self.summary.setStyleSheet("font-weight: bold;" if is_finished else "")
        if audit_state is None:
            self._hide_square()
            self.summary.setText(status_text.describe_count_prerequisites(self._workspace.state))
        else:
            self.summary.setText(
                status_text.describe_centroblasts(audit_state.count, auditing=auditing)
            )
        key_help = ""
        if audit_state and not auditing:
            key_help = _PAGE_HELP
        elif audit_state and audit_state.search:
            key_help = _SQUARE_HELP
        components.set_label_text(self.key_help, key_help)
        follicles = audit_state.count.follicles.items() if audit_state else ()
        rows = [
            [name, estimate.format_count(short=True) + (" ▲" if estimate.flagged else "")]
            for name, estimate in follicles
            if estimate.is_informative
        ]
        self.follicles.set_rows(["Follicle", "Per HPF (▲ above 15)"], rows)
        self._is_reviewing = False
        self.gallery.show_cells(audit_state.next_cells if audit_state and not auditing else None)
        if auditing and had_focus:
            self._status.focus_canvas()
        self.audit_state = audit_state

    def _on_command(self, command: str | int) -> None:
        if command == UNDO:
            self._is_reviewing = False  # reload the page, to restore the undone cells
            self._status.call_operation(layers.undo)
        elif command in (ACCEPT, REJECT) and (cells := self.gallery.pop_selection()) is not None:
            self._is_reviewing = True
            self._status.call_operation(layers.answer_count, cells, command == ACCEPT)

    def _set_reader(self) -> None:
        if self.reader.text() != self._workspace.state.reader:
            self._status.call_operation(layers.begin_reading, self.reader.text())

    def _show_density(self) -> None:
        self._status.run_step("Computing density map", layers.density_map)
