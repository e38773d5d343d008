import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnnctl.backends.reference.evaluate import evaluate
from cnnctl.graph import maths
from cnnctl.graph.derivatives import RULES, differentiate_formula
from cnnctl.graph.dtypes import DType
from cnnctl.graph.expr import as_index, const, indices, walk
from cnnctl.graph.tensor import Tensor

SHAPE = (5, 7)
LEAVES = st.sampled_from(list(zip(indices(SHAPE), np.indices(SHAPE)))) | st.integers(-9, 9).map(
    lambda n: (as_index(n), np.full(SHAPE, n))
)


def both(traced, plain):
    return lambda a, b: (traced(a[0], b[0]), plain(a[1], b[1]))


def divided(function):
    return lambda a, n: (function(maths.maximum(a[0], 0), n), function(np.maximum(a[1], 0), n))


def chosen(compare):
    return lambda a, b: (maths.where(compare(a[0], b[0]), a[0], 3), np.where(compare(a[1], b[1]), a[1], 3))


def grown(parts):
    binary = [both(f, f) for f in (operator.add, operator.sub, operator.mul)]
    binary += [both(maths.maximum, np.maximum), both(maths.minimum, np.minimum)]
    binary += [chosen(operator.lt), chosen(operator.ge)]
    divisions = (st.builds(divided(f), parts, st.integers(1, 8)) for f in (operator.floordiv, operator.mod))
    return st.one_of(*(st.builds(f, parts, parts) for f in binary), *divisions)


@given(st.recursive(LEAVES, grown, max_leaves=8))
def test_simplified_indices_keep_their_values_and_lie_within_their_bounds(pair):
    expr, expected = pair
    assert (evaluate([expr], SHAPE, {})[0] == expected).all()
    assert expr.bounds[0] <= expected.min() and expected.max() <= expr.bounds[1]


def test_equal_formulas_are_one_object_and_needless_clamps_vanish():
    i, j = indices(SHAPE)
    assert (i + 2) * 3 + j is i * 3 + j + 6
    assert maths.clamp(i + 1, 0, 5) is i + 1


def test_mistakes_in_formulas_are_named():
    i, _ = indices(SHAPE)
    with pytest.raises(TypeError, match="use where"):
        bool(i < 3)
    with pytest.raises(TypeError, match="convert it"):
        i * 0.5


def test_every_derivative_matches_finite_differences():
    tensor = Tensor((50,), DType.float64)
    x = tensor.over((50,))
    formula = (
        maths.where(x > 0.1, maths.log(abs(x)) / maths.sqrt(x * x + 1), -maths.exp(x) - x)
        + maths.clamp(maths.tanh(x), -0.5, 0.5) * maths.erf(x)
        + maths.sin(x) * maths.cos(x.to(DType.float32).to(DType.float64))
        + maths.stop_gradient(maths.floor(x)) * x / 3
        + maths.floor(x)
        + maths.sigmoid(3 * x) * maths.gelu(2 * x)
    )
    assert {expr.op for expr in walk([formula])} >= set(RULES)
    values = np.linspace(-2.03, 2.06, 50)
    below, above = (evaluate([formula], (50,), {tensor: values + h})[0] for h in (-1e-6, 1e-6))
    gradient = differentiate_formula(formula, const(1, DType.float64))[x]
    np.testing.assert_allclose(evaluate([gradient], (50,), {tensor: values})[0], (above - below) / 2e-6, 1e-6)


@pytest.mark.parametrize("exponent", [0, 1, 3, 2.0, -2, 0.75])
def test_powers(exponent):
    x, values = Tensor((4,), DType.float64), np.array([0.5, 1, 3, 7 if exponent == 0.75 else -7])
    (result,) = evaluate([x.over((4,)) ** exponent], (4,), {x: values})
    np.testing.assert_allclose(result, values**exponent, 1e-14)


def test_equality_with_a_number_is_not_silently_false():
    with pytest.raises(TypeError, match="equals"):
        maths.where(indices(SHAPE)[0] == 0, 1, 2)
