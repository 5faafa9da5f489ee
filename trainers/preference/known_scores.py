"""Precomputed log-probabilities of the reference.

A cache's folder is named by the reference's weights, architecture and compute type, and an entry by the pair's own
tokens. So another row, template or length limit cannot find a score that is not its own.
"""

import dataclasses
import hashlib
import io
import secrets
import zipfile
from collections.abc import Callable, Iterator

import numpy as np

from collators.examples import MicroBatch
from collators.order import DataOrder
from configs.errors import UserError, log
from models.llama import Params
from models.weights import load_arrays
from sharding import hosts
from trainers.preference.reference import original_weights
from trainers.running.feed import feed
from trainers.startup.inputs import Inputs
from trainers.step.programs import Programs
from trainers.storage.location import Location, locate

_PAIRS_A_FILE = 10_000
_Scores = dict[str, list[float]]


class KnownScores:
    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._scores: _Scores = {}
        self._unsaved: _Scores = {}
        for name in folder.children():
            if name.endswith(".npz"):
                self._read(folder / name)

    def __call__(self, batch: MicroBatch) -> np.ndarray:
        """`MicroBatch.reference`"""
        if not self.has_all(batch):
            raise UserError("A pair was not there when the reference scored the data. Run the same command again.")
        scores = np.zeros(batch.tokens.shape, np.float32)
        for key, place in _pairs(batch):
            scores[place] = self._scores[key]
        return scores

    def has_all(self, batch: MicroBatch) -> bool:
        return all(key in self._scores for key, _ in _pairs(batch))

    def add(self, scores: _Scores) -> int:
        new = {key: pair for key, pair in scores.items() if key not in self._scores}
        self._scores |= new
        self._unsaved |= new
        if len(self._unsaved) >= _PAIRS_A_FILE:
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


def precompute_scores(inputs: Inputs, programs: Programs, on_progress: Callable[[], None]) -> KnownScores | None:
    """Before the training state is loaded, so that the reference has the devices to itself."""
    layout, trainer, model = programs.layout, inputs.config.trainer, inputs.other_reference or inputs.origin
    if not (layout.reference and layout.reference.is_precomputed and model):
        return None
    identity = repr((inputs.reference_fingerprint, layout.reference.architecture, layout.compute_dtype.name))
    root = locate(trainer.ref_cache_dir) if trainer.ref_cache_dir else locate(trainer.run_dir) / "reference_scores"
    known, computed = KnownScores(root / hashlib.sha256(identity.encode()).hexdigest()[:32]), 0
    params: Params = {}
    log.info("Scoring the pairs with the reference.")
    for batch in _all_micro_batches(inputs, programs):
        if not all(hosts.exchange("known scores", known.has_all(batch))):
            params = params or load_arrays(original_weights(layout, model), layout.reference_params)
            shards = programs.score(params, programs.place(batch)).addressable_shards
            by_row = {shard.index[0].start or 0: np.asarray(shard.data) for shard in shards}
            own = np.concatenate([by_row[row] for row in sorted(by_row)])
            for scores in hosts.exchange("new scores", {key: own[place].tolist() for key, place in _pairs(batch)}):
                computed += known.add(scores)
        try:
            on_progress()
        except UserError:  # the run is stopping
            known.save()
            raise
    known.save()
    log.info(f"The reference scored {computed:,} new pairs. All scores are in {root}.")
    return known


def _all_micro_batches(inputs: Inputs, programs: Programs) -> Iterator[MicroBatch]:
    order = inputs.training.order
    in_order = dataclasses.replace(
        inputs.training, order=DataOrder(order.source, inputs.config.trainer.global_batch_size)
    )
    for pipeline in filter(None, (in_order, inputs.held_out)):
        with feed(pipeline, programs) as updates:
            for batch, _ in updates:
                yield from batch.micro_batches


def _pairs(batch: MicroBatch) -> Iterator[tuple[str, tuple[int, slice]]]:
    """Each pair's key, and the place of its two scores."""
    for row, segments in enumerate(batch.segments):
        sources = batch.targets.sources[row][batch.targets.weights[row] != 0]
        for segment in range(1, segments.max() + 1):
            own = np.flatnonzero(segments == segment)
            fields = batch.tokens[row, own], batch.branches[row, own], sources[segments[sources] == segment] - own[0]
            key = hashlib.blake2b(b"|".join(np.int32(field).tobytes() for field in fields), digest_size=16).hexdigest()
            yield key, (row, slice(2 * segment - 2, 2 * segment))
