"""`predict` on images in memory, beside onnxruntime and OpenVINO on the same checkpoint's ONNX export.

python -m benchmarks.inference [NETWORK ...] [--batches 1 16] [--keep FOLDER]

A network is the name of timm's weights, which are downloaded. cnnctl starts from bytes and ends with ranked
class names. The peers are handed floats and return logits. The speed-up compares float32 with the faster peer
in float32. OpenVINO's own default is bfloat16 where the processor has it, so that has a column of its own.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

import cnnctl
from benchmarks.turns import TURN_SECONDS, TURNS, race
from cnnctl.job import parse_job
from cnnctl.training.preparation import prepare
from cnnctl.training.resuming import make_record
from cnnctl.training.storage.checkpoint import Checkpoint, Progress

NETWORKS = (
    "resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv2_100.ra_in1k", "efficientnet_b0.ra_in1k",
    "convnext_tiny.fb_in22k_ft_in1k",
)  # fmt: skip
SIZE, CLASSES = 224, 1000
FLOAT32_PEERS = ("onnxruntime", "OpenVINO")
# The log-probabilities of all classes must agree this well. OpenVINO's default is only reported.
TOLERANCE = 1e-3


def draw_images(count):
    squares = np.random.default_rng(0).integers(0, 256, (count, SIZE // 8, SIZE // 8, 3), np.uint8)
    return squares.repeat(8, 1).repeat(8, 2)


def write_model(name, folder):
    """Write timm's weights as a checkpoint, and export that. Nothing has to be trained."""
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "data.npz", x=draw_images(2), y=[0, 1], classes=[f"class {i}" for i in range(CLASSES)])
    data = {"train": str(folder / "data.npz"), "val": "none"}
    model = {"weights": f"hf:timm/{name}"}
    job = parse_job({"device": "cpu", "data": data, "model": model, "train": {"batch_size": 64}})
    step, planner, weights = prepare(job, cnnctl.Watcher())
    record = make_record(job, step.data, "", planner.plan(), Progress())
    (folder / "model.safetensors").write_bytes(b"".join(Checkpoint(record, weights).encode_pieces()))
    cnnctl.load(folder / "model.safetensors").export(folder / "model.onnx", fixed_size=True)


def start_peers(file, floats):
    """Return a function for each peer, which gives the logits. OpenVINO is told the batch size in advance."""
    session, core = onnxruntime.InferenceSession(file), openvino.Core()
    peers = {"onnxruntime": partial(session.run, None, {session.get_inputs()[0].name: floats})}
    for name, settings in {"OpenVINO": {"INFERENCE_PRECISION_HINT": "f32"}, "OpenVINO's default": {}}.items():
        network = core.read_model(file)
        network.reshape(list(floats.shape))
        request = core.compile_model(network, "CPU", settings).create_infer_request()
        peers[name] = partial(request.infer, floats, share_inputs=True)
    return peers


def check_results(model, images, peers):
    """Return the largest difference between cnnctl's log-probabilities and each peer's."""
    ours = np.zeros((len(images), CLASSES))
    columns = {name: column for column, name in enumerate(model.classes)}
    for row, answer in zip(ours, model.predict(images, top=CLASSES)):
        row[[columns[name] for name in answer.classes]] = np.log(answer.probabilities)
    errors = {}
    for name, run in peers.items():
        logits = run()[0].astype(float)
        errors[name] = abs(logits - np.logaddexp.reduce(logits, 1, keepdims=True) - ours).max()
    assert max(errors[name] for name in FLOAT32_PEERS) < TOLERANCE, errors
    return errors


def time_calls(function, count):
    started = time.perf_counter()
    for _ in range(count):
        function()
    return (time.perf_counter() - started) / count


def compare(name, folder, batch, options):
    """Print one row of the table, and return its speed-up."""
    model, images = cnnctl.load(folder / "model.safetensors"), draw_images(batch)
    peers = start_peers(folder / "model.onnx", (images.transpose(0, 3, 1, 2) / 255).astype("f", "C"))
    errors = check_results(model, images, peers)
    contestants = {"cnnctl": partial(model.predict, images), **peers}
    times = race(
        {who: partial(time_calls, run) for who, run in contestants.items()}, options.seconds, options.turns
    )
    speed_up = min(times[peer] for peer in FLOAT32_PEERS) / times["cnnctl"]
    ours, onnx, vino, default = (f"{milliseconds:,.2f}" for milliseconds in times.values())
    differences = (f"{errors[peer]:.0e}" for peer in ("onnxruntime", "OpenVINO's default"))
    print(
        "",
        name,
        batch,
        ours,
        onnx,
        vino,
        f"{speed_up:.2f}x",
        default,
        *differences,
        "",
        sep=" | ",
        flush=True,
    )
    return speed_up


def main(options, root):
    print(
        "| Network | Batch | cnnctl, ms | onnxruntime, ms | OpenVINO, ms | Speed-up | OpenVINO's default, ms "
        "| Difference from onnxruntime | Difference from OpenVINO's default |\n" + "|---" * 9 + "|"
    )
    speed_ups = []
    for name in options.networks:
        if not (root / name / "model.onnx").exists():
            write_model(name, root / name)
        speed_ups += [compare(name, root / name, batch, options) for batch in options.batches]
    print(f"The geometric mean of the speed-ups is {statistics.geometric_mean(speed_ups):.2f}x.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 16])
    parser.add_argument(
        "--keep", type=Path, help="keep the models in this folder, and use those that are there"
    )
    parser.add_argument("--turns", type=int, default=TURNS, help="the turns of each contestant")
    parser.add_argument("--seconds", type=float, default=TURN_SECONDS, help="the length of a turn")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(options, options.keep or Path(scratch))
