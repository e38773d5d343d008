"""What an output of a network means: how its targets are read and stored, scored and predicted."""

from cnnctl.tasks.base import Outputs, Scores, Task
from cnnctl.tasks.classification import Classification, Prediction
from cnnctl.tasks.multi_label import MultiLabel
from cnnctl.tasks.regression import Regression
from cnnctl.tasks.scoring import Scorer
from cnnctl.tasks.segmentation import Segmentation
from cnnctl.tasks.similarity import Similarity

__all__ = [
    "Classification", "MultiLabel", "Outputs", "Prediction", "Regression", "Scorer", "Scores", "Segmentation",
    "Similarity", "Task",
]  # fmt: skip
