"""Suite `images`: fine-tuning a real vision-language model's decoder on this CPU, compared with TRL."""

import argparse
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any

from horizonlm_base.errors import UserError
from collators.chat.tokenizer import load_tokenizer
from collators.images.rows import ImageRows
from collators.sft import SFTCollator, SFTKeys
from collators.sources.opening import open_source
from collators.sources.shapes import draw_shapes
from configs.schema import DatasetConfig
from tools.benchmarks.cpu import PRECISIONS, open_for_peers
from tools.benchmarks.harness import ALLOCATORS, OURS, Comparison, System
from tools.benchmarks.systems.job import IMAGE_ROWS, IMAGE_SETTINGS, Episode

_PHOTO, _MOST_SENTENCES = (640, 480), 40


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    model = open_for_peers(options.model)
    if (tower := model.tower()) is None:
        raise UserError(f"{options.model} has no vision tower. Give a vision-language model.")
    tokenizer = load_tokenizer(folder := model.tokenizer_folder(), options.model)
    collator = SFTCollator(SFTKeys(max_length=model.architecture.context_length), tokenizer)
    collator.images = tower.processor(tokenizer, IMAGE_SETTINGS)
    path = _write_rows(scratch, 1 + options.updates, options.episodes)
    examples = collator(list(ImageRows().wrap(open_source(DatasetConfig(path=path)), path)), Counter())
    # The systems read the rows themselves. These only count their tokens.
    episodes = [Episode(each.tokens.tolist(), []) for each in examples]
    updates = [episodes[first : first + options.episodes] for first in range(0, len(episodes), options.episodes)]
    batching = [(size, False) for size in (1, 2, 4, 8) if options.episodes % size == 0]
    theirs: dict[str, list] = {"allocator": list(ALLOCATORS), "batching": batching, "precision": PRECISIONS}
    systems = {OURS: System("our_images", {"allocator": ["huge pages"]}), "trl": System("trl_images", theirs)}
    return Comparison(folder, updates, options, scratch, "sft").run(systems)


def _write_rows(folder: Path, updates: int, size: int) -> str:
    """Every row has its own JPEG, so nothing is remembered. An update's answers come in order of their length."""
    chance, rows = random.Random(0), []
    for number in range(updates * size):
        image, caption = draw_shapes(chance)
        image.resize(_PHOTO).save(file := folder / f"{number}.jpg")
        answer = " ".join([f"There are {caption}"] * (1 + _MOST_SENTENCES * (number % size) // size))
        prompt, completion = [{"role": "user", "content": "What is here?"}], [{"role": "assistant", "content": answer}]
        rows.append({"prompt": prompt, "completion": completion, "images": [str(file)]})
    (folder / IMAGE_ROWS).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / IMAGE_ROWS)
