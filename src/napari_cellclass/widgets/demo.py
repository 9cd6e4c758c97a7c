"""The demo window: a choice of jobs, each of which opens its widget on sample data."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import napari
from qtpy.compat import isalive
from qtpy.QtCore import QPoint, QRect
from qtpy.QtWidgets import QApplication, QPushButton, QSizePolicy, QVBoxLayout, QWidget

import napari_cellclass as cc
from napari_cellclass import demo_data, layers
from napari_cellclass.layers.step import StepCoroutine
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.study import Study
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.review_tab import COUNT_MODE
from napari_cellclass.widgets.runner import get_runners

_PANEL_TITLE = "Cell classifier"
_LOADING_LABEL = "Loading the samples"
_ANNOTATIONS_PER_CLASS = 12
_SCREEN_FRACTION = 0.92  # of the screen's width and height that the window fills
_START_HINT = (
    "Choose a job. All images but the DAB field are synthetic, so no accuracy here applies to "
    "real slides."
)


def _open_crops(sample_name: str, widget: Any, directory: Path) -> StepCoroutine[None]:
    table_path = yield lambda _: demo_data.write_crops(sample_name, directory)
    widget.tabs.setCurrentIndex(0)
    yield from widget.load_dataset(table_path)


def _open_follicle(panel: Any, _directory: Path) -> StepCoroutine[None]:
    viewer = panel.status.viewer
    image, ground_truth = viewer.open_sample("napari-cellclass", "follicle")
    yield from layers.segment.work(viewer, image)
    cells = yield lambda _: cc.measure(ground_truth.data, ground_truth.data, features=["geometry"])
    cells = cells.merge(ground_truth.features[["label", "class"]].dropna(), on="label")
    annotations = cells.sample(frac=1, random_state=0).groupby("class").head(_ANNOTATIONS_PER_CLASS)
    layers.add_classes(viewer, sorted(set(annotations["class"])))
    for y, x, class_name in annotations[["y", "x", "class"]].itertuples(index=False):
        layers.teach_at(viewer, (y, x), class_name)
    panel.show_tab(panel.annotation_tab)


def _open_dab_field(panel: Any, _directory: Path) -> StepCoroutine[None]:
    from skimage.data import immunohistochemistry

    viewer = panel.status.viewer
    image = viewer.add_image(immunohistochemistry(), name="immunohistochemistry")
    yield from layers.segment.work(viewer, image, "ihc", compartment="cytoplasm", sensitivity=1)
    panel.show_tab(panel.images)


def _open_plate(panel: Any, directory: Path) -> StepCoroutine[None]:
    yield lambda _: demo_data.write_plate(directory / "plate")
    yield lambda progress: cc.run_batch(
        "predict",
        directory / "plate",
        directory / "results",
        model="ana-screen",
        negative_control=demo_data.NEGATIVE_CONTROL,
        positive_control=demo_data.POSITIVE_CONTROL,
        progress=progress,
    )
    yield from layers.open_study.work(panel.status.viewer, directory / "results")


def _open_section(panel: Any, _directory: Path) -> StepCoroutine[None]:
    viewer = panel.status.viewer
    section = yield lambda _: demo_data.draw_section()
    model = yield lambda progress: cc.train(cc.sample_table("he"), "he", progress=progress)
    transform = {"scale": [demo_data.SECTION_PIXEL_SIZE] * 2, "units": ["µm"] * 2}
    image = viewer.add_image(section.pixels, name="synthetic lymph node", **transform)
    nuclei = viewer.add_labels(section.labels, name="synthetic lymph node nuclei", **transform)
    yield from layers.use_cells.work(viewer, image, nuclei, "he")
    layers.set_follicles(viewer, section.follicles)
    layers.use_model(viewer, model)
    yield from layers.refresh.work(viewer)
    panel.show_tab(panel.review)
    panel.status.changed.emit()  # lists the modes that the model allows
    panel.review.mode.setCurrentText(COUNT_MODE)


class _Job(NamedTuple):
    widget_title: str
    load_data: Callable[[Any, Path], StepCoroutine[None]]  # takes the widget and a new directory
    instructions: str


_JOBS = {
    "HEp-2 paper": _Job(
        "HEp-2 patterns (TLBC)",
        partial(_open_crops, "hep2"),
        "Synthetic crops of five patterns. Step through the tabs; the slider shows another crop. "
        "In the Paper tab, click Reproduce the paper.",
    ),
    "Centroblast paper": _Job(
        "Centroblasts (spectral)",
        partial(_open_crops, "he"),
        "Synthetic crops of two classes. Step through the tabs; the slider shows another crop. "
        "In the Paper tab, click Reproduce the paper.",
    ),
    "Annotate cells": _Job(
        _PANEL_TITLE,
        _open_follicle,
        "A synthetic follicle, with a few annotated cells per class. Select a class and click a "
        "misclassified cell: the model retrains. Then export in the Results tab.",
    ),
    "DAB index": _Job(
        _PANEL_TITLE,
        _open_dab_field,
        "Real colonic glands with a cytoplasmic stain, from scikit-image. The stain hides nuclei, "
        "so the sensitivity is raised. Drag a threshold in the "
        "histogram, or draw regions, and read the index. Then export in the Results tab.",
    ),
    "ANA plate": _Job(
        _PANEL_TITLE,
        _open_plate,
        f"A synthetic plate, screened against the controls {demo_data.NEGATIVE_CONTROL} and "
        f"{demo_data.POSITIVE_CONTROL}. Enter your name, call each well with the keys listed "
        "under the worklist, sign, and select More > Open report.",
    ),
    "Follicle grade": _Job(
        _PANEL_TITLE,
        _open_section,
        "Ten synthetic follicles, already outlined. Confirm the centroblasts (large and pale, "
        "with nucleoli) on about four pages, then search about 20 squares, until a grade appears.",
    ),
}


class JobChooser(QWidget):
    """One button per job, and the instructions of the current job."""

    def __init__(self, viewer: Any, data_directory: Path) -> None:
        super().__init__()
        self._viewer = viewer
        self._data_directory = data_directory
        self._workspace = layers.workspace(viewer)
        self._runner = get_runners(self._workspace).main
        self._job_layers: list[Any] = []
        self._job_study: Study | None = None
        self._job_image_count = 0
        self._docks: dict[str, Any] = {}
        self.job_widget: Any = None
        self.buttons: dict[str, QPushButton] = {}
        for name in _JOBS:
            self.buttons[name] = components.create_button(name, partial(self.start_job, name))
        self.instructions = components.create_label(_START_HINT)
        self._button_row = components.create_row(*self.buttons.values())
        layout = QVBoxLayout(self)
        layout.addWidget(self._button_row)
        layout.addWidget(self.instructions)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self._runner.changed.connect(self._update_buttons)

    def start_job(self, name: str) -> None:
        """Replace the previous job's layers and widget by those of the job `name`."""
        job = _JOBS[name]
        self._mark_job_saved()
        self._remove_job_layers()
        # The previous study would pass on its classes to a job with the same recipe.
        self._workspace.make_current(Study(StudyState(cc.get_recipe("cells"))), None)
        for title, dock in self._docks.items():
            if title != job.widget_title and isalive(dock):
                dock.hide()
        dock, self.job_widget = self._viewer.window.add_plugin_dock_widget(
            "napari-cellclass", job.widget_title
        )
        dock.show()
        self._docks[job.widget_title] = dock
        self.instructions.setText(job.instructions)
        self.job_widget.status.run_operation(_LOADING_LABEL, partial(self._load_job, job))

    def _load_job(self, job: _Job) -> StepCoroutine[None]:
        other_layers = list(self._viewer.layers)
        directory = Path(tempfile.mkdtemp(dir=self._data_directory))
        try:
            yield from job.load_data(self.job_widget, directory)
        finally:
            self._job_layers = [layer for layer in self._viewer.layers if layer not in other_layers]
            self._job_study = self._workspace.study
            self._job_image_count = len(self._job_study.images)
        self._mark_job_saved()

    def _mark_job_saved(self) -> None:
        """Discard the recovery copy of the job's study, unless the user has added an image."""
        if (study := self._job_study) is not None and len(study.images) <= self._job_image_count:
            study.apply(study.state.mark_saved())

    def _remove_job_layers(self) -> None:
        """Remove the layers of the previous job, but none that the user has opened."""
        viewer = self._viewer
        job_layers = set(self._job_layers)
        for view in self._workspace.views:
            if view.study is self._job_study and (
                view.is_managed or view.image_layers[0] in job_layers
            ):
                job_layers.update(view.list_layers(viewer))
        with viewer.layers.batched_update():
            for layer in job_layers.intersection(viewer.layers):
                viewer.layers.remove(layer)

    def _update_buttons(self) -> None:
        self._button_row.setEnabled(not self._runner.has_job(_LOADING_LABEL))


def open_demo(viewer: Any, data_directory: Path) -> JobChooser:
    """Add the choice of jobs to `viewer`. They write their input files into `data_directory`."""
    chooser = JobChooser(viewer, data_directory)
    viewer.window.add_dock_widget(chooser, name="Demo", area="top")
    return chooser


def run_demo() -> None:
    viewer = napari.Viewer(title="napari-cellclass demo", show=False)
    screen = QApplication.primaryScreen().availableGeometry()
    size = screen.size() * _SCREEN_FRACTION
    with tempfile.TemporaryDirectory(prefix="cellclass-demo-", ignore_cleanup_errors=True) as path:
        open_demo(viewer, Path(path))
        viewer.show()
        corner = screen.center() - QRect(QPoint(), size).center()
        viewer.window.set_geometry(corner.x(), corner.y(), size.width(), size.height())
        napari.run()
