"""The Cell classifier panel: four tabs from image to specimen call, with a next-step hint."""

from functools import partial

from napari.components import ViewerModel
from qtpy.QtCore import QEvent, QSize
from qtpy.QtWidgets import QTabWidget, QVBoxLayout, QWidget

from napari_cellclass import layers
from napari_cellclass.study import status_text
from napari_cellclass.widgets import components
from napari_cellclass.widgets.panel.annotation_tab import AnnotationTab
from napari_cellclass.widgets.panel.controller import PanelController
from napari_cellclass.widgets.panel.drop_filter import DropFilter
from napari_cellclass.widgets.panel.images_tab import ImagesTab
from napari_cellclass.widgets.panel.results_tab import ResultsTab
from napari_cellclass.widgets.panel.review_tab import ReviewTab
from napari_cellclass.widgets.status import StatusBar

_PREFERRED_SIZE = QSize(350, 620)
_HINT_LINES = 3  # a fixed height, so that the controls below the hint do not move
_HINT_STYLE = "QLabel { background: rgba(0, 114, 178, 60); border-radius: 3px; padding: 5px; }"


class Panel(QWidget):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self.status = status = StatusBar(napari_viewer)
        PanelController.register_panel(status.workspace, id(self))
        self.destroyed.connect(
            partial(PanelController.unregister_panel, status.workspace, id(self))
        )
        DropFilter(status)
        self.hint = components.create_label()
        self.hint.setStyleSheet(_HINT_STYLE)
        self.hint.setFixedHeight(_HINT_LINES * self.hint.fontMetrics().lineSpacing() + 12)
        self._recovery_label = components.create_label()
        self.recover = components.create_button("Recover", self._recover_study)
        self.discard = components.create_button("Discard", self._discard_recovery_copy)
        self.recovery_prompt = components.create_column(
            self._recovery_label, components.create_row(self.recover, self.discard)
        )
        self.tabs = QTabWidget()
        self.images = ImagesTab(status)
        self.annotation_tab = AnnotationTab(status)
        self.review = ReviewTab(status)
        self.results = ResultsTab(status)
        self._pages: list[QWidget] = [self.images, self.annotation_tab, self.review, self.results]
        for title, page in zip(
            ("1 Cells", "2 Annotate", "3 Review", "4 Results"), self._pages, strict=True
        ):
            page.layout().setContentsMargins(4, 6, 4, 4)
            self.tabs.addTab(components.create_scroll_area(page), title)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 4, 4, 4)
        for widget in (self.recovery_prompt, self.hint, self.tabs, status):
            layout.addWidget(widget, 1 if widget is self.tabs else 0)
        status.changed.connect(self._update_hint)
        self.tabs.currentChanged.connect(self._stop_drawing)
        self.images.form.image.changed.connect(self._update_hint)
        self.results.worklist.opened.connect(partial(self.show_tab, self.results))
        self._update_recovery_prompt()
        self._update_hint()

    def sizeHint(self) -> QSize:
        return _PREFERRED_SIZE

    def changeEvent(self, event: QEvent) -> None:
        # Closing the dock only unparents the panel; it is deleted later, by garbage collection.
        if event.type() == QEvent.Type.ParentChange:
            if self.parent() is None:
                PanelController.unregister_panel(self.status.workspace, id(self))
            else:
                PanelController.register_panel(self.status.workspace, id(self))
        super().changeEvent(event)

    def show_tab(self, page: QWidget) -> None:
        self.tabs.setCurrentIndex(self._pages.index(page))

    def _stop_drawing(self) -> None:
        self.status.workspace.stop_drawing()
        self.status.workspace.changed.emit()

    def _update_hint(self) -> None:
        workspace = self.status.workspace
        form = self.images.form
        if workspace.study is not self._prompted_study:
            self._update_recovery_prompt()
        is_current = form.get_binding() is not None and form.get_binding() is workspace.view
        self.hint.setText(
            status_text.get_next_step_hint(
                workspace.state,
                workspace.annotation_counts,
                form.get_stack(),
                is_current=is_current,
            )
        )

    def _update_recovery_prompt(self) -> None:
        self._prompted_study = self.status.workspace.study
        self._recovery_entries = layers.unsaved_work(self.status.viewer)
        self.recovery_prompt.setVisible(bool(self._recovery_entries))
        if self._recovery_entries:
            self._recovery_label.setText(self._recovery_entries[0].describe())

    def _recover_study(self) -> None:
        recovery_entry = self._recovery_entries[0]
        self.status.run_step(
            "Recovering",
            layers.recover,
            recovery_entry,
            on_result=lambda _: self.show_tab(self.annotation_tab),
        )

    def _discard_recovery_copy(self) -> None:
        if components.request_confirmation(
            self, f"{self._recovery_entries[0].describe()} Delete it permanently?"
        ):
            self.status.call_operation(layers.discard, self._recovery_entries[0])
            self._update_recovery_prompt()
