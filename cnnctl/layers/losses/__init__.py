"""Loss functions. Importing this package registers all the built-in ones."""

# isort: off
# Messages and the reference list the losses in the order of these imports.
from cnnctl.layers.losses.base import Loss
from cnnctl.layers.losses.pointwise import Pointwise
from cnnctl.layers.losses.sigmoid import SigmoidLoss
from cnnctl.layers.losses.softmax import CrossEntropy, SoftmaxLoss
from cnnctl.layers.losses.dice import Dice
from cnnctl.layers.losses.detection import TaskAligned

__all__ = ["CrossEntropy", "Dice", "Loss", "Pointwise", "SigmoidLoss", "SoftmaxLoss", "TaskAligned"]
