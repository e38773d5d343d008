"""Update rules and learning-rate schedules."""

from cnnctl.optim.muon import Muon
from cnnctl.optim.optimizers import SGD, History, MatrixOptimizer, Optimizer
from cnnctl.optim.schedules import Constant, Schedule

__all__ = ["SGD", "Constant", "History", "MatrixOptimizer", "Muon", "Optimizer", "Schedule"]
