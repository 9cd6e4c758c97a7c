"""Opening a slide's results, panning over them and clicking on them, in a real window."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

import imagecodecs
import imageio.v3 as iio
import numpy as np
import psutil
import tifffile
from speed_interfaces import create_driver
from timing import format_duration, print_table

import napari_cellclass as cc
from napari_cellclass import layers
from napari_cellclass.image.box import Box, make_tile_grid
from napari_cellclass.io.image_reader import LABELS_SOFTWARE
from napari_cellclass.pipeline.tiles import DEFAULT_TILE_SIZE
from napari_cellclass.results.cell_store import CellStore
from napari_cellclass.results.directory import ResultDirectory
from napari_cellclass.results.overview import Densities

PIXEL_SIZE, JPEG_TILE, MOVES = 0.46, 256, 15


def report_slides(data_directory: Path, temporary_directory: Path) -> None:
    """One analysed tile of lymphoma patches is repeated, as an hour's run would give the same."""
    patches = [iio.imread(path) for path in sorted((data_directory / "lymphoma-patches").iterdir())]
    order = np.random.default_rng(0).integers(len(patches), size=(10, 10))
    mosaic = np.vstack([np.hstack([patches[n] for n in row]) for row in order])[
        :DEFAULT_TILE_SIZE, :DEFAULT_TILE_SIZE
    ]
    _write_slide(temporary_directory / "a.tif", mosaic, 1)
    model = cc.train(cc.sample_table("he"), "he")
    one = cc.run_batch(
        "predict",
        temporary_directory / "a.tif",
        temporary_directory / "one",
        model=model,
        tile=DEFAULT_TILE_SIZE,
    ).cells
    columns = []
    for cells in (10**6, 10**7):
        tiles_per_row = int(np.ceil(np.sqrt(cells / one)))
        _write_slide(temporary_directory / "a.tif", mosaic, tiles_per_row)
        _replicate_results(temporary_directory, tiles_per_row)
        with create_driver() as gui:
            columns.append(
                [
                    f"{one * tiles_per_row**2:,} cells",
                    *_measure_viewer(gui, temporary_directory, tiles_per_row * DEFAULT_TILE_SIZE),
                ]
            )
    names = ["", "Open, to the first frame with densities", "More memory"]
    names += [
        f"{move}{what}"
        for move in ("Pan", "Zoom in")
        for what in (", to classes on screen", ", the image alone")
    ]
    header, *rows = zip([*names, "Click, to the recoloured frame"], *columns, strict=True)
    print_table(header, rows)


