"""Printing a pipeline's examples and their statistics, as coloured text or as JSON, in the order of training."""

import itertools
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from collators.examples import Example
from collators.images.showing import describe_picture, image_spans
from collators.packing import assign_rows
from collators.pipeline import Pipeline
from collators.reward import NO_TOKEN
from collators.splits import describe_sources
from collators.unused import UnusedInputs
from configs.schema import RunConfig

_EXAMPLES_MEASURED = 2000
_CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class _Statistics:
    def __init__(self) -> None:
        self.notices: Counter[str] = Counter()
        self.updates: dict[int, list[int]] = {}
        """The lengths of each update's examples."""
        self.rows = self.examples = self.targets = self.images = self.image_tokens = 0

    def add(self, update: int, examples: list[Example]) -> None:
        self.updates.setdefault(update, []).extend(len(example.tokens) for example in examples)
        self.rows, self.examples = self.rows + 1, self.examples + len(examples)
        self.targets += sum(len(example.targets.ids) for example in examples)
        for picture in (picture for example in examples for picture in example.pictures):
            self.images, self.image_tokens = self.images + 1, self.image_tokens + picture.token_count

    def describe(self, config: RunConfig, unused_inputs: UnusedInputs) -> str:
        unused_inputs.collect(self.notices, "the data")
        lengths = np.array(list(itertools.chain(*self.updates.values())), int)
        lines = {"Measured": f"{self.rows:,} rows, which give {self.examples:,} examples"}
        if self.examples:
            setting, total = config.trainer.micro_batch_tokens, lengths.sum()
            keys = config.data.collator
            row_tokens = max(lengths.max(), 0 if keys.is_length_open else keys.longest_example)
            row_tokens = row_tokens if setting == "auto" else max(lengths.max(), setting)
            slots = row_tokens * sum(len(assign_rows(update, row_tokens)) for update in self.updates.values())
            low, median, high = np.percentile(lengths, [10, 50, 90], method="nearest")
            lines |= {
                "Tokens": f"{total:,}, of which {self.targets:,} ({self.targets / total:.1%}) carry loss",
                "Length": f"mean {lengths.mean():,.0f}; shortest {lengths.min():,}; 10th, 50th, 90th percentile "
                f"{low:,}, {median:,}, {high:,}; longest {lengths.max():,}",
                "Packing": f"{total / slots:.1%} fill of micro-batches of {row_tokens:,} tokens on one device",
            }
        lines |= {"Images": f"{self.images:,}, which take {self.image_tokens:,} tokens"} if self.images else {}
        lines |= {"Not read": unused} if (unused := unused_inputs.report()) else {}
        notes = [("Note", f"{count:,} {notice}") for notice, count in self.notices.items()]
        return "\n".join(f"{name:<10}{text}" for name, text in [*lines.items(), *notes])


def print_json(pipeline: Pipeline, config: RunConfig, unused_inputs: UnusedInputs, rows: int | None) -> None:
    """Print a line of JSON for each example. The statistics go to standard error."""
    statistics = _Statistics()
    for update, origin, examples in itertools.islice(_rows(pipeline, config, statistics.notices), rows):
        statistics.add(update, examples)
        for example in examples:
            line = {"input_ids": example.tokens.tolist(), "weights": _weights(example), "origin": origin}
            if example.branches.any():
                line |= {"branches": example.branches.tolist(), "positions": example.positions.tolist()}
            if example.pictures:
                spans = zip(example.pictures, image_spans(example.tokens, example.pictures), strict=True)
                line["images"] = [
                    {"name": each.name, "size": each.size, "start": span.start, "end": span.stop}
                    for each, span in spans
                ]
            print(json.dumps(line))
    print(statistics.describe(config, unused_inputs), file=sys.stderr)


def print_preview(
    pipeline: Pipeline, config: RunConfig, unused_inputs: UnusedInputs, rows: int, tokenizer: Any
) -> None:
    """Print the examples of the first `rows` rows, coloured by loss weight, and statistics of a larger sample."""
    console, statistics = Console(highlight=False, markup=False, emoji=False, soft_wrap=True), _Statistics()
    has_colour = console.color_system is not None and not console.no_color
    legend = "Weight 1 is green, 0 is dim, others yellow." if has_colour else "⟦w|text⟧ has the weight w; the rest, 0."
    console.print(legend)
    batch_rows = config.trainer.global_batch_size
    for update, origin, examples in _rows(pipeline, config, statistics.notices):
        statistics.add(update, examples)
        if statistics.rows <= rows:
            for example in examples:
                console.print(f"\n── {origin}: {len(example.tokens):,} tokens", style="bold")
                console.print(_coloured(example, tokenizer, getattr(pipeline.collate, "branch_names", ()), has_colour))
            if not examples:
                console.print(f"\n── {origin}: no example", style="bold")
        is_enough = statistics.rows >= rows and max(statistics.examples, statistics.rows) >= _EXAMPLES_MEASURED
        if is_enough and statistics.rows % batch_rows == 0:
            break
    console.print(f"\n{'Data':<10}{describe_sources(config.data, pipeline.order.source)}")
    console.print(statistics.describe(config, unused_inputs))


def _rows(pipeline: Pipeline, config: RunConfig, notices: Counter[str]) -> Iterator[tuple[int, str, list[Example]]]:
    """Yield the update number, origin and examples of each row of the first epoch."""
    for update, records, examples in pipeline.rows(notices):
        if update < config.data.skip_batches:
            notices.clear()
            continue
        yield update, records[0].origin + (f" and {len(records) - 1} more" if len(records) > 1 else ""), examples


def _weights(example: Example) -> list[float]:
    """Return each token's weight: on predicting it, or on the reward that is read at it."""
    weights = np.zeros(len(example.tokens))
    predicted = example.targets.sources + 1
    if example.branches.any():  # the prompt's last token also predicts the start of the later answers
        predicted = np.maximum(predicted, np.searchsorted(example.branches, example.targets.groups + 1))
    weights[np.where(example.targets.ids == NO_TOKEN, example.targets.sources, predicted)] = example.targets.weights
    return weights.tolist()


def _coloured(example: Example, tokenizer: Any, branch_names: Sequence[str], has_colour: bool) -> Text:
    text = Text()
    images = np.zeros(len(example.tokens), int)
    for number, span in enumerate(image_spans(example.tokens, example.pictures), 1):
        images[span] = number
    weights = np.where(images, 0, _weights(example)).tolist()
    tokens, shown = zip(example.branches.tolist(), weights, images, example.tokens.tolist(), strict=True), 0
    for (branch, weight, image), run in itertools.groupby(tokens, lambda each: each[:3]):
        if image:
            text.append(f"⟦{describe_picture(example.pictures[image - 1]).translate(_CONTROL_CHARACTERS)}⟧", "cyan")
            continue
        if branch != shown:
            name = branch_names[branch - 1] if branch_names else f"answer {branch}"
            text.append(f"\n┄ {name}\n", "bold")
            shown = branch
        words = tokenizer.decode([token for *_, token in run]).translate(_CONTROL_CHARACTERS)
        if has_colour:
            text.append(words, {0.0: "dim", 1.0: "green"}.get(weight, "yellow"))
        else:
            text.append(f"⟦{weight:g}|{words}⟧" if weight else words)
    return text
