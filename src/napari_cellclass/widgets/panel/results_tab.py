"""The Results tab: the specimen call, and the controls for saving, export and batch runs."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from qtpy.QtCore import Qt, QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QComboBox, QVBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.assays.cell_counts import CellCounts
from napari_cellclass.assays.class_names import COUNTED
from napari_cellclass.errors import group_errors_by_cause
from napari_cellclass.models.built_in import ANA_SCREEN
from napari_cellclass.results.specimens import Specimen
from napari_cellclass.study import status_text
from napari_cellclass.study.load import has_results
from napari_cellclass.study.worklist import has_worklist
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.case_dialog import CaseDialog
from napari_cellclass.widgets.panel.controls_dialog import ControlsDialog
from napari_cellclass.widgets.panel.gallery import Gallery
from napari_cellclass.widgets.panel.table_options import TableOptions
from napari_cellclass.widgets.panel.worklist_pane import WorklistPane
from napari_cellclass.widgets.status import StatusBar

_OVERRIDE_PLACEHOLDER = "Overrule the call…"
_MODEL_CALL_ENTRY = "(the model's call)"
_REVIEW_CAPTION = "Review results"
_MAX_DISPLAYED_ERRORS = 3


class ResultsTab(QWidget):
    def __init__(self, status: StatusBar) -> None:
        super().__init__()
        self._status = status
        self._workspace = status.workspace
        self._results_directory: Path | None = None
        self._cache_key: object = None
        self._specimen_name: str | None = None
        self.call_summary = components.create_label()
        self.class_table = components.Table(6)
        self.frames = components.Table(6)
        self.regions = components.Table(10)
        self.worklist = WorklistPane(status)
        self.mitoses = Gallery(status)
        self.mitoses.setFixedHeight(self.mitoses.minimumHeight())
        self.mitoses.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # the worklist must receive key events
        self.controls: ControlsDialog | None = None
        self.call = components.limit_width(QComboBox())
        self.override_reason = components.LineEdit(placeholderText="Reason")
        self.override_button = components.create_button(
            "Overrule", self._override_call, "Replace the model's call. The report records it."
        )
        reason_row = components.create_row(self.override_reason, self.override_button)
        reason_row.hide()
        self.call.currentIndexChanged.connect(lambda index: reason_row.setVisible(index > 0))
        self._override_controls = components.create_column(self.call, reason_row)
        self.case_dialog: CaseDialog | None = None
        self.case = components.create_button(
            "Case details…",
            self._edit_case,
            "Enter the case number, block and stain for the report.",
        )
        self.save = components.create_button(
            "Save study…",
            self._save_study,
            "Save the annotations, labels and images as a data set.",
        )
        self.export = components.create_button(
            "Export results…", self._export_results, "Write tables, labels, GeoJSON and the report."
        )
        self.run = components.create_button(
            "Run on folder…", self._run_batch, "Segment and classify a folder with this model."
        )
        self.more = components.create_menu_button("More")
        menu = self.more.menu()
        self.load_model = menu.addAction("Load model…", status.load_model)
        self.save_model = menu.addAction("Save model…", lambda: status.save_model())
        self.save_recipe = menu.addAction("Save recipe…", self._save_recipe)
        self.table_options = TableOptions(menu)
        menu.addMenu(self.table_options)
        self.density = menu.addMenu("Density map")
        self.density.aboutToShow.connect(self._list_density_classes)
        self.report = components.create_button("Open report", self._open_report)
        self.review_button = components.create_button(_REVIEW_CAPTION, self._open_results)
        self._run_result_buttons = components.create_row(self.report, self.review_button)
        self._run_result_buttons.hide()
        self._call_details = components.create_column(
            self.call_summary, self.class_table, self.regions, self.frames, self._override_controls
        )
        self._study_buttons = components.create_column(
            self.case, components.create_row(self.save, self.export)
        )
        layout = QVBoxLayout(self)
        for widget in (
            self.worklist,
            self._call_details,
            self.mitoses,
            self._study_buttons,
            components.create_row(self.run, self.more),
            self._run_result_buttons,
        ):
            layout.addWidget(widget, 100 if widget is self.worklist else 0)
        layout.addStretch(1)
        status.changed.connect(self._refresh_results)
        self.worklist.report_requested.connect(self._open_report)
        self.worklist.opened.connect(self._show_report_button)
        self._show_call(None)

    def showEvent(self, event: Any) -> None:
        super().showEvent(event)
        self._refresh_results()

    def _refresh_results(self) -> None:
        state = self._workspace.state
        has_model = state.model is not None
        has_images = bool(state.images)
        self.save_model.setEnabled(has_model)
        can_screen = not has_model and (not has_images or bool(state.assay.control))
        self.run.setEnabled(has_model or can_screen)
        self.run.setText("Screen an ANA plate…" if can_screen else "Run on folder…")
        # The worklist has its own controls, and needs the space.
        is_reading = has_worklist(state)
        self._call_details.setHidden(is_reading)
        self._study_buttons.setHidden(
            is_reading and not any(image.has_edits for image in state.images)
        )
        self.export.setEnabled(has_model and has_images)
        self.save.setEnabled(has_images)
        self.case.setVisible(state.assay.has_case_report and self._workspace.view is not None)
        self.density.menuAction().setVisible(
            has_model and has_images and state.recipe.segmenter == "tissue"
        )
        self.save_recipe.setVisible(bool(state.recipe.overrides))
        self.save.setText("Save study" if state.save_directory else "Save study…")
        calls = [_OVERRIDE_PLACEHOLDER, _MODEL_CALL_ENTRY, *state.classes, *state.assay.calls]
        components.set_entries(self.call, calls)
        cache_key = state.id, self._workspace.revision, state.model
        if self.isVisible() and cache_key != self._cache_key:
            self._cache_key = cache_key
            self._status.fetch_result(self._show_call, layers.specimen_call, analyses_slides=False)

    def _show_call(self, specimen: Specimen | None) -> None:
        components.set_label_text(
            self.call_summary,
            status_text.describe_call(specimen, self._workspace.state.assay) if specimen else "",
        )
        is_call = specimen and (
            self._workspace.state.assay.control or specimen.call.call != COUNTED
        )
        self._override_controls.setVisible(bool(is_call))  # counts are corrected per cell instead
        if specimen and self._workspace.state.assay.is_control(specimen.call.call):
            specimen = replace(specimen, cell_counts=CellCounts(), frames=())  # it has no pattern
        self.mitoses.setVisible(bool(specimen and specimen.cell_counts.mitotic))
        if not self.mitoses.isHidden():
            self._status.fetch_result(self.mitoses.show_cells, layers.mitotic_cells)
        if (name := specimen.name if specimen else None) != self._specimen_name:
            self._specimen_name = name
            self.call.setCurrentIndex(0)
            self.override_reason.clear()
        state = self._workspace.state
        cell_counts = specimen.cell_counts if specimen else CellCounts()
        assay = state.assay
        names = sorted(cell_counts.counts, key=lambda name: -cell_counts.counts[name])
        counts = assay.list_reported_counts(cell_counts, names)
        rows = [
            [caption, f"{count:,}", f"{count / cell_counts.cells:.1%}"]
            for caption, _, count in counts
        ]
        self.class_table.set_rows(["Class", "Cells", "Percent"], rows)
        self.class_table.set_row_colours(state.classes.get(name, "grey") for _, name, _ in counts)
        captions = [caption for caption, *_ in counts]
        frame_rows = [
            [
                frame_label,
                *(count for *_, count in assay.list_reported_counts(frame.cell_counts, names)),
            ]
            for _, frame_label, frame in (specimen.frames if specimen else ())
        ]
        self.frames.set_rows(["Frame", *captions], frame_rows)
        region_rows = [
            [
                name,
                f"{region_counts.cells:,}",
                *(
                    f"{count / (region_counts.cells or 1):.1%}"
                    for *_, count in assay.list_reported_counts(region_counts, names)
                ),
            ]
            for _, name, region_counts in (specimen.regions if specimen else ())
        ]
        self.regions.set_rows(["Region", "Cells", *[""] * len(counts)], region_rows)
        self.regions.set_header_colours(
            {header: state.classes.get(name, "grey") for header, name, _ in counts}
        )

    def _edit_case(self) -> None:
        self.case_dialog = CaseDialog(self, self._status)
        self.case_dialog.open()

    def _list_density_classes(self) -> None:
        menu, model = self.density, self._workspace.state.model
        menu.clear()
        for name in model.classes if model else ():
            menu.addAction(
                name, partial(self._status.run_step, "Mapping", layers.density_map, name)
            )

    def _override_call(self) -> None:
        call = self.call.currentText() if self.call.currentIndex() > 1 else None
        self._status.call_operation(layers.overrule, call, self.override_reason.text())

    def _save_study(self) -> None:
        directory = self._workspace.state.save_directory or components.select_directory(
            self, "Select a new folder for the study"
        )
        if directory:
            self._status.start_save(layers.save_study, Path(directory))

    def _save_recipe(self) -> None:
        if path := components.select_file(
            self, "Save recipe", "Recipes (*.json)", save_as="recipe.json"
        ):
            self._status.call_operation(layers.save_recipe, path)

    def _export_results(self) -> None:
        directory = components.select_directory(self, "Select a folder for the results")
        if directory and self._confirm_replacement(Path(directory)):
            options = self.table_options.get_export_options()
            self._status.run_step(
                "Exporting", layers.export, directory, on_result=self._show_run, **options
            )

    def _confirm_replacement(self, directory: Path) -> bool:
        """Ask before an export replaces results that the study has not opened or written."""
        if directory.resolve() in self._workspace.state.baselines or not has_results(directory):
            return True
        question = f"{directory.name} holds the results of another run. Replace them?"
        return components.request_confirmation(self, question)

    def _run_batch(self) -> None:
        input_directory = components.select_directory(
            self, "Select the folder of images to classify"
        )
        if not input_directory:
            return
        output_directory = components.select_directory(self, "Select a folder for the results")
        if not output_directory:
            return
        state = self._workspace.state
        plate_table = self.table_options.pop_plate_table()

        def start_batch(**run_options: Any) -> None:
            options = self.table_options.get_export_options() | run_options
            if state.model is None:
                options["model"] = ANA_SCREEN
            self._status.run_step(
                "Running",
                layers.run_on_folder,
                input_directory,
                output_directory,
                on_result=self._show_run,
                **options,
            )

        has_crops = any(image.record.options.crops for image in state.images)
        if state.model is None or (state.assay.control and not has_crops):
            self.controls = ControlsDialog(
                self, self._status, input_directory, start_batch, plate_table
            )
            self.controls.open()
        else:
            start_batch(plate_table=plate_table)

    def _show_run(self, run: Any) -> None:
        self._results_directory = run.folder
        self.review_button.show()
        self._run_result_buttons.show()
        self.review_button.setText(
            "Open worklist"
            if run.specimens is not None and "titre" in run.specimens
            else _REVIEW_CAPTION
        )
        skipped = (
            [
                f"Skipped {len(run.errors)}:",
                *group_errors_by_cause(run.errors)[:_MAX_DISPLAYED_ERRORS],
            ]
            if run.errors
            else []
        )
        summary = f"Wrote {run.folder.name}. Images: {run.images:,}; cells: {run.cells:,}."
        self._status.report_result(" ".join([summary, *skipped]))

    def _show_report_button(self) -> None:
        self._results_directory = self._workspace.state.results_directory
        self._run_result_buttons.show()
        self.review_button.hide()

    def _open_report(self) -> None:
        state = self._workspace.state  # worklist calls update the run's report, not an export's
        directory = state.results_directory if has_worklist(state) else self._results_directory
        QDesktopServices.openUrl(QUrl.fromLocalFile(f"{directory}/report.html"))

    def _open_results(self) -> None:
        self._status.run_step("Opening", layers.open_study, str(self._results_directory))
