import json

import numpy as np
import pytest

import tools.spectrum
from horizonlm_store.spectra.analysis import fit_power_law, singular_values
from tests.support.runs import call, export, read_tensors


def test_spectra_of_weights_and_of_their_change_are_numpys(unbroken, tmp_path):
    result = json.loads(
        call(tools.spectrum.main, [unbroken.folder, "--full", "--json", "--workers", 2]).succeeded().out
    )
    export(unbroken.folder, tmp_path).succeeded()
    before, after = read_tensors(unbroken.model), read_tensors(tmp_path)
    assert {matrix["name"] for matrix in result["matrices"]} == {name for name in after if after[name].ndim == 2}
    for matrix in result["matrices"]:
        now = after[matrix["name"]].astype(float)
        for kind, array in {"weights": now, "change": now - before[matrix["name"]]}.items():
            values, found = np.linalg.svd(array, compute_uv=False), matrix[kind]
            np.testing.assert_allclose(found["singular_values"], values, atol=1e-7 * values[0])
            norms = [np.linalg.norm(array, 2), np.linalg.norm(array)]
            assert [found["spectral_norm"], found["frobenius_norm"]] == pytest.approx(norms)
            shares = values / values.sum() if array.any() else None  # the frozen embedding has not changed
            ranks = [0, 0] if shares is None else [(norms[1] / norms[0]) ** 2, np.prod(shares**-shares)]
            assert [found["stable_rank"], found["effective_rank"]] == pytest.approx(ranks)


def test_a_matrix_of_many_blocks():
    matrix = np.random.default_rng(0).normal(size=(7, 5000))
    np.testing.assert_allclose(singular_values(matrix), np.linalg.svd(matrix, compute_uv=False))


def test_the_fit_finds_the_exponent_of_a_tail():
    chance = np.random.default_rng(0)
    squares = np.concatenate([chance.uniform(0.1, 1, 1000), 1 + chance.pareto(2.0, 2000)])  # a density of x ** -3
    fit = fit_power_law(np.sort(squares**0.5)[::-1])
    assert fit["alpha"] == pytest.approx(3, abs=0.15)
    assert fit["tail"] <= 2100


@pytest.mark.slow
def test_a_run_analyses_every_checkpoint_before_retention_takes_it(sft):
    keys = "trainer.spectrum.enabled=true", "trainer.checkpoint={interval:1,keep_last:1}", "trainer.max_steps=2"
    sft.train(*keys).succeeded()
    spectra = [json.loads(file.read_text()) for file in sorted((sft.folder / "spectra").iterdir())]
    assert [(each["step"], each["profile"]) for each in spectra] == [(1, "scalars"), (2, "full")]
    assert sft.steps() == [2]
