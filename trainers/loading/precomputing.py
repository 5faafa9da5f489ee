"""Precomputing a companion's outputs for all rows before training, with a cache in files.

A cache's folder is named by the companion's weights, architecture and compute type, and an entry by the example's own
tokens and images. So another row, template or length limit cannot find values that are not its own.
"""

import dataclasses
import hashlib
import io
import json
import secrets
import zipfile
from collections.abc import Callable, Iterator

import numpy as np

from horizonlm_base.activity import doing
from horizonlm_base.errors import UserError, log
from horizonlm_base.location import Location, locate
from collators.examples import MicroBatch
from collators.order import DataOrder
from configs.migrations import earlier_scores_folder
from models.decoder import Params
from models.weights import load_arrays
from sharding import hosts
from trainers.loading.inputs import Inputs
from trainers.step.image_encoder import ImageEncoder
from trainers.step.layout import ModelLayout
from trainers.step.programs import ForwardPrograms
from trainers.updates import read_updates

_EXAMPLES_A_FILE = 10_000
_Scores = dict[str, list[float]]


class ScoreCache:
    """One companion's cached outputs: `values` numbers for each example, under a hash of the example."""

    def __init__(self, folder: Location, values: int, row_size: int) -> None:
        self._folder, self._values, self._row_size = folder, values, row_size
        self._scores: _Scores = {}
        self._unsaved: _Scores = {}
        for name in folder.children():
            if name.endswith(".npz"):
                self._read(folder / name)

    def __call__(self, batch: MicroBatch) -> np.ndarray:
        """Return the companion's entry in `MicroBatch.companions`, as if it had just run on the batch."""
        if not self.has_all(batch):
            raise UserError("An example was not there when the data was scored. Run the same command again.")
        scores = np.zeros((len(batch.tokens), self._row_size), np.float32)
        for key, place in _examples(batch, self._values):
            scores[place] = self._scores[key]
        return scores

    def has_all(self, batch: MicroBatch) -> bool:
        return all(key in self._scores for key, _ in _examples(batch, self._values))

    def add(self, scores: _Scores) -> int:
        new = {key: own for key, own in scores.items() if key not in self._scores}
        self._scores |= new
        self._unsaved |= new
        if len(self._unsaved) >= _EXAMPLES_A_FILE:
            self.save()
        return len(new)

    def save(self) -> None:
        if self._unsaved and hosts.is_leader():
            file = io.BytesIO()
            np.savez(file, keys=np.array(list(self._unsaved), "S"), scores=np.array(list(self._unsaved.values()), "f"))
            (self._folder / f"{secrets.token_hex(8)}.npz").write(file.getvalue())
        self._unsaved = {}

    def _read(self, file: Location) -> None:
        try:
            stored = np.load(io.BytesIO(file.read() or b""))
            self._scores |= zip(map(bytes.decode, stored["keys"]), stored["scores"].tolist(), strict=True)
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
            log.warning(f"{file} is damaged, so its scores are computed again.")


def precompute(name: str, inputs: Inputs, programs: ForwardPrograms, on_progress: Callable[[], None]) -> ScoreCache:
    """Call this before the training state is loaded, so that the companion has the devices to itself."""
    layout = programs.layout.companions[name]
    assert layout.companion.precomputing is not None
    values, folder = layout.companion.precomputing
    root = locate(folder) if folder else locate(inputs.config.trainer.run_dir) / f"{name}_scores"
    size = programs.companion_outputs[name].shape[1]
    cache, computed = (
        ScoreCache(_cache_folder(root, inputs.companion_fingerprints[name], layout.model), values, size),
        0,
    )
    params: Params = {}
    images = ImageEncoder(layout.model)
    log.info(f"Scoring the examples with the {name}.")
    for batch in _all_micro_batches(inputs, programs):
        if not all(hosts.exchange("known scores", cache.has_all(batch))):
            params = params or load_arrays(inputs.models.original_weights(name, layout), layout.own)
            placed = programs.place(batch._replace(images=images.inputs(params, batch)))
            shards = programs.companion_programs[name](params, placed).addressable_shards
            by_row = {shard.index[0].start or 0: np.asarray(shard.data) for shard in shards}
            own = np.concatenate([by_row[row] for row in sorted(by_row)])
            new = {key: own[place].tolist() for key, place in _examples(batch, values)}
            computed += sum(map(cache.add, hosts.exchange("new scores", new)))
        try:
            on_progress()
        except UserError:  # The run is stopping.
            cache.save()
            raise
    cache.save()
    log.info(f"The {name} scored {computed:,} new examples. All scores are in {root}.")
    return cache


def _cache_folder(root: Location, fingerprint: str, model: ModelLayout) -> Location:
    """Its name is a hash of every field of the architecture, so a field added later cannot be served stale scores."""
    precision = model.compute_dtype.name + " with float8" * model.is_float8
    if (earlier := earlier_scores_folder(fingerprint, model.architecture, precision)) in root.children():
        return root / earlier
    identity = [fingerprint, dataclasses.asdict(model.architecture), precision]
    text = json.dumps(identity, sort_keys=True, default=lambda section: section.model_dump(mode="json"))
    return root / hashlib.sha256(text.encode()).hexdigest()[:32]


def _all_micro_batches(inputs: Inputs, programs: ForwardPrograms) -> Iterator[MicroBatch]:
    one_pass = DataOrder(inputs.training.order.source, inputs.config.trainer.global_batch_size)
    for pipeline in filter(None, (dataclasses.replace(inputs.training, order=one_pass), inputs.held_out)):
        rows = pipeline.order.rows_an_epoch
        with doing("scoring the data", "rows", rows) as scoring, read_updates(pipeline, programs) as updates:
            for batch, *_ in updates:
                yield from batch.micro_batches
                scoring.done = batch.position.row


def _examples(batch: MicroBatch, values: int) -> Iterator[tuple[str, tuple[int, slice]]]:
    """Yield each example's cache key, and the index of its values in the companion's output."""
    images = {
        (row, span.start): [each.key.encode() for each in own] for row, span, own in batch.examples_with_pictures()
    }
    for row, segments in enumerate(batch.segments):
        sources = batch.targets.sources[row][batch.targets.weights[row] != 0]
        for segment in range(1, segments.max() + 1):
            own = np.flatnonzero(segments == segment)
            fields = batch.tokens[row, own], batch.branches[row, own], sources[segments[sources] == segment] - own[0]
            parts = [*(np.int32(field).tobytes() for field in fields), *images.get((row, own[0]), ())]
            key = hashlib.blake2b(b"|".join(parts), digest_size=16).hexdigest()
            yield key, (row, slice(values * (segment - 1), values * segment))
