"""Imports onnxruntime with its telemetry turned off. The rest of the package takes it from here."""

import os

# onnxruntime sends usage data to its makers, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

__all__ = ["RUN_ERRORS", "onnxruntime"]

RUN_ERRORS = (Fail, InvalidArgument, RuntimeException)  # A session raises these for an input that it refuses.
