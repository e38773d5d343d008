import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import pytest
from PIL import Image

import cnnctl
from cnnctl import InputError, RunError
from cnnctl.export.onnx import operators
from cnnctl.export.onnx.builder import GraphBuilder, Port
from cnnctl.export.onnx.network import translate
from cnnctl.graph import maths
from cnnctl.layers import Activation, Layer
from cnnctl.layers.resampling import crop_or_pad
from tests.export.runtimes import RUNTIMES
from tests.layers.harness import CLASSES, Probe, parse_layers
from tests.layers.test_parity import CASES, SHAPE
from tests.runs import CLASSES as NAMES

TANH_GELU = {"type": "gelu", "approximate": "tanh"}
GROUPED = {"type": "conv_transpose", "channels": 8, "kernel": 2, "stride": 2, "groups": 2}
# OpenCV 4 gets the plain translation of each of these wrong, or crashes.
PITFALLS = {
    "dilated conv_transpose": [{"type": "conv_transpose", "channels": 4, "stride": 2, "dilation": [2, 3]}],
    "batch_norm after groups": [GROUPED, "batch_norm"],
    "batch_norm after groups without bias": [GROUPED | {"bias": False}, "batch_norm"],
    "product after gelu": [TANH_GELU, "prelu"],
    "avg_pool padded": [{"type": "avg_pool", "kernel": 3, "stride": 2, "padding": 1}],
    "max_pool after pad": [{"type": "pad", "padding": 1}, {"type": "max_pool", "kernel": 3}],
}
MANUAL = Path(__file__).parents[2] / "docs" / "export.md"


class Wobble(Activation):
    type: Literal["onnx_wobble"] = "onnx_wobble"

    def formula(self, x):
        inside = (x > -1) & ~(x >= 2) | x.equals(3)
        smooth = maths.log(1 + maths.exp(x)) * maths.sin(x) / maths.sqrt(2 + maths.cos(x))
        return maths.where(inside, smooth, maths.sign(x) * abs(maths.floor(maths.stop_gradient(x))))


class Roll(Layer):
    type: Literal["onnx_roll"] = "onnx_roll"

    def build(self, net, x, /):
        return crop_or_pad(net.graph, x, x.shape, (0, 1, 0, 0))


