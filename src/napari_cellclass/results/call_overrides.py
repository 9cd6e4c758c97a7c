"""Readers' call overrides for a run's specimens, each bound to the digests of its pixels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from napari_cellclass.assays.base import Assay, CallOverride, get_current_time
from napari_cellclass.assays.class_names import NEGATIVE, REVIEW
from napari_cellclass.assays.titre import parse_titre
from napari_cellclass.errors import CellClassError
from napari_cellclass.results.manifest import Manifest
from napari_cellclass.results.summaries import ImageSummary, collect_pixel_digests


class CallOverrides:
    """`active` maps specimens to the overrides that apply. `stale` retains the others."""

    def __init__(
        self,
        stored: Mapping[str, CallOverride],
        directory: Path,
        manifest: Manifest,
        summaries: Iterable[ImageSummary],
    ) -> None:
        self._directory = directory
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._summaries: dict[str, list[ImageSummary]] = defaultdict(list)
        for image in manifest.images:
            self._paths[image.specimen].append("#".join(filter(None, [image.path, image.scene])))
        for summary in summaries:
            self._summaries[summary.specimen].append(summary)
        self.active: dict[str, CallOverride] = {}
        self.stale: dict[str, CallOverride] = {}
        for name, override in stored.items():
            specimen = self._find_specimen(name, override)
            if specimen is None or specimen in self.active:
                self.stale[name] = override
            else:
                self.set_call(specimen, override)

    def get_pixel_digests(self, specimen: str) -> tuple[str, ...]:
        return collect_pixel_digests(self._summaries.get(specimen, ()))

    def set_call(self, specimen: str, override: CallOverride) -> None:
        """Bind `override` to the current images of `specimen`. An empty call removes it."""
        paths = tuple(self._paths[specimen])
        if override.call:
            images = {"images": paths, "pixels": self.get_pixel_digests(specimen)}
            self.active[specimen] = override.model_copy(update=images)
            return
        self.active.pop(specimen, None)
        self.stale = {
            name: stale_override
            for name, stale_override in self.stale.items()
            if set(stale_override.images).isdisjoint(paths)
        }

    def get_portable_overrides(self) -> dict[str, CallOverride]:
        """Return the active overrides for a study: bound to pixel digests, without paths."""
        return {
            name: override.model_copy(update={"images": ()})
            for name, override in self.active.items()
        }

    def to_stored(self) -> dict[str, CallOverride]:
        stored = dict(self.active)
        for name, override in self.stale.items():
            while name in stored:
                name += " (earlier)"
            stored[name] = override
        return stored

    def _find_specimen(self, name: str, override: CallOverride) -> str | None:
        if override.pixels and override.pixels == self.get_pixel_digests(name):
            return name
        for specimen, paths in self._paths.items():
            if set(paths) & set(override.images):
                pixels = self.get_pixel_digests(specimen)
                if override.pixels == pixels or not (override.pixels and pixels):  # or unknown
                    return specimen
        if any((self._directory / path).exists() for path in override.images):
            return None
        # The files were moved or renamed. Blank frames have equal digests, so they are excluded.
        matches = [
            specimen
            for specimen, summaries in self._summaries.items()
            if override.pixels and override.pixels == collect_pixel_digests(summaries)
            if any(summary.cells for summary in summaries)
        ]
        return matches[0] if len(matches) == 1 else None


def create_override(
    assay: Assay, previous: CallOverride | None, call: str, reader: str, note: str, titre: str
) -> CallOverride:
    """Return a reader's `call`. Without a `titre`, another pattern keeps that of `previous`."""
    is_decided = call not in ("", REVIEW)
    if previous and is_decided and assay.is_control(call) == assay.is_control(previous.call):
        titre = titre.strip() or previous.titre
    time = get_current_time()
    return CallOverride(
        call=call,
        reader=" ".join(reader.split()),
        note=note,
        titre=parse_titre(titre),
        day=time.date(),
        time=time,
    )


def validate_control_call(
    assay: Assay, control_kinds: Mapping[str, str], specimen: str, call: str
) -> None:
    """Raise if `specimen` is a control, and `call` contradicts its kind."""
    kind = control_kinds.get(specimen)
    if kind and call not in ("", REVIEW) and assay.is_control(call) != (kind == NEGATIVE):
        raise CellClassError(
            f"{specimen} is the {kind} control, and cannot be called {call}. If it has failed, "
            "answer review, and run the plate with another control."
        )


def describe_stale_call(specimen: str) -> str:
    return f"The overruled call of {specimen} is not used: its images have changed or are missing."
