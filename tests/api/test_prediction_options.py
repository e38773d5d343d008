"""Test-time augmentation, thresholds, embeddings and Grad-CAM."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional

import cnnctl
from cnnctl import InputError
from cnnctl.data.decoder import convert_picture
from cnnctl.data.decoder.convert import to_picture
from cnnctl.data.preprocessing import Decoding
from cnnctl.report.heat_maps import undo_resize
from cnnctl.tasks import Classification, MultiLabel
from cnnctl.training.storage.checkpoint import read_checkpoint

X = np.random.default_rng(0).integers(0, 256, (24, 8, 12, 3), np.uint8)
FLIPS = ["flip", {"type": "flip", "direction": "vertical"}]
CLASSIFIER = [
    {"type": "conv", "name": "stem", "channels": 6, "stride": 2, "padding": 1},
    "relu",
    {"type": "dense", "name": "hidden", "units": 7},
    "tanh",
    {"type": "dense", "name": "head", "units": "classes"},
]
SEGMENTER = [{"type": "conv", "channels": 5}, "relu", {"type": "conv", "channels": "classes"}]


def train(folder, layers, y, task="classification", x=X, **data):
    np.savez(folder / "data.npz", x=x, y=y)
    data = {"train": folder / "data.npz", "val": "none", "augment": FLIPS, **data}
    job = {"device": "reference", "task": task, "data": data, "model": {"layers": layers}}
    return cnnctl.train(job, ["train.epochs=1", "train.batch_size=8"], out=folder / "run").folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return train(tmp_path_factory.mktemp("classes"), CLASSIFIER, np.arange(24) % 3)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return train(tmp_path_factory.mktemp("masks"), SEGMENTER, X[..., 0] // 86, "segmentation")


def run_in_pytorch(run, x):
    """Return the classifier's feature map, its hidden features and its logits."""
    weights = {
        name: torch.tensor(array).double()
        for name, array in read_checkpoint(run / "best.safetensors").weights.tensors.items()
    }
    stem, hidden, head = (
        (weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in ("stem", "hidden", "head")
    )
    rule = cnnctl.load(run).preprocessing
    images = torch.tensor((x / 255 - rule.mean) / rule.std).permute(0, 3, 1, 2).requires_grad_()
    feature_map = functional.conv2d(images, *stem, stride=2, padding=1).relu()
    features = functional.linear(feature_map.flatten(1), *hidden).tanh()
    return feature_map, features, functional.linear(features, *head)


def list_views(x):
    return [x, x[:, ::-1], x[:, :, ::-1], x[:, ::-1, ::-1]]


def test_grad_cam_agrees_with_pytorch_for_the_class_that_is_answered(classifier, device):
    model = cnnctl.load(classifier, [f"device={device}", "precision=float32"])
    explanations = list(model.explain(X[:7], thresholds={2: 0.3}))
    answered = [int(each.answer.classes[0]) for each in explanations]
    feature_map, _, logits = run_in_pytorch(classifier, X[:7])
    (gradient,) = torch.autograd.grad(logits[range(7), answered].sum(), feature_map)
    expected = (gradient.mean((2, 3), keepdim=True) * feature_map).sum(1).relu().detach().numpy()
    assert answered != logits.argmax(1).tolist() and [each.name for each in explanations] == [
        *map(str, answered)
    ]
    assert abs(np.stack([each.heat for each in explanations]) - expected).max() < 1e-4 * expected.max()


@settings(max_examples=30)
@given(
    st.sampled_from(["stretch", "crop", "pad"]), st.integers(40, 120), st.integers(40, 120), st.integers(0, 9)
)
def test_heat_lies_where_the_network_saw_it(resize, height, width, shift):
    image = np.zeros((height, width, 1), np.uint8)
    y, x = height // 2 - shift // 2, width // 2 + shift // 2
    image[y - 3 : y + 4, x - 3 : x + 4] = 255
    rule = Decoding(size=(48, 64), channels=1, resize=resize)
    back = undo_resize(convert_picture(to_picture(image), rule)[..., 0], rule, (height, width))
    assert np.isnan(back).any() <= (resize == "crop")
    weights = np.nan_to_num(back) / np.nansum(back)
    assert (np.indices(back.shape) * weights).sum(axis=(1, 2)) == pytest.approx([y, x], abs=1)


def test_predict_writes_a_picture_of_each_image_at_its_own_size(classifier, cli, tmp_path):
    for name, size in (("a/1.png", (30, 20)), ("b/1.jpg", (9, 40))):
        (tmp_path / "new" / name).parent.mkdir(parents=True)
        Image.fromarray(X[0]).resize(size).save(tmp_path / "new" / name)
    arguments = ["predict", classifier, tmp_path / "new", "--explain", tmp_path / "why"]
    files = [answer["explanation"] for answer in json.loads(cli(*arguments, "--json")[1])]
    assert {Path(file).name: Image.open(file).size for file in files} == {
        "1.png": (30, 20),
        "1-2.png": (9, 40),
    }
    status, _, error = cli(*arguments)
    assert status == 2 and "not an empty folder" in error


def test_tta_averages_the_logits_and_scores_that_average(classifier, device):
    logits = (
        torch.stack([run_in_pytorch(classifier, view.copy())[2] for view in list_views(X)]).mean(0).detach()
    )
    model = cnnctl.load(classifier, [f"device={device}", "precision=float32"])
    result = model.evaluate(classifier.parent / "data.npz", tta=True)
    assert result.probabilities == pytest.approx(logits.softmax(1).numpy(), abs=1e-5)
    loss = functional.cross_entropy(logits, torch.arange(24) % 3)
    assert result.scores.metrics["loss"] == pytest.approx(float(loss), abs=1e-5)
    assert model.predict(X, tta=True)[5].probabilities[0] == pytest.approx(result.probabilities[5].max())


@pytest.mark.parametrize("tta", [False, True])
def test_with_tta_the_mask_of_a_flipped_image_is_the_flipped_mask(segmenter, tta):
    model = cnnctl.load(segmenter)
    first, *others = (np.stack([each.mask for each in model.predict(x, tta=tta)]) for x in list_views(X[:2]))
    assert np.array_equal(others, list_views(first)[1:]) == tta


def test_tta_averages_each_cell_of_a_detector_with_its_mirror_images(tmp_path, cli):
    layers = []
    for stride in (2, 4):
        layers += [
            {"type": "conv", "name": f"{name}{stride}", "from": "input", "channels": width, "stride": stride}
            | {"kernel": stride, "padding": 0, "init": {"type": "normal", "std": 0.1}}
            for name, width in (("scores", "classes"), ("boxes", 4))
        ]
    layers += [{"type": "detect", "name": "cells", "from": [x["name"] for x in layers], "strides": [2, 4]}]
    boxes = np.array([[[1, 1, 6, 5, 0], [5, 2, 11, 7, 1]]] * 24, np.float32)
    run = train(tmp_path, layers, boxes, "detection")
    model = cnnctl.load(run)

    restored = []
    for x, (down, across) in zip(list_views(X[:1]), [(1, 1), (-1, 1), (1, -1), (-1, -1)]):
        fine, coarse = np.split(model.inspect(x, "cells")[0].values[:, 0], [24])
        grids = [fine.reshape(4, 6, 6)[::down, ::across], coarse.reshape(2, 3, 6)[::down, ::across]]
        cells = np.concatenate([grid.reshape(-1, 6) for grid in grids])
        for step, side, edges in ((down, 8, [1, 3]), (across, 12, [0, 2])):
            cells[:, edges] = cells[:, edges] if step > 0 else side - cells[:, edges[::-1]]
        restored.append(cells)
    corners, logits = np.split(np.array(restored), [4], axis=2)
    weights = 1 / (1 + np.exp(-logits.max(axis=2, keepdims=True)))
    expected = ((corners * weights).sum(axis=0) / weights.sum(axis=0)).clip(0, [12, 8, 12, 8])
    scores = 1 / (1 + np.exp(-logits.mean(axis=0)))

    (found,) = model.predict(X[:1], tta=True)
    assert len(found.boxes) > 1
    for box, name, score in zip(found.boxes, found.classes, found.scores):
        cell = abs(scores[:, int(name)] - score).argmin()
        assert [score, *box] == pytest.approx([scores[cell, int(name)], *expected[cell]], abs=1e-3)
    drawn = cli("predict", run, tmp_path / "data.npz", "--tta", "--draw", tmp_path / "drawn", "--json")[1]
    assert json.loads(drawn)[0]["scores"] == pytest.approx(found.scores)
    assert np.isfinite(model.evaluate(tmp_path / "data.npz", tta=True).scores.metrics["loss"])


@pytest.mark.parametrize(
    ("thresholds", "order"), [({}, "abc"), ({2: 0.2}, "cab"), ({0: 0.6}, "bca"), ({1: 0.3, 2: 0.1}, "bca")]
)
def test_a_class_is_answered_exactly_from_its_threshold_on(thresholds, order):
    task, probabilities = Classification(classes=[*"abc"]), {"a": 0.5, "b": 0.3, "c": 0.2}
    answer = task.with_thresholds(thresholds).make_prediction("", np.array([*probabilities.values()]), 3)
    assert answer.classes == [*order] and answer.probabilities == [probabilities[name] for name in order]


def test_a_threshold_replaces_the_jobs_for_one_label():
    task = MultiLabel(classes=[*"abc"]).with_thresholds({0: 0.9, 1: 0.2})
    assert task.make_prediction("", np.array([0.8, 0.2, 0.6]), 1).classes == ["c", "b"]


def test_a_threshold_moves_a_masks_border(segmenter):
    model = cnnctl.load(segmenter)
    shares = [model.predict(X[0], thresholds={"1": p})[0].shares["1"] for p in (0, 0.3, 0.4, 1)]
    assert 1 == shares[0] > shares[1] > shares[2] > shares[3] == 0


def test_embed_writes_the_input_of_the_head_and_replaces_only_its_own_file(classifier, cli, tmp_path):
    data, file = classifier.parent / "data.npz", tmp_path / "features.npz"
    assert [cli("embed", classifier, data, "--to", file)[0] for _ in range(2)] == [0, 0]
    assert np.load(file)["paths"].tolist() == [*map(str, range(24))]
    assert np.load(file)["embeddings"] == pytest.approx(
        run_in_pytorch(classifier, X)[1].detach().numpy(), abs=1e-5
    )
    np.savez(file, paths=["mine"], embeddings=[[1]])
    assert cli("embed", classifier, data, "--to", file)[0] == 2 and np.load(file)["paths"] == ["mine"]


def test_a_segmenter_embeds_the_mean_over_its_pixels_and_tiles(tmp_path):
    run = train(tmp_path, SEGMENTER, X[..., 0] // 86, "segmentation", resize="patch", size=4)
    model = cnnctl.load(run)
    tiles = [model.inspect(X[0, :4, left : left + 4], "relu1")[0].values for left in (0, 4)]
    assert model.embed(X[0, :4, :8]).embeddings[0] == pytest.approx(np.mean(tiles, axis=(0, 1, 2)), abs=1e-6)


def test_a_backbone_under_a_decoder_gives_its_own_features(tmp_path):
    backbone = [CLASSIFIER[0], {"type": "relu", "name": "last"}]
    run = train(tmp_path, [*backbone, "global_avg_pool", CLASSIFIER[-1]], X[..., 0] // 86, "segmentation")
    model = cnnctl.load(run)
    expected = model.inspect(X[0], "last")[0].values.mean(axis=(0, 1))
    assert model.embed(X[0]).embeddings[0] == pytest.approx(expected, abs=1e-6)


def test_explaining_one_output_still_writes_the_masks_of_another(tmp_path, cli):
    np.savez(tmp_path / "data.npz", x=X, kind=np.arange(24) % 2, mask=X[..., 0] // 128)
    layers = [
        {"type": "conv", "name": "mask", "channels": "classes"},
        {"type": "dense", "name": "kind", "units": "classes"},
    ]
    outputs = {"kind": {"label": "kind"}, "mask": {"task": "segmentation", "label": "mask"}}
    job = {"device": "reference", "data": {"train": tmp_path / "data.npz"}, "model": {"layers": layers}}
    run = cnnctl.train(job | {"outputs": outputs}, ["train.epochs=1"], out=tmp_path / "run")
    folders = ["--explain", tmp_path / "why", "--masks", tmp_path / "found"]
    first = json.loads(cli("predict", run, tmp_path / "data.npz", *folders, "--json")[1])[0]
    assert Image.open(first["outputs"]["mask"]["mask"]).size == Image.open(first["explanation"]).size


def test_evaluate_counts_the_samples_that_trained_the_model(classifier, cli, tmp_path):
    np.savez(tmp_path / "mixed.npz", x=np.concatenate([X[:2], 255 - X[:4]]), y=np.arange(6) % 3)
    assert (
        "2 of the 6 samples are also in the training"
        in cli("evaluate", classifier, tmp_path / "mixed.npz")[2]
    )


def test_a_similarity_model_embeds_single_images_as_it_compares_them(tmp_path):
    np.savez(tmp_path / "pairs.npz", a=X, b=X[::-1], y=np.arange(24) % 2)
    layers = [
        {"type": "dense", "name": "left", "from": "a", "units": 4},
        {"type": "dense", "name": "right", "from": "b", "units": 4, "share": "left"},
        {"type": "distance", "from": ["left", "right"]},
    ]
    data = {"train": tmp_path / "pairs.npz", "val": "none", "inputs": {"a": "a", "b": "b"}, "label": "y"}
    job = {"device": "reference", "data": data, "model": {"layers": layers}, "loss": "contrastive"}
    model = cnnctl.load(cnnctl.train(job, ["train.epochs=1"], out=tmp_path / "run"))
    first, second = model.embed(X[:2]).embeddings
    distance = model.predict({"a": X[0], "b": X[1]})[0].distance
    assert np.linalg.norm(first - second) == pytest.approx(distance, rel=1e-4)
    with pytest.raises(InputError, match="this model does similarity"):
        model.predict({"a": X[0], "b": X[1]}, thresholds={"same": 0.5})


def test_options_without_a_meaning_are_refused(classifier, segmenter, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flat = train(tmp_path, CLASSIFIER[-1:], np.arange(24) % 3, augment=[])
    for run, options, cause in [
        (flat, ["--tta"], "trained with none"),
        (flat, ["--explain", "why"], "needs a feature map"),
        (segmenter, ["--explain", "why"], "this model does segmentation"),
        (classifier, ["--threshold", "7=0.5"], "unknown class '7'"),
        (classifier, ["--threshold", "1=50"], "out of range"),
        (classifier, ["--threshold", "1"], "write it as CLASS=0.99"),
    ]:
        status, _, error = cli("predict", run, "data.npz", *options)
        assert status == 2 and cause in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "run"]
    for thresholds in (0.5, {"1": "0.5"}):
        with pytest.raises(InputError, match="map classes to numbers"):
            cnnctl.load(classifier).predict(X, thresholds=thresholds)