def assert_exports(layers, runtime="onnxruntime", free_size=False):
    """With `free_size`, the layers are translated at another size than the one at which they run."""
    traced = (12, 11, SHAPE[2]) if free_size else SHAPE
    probe, graph = Probe(layers, SHAPE, training=False), GraphBuilder()
    held = [*probe.network.parameters, *probe.network.statistics]
    weights = {p.name: p.to_torch(probe.values[p.tensor]) for p in held}
    given = {"input": operators.Value("x", *traced)}
    (y,) = translate(graph, parse_layers(layers), given, {"output": CLASSES}, weights, free_size).values()
    before, after = (("H", "W"), ("h", "w")) if free_size else (SHAPE[:2], (y.height, y.width))
    model = graph.make_model({"x": Port("x", (SHAPE[2], *before))}, {"y": Port(y.name, (y.channels, *after))})
    onnx.checker.check_model(model, full_check=True)
    probe.run()
    x = np.ascontiguousarray(probe.values[probe.x].transpose(0, 3, 1, 2), np.float32)
    theirs = RUNTIMES[runtime](model.SerializeToString(), {"x": x})["y"]
    np.testing.assert_allclose(theirs.transpose(0, 2, 3, 1), probe.read(probe.y), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("case", CASES | PITFALLS)  # test_parity checks that CASES covers every layer.
def test_every_layer_computes_the_same_in_every_runtime(case, runtime):
    assert_exports((CASES | PITFALLS)[case], runtime)


@pytest.mark.parametrize("case", [name for name in CASES if name.split()[-1] != "dense"])
def test_every_layer_but_dense_exports_with_a_free_size(case):
    assert_exports(CASES[case], free_size=True)


def test_a_plugins_activation_needs_no_export_code():
    assert_exports(["onnx_wobble"])


@pytest.mark.parametrize("name", ["softmax", "global_avg_pool", "batch_norm", "hard_swish"])
def test_reductions_and_parameters_follow_from_formulas_too(name, monkeypatch):
    monkeypatch.delitem(operators.OPERATORS, name)
    assert_exports([name])


def test_a_plugin_that_moves_values_is_refused_by_name():
    with pytest.raises(InputError, match=r"onnx_roll1.*safetensors"):
        assert_exports(["onnx_roll"])


def test_the_file_takes_any_batch_and_names_only_its_classes(job, cli):
    layers = "[{type: conv, channels: 8}, batch_norm, relu, {type: dense, units: 5}]"
    folder = cnnctl.train(job, [f"model.layers={layers}"]).folder
    assert cli("export", folder, "--to", "m.onnx")[0] == 0
    model, x = onnx.load("m.onnx"), np.load("tiny.npz")["x"]
    assert json.loads({entry.key: entry.value for entry in model.metadata_props}["classes"]) == NAMES
    assert {"Conv", "BatchNormalization", "Relu", "Gemm"} <= {node.op_type for node in model.graph.node}
    expected = [p.classes[0] for p in cnnctl.load(folder).predict(x)]
    for run in RUNTIMES.values():
        logits = run(model.SerializeToString(), {"images": x[:, None] / np.float32(255)})["logits"]
        assert logits.shape == (64, 3) and [NAMES[i] for i in logits.argmax(1)] == expected


def test_a_wrong_translation_never_replaces_the_file(job, monkeypatch):
    model = cnnctl.load(cnnctl.train(job))
    model.export("m.onnx")
    older = Path("m.onnx").read_bytes()
    monkeypatch.setitem(operators.OPERATORS, "relu", operators.OPERATORS["sigmoid"])
    with pytest.raises(RunError, match="differ"):
        model.export("m.onnx")
    assert Path("m.onnx").read_bytes() == older


def test_the_check_meets_values_that_only_the_real_data_has(job, monkeypatch):
    """Noise with this column's mean and deviation never reaches 6, where the two activations differ."""
    np.savez("rows.npz", x=np.float32([[1e3]] + [[0]] * 99), y=np.arange(100.0))
    layers = ["relu", {"type": "dense", "units": 1}]
    table = {"data": {"train": "rows.npz", "val": "none"}, "model": {"layers": layers}, "loss": "mse"}
    model = cnnctl.load(cnnctl.train(table, ["device=reference", "train.epochs=1"]))
    monkeypatch.setitem(operators.OPERATORS, "relu", operators.OPERATORS["relu6"])
    with pytest.raises(RunError, match="differ"):
        model.export("m.onnx")


def test_without_its_data_a_run_is_checked_on_random_samples_and_says_so(job, cli):
    folder = cnnctl.train(job).folder
    assert cli("export", folder, "--to", "real.onnx")[::2] == (0, "")
    Path("tiny.npz").unlink()
    status, _, error = cli("export", folder, "--to", "m.onnx")
    assert status == 0 and "random samples" in error
    assert Path("m.onnx").read_bytes() == Path("real.onnx").read_bytes()


def test_a_model_of_patches_is_checked_on_patches_of_its_images(job):
    for number, size in enumerate([(5, 20), (30, 9)]):
        for folder, white in (("images", 99), ("masks", 255)):
            Path("set", folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.eye(*size, dtype=np.uint8) * white).save(f"set/{folder}/{number}.png")
    data = {"train": "set", "val": "none", "size": [8, 8], "resize": "patch"}
    layers = [{"type": "conv", "channels": "classes"}]
    patches = {"data": data, "model": {"layers": layers}, "task": "segmentation"}
    assert cnnctl.load(cnnctl.train(patches, ["device=reference", "train.epochs=1"])).export("m.onnx") == []


def test_telemetry_is_off_before_onnxruntime_is_imported():
    """The import is stopped at once, so nothing is sent even if this test fails."""
    script = """if True:
        import os, sys
        def stop(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                os._exit(0)
        sys.addaudithook(stop)
        import cnnctl.export.onnx"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "1\n"


def test_a_missing_extra_gives_the_install_command(job, cli, monkeypatch):
    folder = cnnctl.train(job).folder
    for name in ("export.onnx", "export.onnx.verification", "onnx_runtime"):
        monkeypatch.delitem(sys.modules, f"cnnctl.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, error = cli("export", folder, "--to", "m.onnx")
    assert status == 2 and "[onnx]" in error


def write_photos(folder, modes):
    """Of odd shapes, turned, transparent, and large enough to be decoded at every reduced scale."""
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[0x112] = 6
    for i, size in enumerate(
        [(20, 31), (200, 208), (212, 400), (60, 50), (201, 300), (8, 8), (104, 240)] * 2
    ):
        mode = modes[i % len(modes)]
        image = Image.fromarray(rng.integers(0, 256, (*size, 4), np.uint8)).convert(mode)
        (folder / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        image.save(folder / "ab"[i % 2] / f"{i}.{'png' if mode in ('RGBA', 'LA', 'P') else 'jpg'}", exif=exif)


@pytest.mark.parametrize(("resize", "modes"), [("stretch", ["RGB"]), ("crop", ["RGB"]), ("pad", ["L", "LA"])])
def test_the_manuals_client_agrees_with_predict(job, resize, modes, monkeypatch, capsys):
    write_photos(Path("photos"), modes)
    write_photos(Path("new"), ["RGB", "RGB", "CMYK", "RGBA", "L", "P"])
    settings = ["data.train=photos", "data.size=[8, 6]", f"data.resize={resize}", "train.epochs=1"]
    model = cnnctl.load(cnnctl.train(job, settings))
    model.export("model.onnx")
    client = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.S)[1]
    imports, _, body = client.partition("\n\n")
    assert imports.index("ORT_DISABLE_TELEMETRY") < imports.index(", onnxruntime\n")
    assert len(body.splitlines()) <= 10
    Path("client.py").write_text(client)
    for prediction in model.predict("new"):
        monkeypatch.setattr(sys, "argv", ["client.py", prediction.path])
        logits = runpy.run_path("client.py")["logits"].ravel()
        assert capsys.readouterr().out.strip() == prediction.classes[0]
        assert 1 / np.exp(logits - logits.max()).sum() == pytest.approx(prediction.probabilities[0], abs=1e-5)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
def test_features_of_any_type_go_in_and_values_come_out_in_their_own_units(job, dtype):
    x = np.random.default_rng(0).integers(0, 9, (12, 3)).astype(dtype)
    np.savez("rows.npz", x=x, y=100 + 20.5 * x[:, 0])
    table = {
        "data": {"train": "rows.npz"},
        "model": {"layers": [{"type": "dense", "units": 1}]},
        "loss": "mse",
    }
    model = cnnctl.load(cnnctl.train(table, ["device=reference", "train.epochs=1"]))
    model.export("m.onnx")
    expected = [each.values["y"] for each in model.predict(x)]
    for run in RUNTIMES.values():
        values = run(Path("m.onnx").read_bytes(), {"features": x.astype(np.float32)})["values"]
        assert values[:, 0] == pytest.approx(expected, rel=1e-5)
