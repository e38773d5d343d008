"""A task says what an output of a network means: how its targets are read, scored and predicted.

What depends only on the form of a target (a class, a vector, a mask or boxes) is in `targets/`.
"""

from cnnctl.tasks.base import Outputs, Scores, Task
from cnnctl.tasks.classification import Classification, Prediction
from cnnctl.tasks.detection import Detection
from cnnctl.tasks.multi_label import MultiLabel
from cnnctl.tasks.regression import Regression
from cnnctl.tasks.scoring import Scorer
from cnnctl.tasks.segmentation import Segmentation
from cnnctl.tasks.similarity import Similarity

__all__ = [
    "Classification", "Detection", "MultiLabel", "Outputs", "Prediction", "Regression", "Scorer", "Scores",
    "Segmentation", "Similarity", "Task",
]  # fmt: skip
