import atexit
import gc
import hashlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import QUICK_RECIPE, train_quick_model
from hypothesis import settings

from napari_cellclass import cli
from napari_cellclass.image import stack
from napari_cellclass.pipeline import tile_joiner, tiles
from napari_cellclass.segmentation.network import inference, models, scale_estimation

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

MAX_CACHED_OUTPUTS = 200
# The tests of modules with compiled kernels, which CI repeats with bounds checks.
KERNEL_TESTS = (
    "tests/features/",
    "tests/segmentation/",
    "tests/image/test_components.py",
    "tests/image/test_otsu.py",
    "tests/layers/test_label_editing.py",
    "tests/pipeline/test_tiles.py::test_tiling_counts_seam_cells",
    "tests/results/test_geojson.py",
)
QT_PACKAGES = Path(__file__).parents[1] / ".ci" / "qt-packages.txt"
QT_PROBE_SCRIPT = """
from qtpy.QtGui import QOpenGLContext
from qtpy.QtWidgets import QApplication
application = QApplication([])
assert application.platformName() != "offscreen" and QOpenGLContext().create()
"""


def pytest_addoption(parser):
    parser.addoption("--require-gui", action="store_true", help="fail where GUI tests would skip")


def pytest_configure(config):
    # Each worker has one core, on which the libraries' spinning threads would only compete.
    for name in (
        "OPENBLAS_NUM_THREADS",
        "OMP_NUM_THREADS",
        "OPENCV_FOR_THREADS_NUM",
        "LP_NUM_THREADS",
    ):
        os.environ.setdefault(name, "1")


def pytest_itemcollected(item):
    if "display" in item.fixturenames:
        item.add_marker("gui")
    elif item.nodeid.startswith(KERNEL_TESTS):
        item.add_marker("kernels")


@pytest.fixture(autouse=True, scope="module")
def freeze_heap():
    """napari collects garbage often, and each time would traverse all of numba's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_state_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CELLCLASS_STATE_FOLDER", str(tmp_path_factory.mktemp("state")))


_network_outputs = {}


def run_network_cached(image, kind):
    key = kind, image.shape, hashlib.sha1(np.ascontiguousarray(image)).digest()
    output = _network_outputs.pop(key, None)
    if output is None:
        output = models.run_network(image, kind)
    _network_outputs[key] = output  # as the most recently used
    for oldest in list(_network_outputs)[:-MAX_CACHED_OUTPUTS]:
        _network_outputs.pop(oldest, None)
    return output


@pytest.fixture(autouse=True)
def cache_network(request, monkeypatch):
    """Cache the output of the network, a pure function, across operations and tests."""
    if not request.node.get_closest_marker("uncached"):
        monkeypatch.setattr(inference, "run_network", run_network_cached)
        monkeypatch.setattr(scale_estimation, "run_network", run_network_cached)


@pytest.fixture(scope="session")
def display(request):
    """An X display for Qt: a private Xvfb if installed, so no window opens on the desktop."""
    if shutil.which("Xvfb"):
        command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1400x900x24", "-nolisten", "tcp"]
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        os.environ["DISPLAY"] = f":{server.stdout.readline().decode().strip()}"
        os.environ["QT_QPA_PLATFORM"] = "xcb"
        # Registered before Qt's exit handler, so that Qt disconnects from the display first.
        atexit.register(lambda: (server.terminate(), server.communicate()))
    # Where Qt cannot start it aborts the process, so it is tried in a subprocess.
    if subprocess.run([sys.executable, "-c", QT_PROBE_SCRIPT], capture_output=True).returncode:
        abort_test = pytest.fail if request.config.getoption("--require-gui") else pytest.skip
        packages = " ".join(QT_PACKAGES.read_text().split())
        abort_test(f"Qt cannot open a canvas here. On Debian or Ubuntu, install: {packages}")


@pytest.fixture
def model_viewer():
    """A viewer without a window, which is all that `layers` needs."""
    import npe2
    from napari.components import ViewerModel

    npe2.PluginManager.instance().discover()
    return ViewerModel()


@pytest.fixture
def gui(display):
    from driver import Driver

    with Driver() as driver:
        yield driver


@pytest.fixture
def cellclass(tmp_path, monkeypatch, capsys):
    """Run the CLI in a directory with a recipe and a model. Any network access fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("a host was looked up"))
    (tmp_path / "quick.json").write_text(QUICK_RECIPE.model_dump_json())
    train_quick_model().save("m.cellclass")

    def run_command(line, status=0):
        monkeypatch.setattr("sys.argv", ["cellclass", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        output = "".join(capsys.readouterr())
        assert exit_info.value.code == status, output
        return output

    return run_command


@pytest.fixture
def small_limits(monkeypatch):
    """Lower the size limits, so that images of a few hundred pixels are processed in tiles."""
    train_quick_model()
    monkeypatch.setattr(stack, "MAX_IN_MEMORY_PIXELS", 300**2)
    monkeypatch.setattr(tiles, "DEFAULT_TILE_SIZE", 256)
    monkeypatch.setattr(tile_joiner, "_MAX_COARSEST_LEVEL_SIZE", 256)
