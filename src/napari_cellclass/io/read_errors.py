"""Conversion of the exceptions of image decoders to `CellClassError`."""

import errno
import logging
import struct
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import PIL.Image

from napari_cellclass.errors import CellClassError
from napari_cellclass.io.metadata import UNTILED_LIMIT_MESSAGE

# Parsers raise these on invalid input. SyntaxError comes from Pillow and ElementTree.
_PARSE_ERRORS = (OSError, ValueError, EOFError, SyntaxError, struct.error, zlib.error)
# Identified by name, because some are slow to import.
_DECODER_PACKAGES = (
    "PIL", "czifile", "imagecodecs", "liffile", "nd2", "numcodecs", "openslide", "tifffile", "zarr",
)  # fmt: skip
_CORRUPT = "it is damaged, or is of another format"


class CorruptFileError(OSError):
    """A file is incomplete or inconsistent. `cause` completes "NAME cannot be read: ..."."""

    def __init__(self, cause: str = "it is cut off, or lacks some of its planes") -> None:
        super().__init__(None, f"{cause}. Copy or save it again")


@contextmanager
def wrap_read_errors(path: Path, prefix: str = "") -> Iterator[None]:
    """Raise any error as a `CellClassError` that starts with `prefix` and the name of `path`.

    The directory is omitted, because the message may be written to a report.
    """
    name = prefix + path.name
    try:
        yield
    except CellClassError as error:
        raise CellClassError(f"{name}: {error}") from error
    except PIL.Image.DecompressionBombError as error:
        raise CellClassError(f"{name}: {UNTILED_LIMIT_MESSAGE}") from error
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError) and not path.exists():
            raise CellClassError(f"{name} does not exist. Check its name and folder.") from error
        if isinstance(error, _PARSE_ERRORS) or _is_decoder_error(error):
            cause = _describe_cause(error, path)
        else:
            logging.getLogger("napari_cellclass").exception("Reading %s failed.", name)
            cause = f"an unexpected {type(error).__name__}. If other programs open it, report this"
        raise CellClassError(f"{name} cannot be read as an image: {cause}.") from error


def _is_decoder_error(error: Exception) -> bool:
    """Return whether a decoder raised `error`. They raise almost any type on corrupt input."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    modules = type(error).__module__, frame.f_globals.get("__name__", "")
    return any(module.partition(".")[0] in _DECODER_PACKAGES for module in modules)


def _describe_cause(error: Exception, path: Path) -> str:
    if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL, errno.ENOTDIR):
        return str(error.strerror)
    if path.is_file() and path.stat().st_size == 0:
        return "it is empty (0 bytes). Copy or save it again"
    return str(error.strerror) if isinstance(error, CorruptFileError) else _CORRUPT
