import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnnctl.report.charts import Axis
from cnnctl.report.curves import STEPS, make_pr_chart, make_reliability_plot
from cnnctl.tasks.metrics import Calibration, average_precision, trace_precision_recall
from cnnctl.tasks.targets.masks import make_palette


def measure_area(points):
    return sum((x1 - x0) * (100 - y1) for (x0, _), (x1, y1) in itertools.pairwise(points)) / 100**2


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), max_size=30))
def test_a_curve_has_each_thresholds_point_and_the_average_precision_as_its_area(cases):
    scores, truth = map(np.array, zip(*cases, (3, True)))
    recall, precision = trace_precision_recall(scores, truth)
    flagged = [scores >= threshold for threshold in sorted(set(scores[truth]), reverse=True)]
    assert recall.tolist() == [flags[truth].mean() for flags in flagged]
    assert precision.tolist() == [truth[flags].mean() for flags in flagged]
    (curve,) = make_pr_chart({"a": (recall, precision)}, {"a": 0})
    assert measure_area(curve.points) == pytest.approx(average_precision(scores, truth), abs=1e-3)


def test_a_long_curve_is_thinned():
    scores, noise = np.random.default_rng(0).random((2, 20_000))
    (curve,) = make_pr_chart({"a": trace_precision_recall(scores, noise < scores)}, {"a": 0})
    assert len(curve.points) <= 2 * STEPS and curve.points[-1][0] == 100
    assert measure_area(curve.points) == pytest.approx(average_precision(scores, noise < scores), abs=5e-3)


def test_the_calibration_error_weights_each_bin_by_its_answers():
    calibration = Calibration()
    calibration.add(np.array([1, 0.96, 0.98]), np.array([True, False, True]))
    calibration.add(np.array([0.0, 0.2, 0.21]), np.array([False, True, False]))  # 0.2 is an edge.
    bins = [(each.count, each.probability, each.frequency) for each in make_reliability_plot(calibration)]
    assert np.allclose(bins, [(1, 0, 0), (1, 0.2, 1), (1, 0.21, 0), (3, 0.98, 2 / 3)])
    assert calibration.error == pytest.approx((0.8 + 0.21 + 3 * (0.98 - 2 / 3)) / 6)


def test_the_colours_of_twenty_classes_are_far_apart():
    colours = make_palette()[[*range(21), -1]].astype(int)
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colours, 2)) > 50


def test_a_constant_is_shown_above_zero():
    assert Axis.around(0.005, 0.005).ticks == pytest.approx([0, 0.001, 0.002, 0.003, 0.004, 0.005])
