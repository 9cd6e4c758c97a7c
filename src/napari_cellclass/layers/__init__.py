"""Operations on napari layers, shared by the console and the widgets. They do not import Qt.

The public names are listed in ``__init__.pyi``, and each is imported on first use. Their examples
assume ``import napari_cellclass as cc``, ``from napari_cellclass import layers`` and a `viewer`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
