"""magicgui controls for the recipe's settings."""

from typing import Any, get_args

from magicgui import widgets
from qtpy.QtWidgets import QComboBox

from napari_cellclass.recipes import Recipe
from napari_cellclass.widgets.components import limit_width

AUTOMATIC = "automatic"
RECIPE_TITLES = {
    "hep2": "HEp-2 ANA patterns (hep2)",
    "he": "H&E (he)",
    "ihc": "DAB score (ihc)",
    "cells": "Fluorescence (cells)",
    "tlbc": "Published HEp-2 method (tlbc)",
    "centroblast": "Published H&E method (centroblast)",
}


def create_setting_control(name: str, label: str, **options: Any) -> Any:
    """Create the control for the `Recipe` field `name`, with its default, bounds and tooltip."""
    field = Recipe.model_fields[name]
    options = {"name": name, "label": label, "tooltip": field.description, **options}
    for constraint in field.metadata:
        options |= {
            key: getattr(constraint, attribute)
            for key, attribute in (("min", "ge"), ("max", "le"))
            if hasattr(constraint, attribute)
        }
    if isinstance(field.default, str):
        return create_combo_box(list(get_args(field.annotation)), value=field.default, **options)
    if field.default is None:
        return create_optional_spin_box(**options)
    return widgets.create_widget(field.default, options=options)


def create_optional_spin_box(**options: Any) -> widgets.FloatSpinBox:
    """Create a spin box that displays the value 0 as 'automatic'."""
    options["min"] = 0
    box = widgets.FloatSpinBox(value=0, **options)
    box.native.setSpecialValueText(AUTOMATIC)
    return box


def create_combo_box(choices: Any, **options: Any) -> widgets.ComboBox:
    box = widgets.ComboBox(choices=choices, **options)
    limit_width(box.native)
    return box


def create_recipe_combo_box(**options: Any) -> widgets.ComboBox:
    entries = [(title, name) for name, title in RECIPE_TITLES.items()]
    return create_combo_box(
        entries,
        name="recipe",
        tooltip="The preset for segmentation, features and classifier.",
        **options,
    )


def create_crops_checkbox() -> widgets.CheckBox:
    tooltip = "The image, or each of its planes, is a crop of a single cell."
    return widgets.CheckBox(name="crops", text="one cell per image", tooltip=tooltip)


def set_values_silently(*values: tuple[Any, Any]) -> None:
    """Set each (control, value) pair of `values` without emitting the `changed` signal."""
    for control, value in values:
        is_combo_box = isinstance(control.native, QComboBox)
        if not is_combo_box or value in control.choices:
            with control.changed.blocked():
                control.value = value
