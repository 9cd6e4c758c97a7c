"""Three-way merge of one reader's changes with those that others have stored since."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product

from napari_cellclass.assays.annotations import Annotation
from napari_cellclass.pipeline.label_edits import LabelEdit, Point
from napari_cellclass.results.reader_input import ImageEntry

# Returns what is equal for all points of one cell.
type IdentifyCell = Callable[[Point], Hashable]


def merge_entries(base: ImageEntry, local: ImageEntry, remote: ImageEntry) -> ImageEntry:
    """Return `local` with what `remote` has added to `base` and removed from it."""
    merged: dict[str, object] = {
        name: _merge_items(getattr(base, name), getattr(local, name), getattr(remote, name))
        for name in ("annotations", "checks", "squares", "label_edits")
    }
    merged["regions"] = remote.regions if local.regions == base.regions else local.regions
    return local.model_copy(update=merged)


def iter_conflicts(
    base: ImageEntry, local: ImageEntry, remote: ImageEntry, identify_cell: IdentifyCell
) -> Iterator[str]:
    """Describe each thing that both sides have changed, in different ways."""
    local_classes, remote_classes = _find_additions(
        base.annotations, local.annotations, remote.annotations
    )
    if local_classes and remote_classes:

        def identify_target(annotation: Annotation) -> Hashable:
            if annotation.point is None:
                return "image", annotation.plane
            return identify_cell((annotation.plane or 0, *annotation.point))

        names = {identify_target(annotation): annotation.name for annotation in remote_classes}
        for annotation in local_classes:
            if (name := names.get(identify_target(annotation), annotation.name)) != annotation.name:
                target = (
                    f"the cell at {annotation.point}" if annotation.point else "the whole image"
                )
                yield f"{target} is '{name}' there and '{annotation.name}' here"
    for local_edit, remote_edit in product(
        *_find_additions(base.label_edits, local.label_edits, remote.label_edits)
    ):
        if _change_same_cell(local_edit, remote_edit):
            yield f"the labels near {local_edit.box[:2]} were edited there too"
    if len({base.regions, local.regions, remote.regions}) == 3:
        yield "the regions were changed there too"


def _merge_items[Item: Hashable](
    base: Sequence[Item], local: Sequence[Item], remote: Sequence[Item]
) -> tuple[Item, ...]:
    removed, known = set(base) - set(local), {*base, *remote}
    kept = (item for item in remote if item not in removed)
    return *kept, *(item for item in local if item not in known)


def _find_additions[Item: Hashable](
    base: Sequence[Item], local: Sequence[Item], remote: Sequence[Item]
) -> tuple[list[Item], list[Item]]:
    """Return the items that only `local` has, and those that only `remote` has."""
    not_local, not_remote = {*base, *remote}, {*base, *local}
    only_local = [item for item in local if item not in not_local]
    return only_local, [item for item in remote if item not in not_remote]


def _change_same_cell(first: LabelEdit, second: LabelEdit) -> bool:
    if (first.erased, first.painted) == (second.erased, second.painted):
        return False
    if set(first.erased) & set(second.erased):
        return True
    for one, other in product(first.painted, second.painted):
        plane, y, x, length = one.runs[len(one.runs) // 2]
        if other.box.contains_points(y, x + length // 2) and any(
            run[0] == plane for run in other.runs
        ):
            return True
    return False
