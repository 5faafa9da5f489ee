"""Writing a stored model as one file for llama.cpp, with a Modelfile for Ollama, on the host alone."""

import contextlib
import functools
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from collators.chat.template import ChatTemplate
from collators.sources.base import BadRow, blamed
from models.gguf.families import Keys, Target, target_of
from models.gguf.settings import model_settings
from models.gguf.tensors import Tensor, list_tensors
from models.gguf.vocabulary import adds_bos, tokenizer_keys, without_thinking
from models.gguf.writer import QUANTISED, TYPES, file_content
from trainers.storage.export.model_files import MODEL_FILE
from trainers.storage.export.model_folder import open_tokenizer
from trainers.storage.export.modelfile import first_command, is_quotable, modelfile, sample_chat
from trainers.storage.export.rounding import choose_dtype
from trainers.storage.export.staging import PARTIAL, refuse_checkpoint
from trainers.storage.export.surroundings import began_with_towers
from trainers.storage.export.tokenizer_files import generation_settings
from trainers.storage.guard import Input, begins_with, claim, resolved
from trainers.storage.input_places import inputs_of_model
from trainers.storage.location import Location, disk_errors, locate
from trainers.storage.scratch import Scratch
from trainers.storage.stored_model import StoredModel


def export_gguf(
    model: StoredModel, file: str | Path | Location, dtype: Any = None, overwrite: bool = False, for_ollama: bool = True
) -> list[str]:
    """Gives the names of the Modelfile and the file. Their folder changes only once both are complete and verified."""
    model.require_language_model("be written as GGUF")
    file, shape = locate(file), model.architecture
    folder, companion = folder_of(file), _modelfile_name(file)
    claim_gguf(file, list(inputs_of_model(model)), overwrite)
    target = target_of(shape)
    settings, dtype = model_settings(shape, target), dtype and _type_name(dtype)
    model.warn_of_unread_files()
    vocabulary, commands = _text_parts(model, target, file.name, for_ollama and not target.has_ollamas_prompt)
    if dtype not in QUANTISED:
        dtype = _type_name(choose_dtype(model, dtype)[0])
    tensors = [_constant(*each) for each in settings.tensors.items()] + list_tensors(shape, target, model.weights())
    names = [companion, file.name] if commands else [file.name]
    with _staging(folder, file.name) as staging:
        _write_and_verify(staging / file.name, file_content(target.name, settings.keys | vocabulary, tensors, dtype))
        (staging / companion).write(commands.encode())
        (folder / companion).remove()  # an earlier one would give this file another model's template
        for name in names:
            (staging / name).move_to(folder / name)
    beside = f" {companion} beside it is for Ollama." * bool(commands)
    log.info(f"Exported {model.label} to {file} in {dtype}, and verified it.{beside}")
    _say_how_to_serve(model, target)
    return names


def folder_of(file: Location) -> Location:
    folder = file.url.rpartition("/")[0]
    if folder.endswith(":/") or (file.path.is_dir() if file.path else file.children()):
        raise UserError(f"{file} is a folder. Give --gguf the name of a file, such as {file / 'model.gguf'}.")
    return locate(folder or "/")


def claim_gguf(file: Location, inputs: Sequence[Input], overwrite: bool) -> None:
    """With `overwrite` it replaces a GGUF file, and a Modelfile that an export wrote for that."""
    if not is_quotable(file.name):
        raise UserError(f"A Modelfile cannot name {file.name!r}. Choose a name without quotes and control characters.")
    if MODEL_FILE.fullmatch(file.name):
        raise UserError(f"--gguf would write over or hide a model's {file.name}. Give a name that ends in .gguf.")
    refuse_checkpoint(folder := folder_of(file), "--gguf")
    starts = {file.name: b"GGUF", _modelfile_name(file): re.escape(first_command(file.name).encode())}
    for name, start in starts.items():
        claim(folder / name, "--gguf", inputs, begins_with(start))
    if not overwrite and (taken := sorted(starts.keys() & resolved(folder).children())):
        raise UserError(f"{folder / taken[-1]} exists. Choose another name, or pass --overwrite to replace it.")


def _modelfile_name(file: Location) -> str:
    return f"{file.name.removesuffix('.gguf')}.Modelfile"


def _type_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError):  # NumPy does not know the quantised types
        dtype = jnp.dtype(dtype).name
    if dtype not in TYPES:
        raise UserError(f"A GGUF file cannot be written in {dtype}. Choose one of {', '.join(TYPES)}.")
    return dtype


def _text_parts(model: StoredModel, target: Target, name: str, for_ollama: bool) -> tuple[Keys, str]:
    """The tokenizer's keys, and the Modelfile if there is to be one."""
    tokenizer, template, chat, opening = open_tokenizer(model), None, None, ""
    if tokenizer.chat_template:
        template = ChatTemplate(tokenizer, model.template_date, model.label)
        with blamed("a plain chat"):
            chat = sample_chat(template)
        with contextlib.suppress(BadRow):  # the template has no such switch
            if sample_chat(template, enable_thinking=True) != chat:
                opening = without_thinking(is_false=sample_chat(template, enable_thinking=False) == chat)
    end_of_turn = template.end_of_turn if template else None
    generation = generation_settings([*model.settings_folders(), model.tokenizer_folder()], tokenizer, end_of_turn)
    stops = sorted(generation.get("eos_token_id", []), key=lambda n: tokenizer.convert_ids_to_tokens(n) != end_of_turn)
    keys = tokenizer_keys(tokenizer, model.label, target, model.architecture.vocab_size, stops, chat, opening)
    if not for_ollama:
        return keys, ""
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
            yield locate(stack.enter_context(Scratch(folder.path, PARTIAL)).path)
        else:
            stack.callback((staging := folder / f"{PARTIAL}{name}").remove)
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


def _say_how_to_serve(model: StoredModel, target: Target) -> None:
    around, checkpoint = model.surroundings(), (model.base or model).checkpoint
    if (around and around.config) or (checkpoint and began_with_towers(checkpoint.metadata)):
        log.warning("A GGUF file holds the text model alone. For images, give llama.cpp the original's --mmproj file.")
    if target.has_ollamas_prompt:
        log.info(f"There is no Modelfile, since Ollama ignores the chat template of a {target.name} model.")
    if length := model.architecture.rope.long_from:
        log.info(
            f"The file is for texts of up to {length:,} tokens. For longer ones, start llama.cpp with --override-kv "
            f"{target.name}.context_length=int:{model.architecture.max_position_embeddings}."
        )
