"""Generator-based operations, shared by the console and the widgets.

A step is a generator. The code between yields accesses layers and must run on the GUI thread. Each
yielded task is slow, may run on any thread, and accesses neither a layer nor a `Study`: it reads an
immutable state and returns a value. Calling a step runs it synchronously.
"""

import inspect
from collections.abc import Callable, Generator
from functools import partial, update_wrapper
from typing import Any, get_args

from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.study.cell_source import load_required_cells
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.settings import apply_segmentation
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.study import Study

type StepCoroutine[Result] = Generator[Callable[[Progress], Any], Any, Result]


class Step[**Arguments, Result]:
    def __init__(self, work: Callable[Arguments, StepCoroutine[Result]]) -> None:
        self.work = work
        update_wrapper(self, work)

    @property
    def __signature__(self) -> inspect.Signature:
        """The signature of a call, which returns the coroutine's result."""
        signature = inspect.signature(self.work)
        annotation = signature.return_annotation
        if isinstance(annotation, str):
            result = annotation.removeprefix("StepCoroutine[").removesuffix("]")
        else:
            (result,) = get_args(annotation)
        return signature.replace(return_annotation=result)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return run_coroutine(self.work(*args, **kwargs))


def run_coroutine[Result](coroutine: StepCoroutine[Result]) -> Result:
    """Run `coroutine` and all its tasks on this thread, and return its result."""
    value = None
    while True:
        try:
            task = coroutine.send(value)
        except StopIteration as stop:
            result: Result = stop.value
            return result
        value = task(ignore_progress)


def unwrap_proxy[Result](napari_object: Result) -> Result:
    """Return the object behind one of napari's plugin proxies, so that identity checks work."""
    return getattr(napari_object, "__wrapped__", napari_object)


def ensure_labels(
    study: Study, is_needed: Callable[[StudyImage], object] = lambda image: image.record.annotations
) -> StepCoroutine[StudyState]:
    """Load or segment labels for the images that `is_needed` selects, and return the state."""
    tiled_keys = set[int]()
    while unlabelled_images := [
        image
        for image in study.images
        if image.label_index is None and image.key not in tiled_keys and is_needed(image)
    ]:
        state = study.state
        for image in (yield partial(state.ensure_labels, unlabelled_images)):
            if image.label_index is None:
                tiled_keys.add(image.key)
            elif study.recipe == state.recipe:
                study.apply(apply_segmentation(study.state, image))
    return study.state


def ensure_cells_loaded(study: Study, *, in_view: bool = True) -> StepCoroutine[StudyState]:
    """Return a state with the annotated images' cells, and a subset of each slide's, loaded."""
    state = yield from ensure_labels(study)
    if any(
        image.label_index is None and (image.record.annotations or image is state.current_image)
        for image in state.images
    ):
        state = yield partial(load_required_cells, state, in_view=in_view)
    return state


def compute_on_cells[Result](
    study: Study, compute: Callable[..., Result], *arguments: Any
) -> StepCoroutine[Result]:
    """Return ``compute(state, *arguments)`` for the state from `ensure_cells_loaded`."""
    state = yield from ensure_cells_loaded(study)
    result: Result = yield lambda _: compute(state, *arguments)
    return result
