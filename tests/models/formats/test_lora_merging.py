"""An adapter's merged weights, and so its fingerprint, do not depend on the CPU's BLAS."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.models.formats.lora import exact_product


@given(st.integers(0, 9999), st.sampled_from([1, 3, 16, 17, 256]), st.integers(1, 150))
def test_the_order_of_a_products_sums_changes_no_bit(seed, rank, rows):
    chance = np.random.default_rng(seed)
    left, right = (
        (chance.normal(size=size) * 10.0 ** chance.integers(-4, 2, size)).astype(np.float32)
        for size in ((rows, rank), (rank, 40))
    )
    left[0] = 0
    product, order = exact_product(left, right), chance.permutation(rank)
    assert product.tobytes() == exact_product(left[:, order], right[order]).tobytes()
    largest = np.abs(left).max(1, keepdims=True) * np.abs(right).max(0)
    error = np.abs(product - left.astype(np.float64) @ right.astype(np.float64))
    assert (error <= 1e-6 * rank**0.5 * largest).all()
