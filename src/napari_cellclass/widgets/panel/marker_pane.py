"""The marker gates of a multichannel image: one marker's histogram and threshold at a time."""

from typing import Any, get_args

from qtpy.QtWidgets import QComboBox, QWidget

from napari_cellclass import layers
from napari_cellclass._utils.arrays import Array
from napari_cellclass.recipes import MarkerGate
from napari_cellclass.widgets import components
from napari_cellclass.widgets.form import Form
from napari_cellclass.widgets.panel.threshold_histogram import DraggableHistogram

_PLACEHOLDER = "Gate a marker…"
_ALL_CLASSES = "Divide every class"
_COLOURS = ("#8c8c8c", "#e69f00")


class MarkerPane(QWidget):
    def __init__(self, form: Form) -> None:
        super().__init__()
        self._form, self._status = form, form.status
        self._cache_key: object = None
        self._channels: tuple[str, ...] = ()
        self._values: Array | None = None
        self.marker = components.limit_width(QComboBox())
        self.marker.setToolTip("Select a channel to call each cell positive or negative in it.")
        self.compartment = components.limit_width(QComboBox())
        self.compartment.addItems(get_args(MarkerGate.model_fields["compartment"].annotation))
        self.compartment.setToolTip("Where in the cell the marker is measured.")
        self.automatic = components.create_button(
            "Automatic", self._set_threshold, "Compute the threshold from the study's images."
        )
        self.remove = components.create_button("Remove", self._remove_gate)
        self.gated_class = components.limit_width(QComboBox())
        self.summary = components.create_label()
        self.histogram = DraggableHistogram(1, ("-", "+"), _COLOURS, is_log=True)
        self.histogram.setToolTip("The cells' mean intensity. Drag the threshold.")
        self._details = components.create_column(
            self.histogram,
            self.summary,
            components.create_row(self.compartment, self.automatic, self.remove),
            self.gated_class,
        )
        components.set_layout(self, self.marker, self._details)
        self.marker.activated.connect(self._select_marker)
        self.compartment.activated.connect(lambda _: self._set_threshold())
        self.gated_class.activated.connect(self._select_gated_class)
        self.histogram.dragged.connect(lambda thresholds: self._set_threshold(thresholds[0]))
        self._status.changed.connect(self._refresh_gate)
        self._refresh_gate()

    def showEvent(self, event: Any) -> None:
        super().showEvent(event)
        self._refresh_gate()

    def _get_channel(self) -> str | None:
        index = self.marker.currentIndex()
        return self._channels[index - 1] if index > 0 else None

    def _get_gate(self) -> MarkerGate | None:
        gates = self._status.workspace.state.recipe.gates
        channel = (self._get_channel() or "").casefold()
        return next((gate for gate in gates if gate.channel.casefold() == channel), None)

    def _refresh_gate(self) -> None:
        workspace = self._status.workspace
        state, view = workspace.state, self._form.get_binding()
        recipe = state.recipe
        if (
            view is None
            or view is not workspace.view
            or view.clickable_image is None
            or (recipe.channels, recipe.answer) != ("all", "counts")
            or len(view.image.stack.channel_names) < 2
            or state.blind
        ):
            self.hide()
            return
        self.show()
        self._list_channels(view.image.stack.channel_names, recipe.gates)
        gate = self._get_gate()
        self._details.setVisible(gate is not None)
        if gate is None or gate.threshold is None:
            return
        self.compartment.setCurrentText(gate.compartment)
        trained_classes = state.model.trained_classes if state.model else ()
        components.set_entries(self.gated_class, [_ALL_CLASSES, *trained_classes])
        self.gated_class.setCurrentText(recipe.gated_class or _ALL_CLASSES)
        self.gated_class.setVisible(bool(trained_classes))
        self.histogram.show_thresholds((gate.threshold,))
        self._show_summary()
        cache_key = view.clickable_image.label_index, gate.channel, gate.compartment
        if self.isVisible() and cache_key != self._cache_key:
            self._cache_key = cache_key
            self._status.fetch_result(self._show_values, layers.measure_marker, gate)

    def _list_channels(self, channels: tuple[str, ...], gates: tuple[MarkerGate, ...]) -> None:
        """List `channels`, ticking the gated ones. A gate stays selected if there is any."""
        gated = {gate.channel.casefold() for gate in gates}
        indices = [index for index, name in enumerate(channels, 1) if name.casefold() in gated]
        index = self.marker.currentIndex()
        self._channels = channels
        entries = (f"{name} ✓" if name.casefold() in gated else name for name in channels)
        components.set_entries(self.marker, [_PLACEHOLDER, *entries])
        self.marker.setCurrentIndex(index if index in indices else min(indices, default=0))

    def _show_values(self, values: Array) -> None:
        self._values = values
        self.histogram.show_values(values)
        self._show_summary()

    def _show_summary(self) -> None:
        values, gate = self._values, self._get_gate()
        if values is not None and gate is not None and gate.threshold is not None:
            count = int((values > gate.threshold).sum())
            self.summary.setText(
                f"{gate.channel}: {count:,} of {len(values):,} cells are positive."
            )

    def _select_marker(self) -> None:
        self._values = self._cache_key = None
        if self._get_channel() and self._get_gate() is None:
            self.compartment.setCurrentIndex(0)
            self._set_threshold()
        self._refresh_gate()

    def _set_threshold(self, threshold: float | None = None) -> None:
        compartment = self.compartment.currentText()
        self._status.call_operation(layers.set_gate, self._get_channel(), threshold, compartment)

    def _remove_gate(self) -> None:
        self._status.call_operation(layers.remove_gate, self._get_channel())

    def _select_gated_class(self, index: int) -> None:
        name = self.gated_class.currentText() if index else None
        self._status.call_operation(layers.set_recipe, gated_class=name)
