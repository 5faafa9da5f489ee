"""Opening a run's data pipelines, and measuring them: how long their examples are, and how many workers they need."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from horizonlm_base.activity import doing
from horizonlm_base.errors import UserError
from collators.examples import Example
from collators.held_out import DataRecord
from collators.images.rows import ImageRows
from collators.lengths import largest, measure
from collators.order import DataOrder
from collators.packing import Demand
from collators.pipeline import Pipeline
from collators.splits import Split, open_splits
from collators.unused import MODEL_FILE, UnusedInputs
from configs.schema import CollatorConfig, RunConfig
from configs.schema.data import Sizes
from horizonlm_store.stored_model import StoredModel
from sharding.memory import is_our_command
from trainers.objective import Objective, RowCollator
from trainers.step.layout import ModelLayout
from trainers.step.utilization import Work, necessary_flops, peak_flops

_LEAST_ROWS_SAMPLED, _MOST_ROWS_SAMPLED, _EXAMPLES_SAMPLED = 4, 64, 64
_TOKENS_A_SECOND = 150_000  # One process tokenizes conversations at this rate, in the benchmark suite `scaling`.
_COST_OF_IMAGE_TOKENS = 40  # Preparing a JPEG for SmolVLM takes so many times as long as tokenizing a text as long.
_CORES_KEPT = 2  # They are for the training loop and the saves.


def open_pipelines(
    config: RunConfig,
    collator: RowCollator,
    models: list[StoredModel | None],
    record: DataRecord | None = None,
    in_memory: Mapping[str, Any] | None = None,
    images: ImageRows | None = None,
) -> tuple[Pipeline, Pipeline | None, UnusedInputs]:
    """Return the training and held-out pipelines, and an account of the fields and model files that go unread."""
    data, unused_inputs = (
        config.data,
        getattr(collator, "unused_inputs", None) or UnusedInputs(),
    )  # A user's collator may have none.
    for model in filter(None, models):
        unused_inputs.add(model.label, MODEL_FILE, model.unread_files)
    training, held_out = open_splits(data, collator.inspect, unused_inputs, record, in_memory, images)

    def pipeline(split: Split, **options: Any) -> Pipeline:
        order = DataOrder(split.source, config.trainer.global_batch_size * split.records_per_row, **options)
        return Pipeline(order, collator, split.records_per_row, excluded_keys=split.excluded_keys, keys=data.collator)

    seed, epochs, cap = config.seed if data.shuffle else None, config.trainer.epoch_limit, data.max_eval_rows
    return (
        pipeline(training, seed=seed, window=data.shuffle_window, epochs=epochs, last_batch=data.last_batch),
        pipeline(held_out, max_records=cap and cap * held_out.records_per_row) if held_out else None,
        unused_inputs,
    )


def sample_demand(pipeline: Pipeline, rows_an_update: int) -> Demand:
    """Estimate the lengths and the number of an update's examples from the first rows."""
    examples: list[Example] = []
    order = DataOrder(pipeline.order.source, pipeline.records_per_row, window=_MOST_ROWS_SAMPLED)
    for rows, batch in enumerate(order.batches(), 1):
        examples += pipeline.collate(batch.records, Counter())
        if rows == _MOST_ROWS_SAMPLED or (rows >= _LEAST_ROWS_SAMPLED and len(examples) >= _EXAMPLES_SAMPLED):
            break
    return Demand.of(examples, rows_an_update * len(examples) / rows)


def fit_lengths_to_data(
    objective: Objective,
    training: Pipeline,
    held_out: Pipeline | None,
    known: Sizes,
    larger: Sizes,
) -> CollatorConfig:
    """Return the collator's config, with the lengths that the user left unset fitted to the data.

    `known` are the sizes saved by a run that resumes, and `larger` those of a row that did not fit them.
    """
    keys, most = objective.config.data.collator, objective.config.trainer.micro_batch_tokens

    def rows(pipeline: Pipeline) -> Iterator[list[Example]]:
        for *_, examples in pipeline.rows(Counter()):
            measuring.done += 1
            if examples:
                yield examples

    with doing("measuring the examples", "rows") as measuring:
        measured, is_whole = (known, True) if known else measure(keys, rows(training))
        if not measured:
            raise UserError(
                "No training row is left that gives an example. See `horizonlm preview`, or lower data.held_out."
            )
        # All held-out rows are measured, so that no evaluation is broken off by a long one.
        evaluated = measure(keys, rows(held_out), is_limited=False)[0] if held_out else ()
    exact = largest([measured, evaluated, larger])
    roomy = largest([exact, keys.with_margin(larger), () if is_whole else keys.with_margin(measured)])
    answering = objective.answering()
    answer_tokens = answering.sampling.max_tokens + answering.prompt_growth if answering else 0
    for sizes in (roomy, exact):
        if (sized := keys.sized(sizes, answer_tokens)) and (most == "auto" or sized.longest_example <= most):
            return sized
    raise UserError(
        f"The data has an example of {sized.longest_example:,} tokens, and trainer.micro_batch_tokens is {most:,}. An "
        "example is never spread over two micro-batches, so raise that, or set it to auto."
    )


def choose_workers(layout: ModelLayout) -> int:
    """Resolve `data.workers=auto`. A user's script gets no workers, since each would import that script again."""
    devices = layout.mesh.local_devices
    if devices[0].platform == "cpu" or not is_our_command():
        return 0
    rate = peak_flops(devices, layout.compute_dtype) / necessary_flops(Work(1, 1, 0, 1), layout)
    rate *= _COST_OF_IMAGE_TOKENS if layout.architecture.tower else 1
    return workers_for(rate, len(os.sched_getaffinity(0)))


def workers_for(tokens_a_second: float, cores: int) -> int:
    """`tokens_a_second` is the devices' peak rate. They reach about half of it, which leaves a margin."""
    needed = min(math.ceil(tokens_a_second / _TOKENS_A_SECOND), cores - _CORES_KEPT)
    return needed if needed > 1 else 0  # The prefetching thread does the work of one.
