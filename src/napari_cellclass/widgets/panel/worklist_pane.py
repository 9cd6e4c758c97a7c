"""The worklist: the wells of opened results, answered with the keyboard and then signed."""

from functools import partial
from typing import Any

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QMenu, QPushButton, QVBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.assays.class_names import NEGATIVE, POSITIVE, REVIEW
from napari_cellclass.results.specimens import Specimen
from napari_cellclass.study import status_text, thumbnails
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.worklist import get_control_kinds, has_worklist, list_well_images
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.plate_grid import GridItem, PlateGrid
from napari_cellclass.widgets.panel.thumbnail_grid import ThumbnailSource, ThumbnailView
from napari_cellclass.widgets.panel.well_comparison import WellComparison
from napari_cellclass.widgets.panel.worklist_keys import WorklistKeys
from napari_cellclass.widgets.runner import QueuedOperation
from napari_cellclass.widgets.status import StatusBar

_CALL_COLOURS = {REVIEW: "#ff1f4b", NEGATIVE: "#777777", POSITIVE: "#ffffff"}
_CONTROL_MARKS = {NEGATIVE: "−", POSITIVE: "+"}
_SHOW_LABEL = "Showing the well"


class _WellListView(ThumbnailView):
    def resizeEvent(self, event: Any) -> None:
        super().resizeEvent(event)
        self.scrollTo(self.currentIndex())  # the widgets below vary in height between wells

    def keyboardSearch(self, text: str) -> None:
        """Do nothing: a letter must not select the well whose name starts with it."""


