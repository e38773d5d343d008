"""Update rules and learning-rate schedules."""

from cnnctl.optim.optimizers import SGD, History, Optimizer
from cnnctl.optim.schedules import Constant, Schedule

__all__ = ["SGD", "Constant", "History", "Optimizer", "Schedule"]
