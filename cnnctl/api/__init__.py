"""What each command does, as functions that Python programs call too."""

from cnnctl.api.evaluation import Evaluation, Threshold
from cnnctl.api.inspection import FeatureMap
from cnnctl.api.jobs import Benchmark, Check, bench, check, train
from cnnctl.api.model import Model, load
from cnnctl.api.starter import Starter, init
from cnnctl.api.tuning import Tuning, tune
from cnnctl.training.run import Run
from cnnctl.training.signals import Interrupted
from cnnctl.training.tasks import Prediction
from cnnctl.training.watcher import Watcher

__all__ = [
    "Benchmark", "Check", "Evaluation", "FeatureMap", "Interrupted", "Model", "Prediction", "Run",
    "Starter", "Threshold", "Tuning", "Watcher", "bench", "check", "init", "load", "train", "tune",
]  # fmt: skip
