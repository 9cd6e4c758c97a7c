"""Maps a function over a run's tasks: on threads, on helper processes or on a dask cluster."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from napari_cellclass._utils.blas import limit_blas_threads
from napari_cellclass._utils.parallel import THREAD_COUNT, disable_threading, limit_threads
from napari_cellclass._utils.progress import Progress, ignore_progress
from napari_cellclass.errors import CellClassError

_PROCESS_MEMORY = 1 << 30  # bytes that must be available for each process
# loky would take a large image for a memory leak, and restart its process with a warning.
_PROCESS_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}


@dataclass(frozen=True)
class TaskExecutor:
    """Threads on this machine (the kernels release the GIL), or dask.distributed at `address`."""

    worker_count: int | None = None
    address: str | None = None
    # One entry for each thread: the process pool that it delegates to, or None to run in place.
    delegates: SimpleQueue[Executor | None] | None = None

    def __post_init__(self) -> None:
        if self.worker_count is not None and self.worker_count < 1:
            raise CellClassError(f"workers must be at least 1, not {self.worker_count}.")

    @contextmanager
    def start_processes(self, module: str) -> Iterator[TaskExecutor]:
        """Let all threads but one delegate to processes, as memory allows, to avoid the GIL.

        The processes import `module` at once, while this one is still preparing.
        """
        import psutil

        thread_count = self.worker_count or THREAD_COUNT
        process_count = min(thread_count - 1, psutil.virtual_memory().available // _PROCESS_MEMORY)
        if self.address or not process_count:
            yield self
            return
        from loky import ProcessPoolExecutor  # unlike Python's, it does not run a script again

        delegates: SimpleQueue[Executor | None] = SimpleQueue()
        pool = ProcessPoolExecutor(
            process_count, initializer=import_module, initargs=(module,), env=_PROCESS_ENVIRONMENT
        )
        with pool:
            pool.submit(int)  # starts the processes
            for delegate in [None] * (thread_count - process_count) + [pool] * process_count:
                delegates.put(delegate)
            yield replace(self, delegates=delegates)

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        progress: Progress = ignore_progress,
    ) -> list[Result]:
        """Return ``function(item)`` for each item. `function` is sent to each machine once."""
        if not items:
            return []
        progress(0, len(items))
        if self.address:
            return self._map_on_cluster(function, items, progress)
        threads_per_task = None
        if len(items) > 1 or self.worker_count:  # a single task may use all cores itself
            function = partial(self._run_on_one_core, function)
            threads_per_task = max(1, (self.worker_count or THREAD_COUNT) // len(items))
        with limit_blas_threads(with_scipy=False), limit_threads(threads_per_task):
            pool = ThreadPoolExecutor(self.worker_count or THREAD_COUNT)
            try:
                futures = [pool.submit(function, item) for item in items]
                return _gather_results(futures, as_completed(futures), progress)
            finally:
                pool.shutdown(cancel_futures=True)  # waits, so a cancelled run has stopped

    def _run_on_one_core[Item, Result](
        self, function: Callable[[Item], Result], item: Item
    ) -> Result:
        delegate = self.delegates.get() if self.delegates else None
        try:
            if delegate is not None:
                with suppress(BrokenExecutor):  # the process was killed: run in this thread
                    return delegate.submit(_run_in_process, function, item).result()
            with disable_threading():
                return function(item)
        finally:
            if self.delegates:
                self.delegates.put(delegate)

    def _map_on_cluster(
        self, function: Callable[[Any], Any], items: Sequence[Any], progress: Progress
    ) -> list[Any]:
        try:
            import cloudpickle
            import distributed

            client = distributed.Client(self.address, set_as_default=False)
        except ImportError as error:
            raise CellClassError(
                "A scheduler needs the package 'distributed': install the extra 'cluster'."
            ) from error
        except (OSError, ValueError) as error:
            raise CellClassError(
                f"No dask scheduler responds at {self.address}: {error}"
            ) from error
        with client:
            # As bytes, or dask would compute the lazy images inside them.
            shared = client.submit(cloudpickle.loads, cloudpickle.dumps(function), pure=False)
            futures = [
                client.submit(_run_on_worker, shared, cloudpickle.dumps(item), pure=False)
                for item in items
            ]
            try:
                completed = distributed.as_completed(futures, loop=client.loop)
                return _gather_results(futures, completed, progress)
            except distributed.KilledWorker as error:
                raise CellClassError(
                    "Dask workers were killed repeatedly, possibly for lack of memory. Increase "
                    "their memory limit or reduce --tile, and run again: finished tasks are kept."
                ) from error


def _gather_results(futures: list[Any], completed: Any, progress: Progress) -> list[Any]:
    for completed_count, future in enumerate(completed, 1):
        future.result()  # raises at once, since an error such as a full disk stops all tasks
        progress(completed_count, len(futures))
    return [future.result() for future in futures]


def _run_in_process[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    with limit_blas_threads(with_scipy=False), limit_threads(1):
        return function(item)


def _run_on_worker(function: Callable[[Any], Any], pickled_item: bytes) -> Any:
    with disable_threading():
        return function(pickle.loads(pickled_item))
