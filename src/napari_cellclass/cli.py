"""The `cellclass` command. Slow imports are deferred until a command runs, so help is fast."""

import atexit
import gc
import io
import logging
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import napari_cellclass as cc
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.cli_options import (
    CellSize,
    Channel,
    ChannelsFrom,
    Crops,
    DatasetPath,
    ExecutionOptions,
    Experiment,
    FeatureOptions,
    Features,
    InputOptions,
    Inputs,
    Masks,
    Output,
    PixelSize,
    PublishedMethod,
    RecipeName,
    SegmentChannel,
    SpecimenFrom,
    SplitOption,
    create_option,
    expand_option_groups,
)
from napari_cellclass.errors import CellClassError, group_errors_by_cause

_EXIT_SKIPPED_FILES = 1
_EXIT_BAD_INPUT = 2
_MAX_MESSAGES = 20  # lines printed per kind of message
_GC_THRESHOLD = 100_000  # allocations between garbage collections
_QT_PROBE_SCRIPT = "from qtpy.QtWidgets import QApplication; QApplication([])"


app = typer.Typer(
    help="Find cells in microscope images and classify them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"napari-cellclass {cc.__version__}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    version: Annotated[
        bool,
        create_option("Print the version.", "--version", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    output: Annotated[
        Path | None,
        create_option(
            "Write the results to this folder instead of opening napari.", "--output", "-o"
        ),
    ] = None,
) -> None:
    """Open napari on a choice of jobs to try on sample images."""
    if output is None and _can_show_windows():
        from napari_cellclass.widgets.demo import run_demo

        run_demo()
        return
    with _open_progress_bar() as progress:
        model = cc.train(cc.sample_table("hep2"), "hep2", progress=progress)
    output = output or Path("cellclass-demo")
    _run_batch("predict", cc.sample_table("hep2"), output, model=model)


@app.command()
@expand_option_groups
def segment(
    inputs: Inputs,
    output: Output,
    *,
    recipe: RecipeName = None,
    input_options: InputOptions,
    execution_options: ExecutionOptions,
) -> None:
    """Find cells, and write label images."""
    options = vars(input_options) | vars(execution_options)
    _run_batch("segment", inputs, output, recipe=recipe, **options)


@app.command()
@expand_option_groups
def measure(
    inputs: Inputs,
    output: Output,
    *,
    recipe: RecipeName = None,
    features: Features = None,
    input_options: InputOptions,
    execution_options: ExecutionOptions,
) -> None:
    """Find cells, and write a table of their measurements."""
    options = vars(input_options) | vars(execution_options)
    _run_batch("measure", inputs, output, recipe=recipe, features=features, **options)


@app.command()
@expand_option_groups
def train(
    dataset: DatasetPath,
    output: Annotated[Path, create_option("The model file to write.", "--output", "-o")],
    *,
    recipe: RecipeName = None,
    input_options: InputOptions,
    feature_options: FeatureOptions,
) -> None:
    """Train a model, and test it on specimens left out of training."""
    from napari_cellclass.models.header import validate_model_path

    validate_model_path(output)
    with _open_progress_bar() as progress:
        model = cc.train(
            dataset, recipe, progress=progress, **vars(input_options), **vars(feature_options)
        )
    model.save(output)
    class_counts = ", ".join(
        f"{class_info.name} ({class_info.cells})" for class_info in model.description.classes
    )
    typer.echo(f"Trained on {', '.join(model.input_spec.channels)}: {class_counts}.")
    typer.echo(f"{model.format_summary()}\nThe model is in {output}")


@app.command()
@expand_option_groups
def evaluate(
    dataset: DatasetPath,
    output: Output,
    *,
    recipe: RecipeName = None,
    split: SplitOption = "specimen",
    folds: Annotated[int, typer.Option(min=2, help="Number of cross-validation folds.")] = 5,
    input_options: InputOptions,
    feature_options: FeatureOptions,
) -> None:
    """Estimate a recipe's accuracy on a data set, by cross-validation."""
    _run_evaluation(
        dataset,
        output,
        recipe=recipe,
        split=split,
        folds=folds,
        **vars(input_options),
        **vars(feature_options),
    )


@app.command()
@expand_option_groups
def predict(
    model: Annotated[
        Path,
        typer.Argument(
            help="A .cellclass file; or ihc for DAB thresholds, markers for --gate, "
            "or ana-screen to call ANA wells from their controls."
        ),
    ],
    inputs: Inputs,
    output: Output,
    *,
    negative_control: Annotated[
        str | None,
        create_option(
            "The negative control well: a specimen name, image or folder. It sets the cut-off."
        ),
    ] = None,
    positive_control: Annotated[
        str | None,
        create_option(
            "The positive control well: a specimen name, image or folder. "
            "The run stops if it is not stained."
        ),
    ] = None,
    input_options: InputOptions,
    execution_options: ExecutionOptions,
    all_features: Annotated[
        bool, create_option("Write every feature to cells.csv.", "--all-features")
    ] = False,
    gates: Annotated[
        list[str] | None,
        create_option(
            "A marker and its threshold, such as CD3=500 or CK:cytoplasm=300. Without a number, "
            "the threshold is automatic. Repeatable.",
            "--gate",
        ),
    ] = None,
    gated_class: Annotated[
        str | None, create_option("The one trained class that the gates divide.")
    ] = None,
) -> None:
    """Classify cells, call each specimen, and write the report."""
    _run_batch(
        "predict",
        inputs,
        output,
        model=model,
        negative_control=negative_control,
        positive_control=positive_control,
        all_features=all_features,
        gates=gates,
        gated_class=gated_class,
        **vars(input_options),
        **vars(execution_options),
    )


@app.command()
def adapt(
    dataset: Annotated[
        Path,
        typer.Argument(help="A table of image and mask, or of image, y and x with every nucleus."),
    ],
    output: Annotated[Path, create_option("The recipe file to write.", "--output", "-o")],
    recipe: RecipeName = None,
    pixel_size: PixelSize = None,
    segment_channel: SegmentChannel = None,
    cell_size: CellSize = None,
    masks: Masks = None,
    channels_from: ChannelsFrom = None,
) -> None:
    """Fit the segmenter to completely labelled images, and write a recipe that carries it."""
    from napari_cellclass.io.filesystem import write_text
    from napari_cellclass.recipes import validate_recipe_path
    from napari_cellclass.training.segmenter import adapt_to_dataset

    validate_recipe_path(output)
    with _open_progress_bar() as progress:
        result = adapt_to_dataset(
            dataset,
            recipe,
            progress,
            pixel_size=pixel_size,
            segment_channel=segment_channel,
            cell_size=cell_size,
            masks=masks,
            channels_from=channels_from,
        )
    write_text(output, result.recipe.model_dump_json(indent=1))
    typer.echo(f"{result.format_summary()}\nThe recipe is in {output}")


@app.command()
def overrule(
    results: Annotated[Path, typer.Argument(help="A results folder written by predict.")],
    specimen: Annotated[str, typer.Argument(help="The name of the specimen.")],
    call: Annotated[
        str | None, typer.Argument(help="Your call. Omit it to withdraw your previous call.")
    ] = None,
    reader: Annotated[str, create_option("The name of the reader who makes the call.")] = "",
    note: Annotated[str, create_option("The reason for the call.")] = "",
    titre: Annotated[str, create_option("The titre that you read, such as 1:320.")] = "",
) -> None:
    """Confirm or replace the model's call for a specimen. Reruns keep your call."""
    cc.overrule(results, specimen, call, reader=reader, note=note, titre=titre)
    typer.echo(f"The tables and the report in {results} are up to date.")


@app.command()
def sign(
    results: Annotated[Path, typer.Argument(help="A results folder written by predict.")],
    reader: Annotated[str, create_option("The name of the reader who signs.")],
) -> None:
    """Sign a run, which locks it. A later overrule is an amendment, and needs --note."""
    cc.sign_results(results, reader)
    typer.echo(f"The results in {results} are signed.")


@app.command()
def inspect(file: Annotated[Path, typer.Argument(help="A model or an image file.")]) -> None:
    """Print the properties of a model or an image file."""
    from napari_cellclass.inspection import describe_file

    typer.echo(describe_file(file))


@app.command()
def experiment(
    name: Experiment,
    dataset: DatasetPath,
    output: Output,
    recipe: Annotated[str | None, create_option("A recipe to use instead of the paper's.")] = None,
    crops: Crops = False,
    split: SplitOption = "random",
    channel: Channel = None,
    masks: Masks = None,
    specimen_from: SpecimenFrom = None,
    channels_from: ChannelsFrom = None,
) -> None:
    """Repeat one of the papers' experiments, and write its table and plot.

    levels: Otsu levels against reference masks. tau: accuracy against tau. confusion: the
    ten-fold confusion matrix. holdout: the 80/20 protocol. features: geometry, colour texture
    and both.
    """
    arguments: dict[str, Any] = {
        "recipe": recipe,
        "crops": crops,
        "split": split,
        "channel": channel,
        "masks": masks,
        "specimen_from": specimen_from,
        "channels_from": channels_from,
    }
    options = {key: value for key, value in arguments.items() if value is not None}
    if name == "confusion":
        _run_evaluation(dataset, output, **{"recipe": "tlbc", "folds": 10, **options})
        return
    from napari_cellclass import experiments

    function, unused_names = {
        "levels": (experiments.compare_levels, ("split", "crops")),
        "tau": (experiments.sweep_tau, ()),
        "holdout": (experiments.holdout_protocol, ("split",)),
        "features": (experiments.compare_features, ()),
    }[name]
    with _open_progress_bar() as progress:
        used_options = {key: value for key, value in options.items() if key not in unused_names}
        table = function(dataset, output=output, **used_options, progress=progress)
    typer.echo(f"{table.attrs['title']}\n{table.to_string(index=False, float_format='%.3f')}")
    typer.echo(f"The table and its plot are in {output}")


@app.command()
def reproduce(
    method: Annotated[PublishedMethod, typer.Argument(help="The published method.")],
    dataset: DatasetPath,
    output: Output,
    channel: Channel = None,
    masks: Masks = None,
    specimen_from: SpecimenFrom = None,
) -> None:
    """Run all of one paper's experiments on crops, and write them beside the published values."""
    with _open_progress_bar() as progress:
        result = cc.reproduce(
            dataset,
            method,
            output=output,
            progress=progress,
            channel=channel,
            masks=masks,
            specimen_from=specimen_from,
        )
    typer.echo(f"{result}\nThe tables and their plots are in {output}")


def main() -> None:
    if isinstance(
        sys.stdout, io.TextIOWrapper
    ):  # Windows code pages cannot encode τ, or many file names
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="Note: %(message)s")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # our errors name invalid files
    # Imports create long-lived objects, and scanning those takes a quarter of a short run.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    try:
        app()
    except CellClassError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(_EXIT_BAD_INPUT)


def _can_show_windows() -> bool:
    """Return whether Qt starts. It is tried in a subprocess, since a failure aborts the process."""
    if os.environ.get("QT_QPA_PLATFORM") == "offscreen":
        return False
    return (
        subprocess.run([sys.executable, "-c", _QT_PROBE_SCRIPT], capture_output=True).returncode
        == 0
    )


def _run_evaluation(dataset: Path, output: Path, **options: Any) -> None:
    with _open_progress_bar() as progress:
        validation = cc.evaluate(dataset, output=output, **options, progress=progress).validation
    typer.echo("\n".join([validation.format_summary(), *validation.notes[:_MAX_MESSAGES]]))
    typer.echo(f"The metrics and plots are in {output}")


def _run_batch(mode: Any, inputs: Any, output: Path, **options: Any) -> None:
    with _open_progress_bar() as progress:
        result = cc.run_batch(mode, inputs, output, **options, progress=progress)
    reused = f" ({result.reused:,} reused from a previous run)" if result.reused else ""
    cell_noun = "cell" if result.cells == 1 else "cells"
    image_noun = "image" if result.images == 1 else "images"
    typer.echo(f"{result.cells:,} {cell_noun} in {result.images:,} {image_noun}{reused}.")
    for line in [
        *(f"Read as {description}." for description in result.readings[:_MAX_MESSAGES]),
        *result.notes[:_MAX_MESSAGES],
    ]:
        typer.echo(line)
    if result.specimens is not None:
        calls = Counter(result.specimens["call"]).most_common()
        typer.echo("Specimens: " + ", ".join(f"{count} {call}" for call, count in calls) + ".")
    typer.echo(f"The results are in {output}")
    for error in group_errors_by_cause(result.errors):
        typer.echo(f"Skipped: {error}", err=True)
    if result.errors:
        raise typer.Exit(_EXIT_SKIPPED_FILES)


@contextmanager
def _open_progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    from rich.console import Console
    from rich.progress import Progress as Bar

    with Bar(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Working", total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)
