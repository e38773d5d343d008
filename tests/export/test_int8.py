import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import cnnctl
from cnnctl import InputError
from cnnctl.export.onnx.quantization import WEIGHT_LEVELS, quantize
from cnnctl.export.onnx.runtime import open_session
from cnnctl.job import load_job
from tests.runs import CLASSES, write_data
from tests.tasks.test_examples import JOBS, SMALL


def test_the_file_scores_what_the_command_prints(job, cli):
    run = cnnctl.train(job)
    for _ in range(2):  # The second export replaces the first.
        status, out, _ = cli("export", run.folder, "--to", "small.onnx", "--int8")
        assert status == 0
    model, evaluation = onnx.load("small.onnx"), cnnctl.load(run).evaluate()
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    assert json.loads({p.key: p.value for p in model.metadata_props}["classes"]) == CLASSES
    assert onnx.TensorProto.INT8 in {tensor.data_type for tensor in model.graph.initializer}

    x = np.load("tiny.npz")["x"][list(map(int, evaluation.samples)), None] / np.float32(255)
    (logits,) = open_session(model).run(None, {"images": x})
    accuracy = np.mean(logits.argmax(axis=1) == evaluation.labels)
    rows = {line.split()[0]: line.split()[1] for line in out.splitlines() if line}
    assert rows["int8"] == f"{accuracy:.2%}"
    assert rows["float32"] == f"{evaluation.scores.metrics['accuracy']:.2%}"


@pytest.mark.parametrize("name", ["segmentation", "detection", "two_heads"])
def test_the_float_model_scores_as_evaluate_does(name, tmp_path):
    path = JOBS / f"{name}.yaml"
    np.savez(tmp_path / "few.npz", **{key: x[:10] for key, x in np.load(load_job(path).data.train).items()})
    settings = [*SMALL, f"data.train={tmp_path / 'few.npz'}", "data.val=0.3", "data.augment=[]"]
    model = cnnctl.load(cnnctl.train(path, settings, out=tmp_path / "run"))
    result, expected = model.export_int8(tmp_path / "int8.onnx"), model.evaluate().scores.metrics
    assert result.float32.metrics == pytest.approx(
        {k: v for k, v in expected.items() if "loss" not in k}, abs=1e-3
    )
    model.export(tmp_path / "float.onnx")
    ports = [onnx.load(tmp_path / file).graph.output for file in ("int8.onnx", "float.onnx")]
    assert [port.name for port in ports[0]] == [port.name for port in ports[1]]


def test_biases_make_up_for_weights_that_all_round_down():
    weights = np.full((4, 64, 1, 1), 0.4 / WEIGHT_LEVELS, np.float32)
    weights[:, 0] = 1  # This sets the step, so the other weights round to zero.
    constants = {
        "w": weights,
        "b": np.zeros(4, np.float32),
        "head": np.eye(4, dtype=np.float32)[..., None, None],
    }
    nodes = [
        onnx.helper.make_node("Conv", ["x", "w", "b"], ["hidden"], "first"),
        onnx.helper.make_node("Conv", ["hidden", "head"], ["y"], "last"),
    ]
    ports = [[onnx.helper.make_tensor_value_info(n, 1, ["N", c, 4, 4])] for n, c in (("x", 64), ("y", 4))]
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(nodes, "two", *ports, tensors)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    feeds = [{"x": x} for x in np.random.default_rng(0).random((4, 8, 64, 4, 4), np.float32)]
    result = quantize(model, feeds, feeds, threads=1)
    actual, expected = (open_session(each).run(None, feeds[0])[0] for each in (result.model, model))
    assert (result.int8_layers, result.layers) == (1, 2)
    assert abs(np.mean(actual - expected)) < 0.01  # Without the correction, it would be 0.2.


def test_mistakes_are_refused_and_write_nothing(job):
    model = cnnctl.load(cnnctl.train(job, ["train.epochs=1"]))
    with pytest.raises(InputError, match=r"End the name with \.onnx"):
        model.export_int8("model.npz")
    write_data("tiny.npz", seed=1)
    with pytest.raises(InputError, match=r"has changed since training.*calibration"):
        model.export_int8("model.onnx")
    table = cnnctl.load(cnnctl.train(JOBS / "xor.yaml", ["device=reference", "train.epochs=1"]))
    with pytest.raises(InputError, match="reads a table"):
        table.export_int8("model.onnx")
    assert not list(Path().glob("model.*"))
