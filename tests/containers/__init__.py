"""Writers of the file formats of instruments, which share no code with the readers."""

from containers.leica import write_lif
from containers.ngff import write_ome_zarr
from containers.nikon import write_nd2
from containers.scanners import write_bif, write_dicom_slide, write_mrxs, write_scn
from containers.tiff import write_micro_manager, write_ome_series, write_ome_set, write_qptiff
from containers.zeiss import Subblock, write_czi, write_czi_subblocks

__all__ = [
    "Subblock",
    "write_bif",
    "write_czi",
    "write_czi_subblocks",
    "write_dicom_slide",
    "write_lif",
    "write_micro_manager",
    "write_mrxs",
    "write_nd2",
    "write_ome_series",
    "write_ome_set",
    "write_ome_zarr",
    "write_qptiff",
    "write_scn",
]
