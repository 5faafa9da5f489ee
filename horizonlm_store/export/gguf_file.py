"""The export to one GGUF file for llama.cpp, with a Modelfile for Ollama. `models/gguf` has the format itself."""

import contextlib
import dataclasses
import functools
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location, disk_errors, locate
from collators.chat.template import ChatTemplate
from collators.sources.base import BadRow, errors_at
from horizonlm_store.export.chat_layout import probe_chat
from horizonlm_store.export.go_template import is_quotable
from horizonlm_store.export.model_folder import open_tokenizer
from horizonlm_store.export.modelfile import from_line, modelfile
from horizonlm_store.export.rounding import choose_dtype
from horizonlm_store.guard import Input, begins_with, claim, real_location
from horizonlm_store.lineage import began_with_towers, has_towers, inputs_of_model
from horizonlm_store.model_files import MODEL_FILE, STAGING_PREFIX, generation_settings, refuse_checkpoint
from horizonlm_store.scratch import Scratch
from horizonlm_store.stored_model import StoredModel
from models.gguf.families import Keys, Target, check_for_ollama, model_settings, target_of
from models.gguf.tensors import Tensor, list_tensors
from models.gguf.vocabulary import adds_bos, thinking_off_prefix, tokenizer_keys
from models.gguf.writer import QUANTISED, TYPES, file_content


def export_gguf(
    model: StoredModel,
    file: str | Path | Location,
    dtype: Any = None,
    overwrite: bool = False,
    for_ollama: bool = True,
    round_yarn: bool = False,
    text_only: bool = False,
) -> list[str]:
    """Write a GGUF file and its Modelfile, and return their names. Both appear only once complete and verified."""
    model.require_language_model("be written as GGUF")
    file, architecture = locate(file), model.architecture
    if round_yarn:
        architecture = dataclasses.replace(architecture, rope=architecture.rope.model_copy(update={"truncate": True}))
    folder, modelfile_name = folder_of(file), _modelfile_name(file)
    claim_gguf(file, list(inputs_of_model(model)), overwrite)
    target = target_of(architecture)
    settings, dtype = model_settings(architecture, target), dtype and _type_name(dtype)
    if for_ollama:
        check_for_ollama(architecture.rope, target)
    is_of_a_text_run = model.checkpoint and not model.tower()
    if has_towers(model) and not (text_only or is_of_a_text_run):
        raise UserError(
            f"{model.label} has a vision tower, and a GGUF file would lose it. Export it with --out, from which "
            "llama.cpp's convert_hf_to_gguf.py --mmproj writes the tower, or pass --text-only for the text model alone."
        )
    model.warn_of_unread_files()
    vocabulary, modelfile_text = _tokenizer_and_modelfile(model, target, file.name, for_ollama)
    if dtype not in QUANTISED:
        dtype = _type_name(choose_dtype(model, dtype)[0])
    tensors = [_constant(*each) for each in settings.tensors.items()]
    tensors += list_tensors(architecture, target, model.weights())
    names = [modelfile_name, file.name] if modelfile_text else [file.name]
    with _staging(folder, file.name) as staging:
        content = file_content(target.name, settings.keys | vocabulary, tensors, dtype)
        _write_and_verify(staging / file.name, content, sum(4 * math.prod(each.shape) for each in tensors))
        (staging / modelfile_name).write(modelfile_text.encode())
        (folder / modelfile_name).remove()  # An older Modelfile would pair this file with another template.
        for name in names:
            (staging / name).move_to(folder / name)
    beside = f" {modelfile_name} beside it is for Ollama." * bool(modelfile_text)
    log.info(f"Exported {model.label} to {file} in {dtype}, and verified it.{beside}")
    _log_serving_advice(model, target)
    return names


def folder_of(file: Location) -> Location:
    folder = file.url.rpartition("/")[0]
    if folder.endswith(":/") or (file.path.is_dir() if file.path else file.children()):
        raise UserError(f"{file} is a folder. Give --gguf the name of a file, such as {file / 'model.gguf'}.")
    return locate(folder or "/")


