import numpy as np
import pytest

from cnnctl.training.tasks import Classification, ClassScores, Outputs


def test_scores_add_up_over_batches_and_skip_absent_classes():
    answers, targets = np.array([0, 0, 1, 2, 1]), np.array([0, 0, 0, 1, 1])
    values = np.eye(4)[answers] + [0, 0, 0, 9]  # an output beyond the classes is never the answer
    batches = [Outputs(values[part], targets[part], np.arange(5.0)[part]) for part in (slice(3), slice(3, 5))]
    scores = Classification("abc").score(batches)
    assert scores.metrics == pytest.approx({"loss": 2, "accuracy": 3 / 5, "mean_recall": (2 / 3 + 1 / 2) / 2})
    assert [*scores.per_class.values()] == [
        ClassScores(3, 1, 2 / 3),
        ClassScores(2, 1 / 2, 1 / 2),
        ClassScores(0, 0, None),
    ]


def test_a_prediction_lists_the_likeliest_first_however_large_the_outputs():
    prediction = Classification("abc").prediction("x", 1e4 + np.log([0.2, 0.5, 0.3]), top=2)
    assert prediction.classes == ["b", "c"] and prediction.probabilities == pytest.approx([0.5, 0.3])
