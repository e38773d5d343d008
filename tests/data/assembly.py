"""Runs the ops that assemble a batch, without a network."""

import numpy as np

from cnnctl.backends.devices import open_backend
from cnnctl.compiler.runtime import Runtime
from cnnctl.data import Augmentation, Fields, Preprocessing, Signature, assemble
from cnnctl.graph.batch import Batch
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.dtypes import DType
from cnnctl.graph.tensor import Tensor
from tests.synthetic import plan_ops

IMAGES = np.random.default_rng(0).integers(1, 256, (64, 7, 10, 3), np.uint8)


def run_assembly(
    augment,
    images=IMAGES,
    valid=None,
    step=0,
    first=0,
    device="reference",
    mean=None,
    std=None,
    masks=None,
    task="segmentation",
):
    """Row n takes sample n, whose class is n too. Return the network's input and its target."""
    rows, channels = len(images), len(mean or images[0, 0, 0])
    mean, std = mean or [0] * channels, std or [1] * channels
    rule = Preprocessing(
        size=images.shape[1:3], channels=channels, dtype=images.dtype.name, mean=mean, std=std
    )
    graph, backend = Graph(Precision(DType.float64)), open_backend(device, 1)
    scalars = [Tensor((), DType.int32, persistent=True) for _ in range(4)]
    x = Tensor(images.shape, DType[images.dtype.name], persistent=True)
    labels = np.arange(rows, dtype=np.int32) if masks is None else masks
    y = Tensor(labels.shape, DType[labels.dtype.name], persistent=True)
    chain = [Augmentation.parse(each) for each in augment]
    task = {"type": "classification", "classes": [*range(rows)]} if masks is None else task
    signature, stored = Signature(inputs={"x": rule}, outputs={"y": task}), Fields({"x": x}, {"y": y})
    outputs = [*assemble(graph, Batch(*scalars), stored, lambda row: row, rows, signature, chain)]
    planned = plan_ops(graph.ops, outputs, backend)
    runtime = Runtime(backend, [planned], {x: images, y: labels})
    for scalar, value in zip(scalars, (valid or rows, first, 0, step)):
        runtime.write(scalar, value)
    runtime.link(planned).run()
    return [runtime.read(tensor) for tensor in outputs]