def claim_gguf(file: Location, inputs: Sequence[Input], overwrite: bool) -> None:
    """Raise unless both names are free or, with `overwrite`, hold a GGUF file and an exported Modelfile for it."""
    if not is_quotable(file.name):
        raise UserError(f"A Modelfile cannot name {file.name!r}. Choose a name without quotes and control characters.")
    if MODEL_FILE.fullmatch(file.name):
        raise UserError(f"--gguf would write over or hide a model's {file.name}. Give a name that ends in .gguf.")
    refuse_checkpoint(folder := folder_of(file), "--gguf")
    starts = {file.name: b"GGUF", _modelfile_name(file): re.escape(from_line(file.name).encode())}
    for name, start in starts.items():
        claim(folder / name, "--gguf", inputs, begins_with(start))
    if not overwrite and (taken := sorted(starts.keys() & real_location(folder).children())):
        raise UserError(f"{folder / taken[-1]} exists. Choose another name, or pass --overwrite to replace it.")


def _modelfile_name(file: Location) -> str:
    return f"{file.name.removesuffix('.gguf')}.Modelfile"


def _type_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError):  # NumPy does not know the quantised types.
        dtype = jnp.dtype(dtype).name
    if dtype not in TYPES:
        raise UserError(f"A GGUF file cannot be written in {dtype}. Choose one of {', '.join(TYPES)}.")
    return dtype


def _tokenizer_and_modelfile(model: StoredModel, target: Target, name: str, for_ollama: bool) -> tuple[Keys, str]:
    """Return the tokenizer's GGUF keys, and the text of the Modelfile, which is empty if none is to be written."""
    tokenizer, template, chat, prefix = open_tokenizer(model), None, None, ""
    if tokenizer.chat_template:
        template = ChatTemplate(tokenizer, model.template_date, model.label)
        with errors_at("a plain chat"):
            chat = probe_chat(template)
        with contextlib.suppress(BadRow):  # The template has no switch for thinking.
            if probe_chat(template, enable_thinking=True) != chat:
                prefix = thinking_off_prefix(is_false=probe_chat(template, enable_thinking=False) == chat)
    end_of_turn = template.end_of_turn if template else None
    generation = generation_settings([*model.settings_folders(), model.tokenizer_folder()], tokenizer, end_of_turn)
    stops = sorted(generation.get("eos_token_id", []), key=lambda n: tokenizer.convert_ids_to_tokens(n) != end_of_turn)
    keys = tokenizer_keys(tokenizer, model.label, target, model.architecture.vocab_size, stops, chat, prefix)
    if not for_ollama or target.has_ollamas_prompt:
        return keys, ""
    bos = tokenizer.bos_token if adds_bos(tokenizer, chat) else ""
    texts = list(filter(None, tokenizer.convert_ids_to_tokens(stops)))
    return keys, modelfile(name, template, bos, texts, generation, model.architecture.rope.long_from)


def _constant(name: str, array: np.ndarray) -> Tensor:
    return Tensor(name, array.shape, "constant", lambda: [array.astype(np.float32)])


@contextlib.contextmanager
def _staging(folder: Location, name: str) -> Iterator[Location]:
    """Provide a temporary folder on the destination's disk or bucket. The next export removes a killed one's."""
    with disk_errors(folder), contextlib.ExitStack() as stack:
        if folder.path:
            folder.path.mkdir(parents=True, exist_ok=True)
            yield locate(stack.enter_context(Scratch(folder.path, STAGING_PREFIX)).path)
        else:
            stack.callback((staging := folder / f"{STAGING_PREFIX}{name}").remove)
            yield staging


def _write_and_verify(file: Location, content: Iterable[bytes], size_in_float32: int) -> None:
    checksum = 0

    def add_to_checksum(part: bytes) -> bytes:
        nonlocal checksum
        checksum = zlib.crc32(part, checksum)
        return part

    file.write_stream(map(add_to_checksum, content), size_in_float32)
    if functools.reduce(lambda so_far, block: zlib.crc32(block, so_far), file.blocks(), 0) != checksum:
        raise UserError(f"{file.name} reads back changed, so nothing was exported. Check the disk.")


def _log_serving_advice(model: StoredModel, target: Target) -> None:
    extras, checkpoint = model.extras(), (model.base or model).checkpoint
    if (extras and extras.config) or (checkpoint and began_with_towers(checkpoint.metadata)):
        log.warning("A GGUF file holds the text model alone. For images, give llama.cpp the original's --mmproj file.")
    if target.has_ollamas_prompt:
        log.info(f"There is no Modelfile, since Ollama ignores the chat template of a {target.name} model.")
    if length := model.architecture.rope.long_from:
        log.info(
            f"The file is for texts of up to {length:,} tokens. For longer ones, start llama.cpp with --override-kv "
            f"{target.name}.context_length=int:{model.architecture.max_position_embeddings}."
        )