class WorklistPane(QWidget):
    # Emitted when the results of a run are opened.
    opened = Signal()
    report_requested = Signal()

    def __init__(self, status: StatusBar) -> None:
        super().__init__()
        self._status = status
        self._workspace = status.workspace
        self._viewer = status.viewer
        self.wells: list[Specimen] = []
        self._cache_key: tuple[Any, ...] = (None,)
        self._field_index = 0
        self._shown_name = ""
        self._hides_outlines = self._has_unsaved_answer = False
        self.reader = components.LineEdit(placeholderText="Reader's name")
        self.titre = components.LineEdit(placeholderText="Titre", maximumWidth=60)
        self.titre.setToolTip("The titre to record with your answer to this well, e.g. 1:320.")
        self.note = components.LineEdit(placeholderText="Note")
        self.note.setToolTip("The reason for your answer. An amendment needs one.")
        self.grid = PlateGrid()
        self.list = _WellListView(as_rows=True)
        self.list.setTextElideMode(Qt.TextElideMode.ElideRight)  # keeps the specimen's name
        self.list.setMinimumHeight(self.list.minimumHeight() // 2)
        self.comparison = WellComparison(status)
        self.keys = WorklistKeys(status, self.list)
        self.progress = components.create_label()
        self.more = QPushButton("More")
        self.more.setMenu(QMenu(self.more))
        self.more.menu().aboutToShow.connect(self._fill_menu)
        self.train_button = components.create_button(
            "Train on answers",
            self._train_on_answers,
            "Add the wells whose pattern you gave or confirmed to the training study.",
        )
        self.sign = components.create_button(
            "Sign…", self._sign_run, "Lock the run. A later change is recorded as an amendment."
        )
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        for widget in (
            components.create_row(self.reader, self.titre, self.note),
            self.progress,
            self.grid,
            self.list,
            self.comparison,
            self.keys,
            components.create_row(self.more, self.train_button, self.sign),
        ):
            layout.addWidget(widget, 1 if widget is self.list else 0)
        self.keys.row_stepped.connect(
            lambda step: self.list.select_row(max(self.list.currentIndex().row() + step, 0))
        )
        self.keys.field_stepped.connect(lambda step: self._show_well(self._field_index + step))
        self.keys.outlines_toggled.connect(self._toggle_outlines)
        self.keys.call_entered.connect(self._record_call)
        self.reader.editingFinished.connect(self._set_reader)
        for line_edit in (self.reader, self.titre, self.note):
            line_edit.returnPressed.connect(self.list.setFocus)
        self.grid.clicked.connect(self.list.select_row)
        self.list.selectionModel().currentChanged.connect(lambda *_: self._show_well())
        status.changed.connect(self._refresh_worklist)
        status.runners.main.changed.connect(self._save_answers)
        self._refresh_worklist()

    def showEvent(self, event: Any) -> None:
        super().showEvent(event)
        self._workspace.is_reading_wells = True
        if self._get_well() is not None and not self.is_well_on_screen():
            self._show_well()

    def hideEvent(self, event: Any) -> None:
        super().hideEvent(event)
        self._workspace.is_reading_wells = False

    def _get_well(self) -> Specimen | None:
        row = self.list.currentIndex().row()
        return self.wells[row] if 0 <= row < len(self.wells) else None

    def is_well_on_screen(self) -> bool:
        well, view = self._get_well(), self._workspace.view
        return (
            well is not None
            and view is not None
            and view.image.record.specimen == well.name
            and not self._status.runners.main.has_job(_SHOW_LABEL)
            and any(layer.visible for layer in view.image_layers)
            and not self._workspace.find_occluding_layers(view)
        )

    # The list

    def _refresh_worklist(self) -> None:
        state = self._workspace.state
        self.setVisible(has_worklist(state))
        if has_worklist(state):
            self._show_details()
        record = state.opened_run and state.opened_run.record
        if (cache_key := (state.id, state.user_input, state.model, record)) == self._cache_key:
            return
        is_new = state.id != self._cache_key[0]
        self._cache_key = cache_key
        if is_new:
            self._show_wells(state, [])
        if not has_worklist(state):
            return
        if not self.reader.hasFocus():
            self.reader.setText(state.reader or self.reader.text())
        create_coroutine = partial(layers.worklist.work, self._viewer)
        self._status.run_in_background(
            f"Worklist {id(self)}", create_coroutine, partial(self._show_wells, state)
        )
        if is_new:
            self.opened.emit()
            (self.list if self.reader.text() else self.reader).setFocus()

    def _show_details(self) -> None:
        if self._hides_outlines:
            layers.show_outlines(self._viewer, False)
        if self.is_well_on_screen():
            self.comparison.show_well(self._get_well())

    def _toggle_outlines(self) -> None:
        self._hides_outlines = not self._hides_outlines
        layers.show_outlines(self._viewer, not self._hides_outlines)

    def _show_wells(self, state: StudyState, wells: list[Specimen]) -> None:
        if state.id != self._workspace.state.id:
            return
        selected = self._get_well()
        scroll_position = self.list.verticalScrollBar().value()
        self.wells = wells
        controls = get_control_kinds(state)
        call_colours = dict(state.classes) | _CALL_COLOURS
        colours = [call_colours.get(well.call.call, _CALL_COLOURS[POSITIVE]) for well in wells]
        self.list.selectionModel().blockSignals(True)
        self.list.thumbnail_model.set_items(
            ThumbnailSource(
                len(wells),
                key=lambda index: (state.id, wells[index].name),
                render=lambda index, _: thumbnails.render_well(
                    next(iter(list_well_images(state, wells[index].name)), None)
                ),
                caption=lambda index: status_text.describe_well(
                    wells[index], controls.get(wells[index].name, "")
                ),
                colour=colours.__getitem__,
            )
        )
        names = [well.name for well in wells]
        is_kept = selected is not None and selected.name in names
        self.list.select_row(names.index(selected.name) if selected and is_kept else 0)
        self.list.selectionModel().blockSignals(False)
        self.list.doItemsLayout()
        self.list.verticalScrollBar().setValue(scroll_position)
        self.list.scrollTo(self.list.currentIndex())
        items = []
        for well, colour in zip(wells, colours, strict=True):
            positions = {str(item.place["well"]) for item in well.summaries if "well" in item.place}
            mark = _CONTROL_MARKS.get(
                controls.get(well.name, ""), "✓" if well.call_override else ""
            )
            items.append(GridItem(sorted(positions), colour, mark))
        self.grid.show_items(items, sorted(range(len(names)), key=names.__getitem__))
        self.grid.set_current(self.list.currentIndex().row())
        self.progress.setText(status_text.describe_reading(state, wells))
        if is_kept:
            self._show_details()
        else:
            self._show_well()

    def _show_well(self, field_index: int = 0) -> None:
        self._field_index = field_index
        self.keys.cancel_mixed_pattern()
        if (well := self._get_well()) is None:
            return
        if well.name != self._shown_name:  # what was typed belongs to the previous well
            self._shown_name = well.name
            self.titre.clear()
            self.note.clear()
        row = self.list.currentIndex().row()
        self.grid.set_current(row)

        def on_shown(_: None) -> None:
            for following in self.wells[row + 1 : row + 2]:
                prepare = partial(layers.prepare_well.work, self._viewer, following.name)
                self._status.run_in_background(f"Next well {id(self)}", prepare)

        create_coroutine = partial(layers.show_well.work, self._viewer, well.name, field_index)
        self._status.run_operation(_SHOW_LABEL, create_coroutine, on_shown, live=True)

    # Answers

    def _set_reader(self) -> None:
        if " ".join(self.reader.text().split()) != self._workspace.state.reader:
            self._status.call_operation(layers.begin_reading, self.reader.text())

    def _record_call(self, call: str | None) -> None:
        well, row = self._get_well(), self.list.currentIndex().row()
        if well is None:
            return
        has_image = bool(list_well_images(self._workspace.state, well.name))
        if not self.is_well_on_screen() and (has_image or call != REVIEW):
            self._status.report_result(f"No answer was recorded: {well.name} was not on screen.")
            return
        self._set_reader()
        self._status.call_operation(
            layers.answer_well, well, call, self.titre.text(), self.note.text()
        )
        if not self._status.runners.main.error:
            self.titre.clear()
            self.note.clear()
            self.list.select_row(row if call == "" else row + 1)
            self._has_unsaved_answer = True
            self._save_answers()

    def _save_answers(self) -> None:
        """Save once the next well is shown, which the writing thread would delay."""
        if self._has_unsaved_answer and not self._status.runners.main.has_job(_SHOW_LABEL):
            self._has_unsaved_answer = False
            self._write_calls("Saving calls")

    def _write_calls(self, label: str, *, sign: bool = False) -> None:
        """Write on the runner for files, so that no well is queued behind the report."""
        create_coroutine = partial(layers.write_calls.work, self._viewer, sign=sign)
        self._status.runners.autosave.submit_job(QueuedOperation(label, create_coroutine))

    def _fill_menu(self) -> None:
        menu = self.more.menu()
        menu.clear()
        for name in self.keys.list_patterns():
            menu.addAction(name, partial(self.keys.enter_pattern, name))
        menu.addSeparator()
        menu.addAction("Open report", self.report_requested.emit)
        menu.addAction("Show examples from a saved study…", self._open_examples)

    def _open_examples(self) -> None:
        if directory := components.select_directory(self, "Select the training study"):
            self._status.run_operation(
                "Opening", partial(layers.open_examples.work, self._viewer, directory)
            )

    def _sign_run(self) -> None:
        self._set_reader()
        question = f"Sign this run as {self.reader.text()}? Its results can then only be amended."
        if not self.reader.text().strip() or components.request_confirmation(self, question):
            self._write_calls("Signing", sign=True)  # which reports a missing name

    def _train_on_answers(self) -> None:
        model = self._workspace.state.model
        directory = None
        if model and model.has_classifier and not self._workspace.studies.find_annotated_wells():
            directory = components.select_directory(
                self, "Select the study that this model was trained on"
            )
        if directory != "":
            self._status.run_operation(
                "Training", partial(layers.teach_corrected.work, self._viewer, directory)
            )
