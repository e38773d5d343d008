"""The audit's searches, on features whose faults are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cnnctl.auditing import ridge
from cnnctl.auditing.labels import check_classes, check_flags, check_labels, check_values
from cnnctl.auditing.neighbours import find_outliers, list_duplicates, standardise_features
from cnnctl.tasks import Classification, MultiLabel, Regression

COUNT = 400
FOLDS = np.arange(COUNT) % 5
TASKS = [Classification(classes=[*"abcd"]), MultiLabel(classes=[*"abcd"]), Regression(targets=[*"abcd"])]


def draw_features(causes, seed=0):
    rng = np.random.default_rng(seed)
    mixed = causes @ rng.normal(size=(causes.shape[1], 32))
    return standardise_features(mixed + 0.5 * rng.normal(size=mixed.shape))


def test_each_fold_is_predicted_by_a_ridge_regression_on_the_others(monkeypatch):
    monkeypatch.setattr(ridge, "PENALTIES", (0.5,))
    monkeypatch.setattr(ridge, "BLOCK_VALUES", 1000)
    y = np.random.default_rng(1).normal(3, size=(COUNT, 2)).astype(np.float32)
    x = draw_features(y)
    predicted = ridge.OutOfFoldRidge(x, y.__getitem__, FOLDS).predict(np.arange(COUNT))
    for fold in range(5):
        held = np.equal(FOLDS, fold)
        covariance = np.cov(x[~held].T, y[~held].T, bias=True)
        penalty = 0.5 * x[FOLDS > 0].var(axis=0).mean() * np.eye(32)
        weights = np.linalg.solve(covariance[:32, :32] + penalty, covariance[:32, 32:])
        assert predicted[held] == pytest.approx((x[held] - x[~held].mean(axis=0)) @ weights, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_swapped_classes_are_listed_with_their_true_class(seed):
    truth = np.random.default_rng(seed).choice(4, COUNT, p=[0.6, 0.25, 0.1, 0.05])
    y = np.where(np.arange(COUNT) < 12, (truth + 3) % 4, truth)
    doubts = check_classes(TASKS[0], draw_features(np.eye(4)[truth], seed), y, FOLDS)
    assert doubts.samples.tolist() == [*range(12)] and doubts.suggestions == ["abcd"[c] for c in truth[:12]]


def test_a_rare_class_that_the_features_do_not_show_is_not_doubted():
    x, rare = draw_features(np.zeros((COUNT, 1))), (np.arange(COUNT) < 16).astype(np.uint8)
    assert not len(check_classes(TASKS[0], x, rare, FOLDS).samples)
    assert not len(check_flags(TASKS[1], x, rare[:, None], FOLDS).samples)


def test_a_class_that_is_tiny_or_lies_in_one_fold_is_not_doubted():
    truth = np.arange(COUNT) // 200
    y = truth.copy()
    y[[1, 2]], y[5:50:5] = 2, 3
    doubts = check_classes(TASKS[0], draw_features(np.eye(2)[truth]), y, FOLDS)
    assert (y[doubts.samples] < 2).all() and "not checked" in doubts.summary


def test_a_missing_and_a_surplus_class_are_listed():
    truth = (np.random.default_rng(2).random((COUNT, 4)) < 0.3).astype(np.uint8)
    truth[:2], y = [1, 0, 1, 0], truth.copy()
    y[:2] = [0, 0, 1, 0], [1, 1, 1, 0]
    doubts = check_flags(TASKS[1], draw_features(2.0 * truth), y, FOLDS)
    assert doubts.samples.tolist() == [0, 1] and doubts.suggestions == ["a; c", "a; c"]


def test_a_misplaced_decimal_point_hides_no_smaller_mistake():
    truth = np.random.default_rng(3).normal(size=(COUNT, 1))
    y = 50 + 10 * truth
    y[7], y[9] = y[7] * 1000, y[9] + 15
    doubts = check_values(TASKS[2], draw_features(truth), y, FOLDS)
    assert doubts.samples.tolist() == [7, 9]
    assert [*map(float, doubts.suggestions)] == pytest.approx(50 + 10 * truth[[7, 9], 0], abs=4)


@pytest.mark.filterwarnings("error")
@settings(max_examples=40)
@given(st.sampled_from(TASKS), st.integers(5, 40), st.integers(1, 4), st.integers(1, 40), st.integers(0, 99))
def test_few_or_equal_samples_give_finite_scores(task, count, classes, different, seed):
    rng = np.random.default_rng(seed)
    x = standardise_features(rng.normal(size=(different, 8))[np.arange(count) % different])
    y = rng.integers(classes, size=count)
    y = {"classification": y, "multi_label": np.eye(4, dtype=np.uint8)[y], "regression": np.eye(4)[y]}
    doubts = check_labels(task, x, lambda: y[task.type], FOLDS[:count])
    assert np.isfinite(doubts.scores).all() and "nan" not in doubts.summary


def test_many_copies_of_a_stray_image_are_all_outliers():
    rng = np.random.default_rng(4)
    features, near_copies = rng.normal(3, size=(COUNT, 32)), np.arange(COUNT)
    features[:30], near_copies[:30] = rng.normal(size=32), 0
    assert [sample for sample, _ in find_outliers(features, near_copies)[:30]] == [*range(30)]


def test_near_copies_must_agree_in_their_features_and_the_closest_come_first():
    features, near_copies = np.random.default_rng(5).normal(size=(40, 64)), np.arange(40)
    features[1], features[4] = features[0] + 0.5 * features[1], features[3]
    near_copies[:7] = 0, 0, 0, 3, 3, 5, 5
    found = list_duplicates(near_copies, standardise_features(features))
    assert [members.tolist() for members in found] == [[3, 4], [0, 1]]
