"""Train convolutional networks from a YAML job file.

run = cnnctl.train("job.yaml")
cnnctl.load(run).predict("photo.jpg")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cnnctl.errors import InputError, RunError
from cnnctl.installation import VERSION

if TYPE_CHECKING:
    from cnnctl.api.audits import audit
    from cnnctl.api.comparison import compare
    from cnnctl.api.importing import import_onnx
    from cnnctl.api.jobs import bench, check, train
    from cnnctl.api.model import Model, load
    from cnnctl.api.starter.command import init
    from cnnctl.api.sweeps import sweep
    from cnnctl.api.tuning import tune
    from cnnctl.plugins import allow_plugin
    from cnnctl.tasks import Prediction
    from cnnctl.training.run import Run
    from cnnctl.training.signals import Interrupted
    from cnnctl.training.watcher import Watcher

__version__ = VERSION
__all__ = [
    "InputError", "Interrupted", "Model", "Prediction", "Run", "RunError", "Watcher", "allow_plugin", "audit",
    "bench", "check", "compare", "import_onnx", "init", "load", "sweep", "train", "tune",
]  # fmt: skip
_MODULES = {
    "Interrupted": "training.signals", "Model": "api.model", "Prediction": "tasks", "Run": "training.run",
    "Watcher": "training.watcher", "allow_plugin": "plugins", "audit": "api.audits", "bench": "api.jobs",
    "check": "api.jobs", "compare": "api.comparison", "import_onnx": "api.importing",
    "init": "api.starter.command", "load": "api.model", "sweep": "api.sweeps", "train": "api.jobs",
    "tune": "api.tuning",
}  # fmt: skip


def __dir__() -> list[str]:
    return [*globals(), *__all__]


def __getattr__(name: str) -> object:
    """Import each part of the API when it is first used, so that a program loads only what it needs."""
    if name not in _MODULES:
        raise AttributeError(f"module 'cnnctl' has no attribute {name!r}")
    return getattr(import_module(f"cnnctl.{_MODULES[name]}"), name)
