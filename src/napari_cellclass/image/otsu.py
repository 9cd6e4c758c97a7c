"""Multi-level Otsu thresholds by dynamic programming.

Each distinct value is one bin. A cut is a boundary between bins: cut i has i bins below it.
Maximising the between-class variance is equivalent to maximising the sum of total² / count over the
classes, which cumulative sums give in O(1) for any two cuts.
"""

import numpy as np
from numpy.typing import ArrayLike

from napari_cellclass._utils.arrays import Array, Float64, Int64
from napari_cellclass._utils.jit import kernel
from napari_cellclass.errors import CellClassError
from napari_cellclass.image.normalise import as_numeric_array

# Above this number of distinct values, a coarse search selects the candidate cuts.
MAX_FULL_SEARCH_BINS = 1024
_COARSE_STEPS = 512  # grid intervals in value, and again in rank
_REFINED_STEPS = 6  # grid intervals searched on each side of a coarse optimum


def otsu_levels(image: ArrayLike, n: int = 4) -> Float64:
    """Find the `n` thresholds that maximise the variance between ``n + 1`` classes [1]_.

    Parameters
    ----------
    image : array of any shape
        Grey values. Pixels that are not finite are ignored.
    n : int
        The number of thresholds.

    Returns
    -------
    (n,) float64 array
        Ascending thresholds in the image's units; above means ``image > t``. Each is the highest
        value of its class. Where the image has too few values, the last thresholds all equal its
        maximum, so that nothing lies above them.

    Notes
    -----
    Values are never binned, so scaling an image or changing its type keeps the classes. The
    optimum is exact for one threshold, and for up to 1,024 distinct values. With more, it is
    found among up to 1,024 cuts, and then among all cuts near the best of those.

    References
    ----------
    .. [1] Otsu, "A threshold selection method from gray-level histograms", IEEE Transactions on
           Systems, Man, and Cybernetics 9, 1979.

    Examples
    --------
    >>> otsu_levels([[0, 1, 50, 52, 200, 201]], n=2)
    array([ 1., 52.])
    """
    if not isinstance(n, int | np.integer) or n < 1:
        raise CellClassError(f"The threshold count n must be an integer of at least 1, not {n!r}.")
    values, counts = _compute_histogram(as_numeric_array(image))
    bin_count = len(values)
    if bin_count <= n:
        return np.pad(values, (0, n - bin_count), "edge") if bin_count else np.zeros(n)
    cumulative_sums = _compute_cumulative_sums(values, counts)
    if bin_count <= MAX_FULL_SEARCH_BINS or not 1 < n < _COARSE_STEPS // 2:
        cuts = np.arange(bin_count + 1)
    else:
        cuts = _find_candidate_cuts(values, cumulative_sums, int(n))
    return values[cuts[_find_optimal_cuts(cumulative_sums, cuts, int(n))] - 1]


def _compute_histogram(image: Array) -> tuple[Float64, Int64]:
    """Return the distinct finite values of `image` in ascending order, and their counts."""
    if image.dtype.kind == "u" and image.size >= 256**image.itemsize:
        counts = np.bincount(image.ravel())
        occupied = np.flatnonzero(counts)
        return occupied.astype(np.float64), counts[occupied]
    # numpy sorts floats with vector instructions on more processors than short integers.
    floats = image.astype(np.result_type(image, np.float32), copy=False)
    values, counts = np.unique(floats, return_counts=True)
    finite = np.isfinite(values)
    return values[finite].astype(np.float64), counts[finite]


def _find_candidate_cuts(values: Float64, cumulative_sums: Float64, threshold_count: int) -> Int64:
    """Return the first and last cut, and every cut near the optimum on a coarse grid."""
    # Uniform steps in value separate outliers; uniform steps in rank resolve dense ranges.
    steps = np.arange(_COARSE_STEPS + 1)
    edges = values[0] + steps * ((values[-1] - values[0]) / _COARSE_STEPS)
    on_grid = np.zeros(len(values) + 1, bool)
    on_grid[np.searchsorted(values, edges, "right")] = True
    on_grid[steps * len(values) // _COARSE_STEPS] = True
    grid = np.flatnonzero(on_grid)
    is_candidate = np.zeros_like(on_grid)
    is_candidate[0] = is_candidate[-1] = True
    for best in _find_optimal_cuts(cumulative_sums, grid, threshold_count).tolist():
        first, last = max(best - _REFINED_STEPS, 0), min(best + _REFINED_STEPS, len(grid) - 1)
        is_candidate[grid[first] : grid[last]] = True
    return np.flatnonzero(is_candidate)


@kernel
def _compute_cumulative_sums(values: Float64, counts: Int64) -> Float64:
    """Return the count and the sum of the pixel values below each cut."""
    # Centred and scaled, so that neither a large offset nor an extreme unit costs precision.
    offset, scale = values[len(values) // 2], 1 / (values[-1] - values[0])
    cumulative_sums = np.empty((len(values) + 1, 2))
    count = total = cumulative_sums[0, 0] = cumulative_sums[0, 1] = 0.0
    for index in range(len(values)):
        count += counts[index]
        total += counts[index] * ((values[index] - offset) * scale)
        cumulative_sums[index + 1, 0], cumulative_sums[index + 1, 1] = count, total
    return cumulative_sums


@kernel
def _find_optimal_cuts(cumulative_sums: Float64, cuts: Int64, threshold_count: int) -> Int64:
    """Return the indices of the `threshold_count` optimal `cuts`, which include both ends.

    The optimal start of a class is monotonic in its end. Ends are therefore solved at halving
    strides, each searching only between the starts of its two solved neighbours: O(cuts log cuts)
    per class.
    """
    last = len(cuts) - 1
    counts, totals = np.empty(last + 1), np.empty(last + 1)
    scores = np.empty((threshold_count + 1, last + 1))
    starts = np.empty((threshold_count + 1, last + 1), np.int64)
    for end in range(last + 1):
        counts[end], totals[end] = cumulative_sums[cuts[end], 0], cumulative_sums[cuts[end], 1]
        scores[0, end] = totals[end] * totals[end] / max(counts[end], 1.0)
    for level in range(1, threshold_count + 1):
        first = last if level == threshold_count else level + 1
        stride = 1
        while 2 * stride <= last - first + 1:
            stride *= 2
        while stride > 0:
            for end in range(first + stride - 1, last + 1, 2 * stride):
                min_start = starts[level, end - stride] if end - stride >= first else level
                max_start = starts[level, end + stride] if end + stride <= last else last
                best_score, best_start = -1.0, min_start
                for start in range(min_start, min(max_start + 1, end)):
                    total = totals[end] - totals[start]
                    score = scores[level - 1, start] + total * total / (counts[end] - counts[start])
                    if score > best_score:
                        best_score, best_start = score, start
                scores[level, end], starts[level, end] = best_score, best_start
            stride //= 2
    best_indices = np.empty(threshold_count, np.int64)
    end = last
    for level in range(threshold_count, 0, -1):
        end = best_indices[level - 1] = starts[level, end]
    return best_indices
