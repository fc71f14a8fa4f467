"""That each way round XLA gives the plain answer, and still has its effect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcoef._core.workarounds import all_finite, materialized


@pytest.mark.parametrize("length", [50, 20_000])
def test_all_finite_sees_each_kind_of_bad_number(length):
    values = np.full((5, 2, length), np.finfo(float).max)
    values[1:, 1, -1] = np.nan, np.inf, -np.inf, -np.finfo(float).max
    assert all_finite(jnp.asarray(values), 1).tolist() == [True, False, False, False, True]
    assert [bool(all_finite(jnp.asarray(values[rows]))) for rows in ([0, 4], [0, 3])] == [
        True,
        False,
    ]


@pytest.mark.usefixtures("cpu")
def test_a_materialized_value_has_a_loop_of_its_own():
    def loops(hold):
        table = jax.jit(lambda x: hold(x + 1)[:, None] * x[None])
        return table.lower(np.ones(100)).compile().as_text().count(" fusion(")

    assert (loops(lambda x: x), loops(materialized)) == (1, 2)
