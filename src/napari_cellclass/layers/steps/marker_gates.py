"""Marker gates: their thresholds, and the intensities of the displayed cells."""

from functools import partial
from typing import Literal

from napari.components import ViewerModel

from napari_cellclass._utils.arrays import Array
from napari_cellclass.assays.marker_gating import MAX_LISTED_GATES, name_gate
from napari_cellclass.errors import CellClassError
from napari_cellclass.layers.step import Step, StepCoroutine
from napari_cellclass.layers.workspaces import workspace
from napari_cellclass.recipes import MarkerGate
from napari_cellclass.study.marker_gates import get_marker_values, resolve_study_thresholds
from napari_cellclass.study.settings import set_recipe
from napari_cellclass.study.study import Study


def set_gate(
    viewer: ViewerModel,
    channel: str | int,
    threshold: float | None = None,
    compartment: Literal["nucleus", "cytoplasm", "cell"] = "nucleus",
) -> None:
    """Add or change the gate on a channel. The next `refresh` classifies the cells by it.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    channel : str or int
        Its name, or its number from 1.
    threshold : float, optional
        The mean intensity above which a cell is positive. By default, it is computed from a
        sample of the study's images.
    compartment : {"nucleus", "cytoplasm", "cell"}
        Where the intensity is measured.
    """
    session = workspace(viewer)
    recipe = session.state.recipe
    channels = session.require_view().image.stack.channel_names
    fields = {"channel": str(channel), "threshold": threshold, "compartment": compartment}
    added = name_gate(recipe.with_settings(gates=[fields]).gates[0], channels)
    gates = {gate.channel.casefold(): gate for gate in (*recipe.gates, added)}
    if len(gates) > MAX_LISTED_GATES:
        raise CellClassError(
            f"The viewer shows the combinations of up to {MAX_LISTED_GATES} gates. Remove one, or "
            "run more with cellclass predict markers --gate."
        )
    if compartment != "nucleus" and "cytoplasm" not in recipe.features:
        raise CellClassError(f"A gate in the {compartment} needs the feature family cytoplasm.")
    session.apply_state(set_recipe(session.state, recipe.with_settings(gates=[*gates.values()])))


def remove_gate(viewer: ViewerModel, channel: str) -> None:
    """Remove the gate on a channel.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    channel : str
        Its name.
    """
    session = workspace(viewer)
    recipe = session.state.recipe
    gates = [gate for gate in recipe.gates if gate.channel.casefold() != channel.casefold()]
    session.apply_state(set_recipe(session.state, recipe.with_settings(gates=gates)))


@Step
def measure_marker(viewer: ViewerModel, gate: MarkerGate) -> StepCoroutine[Array]:
    """Return the intensities that a gate compares with its threshold, for the displayed cells.

    Parameters
    ----------
    viewer : napari.Viewer or ViewerModel
        The viewer whose current study is used.
    gate : MarkerGate
        One of the `gates` of the study's recipe.

    Returns
    -------
    array
        A value for each cell, in the image's pixel values.
    """
    view = workspace(viewer).require_view()
    state, image = view.study.state, view.clickable_image
    values: Array = yield lambda _: get_marker_values(state, image, gate)
    return values


def resolve_automatic_gates(study: Study) -> StepCoroutine[None]:
    """Replace the automatic thresholds of `study` with numbers."""
    while study.images and any(gate.threshold is None for gate in study.recipe.gates):
        state = study.state
        gates = yield partial(resolve_study_thresholds, state)
        if study.recipe == state.recipe:
            study.apply(set_recipe(study.state, study.recipe.with_settings(gates=gates)))
