import pytest

from napari_cellclass.image import stack


@pytest.fixture(params=[False, True], ids=["eager", "lazy"])
def is_lazy(request, monkeypatch):
    """Run a test twice: with the default threshold for large planes, and with 20 × 20 pixels."""
    if request.param:
        monkeypatch.setattr(stack, "MAX_IN_MEMORY_PIXELS", 20**2)
    return request.param
