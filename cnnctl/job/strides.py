"""Finds the stride of each feature map from the layers alone, and checks a detector's `strides` by it."""

from __future__ import annotations

from collections.abc import Mapping

from cnnctl.layers import Layer, walk_layers
from cnnctl.layers.detection import Detect
from cnnctl.layers.joins import Distance
from cnnctl.layers.linear import Conv2d, ConvTranspose2d, Dense
from cnnctl.layers.pooling import GlobalAvgPool, Pool
from cnnctl.layers.resampling import Upsample, UpsampleTo
from cnnctl.layers.wiring import Layers, index_by_name, list_layer_inputs, make_layer_error

GLOBAL_LAYERS = GlobalAvgPool | Dense | Distance  # Their output has no height and width.


def compute_strides(layers: Layers, axis: int = 0) -> dict[str, float]:
    """For each layer that gives a feature map, find how many rows of the image one of its rows stands for.

    With an `axis` of 1, do the same for the columns.
    """
    by_name = index_by_name(layers)
    strides: dict[str, float] = {}
    for name, inputs in list_layer_inputs(layers).items():
        strides |= {source: 1.0 for source in inputs if source not in by_name}
        if (stride := _compute_stride(by_name[name], inputs, strides, axis)) is not None:
            strides[name] = stride
    return strides


def _compute_stride(
    layer: Layer, inputs: tuple[str, ...], known: Mapping[str, float], axis: int
) -> float | None:
    given = [known[source] for source in inputs if source in known]
    if not given or isinstance(layer, GLOBAL_LAYERS):
        return None
    if isinstance(layer, Conv2d | Pool) and layer.stride:
        return given[0] * layer.stride[axis]
    if isinstance(layer, ConvTranspose2d):
        return given[0] / layer.stride[axis]
    if isinstance(layer, UpsampleTo) and inputs[0] not in known:
        return given[0]  # A globally pooled map is spread over the whole of the other input.
    if isinstance(layer, Upsample | UpsampleTo):
        return given[0] / layer.scale
    return min(given)  # `multiply` broadcasts a pooled gate over the finer map.


def check_detector_strides(layers: Layers) -> None:
    """Refuse `strides` that the maps do not have. Training would run, but find no cells for many objects."""
    detectors = [layer for layer in walk_layers(layers) if isinstance(layer, Detect)]
    # A plug-in's layer may resample in ways that cannot be seen from here.
    has_plugin = any(not type(layer).__module__.startswith("cnnctl.") for layer in walk_layers(layers))
    if has_plugin or not detectors:
        return
    rows, columns = compute_strides(layers, 0), compute_strides(layers, 1)
    for layer in detectors:
        for place, source in enumerate(layer.sources):
            given = layer.strides[place // 2]
            down, across = rows.get(source, given), columns.get(source, given)
            if down != across:
                problem = f"{source!r} has a stride of {down:g} down and {across:g} across. Make them equal."
                raise make_layer_error(layer, problem)
            if down != given:
                problem = f"{source!r} has a stride of {down:g}, but `strides` gives it {given}."
                raise make_layer_error(layer, problem)
