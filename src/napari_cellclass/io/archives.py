"""A zip of one JSON header and numeric arrays: the container of models and cached results."""

import io
import math
import zipfile
import zlib
from collections.abc import Collection, Mapping
from tokenize import TokenError

import numpy as np

from napari_cellclass._utils.arrays import Array
from napari_cellclass.io.filesystem import PathLike, write_atomically

HEADER = "header.json"
MAX_UNPACKED_BYTES = 1 << 30
# The exceptions that zipfile and the array and XML parsers raise on a corrupt file.
CORRUPT_ZIP_ERRORS = (
    *(OSError, EOFError, zipfile.BadZipFile, zlib.error, NotImplementedError),
    *(KeyError, ValueError, SyntaxError, TokenError),
)


def write_archive(path: PathLike, header: str, arrays: Mapping[str, Array]) -> None:
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        # A default ZipInfo has a fixed date, so equal content gives equal bytes.
        archive.writestr(zipfile.ZipInfo(HEADER), header)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array), (1, 0), allow_pickle=False)


def read_archive(
    path: PathLike, array_names: Collection[str] = ()
) -> tuple[bytes, dict[str, Array]]:
    """Read the header and the arrays in `array_names`, by default all. Nothing is unpickled."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
        names = array_names or [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        arrays = {name: _parse_array(_read_member(archive, f"{name}.npy")) for name in names}
        return _read_member(archive, HEADER), arrays


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Read at most the declared size of member `name`. Only stored and deflated data allow that."""
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"its member {name} is compressed by an unknown method")
    if entry.flag_bits & 1:
        raise ValueError("it is encrypted")
    with archive.open(entry) as member:
        return member.read(entry.file_size)


def _parse_array(data: bytes) -> Array:
    stream = io.BytesIO(data)
    np.lib.format.read_magic(stream)
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    # numpy would first allocate the size that the header declares.
    if dtype.kind not in "biuf" or math.prod(shape) * dtype.itemsize != len(data) - stream.tell():
        raise ValueError(
            f"an array ({dtype}, shape {shape}) is not numeric or lacks the size that it claims"
        )
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