def _write_slide(path: Path, mosaic: np.ndarray, tiles_per_row: int) -> None:
    options = {"tile": (JPEG_TILE,) * 2, "compression": "jpeg", "dtype": np.uint8, "metadata": None}
    steps = [
        step
        for step in (1, 4, 16, 64)
        if step == 1 or tiles_per_row * DEFAULT_TILE_SIZE // step > 500
    ]
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for step in steps:
            small, side = mosaic[::step, ::step], tiles_per_row * DEFAULT_TILE_SIZE // step
            small = np.tile(small, (*[max(1, JPEG_TILE // len(small))] * 2, 1))
            coded = {
                box[:2]: imagecodecs.jpeg8_encode(small[box.slices], subsampling="420")
                for box in make_tile_grid(small.shape[:2], JPEG_TILE)
            }
            boxes = make_tile_grid((side, side), JPEG_TILE)
            level = {"subifds": len(steps) - 1} if step == 1 else {"subfiletype": 1}
            writer.write(
                (coded[box.top % len(small), box.left % len(small)] for box in boxes),
                shape=(side, side, 3),
                resolution=(1e4 / PIXEL_SIZE / step,) * 2,
                resolutionunit="CENTIMETER",
                **options | level,
            )


def _replicate_results(temporary_directory: Path, tiles_per_row: int) -> None:
    shutil.rmtree(temporary_directory / "out", ignore_errors=True)
    results, shape = (
        ResultDirectory(shutil.copytree(temporary_directory / "one", temporary_directory / "out")),
        (tiles_per_row * DEFAULT_TILE_SIZE,) * 2,
    )
    store = CellStore.open(results.get_store_path("a"))
    tile, first_ids = store.read_tile(0, store.list_tile_boxes(0)[0]), {}

    def iter_shifted_tiles():
        for number, core in enumerate(make_tile_grid(shape, DEFAULT_TILE_SIZE)):
            cells, shift = tile.measurement.cells.copy(), np.array(core[:2])
            for names in (["y", "x"], ["top", "left"], ["bottom", "right"]):
                cells[names] += shift
            first_ids[name := store.get_tile_name(0, core)] = 1 + number * len(cells)
            tile._replace(
                box=Box(*np.add(tile.box, [*shift] * 2).tolist()),
                measurement=tile.measurement.with_cells(cells),
                runs=tile.runs + np.array([*shift, 0, 0], np.int32),
                area=tile.area._replace(box=core),
            ).save(store.directory / name)
            yield cells

    densities = Densities.from_tables(
        iter_shifted_tiles(), cc.load(results.model_path).classes, shape
    )
    index = store.index.model_copy(update={"shape": shape, "first_ids": first_ids})
    step = int(2 ** np.ceil(np.log2(shape[0] / 3072)))
    store.save_overview(
        step,
        np.tile(store.read_overview()[1][:, ::step, ::step], (1, tiles_per_row, tiles_per_row)),
    )
    replace(store, index=index).save_index(densities)
    # Only the labels' size is read while there is a store.
    blank = imagecodecs.zlib_encode(bytes(4 * DEFAULT_TILE_SIZE**2))
    options = {
        "shape": shape,
        "dtype": np.uint32,
        "tile": (DEFAULT_TILE_SIZE, DEFAULT_TILE_SIZE),
        "compression": "zlib",
    }
    tifffile.imwrite(
        results.get_labels_path("a"),
        iter([blank] * tiles_per_row**2),
        software=LABELS_SOFTWARE,
        **options,
    )


def _measure_viewer(gui, temporary_directory: Path, side: int) -> list[str]:
    viewer, camera, rng = gui.viewer, gui.viewer.scene.camera, np.random.default_rng(0)

    def measure_until_drawn(action, is_ready=lambda: True) -> float:
        start = time.perf_counter()
        action()
        gui.wait_until(is_ready)
        gui.canvas.native.repaint()
        seconds = time.perf_counter() - start
        gui.wait_until_idle(include_timers=True)
        return seconds

    def measure_moves(layer, is_ready) -> list[float]:
        """The medians of a pan by a screen, and of a zoom from the whole slide to its cells."""
        scale, pans, zooms = layer.scale[-1], [], []
        for point in rng.uniform(2000, side - 2000, (MOVES, 2)):
            measure_until_drawn(viewer.reset_view)
            for times, position in ((zooms, point), (pans, point + 800)):
                go = lambda: camera.update({"zoom": 1 / scale, "center": tuple(position * scale)})  # noqa: B023, E731
                times.append(measure_until_drawn(go, lambda: is_ready(position)))  # noqa: B023
        return [np.median(pans), np.median(zooms)]

    def is_in_view(position) -> bool:
        box = gui.workspace.state.viewport_box
        return box is not None and box.contains_points(*position)

    (image_only,) = layers.open_image(viewer, temporary_directory / "a.tif")
    image_times = measure_moves(image_only, lambda _: True)
    viewer.layers.remove(image_only)
    panel, memory = gui.open_widget("Cell classifier"), psutil.Process().memory_info().rss
    opened = measure_until_drawn(
        lambda: panel.images._open_path(layers.open_study, str(temporary_directory / "out")),
        lambda: "a.tif densities" in viewer.layers,
    )
    image = viewer.layers["a.tif"]
    class_times, clicks = measure_moves(image, is_in_view), []
    window, cells = viewer.layers["a.tif cells in view"], gui.workspace.view.cell_subset.cells
    near = np.flatnonzero((abs(cells.centroids - camera.center[-2:]) < 250).all(axis=1))
    for row in rng.choice(near, MOVES, replace=False):
        before, point = window.data.copy(), cells.find_interior_point(row)[1:]
        click = lambda: gui.click_canvas(image, point, settle=False)  # noqa: B023, E731
        clicks.append(measure_until_drawn(click, lambda: (window.data != before).any()))  # noqa: B023
    more = (psutil.Process().memory_info().rss - memory) / 2**30
    times = [elapsed for pair in zip(class_times, image_times, strict=True) for elapsed in pair]
    return [
        format_duration(opened),
        f"{more:.2f} GiB",
        *map(format_duration, [*times, np.median(clicks)]),
    ]
