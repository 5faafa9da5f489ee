"""Deciding whether a run reads images, and opening the towers and the image processor if it does."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from horizonlm_base.errors import UserError
from collators.held_out import DataRecord
from collators.images.processing import ImageProcessor
from collators.images.rows import ImageRows
from collators.sft import SFTCollator
from horizonlm_store.lineage import find_tower
from horizonlm_store.stored_tower import StoredTower
from models.architecture import Architecture
from trainers.loading.models import Models
from trainers.objective import Objective, RowCollator

_FIRST_READING_WITH_IMAGES = 5
_TEXT_ALONE = "'data.dataset.ignore_columns=[image,images]' trains on the text alone."
_LATE = (
    "The run found none at its start, so it has not loaded the vision tower. Add model.images=true, and "
    "trainer.checkpoint.accept_changes=true if it has begun."
)


@dataclass(frozen=True)
class Images:
    """What a run needs for the images in its data. All is `None` if its model reads only text."""

    rows: ImageRows | None = None
    processor: ImageProcessor | None = None
    tower: StoredTower | None = None

    @classmethod
    def open(
        cls, objective: Objective, models: Models, collator: RowCollator, tokenizer: Any, record: DataRecord
    ) -> Self:
        """Let the collator read images. Whether the data has any is known only once it is open."""
        config, keys = objective.config, objective.config.data.collator
        is_asked = config.asks_for_images
        is_text_run = config.model.images is False or record.reading < _FIRST_READING_WITH_IMAGES
        tower = refusal = None
        try:
            if models.origin and (is_asked or not is_text_run):
                tower = find_tower(models.origin, check_weights=False)  # A check may download them, in vain for text.
        except UserError as error:
            refusal = str(error)
        if tower:
            is_able = isinstance(collator, SFTCollator)
            refusal = objective.refuse_images() or (None if is_able else f"{type(collator).__name__} reads only text.")
        if is_asked and (refusal or not tower):
            raise UserError(
                f"The config has keys for images. {refusal or 'The model has no vision tower.'} Leave out "
                "model.images, model.train_vision and data.collator.image_processor."
            )
        if refusal or not tower:
            return cls(ImageRows(refusal=f"{refusal} {_TEXT_ALONE}") if refusal else None)
        assert isinstance(collator, SFTCollator)
        collator.images = tower.processor(tokenizer, keys.image_processor)
        if keys.image_processor:
            collator.images.start()
        return cls(ImageRows(keys.fetch_images), collator.images, tower)

    def as_needed(self, objective: Objective, models: Models, collator: Any) -> Self:
        """Keep the tower only if the data has images, so that a run on text pays nothing for it."""
        config = objective.config
        if not (self.rows and self.processor):
            return self
        if config.model.images is True or models.has_begun_with_images or self.rows.has_any():
            self.processor.start()
            return self
        if config.asks_for_images:
            raise UserError(
                "model.train_vision and data.collator.image_processor need images, and none was found in the data. "
                "Call their column `image` or `images`, or leave those keys out."
            )
        collator.images, self.rows.refusal = None, _LATE
        return dataclasses.replace(self, processor=None, tower=None)

    def added_to(self, architecture: Architecture, models: Models) -> tuple[Architecture, Models]:
        """Give the run's model its tower, and each separate companion its own."""
        if self.tower is None:
            return architecture, models
        checked = find_tower(models.origin) if models.origin else None  # `open` has skipped the check of its weights.
        towers: dict[str | None, StoredTower] = {None: checked or self.tower}
        for name, model in models.others.items():
            if (other := find_tower(model)) is None or other.format != self.tower.format:
                raise UserError(f"The {name} cannot read this model's images. Take one with the same kind of tower.")
            towers[name] = other
        return dataclasses.replace(architecture, tower=self.tower.spec), models._replace(towers=towers)
