"""A vision tower in storage, with its projector and the settings of its image processor."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from horizonlm_base.errors import UserError
from collators.images.processing import PROCESSORS, SETTINGS_FILE, ImageFormat, ImageProcessor
from models.architecture import Architecture
from models.hf.safetensors_header import StoredTensor
from models.hf.tower import TOWERS, TowerWeights, tower_from_hf
from models.vision.tower import Tower, is_of_vision
from models.weights import CombinedArrays, StoredArrays


class StoredTower(NamedTuple):
    """The callable fields fetch their parts on demand."""

    label: str
    spec: Tower
    weights: Callable[[], StoredArrays]
    settings_folder: Callable[[], Path]

    @classmethod
    def of_folder(
        cls,
        label: str,
        config: Mapping[str, Any],
        decoder: Architecture,
        tensors: Callable[[], Mapping[str, StoredTensor]],
        settings_folder: Callable[[], Path],
    ) -> Self:
        """Open the tower of a Hugging Face folder, whose `tensors` are those beside the decoder's."""
        if config.get("model_type") not in TOWERS:
            raise UserError(
                f"HorizonLM reads images with {', '.join(TOWERS)}, and {label} is a {config['model_type']}."
            )
        spec = tower_from_hf(config, label)
        weights = functools.cache(lambda: TowerWeights(spec, spec.parameters(decoder.hidden_size), tensors(), label))
        return cls(label, spec, weights, settings_folder)

    @property
    def format(self) -> ImageFormat:
        spec = self.spec
        return ImageFormat(spec.type, spec.image_token_id, spec.marks, spec.merge * spec.patch_size, spec.tile_side)

    def processor(self, tokenizer: Any, changes: Mapping[str, Any] = {}) -> ImageProcessor:
        return PROCESSORS[self.spec.type](self.format, tokenizer, self.settings_folder(), self.label, changes)

    def with_settings_in(self, folder: Path) -> Self:
        """Take the image processor's settings from `folder`, if it has them, as an adapter's may."""
        return self._replace(settings_folder=lambda: folder) if (folder / SETTINGS_FILE).exists() else self

    def beside(self, decoder: StoredArrays) -> StoredArrays:
        """Return a decoder's weights together with this tower's. A saved state may hold both already."""
        if any(map(is_of_vision, decoder.types)):
            return decoder
        return CombinedArrays([*decoder.types, *filter(is_of_vision, self.weights().types)], decoder, self.weights())
