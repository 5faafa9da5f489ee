"""How large a run's programs must be, where its keys leave that to the data."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator

from horizonlm_base.errors import UserError
from collators.examples import Example
from collators.pipeline import Pipeline
from collators.sizing import largest, measure
from configs.schema import CollatorConfig, RunConfig
from configs.schema.data import Sizes


def size_keys(
    config: RunConfig,
    pipelines: tuple[Pipeline, Pipeline | None],
    known: Sizes,
    larger: Sizes,
    answer_tokens: int,
    on_progress: Callable[[], None] = lambda: None,
) -> CollatorConfig:
    """`known` are the sizes of the run that goes on, and `larger` those of a row that has not fitted them."""
    keys, (training, held_out) = config.data.collator, pipelines

    def rows(pipeline: Pipeline) -> Iterator[list[Example]]:
        for *_, examples in pipeline.rows(Counter()):
            on_progress()
            if examples:
                yield examples

    measured, is_whole = (known, True) if known else measure(keys, rows(training))
    if not measured:
        raise UserError("No row that is left for training gives an example. See tools.preview, or lower data.held_out.")
    # All held-out rows, so that no evaluation is ever broken off.
    evaluated = measure(keys, rows(held_out), is_limited=False)[0] if held_out else ()
    exact = largest([measured, evaluated, larger])
    roomy = largest([exact, keys.with_margin(larger), () if is_whole else keys.with_margin(measured)])
    most = config.trainer.micro_batch_tokens
    for sizes in (roomy, exact):
        if (sized := keys.sized(sizes, answer_tokens)) and (most == "auto" or sized.longest_example <= most):
            return sized
    raise UserError(
        f"The data has an example of {sized.longest_example:,} tokens, and trainer.micro_batch_tokens is {most:,}. An "
        "example is never spread over two micro-batches, so raise that, or set it to auto."
    )


def held_to(keys: CollatorConfig, pipeline: Pipeline) -> Pipeline:
    """It raises `LargerRow` at a row that passes the sizes of `keys`."""
    return dataclasses.replace(pipeline, sized=keys) if keys.sizes else pipeline
