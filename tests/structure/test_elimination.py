import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pplkit.graph.evaluators.program import Program
from pplkit.graph.node import const, symbol
from pplkit.structure.elimination import Factorisation, Precision
from pplkit.structure.roots import covariances


@given(
    st.integers(1, 40), st.sampled_from([0, 0.03, 0.15, 1]), st.integers(0, 2), st.integers(0, 99)
)
def test_sparse_factorisation_is_numpys_dense_one(dim, share, hubs, seed):
    rng = np.random.default_rng(seed)
    present = (rng.random((dim, dim)) < share) | (np.arange(dim) < hubs)
    off = np.tril(rng.normal(size=(dim, dim)) * present, -1)
    matrix = off + off.T + np.diag(np.abs(off + off.T).sum(0) + 1)
    keys, shift = np.flatnonzero(np.tril(matrix)), rng.normal(size=dim)
    values, noise = symbol("values", keys.size), symbol("noise", dim)
    precision = Precision(dim, keys, values)
    factors = Factorisation(precision)
    outputs = [
        (factors.solve(const(shift)), dim),
        (factors.log_determinant, 1),
        (covariances(precision), keys.size),
        (factors.solve(const(0), noise), dim),
    ]
    mean, log_det, entries, root = Program([values, noise], outputs)(
        matrix.ravel()[None, keys], np.eye(dim)
    )
    inverse = np.linalg.inv(matrix)
    np.testing.assert_allclose(mean[0], inverse @ shift, atol=1e-12)
    np.testing.assert_allclose(log_det[0], np.linalg.slogdet(matrix)[1], atol=1e-12)
    np.testing.assert_allclose(entries[0], inverse.ravel()[keys], atol=1e-12)
    np.testing.assert_allclose(root.T @ root, inverse, atol=1e-12)
