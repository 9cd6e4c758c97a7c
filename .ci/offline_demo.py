"""An installed package finds cells with its own weights, while any use of the network fails."""

import sys
from pathlib import Path


def refuse_network(event: str, arguments: tuple) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        raise SystemExit(f"The network was used: {event} {arguments}")


sys.addaudithook(refuse_network)

import pandas as pd  # noqa: E402

import napari_cellclass as cc  # noqa: E402
from napari_cellclass import cli  # noqa: E402

assert Path(cc.__file__).is_relative_to(sys.prefix), "this is not the installed package"
cli.demo(out := Path(sys.argv[1]))
assert len(pd.read_csv(out / "cells.csv")) > 100 and (out / "report.html").stat().st_size
samples = cc.sample_table("he").parent
for recipe, image in (("he", "he/follicle.tif"), ("cells", "hep2/homogeneous-positive.png")):
    found = cc.segment(cc.read_image(samples / image), recipe).max()
    print(f"{recipe}: {found} cells")
    assert found > 10
