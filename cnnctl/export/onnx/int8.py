"""Makes a run's INT8 model, and measures it beside the float32 one."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from cnnctl.data import Data, Samples, Signature
from cnnctl.data.batches.inference import iterate_batches
from cnnctl.data.samples import Array, Indices
from cnnctl.export.comparison import Measurement, Quantization
from cnnctl.export.onnx.quantization import quantize
from cnnctl.export.onnx.runtime import OnnxNetwork, expose_values
from cnnctl.tasks import Scorer

CALIBRATION_BATCHES, HELD_OUT_BATCHES = 16, 8
MAX_SCORED = 1000  # A run without validation data is scored on so many of its training samples.
TIMED_RUNS = 21


def encode_int8(
    content: bytes, signature: Signature, data: Data, scorer: Scorer, threads: int
) -> tuple[bytes, Quantization]:
    """Quantize the float32 model `content` on training samples, and compare the two on others."""
    scored = data.val or replace(data.train, rows=_shuffle(data.train)[-MAX_SCORED:])
    exact, model = OnnxNetwork(content, signature, threads), onnx.load_from_string(content)
    feeds, outputs = _draw_feeds(exact, signature, data.train), len(model.graph.output)
    expose_values(model, signature)  # The quantizer keeps the names only of outputs.
    model, int8_layers, layers = quantize(
        model, feeds[:CALIBRATION_BATCHES], feeds[-HELD_OUT_BATCHES:], threads
    )
    del model.graph.output[outputs:]
    result = model.SerializeToString()

    def measure(network: OnnxNetwork, nbytes: int) -> Measurement:
        metrics = scorer.score(network.forward(scored), len(scored)).metrics
        kept = {name: value for name, value in metrics.items() if name.rpartition(".")[2] != "loss"}
        return Measurement(kept, _time_one_sample(network, feeds[0]), nbytes)

    float32 = measure(exact, len(content))
    int8 = measure(OnnxNetwork(result, signature, threads), len(result))
    return result, Quantization(float32, int8, len(scored), scored is data.val, int8_layers, layers)


def _draw_feeds(network: OnnxNetwork, signature: Signature, train: Samples) -> list[dict[str, Array]]:
    """Draw batches from all over the training data, which may be sorted by class."""
    count = CALIBRATION_BATCHES + HELD_OUT_BATCHES
    rows = _shuffle(train)[: count * network.batch_size]
    drawn = iterate_batches(replace(train, rows=rows), signature, network.batch_size)
    return [network.make_feed(batch.inputs) for batch in itertools.islice(drawn, count)]


def _shuffle(samples: Samples) -> Indices:
    return np.random.default_rng(0).permutation(samples.rows)


def _time_one_sample(network: OnnxNetwork, feed: Mapping[str, Array]) -> float:
    """Return the milliseconds for a batch of one. The shortest of several runs counts."""
    first, seconds = {name: x[:1] for name, x in feed.items()}, []
    for _ in range(TIMED_RUNS):
        start = time.perf_counter()
        network.session.run(None, first)
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds)
