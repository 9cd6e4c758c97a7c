"""Progress reporting through a callback, and warnings through `logging`."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

# Called with the completed count and the total count. It raises to cancel the operation.
Progress = Callable[[int, int], None]


def ignore_progress(completed_count: int, total_count: int) -> None:
    """Do nothing. This is the default `Progress` callback."""


def log_warnings(messages: Iterable[str]) -> None:
    """Log each distinct message in `messages` as a warning."""
    for message in dict.fromkeys(messages):
        logging.getLogger("napari_cellclass").warning(message)


def iter_batches(count: int, batch_size: int, progress: Progress) -> Iterator[slice]:
    """Yield slices of ``range(count)``, calling `progress` before each batch."""
    for start in range(0, count, batch_size):
        progress(start, count)
        yield slice(start, min(start + batch_size, count))


def iter_with_progress[Item](items: Sequence[Item], progress: Progress) -> Iterator[Item]:
    """Yield `items`, calling `progress` before each."""
    for index, item in enumerate(items):
        progress(index, len(items))
        yield item
