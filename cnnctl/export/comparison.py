"""What an INT8 export has measured."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    """How one model does in onnxruntime, on this machine's CPU."""

    metrics: Mapping[str, float]
    milliseconds: float  # This is the time for a batch of one sample.
    nbytes: int  # This is the size of its file.


@dataclass(frozen=True)
class Quantization:
    """An INT8 model beside the float32 model that it was made from."""

    float32: Measurement
    int8: Measurement
    count: int  # The metrics are those of so many samples.
    is_validation: bool  # They are training samples if the run had no validation data.
    int8_layers: int  # So many of the `layers`, which are the convolutions and dense layers, use INT8.
    layers: int
    notes: Sequence[str] = ()
