"""The model file: save and load round trips, and errors for invalid files."""

import io
import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from builders import (
    QUICK_ANA_RECIPE,
    QUICK_RECIPE,
    draw_field,
    make_mixed_grid,
    make_uniform_grid,
    save_field,
    train_quick_model,
    write_class_directories,
)

import napari_cellclass as cc
from napari_cellclass import CellClassError
from napari_cellclass.io import archives

KINDS = make_mixed_grid(5)
PIXELS, LABELS = draw_field(KINDS, 5)
CLASSIFIERS = ["auto", "svm", "qda"]


def save_model(directory, classifier="auto"):
    train_quick_model(QUICK_RECIPE.with_settings(classifier=classifier)).save(
        directory / "m.cellclass"
    )
    return directory / "m.cellclass"


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, contents, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path


def encode_npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def is_rejected(path):
    """Return whether `path` raises `CellClassError`. If not, assert that predictions are valid."""
    try:
        cells = cc.load(path).predict(PIXELS, LABELS, pixel_size=0.5)
    except CellClassError:
        return True
    np.testing.assert_allclose(cells.filter(regex="^p_").sum(axis=1, skipna=False), 1)
    assert np.isfinite(cells["novelty"]).all()
    return False


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_loaded_model_predicts_identically(tmp_path, classifier):
    model = train_quick_model(QUICK_RECIPE.with_settings(classifier=classifier))
    loaded = cc.load(save_model(tmp_path, classifier))
    cells = loaded.predict(PIXELS, LABELS)
    pd.testing.assert_frame_equal(cells, model.predict(PIXELS, LABELS), check_exact=True)
    assert cells["class"].tolist() == KINDS.ravel().tolist()
    assert (loaded.digest, loaded.description) == (model.digest, model.description)


def test_model_file_contains_no_path_or_specimen_name(tmp_path):
    data = write_class_directories(tmp_path / "ward-nine")
    save_field(data / "negative" / "Doe-Jo.png", make_uniform_grid("large"), brightness=8)
    save_field(
        data / "large" / "Doe-Al.png", make_uniform_grid("large"), 100
    )  # a duplicate, which adds a warning
    cc.train(data, QUICK_ANA_RECIPE, masks="_masks").save(tmp_path / "m.cellclass")
    contents = read_members(tmp_path / "m.cellclass")
    assert {name.rpartition(".")[2] for name in contents} == {"json", "npy"}
    for private in (b"ward-nine", b"Doe", b"large/", b".png", tmp_path.name.encode()):
        assert private not in b"".join(contents.values())


def test_save_overwrites_only_model_files(tmp_path):
    (tmp_path / "cells.csv").write_text("precious")
    for path, message in (
        (tmp_path / "cells.csv", "is not a model file"),
        (tmp_path, "is a folder"),
    ):
        with pytest.raises(CellClassError, match=message):
            train_quick_model().save(path)
    assert (tmp_path / "cells.csv").read_text() == "precious"
    save_model(tmp_path, "svm")
    assert cc.load(save_model(tmp_path, "qda")).recipe.classifier == "qda"


def test_load_accepts_recompressed_archive(tmp_path):
    path = save_model(tmp_path)
    assert not is_rejected(write_zip(path, read_members(path), zipfile.ZIP_DEFLATED))


class UnpickleProbe:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_load_rejects_other_formats_without_unpickling(tmp_path):
    path = save_model(tmp_path)
    probe = UnpickleProbe(tmp_path / "ran")
    original_bytes = path.read_bytes()
    contents = read_members(path)
    for data in (
        b"",
        b"image,class",
        original_bytes[: len(original_bytes) // 2],
        pickle.dumps(probe),
    ):
        path.write_bytes(data)
        with pytest.raises(CellClassError, match="is damaged, or is not a cellclass model"):
            cc.load(path)
    for invalid_contents in (
        {"a.txt": ""},
        {"header.json": '{"format": 9}'},
        contents | {"bias.npy": encode_npy([probe])},
    ):
        with pytest.raises(CellClassError, match="is damaged, or is not a cellclass model"):
            cc.load(write_zip(path, invalid_contents))
    assert not probe.path.exists()


def test_load_rejects_missing_file(tmp_path):
    with pytest.raises(CellClassError, match="no model file"):
        cc.load(tmp_path / "absent.cellclass")


def test_load_rejects_newer_format(tmp_path):
    header = json.dumps({"kind": "napari-cellclass model", "format": 3, "novel": True})
    with pytest.raises(CellClassError, match=r"format 3.*Update"):
        cc.load(write_zip(tmp_path / "m.cellclass", {"header.json": header}))


def test_load_rejects_oversized_archive_before_unpacking(tmp_path, monkeypatch):
    path = save_model(tmp_path)
    contents = read_members(path)
    oversized_header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        oversized_header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
    )
    with pytest.raises(CellClassError, match="size that it claims"):
        cc.load(write_zip(path, contents | {"bias.npy": oversized_header.getvalue()}))
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(CellClassError, match="more than the limit"):
        cc.load(write_zip(path, contents | {"bias.npy": bytes(1 << 20)}, zipfile.ZIP_DEFLATED))


def test_mutated_bytes_are_rejected_or_predict_validly(tmp_path):
    path = save_model(tmp_path)
    rng = np.random.default_rng(0)
    rejections = []
    original_bytes = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(150):
        data = original_bytes.copy()
        data[rng.integers(-1500, len(data), rng.integers(1, 3))] = rng.integers(256)
        path.write_bytes(data.tobytes())
        rejections.append(is_rejected(path))
    assert 0 < sum(rejections) < len(rejections)


def iter_json_entries(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node[:2]):
        yield node, key
        if isinstance(value, dict | list):
            yield from iter_json_entries(value)


def test_mutated_header_fields_are_rejected_or_predict_validly(tmp_path):
    path = save_model(tmp_path)
    rejections = []
    contents = read_members(path)
    header = json.loads(contents["header.json"])
    replacements = [None, -1, 1e-320, 1e308, "rgb", [], ["spectral"], ["grey", "grey"]]
    for node, key in list(iter_json_entries(header)):
        original_value = node[key]
        for value in replacements:
            node[key] = value
            rejections.append(
                is_rejected(write_zip(path, contents | {"header.json": json.dumps(header)}))
            )
        node[key] = original_value
    assert 0 < sum(rejections) < len(rejections)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
def test_mutated_arrays_are_rejected_or_predict_validly(tmp_path, classifier):
    path = save_model(tmp_path, classifier)
    rejections = []
    contents = read_members(path)
    for name in sorted(set(contents) - {"header.json"}):
        array = np.load(io.BytesIO(contents[name]))
        replacements = [
            np.full(array.shape, value) for value in (0.0, np.nan, -9e6, 1e-300, 9e24, 1e300)
        ]
        replacements += [array[None], array.ravel()[:0], array.T, np.ones_like(array, np.float16)]
        rejections += [
            is_rejected(write_zip(path, contents | {name: encode_npy(replacement)}))
            for replacement in replacements
        ]
    assert 0 < sum(rejections) < len(rejections)
