"""The command: fine-tuning its result, and what it does with files that it cannot take."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import cnnctl
from cnnctl import InputError, RunError
from cnnctl.importer import operators
from cnnctl.importer.patterns import activations
from tests.importer.models import read_layers, write_model
from tests.runs import Notes, write_data

W = np.random.default_rng(0).normal(size=(3, 3, 1, 1))
SHAPE = ["N", 3, 4, 4]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_model(Path("m.onnx"), [("Conv", "x w", "y")], SHAPE, w=W)


def test_an_export_comes_back_and_is_fine_tuned_for_other_classes(job, cli):
    original = cnnctl.load(cnnctl.train(job, ["device=reference", "train.epochs=1"]))
    original.export("m.onnx")
    status, text, _ = cli("import", "m.onnx", "--out", "nets/net.yaml")
    assert status == 0 and "nets/net.safetensors" in text
    assert [layer.name for layer in read_layers(Path("nets/net.yaml"))] == ["stem", "norm", None, "head"]

    Path("tuned.yaml").write_text("extends: nets/net.yaml\ndevice: reference\ndata: {train: tiny.npz}\n")
    still = ["train.epochs=1", "model.lr_mult={'*': 0, head: 1}", "optimizer.lr=1e-12"]
    x = np.load("tiny.npz")["x"][:4, :, :, None]
    same = cnnctl.load(cnnctl.train("tuned.yaml", still))
    for ours, theirs in zip(same.predict(x), original.predict(x)):
        assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-4)

    np.savez("other.npz", x=np.load(write_data("other.npz"))["x"], y=np.arange(64) % 5)
    notes = Notes()
    tuned = cnnctl.load(cnnctl.train("tuned.yaml", ["data.train=other.npz", "train.epochs=1"], watcher=notes))
    assert len(tuned.classes) == 5 and "new: head.weight, head.bias" in notes.text


def test_an_export_that_takes_any_size_comes_back_with_the_size_that_it_trained_on(job):
    layers = "[{type: conv, channels: 2}, global_avg_pool, {type: dense, units: classes}]"
    run = cnnctl.train(job, ["device=reference", "train.epochs=1", f"model.layers={layers}"])
    cnnctl.load(run).export("m.onnx")
    assert "size: [8, 8]" in cnnctl.import_onnx("m.onnx", "n.yaml").path.read_text()


def test_all_missing_ops_are_named_at_once(model, cli):
    nodes = [
        ("Softplus", "x", "a", {"name": "first"}),
        ("Pad", "a pads", "b", {"name": "mirror", "mode": "reflect"}),
        ("Conv", "b w", "c"),
        ("Softplus", "c", "d", {"name": "\x1b[2Jsecond"}),
        ("Resize", "d  scales", "e", {"name": "cubic", "mode": "cubic"}),
        ("Cos", "e", "y"),
    ]
    write_model(model, nodes, SHAPE, w=W, pads=[0, 0, 1, 1] * 2, scales=[1.0, 1, 2, 2])
    status, _, error = cli("import", model, "--out", "n.yaml")
    assert status == 2 and list(Path().iterdir()) == [model]
    assert error.splitlines()[1:] == [
        r"  Softplus: 'first', '\x1b[2Jsecond'",
        "  Pad with anything but zeros: 'mirror'",
        "  Resize other than nearest or bilinear, by one whole factor: 'cubic'",
        "  Cos: 'y'",
    ]


def test_ops_that_onnxruntime_lacks_too_are_named(model):
    write_model(model, [("Magic", "x", "a", {"domain": "acme"}), ("Cos", "a", "y")], SHAPE)
    with pytest.raises(InputError, match=r"acme\.Magic: 'a'\n  Cos: 'y'"):
        cnnctl.import_onnx(model, "n.yaml")


@pytest.mark.parametrize(
    ("depth", "innermost", "refusal"),
    [(2, "Relu", None), (60, "Relu", "over the limit of 50,000 nodes"), (2, "f2", "calls itself")],
)
def test_functions_are_inlined_only_within_the_limits(model, depth, innermost, refusal):
    def call(op, source, result):
        return onnx.helper.make_node(op, [source], [result], domain="" if op == "Relu" else "own")

    write_model(model, [("Conv", "x w", "a"), (f"f{depth}", "a", "y", {"domain": "own"})], SHAPE, w=W)
    proto = onnx.load(model)
    proto.opset_import.append(onnx.helper.make_opsetid("own", 1))
    for level in range(1, depth + 1):
        inner = f"f{level - 1}" if level > 1 else innermost
        body = [call(inner, "p", "q"), call(inner, "q", "r")]
        function = onnx.helper.make_function("own", f"f{level}", ["p"], ["r"], body, proto.opset_import)
        proto.functions.append(function)
    onnx.save(proto, model)
    if refusal:
        with pytest.raises(InputError, match=refusal):
            cnnctl.import_onnx(model, "n.yaml")
    else:
        assert cnnctl.import_onnx(model, "n.yaml").error < 1e-6


def test_names_stay_text(model):
    names = ["a\n  weights: /x # $b", "true", "1e3", "input", "same", "same", "é" * 5000]
    nodes = [
        ("Conv", f"x{i or ''} w", f"x{i + 1}", {"name": f"{i}/{name}/Conv"}) for i, name in enumerate(names)
    ]
    write_model(model, [*nodes, ("Identity", "x7", "y")], SHAPE, w=W)
    layers = read_layers(cnnctl.import_onnx(model, "n.yaml").path)
    assert [layer.name for layer in layers] == [
        "x.b",
        "true",
        "layer1e3",
        "input_2",
        "same",
        "same_2",
        "conv7",
    ]


@pytest.mark.parametrize("location", ["data.bin", "../data.bin", "absolute", "link.bin", "missing.bin"])
def test_external_data_is_read_only_from_the_models_folder(location, model):
    Path("inner").mkdir()
    onnx.save(
        onnx.load(model), "inner/m.onnx", save_as_external_data=True, location="data.bin", size_threshold=0
    )
    Path("data.bin").write_bytes(Path("inner/data.bin").read_bytes())
    Path("inner/link.bin").symlink_to("../data.bin")
    proto = onnx.load("inner/m.onnx", load_external_data=False)
    entry = next(entry for entry in proto.graph.initializer[0].external_data if entry.key == "location")
    entry.value = str(Path("data.bin").resolve()) if location == "absolute" else location
    Path("inner/m.onnx").write_bytes(proto.SerializeToString())
    if location == "data.bin":
        assert cnnctl.import_onnx("inner/m.onnx", "n.yaml").error < 1e-6
    else:
        with pytest.raises(
            InputError, match="Put that file" if "missing" in location else "outside its folder"
        ):
            cnnctl.import_onnx("inner/m.onnx", "n.yaml")


def test_it_replaces_only_its_own_unedited_files(model):
    for _ in range(2):
        result = cnnctl.import_onnx(model, "n.yaml")
    result.path.write_text(result.path.read_text() + "    - relu\n")
    Path("theirs.safetensors").write_text("precious")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for out in ("n.yaml", "theirs.yaml", "m.onnx"):
        with pytest.raises(InputError, match=r"would destroy|end the name"):
            cnnctl.import_onnx(model, out)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_wrong_translation_writes_nothing(model, monkeypatch):
    write_model(model, [("Conv", "x w", "a"), ("Neg", "a", "y")], SHAPE, w=W)
    for module in (operators, activations):  # One that was first imported during the test would stay wrong.
        monkeypatch.setattr(module, "make_affine", lambda x, *_: x.add("relu"))
    with pytest.raises(RunError, match="differs from the model's 'y'"):
        cnnctl.import_onnx(model, "n.yaml")
    assert list(Path().iterdir()) == [model]


def test_the_size_applies_where_the_model_leaves_it_open(model, cli):
    assert "only images of 4x4" in cli("import", model, "--out", "n.yaml", "--size", "8")[2]
    write_model(model, [("Conv", "x w", "y")], ["N", 3, "H", "W"], w=W)
    assert cli("import", model, "--out", "n.yaml", "--size", "6x8")[0] == 0
    assert "size: [6, 8]" in Path("n.yaml").read_text()


def test_a_damaged_file_is_an_input_error_or_still_imports(model):
    nodes = [("Conv", "x w", "a", {"strides": [1, 1]}), ("Relu", "a", "b"), ("Flatten", "b", "y")]
    whole, rng = write_model(model, nodes, SHAPE, w=W).read_bytes(), np.random.default_rng(0)
    refused = 0
    for place in range(0, len(whole), 2):
        model.write_bytes(whole[:place] + bytes([rng.integers(256)]) + whole[place + 1 :])
        try:
            cnnctl.import_onnx(model, "n.yaml")
        except InputError:
            refused += 1
    assert refused > len(whole) / 4
