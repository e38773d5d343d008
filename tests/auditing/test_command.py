"""`cnnctl audit`, with a small backbone whose random weights can tell colours apart."""

import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.numpy import save_file

import cnnctl
from cnnctl.api import audits
from cnnctl.auditing import features
from cnnctl.job.model import ModelSpec
from cnnctl.training.embedding import Embedder
from cnnctl.training.step.tracing import trace_network

RNG = np.random.default_rng(0)
CLASSES = np.arange(36) % 3
X = (RNG.integers(0, 70, (36, 16, 16, 3)) + 180 * np.eye(3)[CLASSES, None, None]).astype(np.uint8)
NAMES = ["red", "green", "<b>blue"]
LAYERS = [{"type": "conv", "channels": "classes", "padding": 1}]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("backbone"), "mobilenetv3_small_050"
    (folder / "config.json").write_text(json.dumps({"architecture": name}))
    layers = ModelSpec(weights=folder).resolved_layers
    network = trace_network(layers, {"input": (1, 32, 32, 3)}, {"output": 1000}).network
    tensors = {p.name: p.to_torch(p.initialize(RNG)) for p in (*network.parameters, *network.statistics)}
    # Without batch norms that work, larger filters are needed for the signal to reach the head.
    save_file({n: a * 2.5 if a.ndim > 1 else a for n, a in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(autouse=True)
def small_and_private(tmp_path, monkeypatch):
    for module in (features, audits):
        monkeypatch.setattr(module, "LEAST_SIDE", 32)
    monkeypatch.setenv("CNNCTL_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def make_job(data, **settings):
    return {"device": "reference", "data": data, "model": {"layers": LAYERS}, **settings}


def test_audit_finds_planted_faults_and_reuses_features_once_files_are_moved(
    backbone, cli, tmp_path, monkeypatch
):
    photos = tmp_path / "photos"
    paths = [photos / NAMES[label] / f"{index}.png" for index, label in enumerate(CLASSES)]
    paths[0] = photos / "green/0.png"
    for path, pixels in zip(paths, X):
        path.parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(pixels).save(path)
    Image.fromarray(X[2] + 3).save(near := paths[2].with_name("near.png"))
    shutil.copy(paths[1], copy := paths[1].with_name("copy.png"))
    Image.new("RGB", (16, 16), "white").save(blank := photos / "red/blank.png")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(make_job({"train": "photos"})))
    before = {path: path.read_bytes() for path in photos.rglob("*.png")}

    status, output, _ = cli("audit", "job.yaml", "--weights", backbone, "--json")
    found = json.loads(output)
    assert status == 0 and before == {path: path.read_bytes() for path in photos.rglob("*.png")}
    assert found["labels"][0].items() >= {"path": str(paths[0]), "label": "green", "suggested": "red"}.items()
    assert [*map(set, found["duplicates"])] == [{str(paths[1]), str(copy)}, {str(paths[2]), str(near)}]
    assert found["outliers"][0]["path"] == str(blank)
    page = (tmp_path / "audits/job.html").read_text()
    assert "&lt;b&gt;blue" in page and "<b>blue" not in page and page.count("<img") >= 6

    paths[0].rename(photos / "red/0.png")
    blank.unlink()
    monkeypatch.setattr(Embedder, "embed", None)
    status, output, _ = cli("audit", "job.yaml", "--weights", backbone)
    assert status == 0 and "0 doubtful labels" in output and "2 sets of near-duplicates" in output


def test_masks_get_duplicates_over_all_splits_but_no_check_of_labels(backbone):
    np.savez("train.npz", x=X[:12], y=X[:12, ..., 0] // 128)
    np.savez("val.npz", x=X[11:14], y=X[11:14, ..., 0] // 128)
    job = make_job(
        {"train": "train.npz", "val": "val.npz", "resize": "patch", "size": 8}, task="segmentation"
    )
    result = cnnctl.audit(job, weights=backbone)
    assert [[(each.path, each.split) for each in copies] for copies in result.duplicates] == [
        [("val 0", "val"), ("11", "unused")]
    ]
    assert result.count == 15 and not result.are_labels_checked and "For segmentation" in result.notes[0]


def test_each_output_is_checked_by_itself(backbone):
    tags, redness = np.eye(3, dtype=np.uint8)[CLASSES], 100.0 * (CLASSES == 0)
    tags[3], redness[4] = [0, 1, 0], 1000
    np.savez("data.npz", x=X, tags=tags, redness=redness)
    layers = [{"type": "dense", "name": name, "from": "input", "units": "classes"} for name in ("a", "b")]
    outputs = {"a": {"task": "multi_label", "label": "tags"}, "b": {"task": "regression", "label": "redness"}}
    job = make_job({"train": "data.npz"}, model={"layers": layers}, outputs=outputs)
    found = {each.output: each for each in reversed(cnnctl.audit(job, weights=backbone).labels)}
    assert (found["a"].path, found["a"].label, found["b"].path, found["b"].label) == (
        "3",
        "tags2",
        "4",
        "1000",
    )


def test_a_group_shares_a_fold(backbone):
    np.savez("data.npz", x=X[:15], y=CLASSES[:15], site=np.arange(15) // 4)
    result = cnnctl.audit(make_job({"train": "data.npz", "val": 0.25, "group": "site"}), weights=backbone)
    assert "needs 5 different images, or groups" in result.notes[0]


def test_what_cannot_be_audited_is_refused(cli, tmp_path):
    np.savez("images.npz", x=X, y=CLASSES)
    np.savez("rows.npz", x=X[:, 0, 0] / 255, y=CLASSES)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(make_job({"train": "images.npz"})))
    (tmp_path / "mine.html").write_text("<p>mine")
    for arguments, cause in [
        (["data.train=rows.npz"], "holds rows of features"),
        (["--weights", "images.npz"], "not timm's weights"),
        (["--out", "mine.html"], "would destroy"),
        (["--out", "page.csv"], "End the name with .html"),
    ]:
        status, _, error = cli("audit", "job.yaml", *arguments)
        assert status == 2 and cause in error
    assert (tmp_path / "mine.html").read_text() == "<p>mine" and not (tmp_path / "audits").exists()
