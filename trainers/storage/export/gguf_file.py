"""Writing a stored model as one file for llama.cpp, with a Modelfile for Ollama, on the host alone."""

import contextlib
import functools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from collators.chat.template import ChatTemplate
from collators.chat.tokenizer import has_tokenizer, load_tokenizer
from collators.sources.base import BadRow, blamed
from models.gguf.families import Keys, Target, target_of
from models.gguf.settings import model_settings
from models.gguf.tensors import Tensor, list_tensors
from models.gguf.vocabulary import adds_bos, tokenizer_keys
from models.gguf.writer import TYPES, file_content
from trainers.storage.export.modelfile import is_quotable, modelfile, sample_chat
from trainers.storage.export.rounding import warn_of_rounding
from trainers.storage.export.surroundings import began_with_towers
from trainers.storage.export.tokenizer_files import generation_settings
from trainers.storage.location import Location, disk_errors, locate
from trainers.storage.scratch import Scratch
from trainers.storage.stored_model import StoredModel

_PREFIX = ".partial-export-"


def export_gguf(
    model: StoredModel, file: str | Path | Location, dtype: Any = None, overwrite: bool = False
) -> list[str]:
    """Gives the names of the Modelfile and the file. Their folder changes only once both are complete and verified."""
    model.require_language_model("be written as GGUF")
    file, shape = locate(file), model.architecture
    folder, names = folder_of(file), [f"{file.name.removesuffix('.gguf')}.Modelfile", file.name]
    _check_place(folder, names, overwrite)
    target = target_of(shape)
    settings, dtype = model_settings(shape, target), _type_name(dtype or model.natural_dtype())
    model.warn_of_unread_files()
    vocabulary, for_ollama = _text_parts(model, target, file.name)
    tensors = [_constant(*each) for each in settings.tensors.items()] + list_tensors(shape, target, model.weights())
    with _staging(folder, file.name) as staging:
        _write_and_verify(staging / file.name, file_content(target.name, settings.keys | vocabulary, tensors, dtype))
        (staging / names[0]).write(for_ollama.encode())
        for name in names:
            (staging / name).move_to(folder / name)
    log.info(f"Exported {model.label} to {file} in {dtype}, and verified it. {names[0]} beside it is for Ollama.")
    _warn_of_differences(model, target, dtype)
    return names


def folder_of(file: Location) -> Location:
    folder = file.url.rpartition("/")[0]
    if folder.endswith(":/") or (file.path.is_dir() if file.path else file.children()):
        raise UserError(f"{file} is a folder. Give --gguf the name of a file, such as {file / 'model.gguf'}.")
    return locate(folder or "/")


def _check_place(folder: Location, names: list[str], overwrite: bool) -> None:
    if not is_quotable(names[-1]):
        raise UserError(f"A Modelfile cannot name {names[-1]!r}. Choose a name without quotes and control characters.")
    if not overwrite and (taken := sorted(set(names) & set(folder.children()))):
        raise UserError(f"{folder / taken[-1]} exists. Choose another name, or pass --overwrite to replace it.")


def _type_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError):  # NumPy does not know the quantised types
        dtype = jnp.dtype(dtype).name
    if dtype not in TYPES:
        raise UserError(f"A GGUF file cannot be written in {dtype}. Choose one of {', '.join(TYPES)}.")
    return dtype


def _text_parts(model: StoredModel, target: Target, name: str) -> tuple[Keys, str]:
    """The tokenizer's keys, and the Modelfile."""
    if not has_tokenizer(source := model.tokenizer_folder()):
        raise UserError(f"{model.label} has no tokenizer, which a GGUF file must hold. --tokenizer names one.")
    tokenizer, template, chat = load_tokenizer(source, model.label), None, None
    if tokenizer.chat_template:
        template = ChatTemplate(tokenizer, model.template_date, model.label)
        with blamed("a plain chat"):
            chat = sample_chat(template)
        with contextlib.suppress(BadRow):  # the template has no such switch
            if sample_chat(template, enable_thinking=True) != chat:
                log.warning("llama.cpp switches thinking on, unlike this chat template. Start it with --reasoning off.")
    end_of_turn = template.end_of_turn if template else None
    generation = generation_settings([*model.settings_folders(), source], tokenizer, end_of_turn)
    stops = sorted(generation.get("eos_token_id", []), key=lambda n: tokenizer.convert_ids_to_tokens(n) != end_of_turn)
    keys = tokenizer_keys(tokenizer, model.label, target, model.architecture.vocab_size, stops, chat)
    bos = tokenizer.bos_token if adds_bos(tokenizer, chat) else ""
    texts = list(filter(None, tokenizer.convert_ids_to_tokens(stops)))
    return keys, modelfile(name, template, bos, texts, generation, model.architecture.rope.long_from)


def _constant(name: str, array: np.ndarray) -> Tensor:
    return Tensor(name, array.shape, "constant", lambda: [array.astype(np.float32)])


@contextlib.contextmanager
def _staging(folder: Location, name: str) -> Iterator[Location]:
    """On the same disk or in the same bucket. What a killed export leaves there is removed by the next."""
    with disk_errors(folder), contextlib.ExitStack() as stack:
        if folder.path:
            folder.path.mkdir(parents=True, exist_ok=True)
            yield locate(stack.enter_context(Scratch(folder.path, _PREFIX)).path)
        else:
            stack.callback((staging := folder / f"{_PREFIX}{name}").remove)
            yield staging


def _write_and_verify(file: Location, content: Iterable[bytes]) -> None:
    checksum = 0

    def summed(part: bytes) -> bytes:
        nonlocal checksum
        checksum = zlib.crc32(part, checksum)
        return part

    file.write_stream(map(summed, content))
    if functools.reduce(lambda so_far, block: zlib.crc32(block, so_far), file.blocks(), 0) != checksum:
        raise UserError(f"{file.name} reads back changed, so nothing was exported. Check the disk.")


def _warn_of_differences(model: StoredModel, target: Target, dtype: str) -> None:
    around, checkpoint = model.surroundings(), (model.base or model).checkpoint
    if (around and around.config) or (checkpoint and began_with_towers(checkpoint.metadata)):
        log.warning("The file holds the text model alone, so it takes no images or sound.")
    if target.has_ollamas_prompt:
        log.warning(
            f"Ollama ignores the chat template of a {target.name} model, and writes the published one's prompt."
        )
    if length := model.architecture.rope.long_from:
        log.warning(
            f"llama.cpp chooses LongRoPE's factors by its context size, not by a text's length. Start it with -c "
            f"{length} for texts up to that length, as the Modelfile does, and with more only for longer ones."
        )
    if not dtype.startswith("q"):
        warn_of_rounding(model, jnp.dtype(dtype))
