"""`predict` on images in memory, beside onnxruntime on the same run's ONNX export.

python -m benchmarks.inference [NETWORK ...]

cnnctl starts from bytes and ends with ranked class names. onnxruntime is handed floats and returns logits.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import cnnctl
from benchmarks.turns import race
from cnnctl.job.zoo import zoo_entry

BATCHES = (1, 64)


def trained(name, images, folder):
    """One step at a tiny rate: the weights do not matter."""
    np.savez(folder / "data.npz", x=images, y=np.arange(len(images)))
    job = folder / "job.yaml"
    job.write_text(
        f"data: {{train: data.npz, val: none}}\nmodel: {{zoo: {name}}}\ndevice: cpu\n"
        f"optimizer: {{type: sgd, lr: 1e-6}}\ntrain: {{epochs: 1, batch_size: {len(images)}}}"
    )
    cnnctl.train(job, out=folder / "run")
    return cnnctl.load(folder / "run")


def timer(function, *arguments):
    def seconds(count):
        started = time.perf_counter()
        for _ in range(count):
            function(*arguments)
        return (time.perf_counter() - started) / count

    return seconds


def compare(name, folder):
    images = np.random.default_rng(0).integers(0, 256, (max(BATCHES), *zoo_entry(name).input), np.uint8)
    model = trained(name, images, folder)
    model.export(folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for batch in BATCHES:
        feed = {session.get_inputs()[0].name: (images[:batch].transpose(0, 3, 1, 2) / 255).astype("f", "C")}
        odds = np.exp(session.run(None, feed)[0])
        best = [prediction.probabilities[0] for prediction in model.predict(images[:batch])]
        np.testing.assert_allclose(best, odds.max(1) / odds.sum(1), rtol=1e-3)
        times = race({"ours": timer(model.predict, images[:batch]), "theirs": timer(session.run, None, feed)})
        ours, theirs = times.values()
        print(f"| {name} | {batch} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    print("| Network | Batch | cnnctl, ms | onnxruntime, ms | Speed-up |\n|---|---|---|---|---|")
    for network in sys.argv[1:] or ("resnet18", "mobilenet_v2"):
        with tempfile.TemporaryDirectory() as scratch:
            compare(network, Path(scratch))
