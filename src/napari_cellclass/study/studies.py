"""The registry of open studies, which assigns each new image to a study."""

from pathlib import Path

from napari_cellclass.image.stack import Stack
from napari_cellclass.recipes import RECIPES, Recipe
from napari_cellclass.study.image import StudyImage
from napari_cellclass.study.settings import add_image, remove_image, set_recipe
from napari_cellclass.study.state import StudyState
from napari_cellclass.study.study import Study


class StudyRegistry:
    """The open studies. Images of different recipes, or synthetic and real ones, never mix."""

    def __init__(self) -> None:
        self.current = Study(StudyState(RECIPES["cells"]))
        self.open_studies = [self.current]
        self._first_proposals: dict[Study, str] = {}
        self._leftover_recipes: dict[Study, Recipe] = {}  # as of the removal of the last image

    def set_current(self, study: Study) -> None:
        self.current = study
        if study not in self.open_studies:
            self.open_studies.append(study)

    def find_compatible_study(self, proposal: str) -> Study | None:
        """Return the first study compatible with a new image that suggests recipe `proposal`."""
        for study in [self.current, *self.open_studies]:
            if not self.is_prepared(study):
                if self._is_compatible(study, proposal, None):
                    return study
            elif study.state.model:
                return study
        return None

    def add_image(
        self,
        image: StudyImage,
        proposal: str,
        requested_recipe: Recipe | None,
        *,
        isolated: bool = False,
    ) -> Study:
        """Add `image` to the first compatible study, else to a new one.

        If `isolated`, it never joins a study that has images.
        """
        for study in [self.current, *self.open_studies]:
            if self.is_prepared(study):
                is_default = study.recipe == RECIPES["cells"] and not (study.classes or study.model)
                if requested_recipe is not None or is_default:
                    study.apply(set_recipe(study.state, requested_recipe or RECIPES[proposal]))
                break
            can_share_study = not study.images or (
                not isolated and image.is_sample == study.images[0].is_sample
            )
            if can_share_study and self._is_compatible(study, proposal, requested_recipe):
                if requested_recipe is not None and not study.images:
                    study.apply(set_recipe(study.state, requested_recipe))
                break
        else:
            study = Study(StudyState(requested_recipe or RECIPES[proposal]))
        self._first_proposals.setdefault(study, proposal)
        study.apply(add_image(study.state, image))
        return study

    def remove_image(self, study: Study, image: StudyImage) -> None:
        """Remove `image`. An emptied study keeps its settings only for images of its recipe."""
        study.apply(remove_image(study.state, image))
        if not study.images:
            self._leftover_recipes[study] = study.recipe
            self._first_proposals.pop(study, None)

    def is_prepared(self, study: Study) -> bool:
        """Return whether `study` is empty, and its recipe or model is meant for the next image."""
        is_leftover = self._leftover_recipes.get(study) == study.recipe
        return not study.images and (study.state.loaded_model is not None or not is_leftover)

    def find_annotated_wells(self) -> Study | None:
        """Return the latest study that trains a model on ANA wells, if there is one."""
        for study in reversed(self.open_studies):
            state = study.state
            if state.annotated_images and not state.loaded_model and state.assay.control:
                return study
        return None

    def _is_compatible(self, study: Study, proposal: str, requested_recipe: Recipe | None) -> bool:
        if requested_recipe is not None:
            return requested_recipe.name == study.recipe.name
        return proposal in (study.recipe.name, self._first_proposals.get(study))


def matches_study(study: Study, path: Path | None, stack: Stack) -> bool:
    """Return whether `stack` matches `study` in directory, channels, dtype and pixel size."""

    def get_signature(file: Path | None, image_stack: Stack) -> object:
        plane = image_stack.planes[0]
        pixel_size = plane.pixel_size and round(plane.pixel_size, 2)
        return file and file.resolve().parent, plane.channels, plane.pixels.dtype, pixel_size

    if study.state.results_directory is not None:
        return False  # opened results accept no further images
    if study.state.loaded_model or not study.images:
        return True
    reference = study.shown or study.images[0]
    file = reference.record.path if reference.record.path.exists() else None
    return get_signature(path, stack) == get_signature(
        file, reference.record.source.pixels or reference.stack
    )
