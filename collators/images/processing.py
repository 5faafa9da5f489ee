"""Preparing images with the model's own image processor, and putting their tokens into a text.

transformers' whole processors need PyTorch for some families, so only their part for pixels is used here.
"""

import abc
import functools
import hashlib
import importlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image

from horizonlm_base.errors import UserError, first_line, suggest
from horizonlm_base.limits import parse_json, read_file
from horizonlm_base.pictures import Grid, Picture, Pixels
from collators.chat.template import Rendering
from collators.images.files import ImageFile
from collators.sources.base import BadRow

SETTINGS_FILE = "preprocessor_config.json"
WHOLE_PROCESSOR_FILE, IMAGE_PROCESSOR = "processor_config.json", "image_processor"
"""transformers 5 has the settings within this file, under this key, and prefers them to `SETTINGS_FILE`."""
_KEY = "data.collator.image_processor"


class ImageFormat(NamedTuple):
    """What the data's side must know of a tower. Models with the same format read the same examples."""

    type: str
    token: int
    marks: tuple[int, ...]
    token_pixels: int
    """A token covers a square of this many pixels a side."""
    tile_side: int | None


class ImageProcessor(abc.ABC):
    """The number of an image's tokens follows from its size, so measuring the data scales no image."""

    module: ClassVar[str]
    class_name: ClassVar[str]
    is_in_use = False
    """It is false until the data is known to have images. In data without any, `<image>` is ordinary text."""

    def __init__(
        self, form: ImageFormat, tokenizer: Any, folder: Path, origin: str, changes: Mapping[str, Any]
    ) -> None:
        """`folder` has the settings of the model `origin`, and `changes` replace some of them."""
        self.format, self._folder, self._origin, self._changes = form, folder, origin, dict(changes)
        self._token, *self._marks = tokenizer.convert_ids_to_tokens([form.token, *form.marks])

    @property
    def placeholder(self) -> str:
        """The chat template writes this once for each image."""
        return self._token

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        if None in (self._token, *self._marks):
            raise UserError(f"The tokenizer lacks the image tokens of {self._origin}. Take the model's own tokenizer.")
        known = self._class.valid_kwargs.__annotations__.keys()
        for name in self._changes.keys() - known:
            raise UserError(f"{self.class_name} has no {_KEY}.{name}.{suggest(name, known) or ' Leave it out.'}")
        stored = self._read(WHOLE_PROCESSOR_FILE).get(IMAGE_PROCESSOR) or self._read(SETTINGS_FILE)
        if not stored:
            raise UserError(f"{self._origin} has no {SETTINGS_FILE}, which says how to prepare images. Restore it.")
        return self._changed(stored)

    @property
    def fingerprint(self) -> str:
        return f"sha256:{hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:32]}"

    def start(self) -> None:
        """Prepare a blank image, so that wrong settings are refused before they are blamed on a row."""
        self.is_in_use = True
        try:
            self.picture(ImageFile(Image.new("RGB", (64, 48)))).pixels()
        except (BadRow, ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
            raise UserError(
                f"Images cannot be prepared for {self._origin}: {first_line(error)} Correct {_KEY}, or the model's "
                f"{SETTINGS_FILE}."
            ) from error

    def save(self, folder: Path) -> None:
        (folder / SETTINGS_FILE).write_text(json.dumps(self.settings, indent=2) + "\n", encoding="utf-8")

    def picture(self, file: ImageFile) -> Picture:
        width, height = file.size
        try:
            grids = tuple(self._grids(height, width))
        except ValueError as error:
            raise BadRow(f"the model cannot take the image {file.name}: {first_line(error)}. Crop it.") from error
        source = functools.partial(self._pixels, file, grids)
        return Picture(file.key, self.format.token, grids, file.name, file.size, source)

    def check_places(self, text: str, images: int) -> None:
        """Refuse a rendered text in which the images' tokens could not be told from others."""
        if text.count(self.placeholder) != images or (self._token != self.placeholder and self._token in text):
            raise BadRow(
                f"there are {images} image(s), and after the chat template the text has {self.placeholder} "
                f"{text.count(self.placeholder)} time(s). Take image tokens out of the messages, or use the model's "
                "own template."
            )

    def expanded(self, rendering: Rendering, pictures: Sequence[Picture]) -> Rendering:
        """Replace each placeholder by its picture's tokens. A conversation's start has only the first pictures.

        This comes before tokenising, since the line breaks around an image merge with their neighbours.
        """
        text, spans = rendering.text, rendering.assistant_spans
        done = 0
        for picture in pictures[: text.count(self.placeholder)] if pictures else ():
            at, tokens = text.index(self.placeholder, done), self._text(picture)
            text, done = text[:at] + tokens + text[at + len(self.placeholder) :], at + len(tokens)
            growth = len(tokens) - len(self.placeholder)
            spans = [(start + growth * (start > at), end + growth * (end > at)) for start, end in spans]
        return rendering._replace(text=text, assistant_spans=spans)

    @abc.abstractmethod
    def _grids(self, height: int, width: int) -> list[Grid]: ...

    @abc.abstractmethod
    def _tiles(self, output: Mapping[str, Any]) -> Sequence[np.ndarray]:
        """Turn the processor's output back into tiles, `[height, width, 3]`."""

    @abc.abstractmethod
    def _text(self, picture: Picture) -> str: ...

    def _changed(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored | self._changes

    def _pixels(self, file: ImageFile, grids: tuple[Grid, ...]) -> Pixels:
        processor, side = self._processor, self.format.token_pixels
        output = processor(file.decode(), do_rescale=False, do_normalize=False, return_tensors="np")
        tiles = [np.ascontiguousarray(tile, np.uint8) for tile in self._tiles(output)]
        if tuple((tile.shape[0] // side, tile.shape[1] // side) for tile in tiles) != grids:
            raise BadRow(
                f"the image processor makes tiles of {tiles[0].shape[:2]} pixels, which do not suit the tower."
            )
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        factor, deviation = processor.rescale_factor if processor.do_rescale else 1, np.broadcast_to(deviation, 3)
        return Pixels(tiles, np.array([factor / deviation, -np.asarray(mean) / deviation], np.float32))

    @property
    def _library(self) -> Any:
        return importlib.import_module(f"transformers.models.{self.module}.image_processing_pil_{self.module}")

    @property
    def _class(self) -> Any:
        return getattr(self._library, f"{self.class_name}Pil")

    @functools.cached_property
    def _processor(self) -> Any:
        return self._class.from_dict(json.loads(json.dumps(self.settings)))  # It changes what it is given.

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(parse_json(read_file(file), file)) if (file := self._folder / name).exists() else {}
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"Cannot read the {name} of {self._origin}: {first_line(error)}. Restore it.") from error


class _Idefics3(ImageProcessor):
    """An image is scaled to whole tiles, which are followed by one of all of it."""

    module, class_name = "idefics3", "Idefics3ImageProcessor"

    def _grids(self, height: int, width: int) -> list[Grid]:
        side = self.format.tile_side
        assert side
        return [(side, side)] * (math.prod(self._split(height, width)) + 1)

    def _split(self, height: int, width: int) -> Grid:
        """Return the rows and columns of the tiles before the last."""
        processor, tile = self._processor, self._processor.max_image_size["longest_edge"]
        if not processor.do_image_splitting:
            return 0, 0
        if processor.do_resize:
            blank = np.broadcast_to(0, (height, width))
            height, width = self._library.get_resize_output_image_size(blank, processor.size.longest_edge)
        along, ratio = math.ceil(max(height, width) / tile), width / height
        across = math.ceil(int(along * tile / ratio if width >= height else along * tile * ratio) / tile)
        if not across:
            raise ValueError("it is too narrow")
        return (0, 0) if along == 1 else (across, along) if width >= height else (along, across)

    def _tiles(self, output: Mapping[str, Any]) -> Sequence[np.ndarray]:
        return output["pixel_values"][0].transpose(0, 2, 3, 1)

    def _text(self, picture: Picture) -> str:
        (rows, columns), tile = self._split(*picture.size[::-1]), self._token * math.prod(picture.grids[0])
        mark = "<fake_token_around_image>"
        lines = ("".join(f"{mark}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) + "\n" for y in range(rows))
        return "".join(lines) + "\n" * bool(rows) + f"{mark}<global-img>{tile}{mark}"


class _Qwen(ImageProcessor):
    module, class_name = "qwen2_vl", "Qwen2VLImageProcessor"

    def _changed(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The older names of the bounds win over `size`, so they must not outlast a change of that."""
        older = ("min_pixels", "max_pixels") if "size" in self._changes else ()
        return {key: value for key, value in stored.items() if key not in older} | self._changes

    def _grids(self, height: int, width: int) -> list[Grid]:
        side, bounds = self.format.token_pixels, self._processor.size
        if self._processor.do_resize:
            height, width = self._library.smart_resize(height, width, side, bounds.shortest_edge, bounds.longest_edge)
        return [(height // side, width // side)]

    def _tiles(self, output: Mapping[str, Any]) -> Sequence[np.ndarray]:
        _, rows, columns = output["image_grid_thw"][0]
        merge, patch = self._processor.merge_size, self._processor.patch_size
        patches = output["pixel_values"].reshape(rows // merge, columns // merge, merge, merge, 3, -1, patch, patch)
        return [patches[..., 0, :, :].transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)]

    def _text(self, picture: Picture) -> str:
        return self._token * picture.token_count


class _Gemma3(ImageProcessor):
    module, class_name = "gemma3", "Gemma3ImageProcessor"

    @property
    def placeholder(self) -> str:
        return self._marks[0]

    def _changed(self, stored: dict[str, Any]) -> dict[str, Any]:
        """transformers' processor crops only if each call asks for it, so a served model would not see the crops."""
        if self._changes.get("do_pan_and_scan"):
            raise UserError(f"{_KEY}.do_pan_and_scan is not supported. Crop the images beforehand.")
        return stored | self._changes | {"do_pan_and_scan": None}

    def _grids(self, height: int, width: int) -> list[Grid]:
        assert self.format.tile_side
        return [(self.format.tile_side, self.format.tile_side)]

    def _tiles(self, output: Mapping[str, Any]) -> Sequence[np.ndarray]:
        return output["pixel_values"].transpose(0, 2, 3, 1)

    def _text(self, picture: Picture) -> str:
        return f"\n\n{self._marks[0]}{self._token * picture.token_count}{self._marks[1]}\n\n"


class _Gemma4(ImageProcessor):
    module, class_name = "gemma4", "Gemma4ImageProcessor"

    def _grids(self, height: int, width: int) -> list[Grid]:
        own, side = self._processor, self.format.token_pixels
        if own.do_resize:
            budget = own.patch_size, own.max_soft_tokens * own.pooling_kernel_size**2, own.pooling_kernel_size
            height, width = self._library.get_aspect_ratio_preserving_size(height, width, *budget)
        return [(height // side, width // side)]

    def _tiles(self, output: Mapping[str, Any]) -> Sequence[np.ndarray]:
        (columns, rows), patch = output["image_position_ids"][0].max(axis=0) + 1, self._processor.patch_size
        patches = output["pixel_values"][0, : rows * columns].reshape(rows, columns, patch, patch, 3)
        return [patches.swapaxes(1, 2).reshape(rows * patch, columns * patch, 3)]

    def _text(self, picture: Picture) -> str:
        return f"{self._marks[0]}{self._token * picture.token_count}{self._marks[1]}"


PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": _Idefics3,
    "qwen3_5": _Qwen,
    "qwen3_5_moe": _Qwen,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
}
