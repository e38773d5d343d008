import base64
import io
import re
import struct
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

import cnnctl
from cnnctl import InputError, Interrupted, Watcher
from cnnctl.data import Data, Preprocessing, Samples, Signature
from cnnctl.report import classification
from cnnctl.report.charts import MAX_POINTS, Axis, format_metric_name, make_charts
from cnnctl.report.findings import collect_findings
from cnnctl.report.pictures import CAPTION, GAP, SIDE, encode_thumbnail
from cnnctl.tasks import Classification, Outputs, Scorer
from cnnctl.training.watcher import ForwardingWatcher
from tests.runs import CLASSES, STEPS, Stopper


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.texts, self.links = [], []
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_the_page_stands_alone_and_shows_the_best_epoch_with_names_as_text(job):
    run = cnnctl.train(job, ["optimizer.lr=1e-5", "name=<script>x"])
    page, result = Page(run.folder), cnnctl.load(run).evaluate()
    wrong = int((result.probabilities.argmax(1) != result.labels).sum())
    assert {*CLASSES, "<script>x", f"{result.scores.metrics['accuracy']:.1%}"} <= set(page.texts)
    assert run.warnings and {*run.warnings} <= set(page.texts)
    assert any(text.startswith(f"{wrong} of 15 validation") for text in page.texts)
    assert len(page.links) == 2 * wrong + 1 > 1 and all(link.startswith("data:") for link in page.links)
    assert run.folder.joinpath("job.yaml").read_text().partition("\n")[2].strip() in page.texts


def test_the_page_follows_a_longer_run_and_needs_no_validation(job):
    for epochs in (1, 2):
        run = cnnctl.train(job, [f"train.epochs={epochs}", "data.val=none"], out="run", resume=True)
        assert f"of {epochs}" in Page(run.folder).texts


def test_a_report_of_the_users_own_is_not_overwritten(job):
    (job.parent / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"report\.html"):
        cnnctl.train(job, out=".")


def test_findings_keep_the_most_confused_classes_and_the_most_confident_mistakes():
    count, rng = 300, np.random.default_rng(0)
    y, values = np.arange(count, dtype=np.int32), 9 * np.eye(count)
    values[7, 290], values[280, 3] = 12, 20
    samples = Samples({"x": rng.random((count, 2, 2, 1), np.float32)}, {"y": y}, y)
    tasks, rule = (
        {"y": Classification(classes=[f"c{i}" for i in y])},
        Preprocessing(size=(2, 2), channels=1, mean=[0], std=[1]),
    )
    data = Data(samples, samples, None, Signature(inputs={"x": rule}, outputs=tasks), "", ())
    batches = [{"y": Outputs(values[part], y[part], np.zeros(count // 2))} for part in np.split(y, 2)]
    found = collect_findings(data, Scorer(tasks, {"y": 1}), batches)["y"]
    assert [(m.sample, m.truth, m.answer) for m in found.worst] == [
        ("280", "c280", "as c3, 100%"),
        ("7", "c7", "as c290, 95%"),
    ]
    names = list(found.confusion)
    assert len(names) == classification.MATRIX_CLASSES and found.confusion["c7"][names.index("c290")] == 1
    assert found.table["c290"]["precision"] == 0.5 and len(found.table) == classification.TABLE_ROWS


@given(st.floats(0, 1e30, width=64, allow_subnormal=False), st.floats(0, 3))
def test_an_axis_holds_its_values_in_a_few_ticks(low, stretch):
    high = low * (1 + stretch)
    axis = Axis.around(low, high)
    assert 0 <= axis.place(low) <= axis.place(high) <= 100 and 2 <= len(axis.ticks) <= 8


def test_metrics_have_their_usual_spelling_and_outputs_keep_theirs():
    assert [*map(format_metric_name, ["map_50", "map_a.mean_iou"])] == ["mAP at 0.5", "mean IoU of map_a"]


def test_long_histories_are_thinned():
    history = [{"epoch": e, "train_loss": 1 / e, "val_loss": None, "lr": 0.0} for e in range(1, 5001)]
    loss, _ = make_charts(history, 5000)
    assert list(loss.lines) == ["training"] and len(loss.lines["training"]) <= MAX_POINTS
    assert loss.lines["training"][-1][0] == loss.best


@pytest.mark.parametrize(
    ("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1), ("float32", 40)]
)
def test_thumbnails_show_every_depth(dtype, white):
    url = encode_thumbnail(np.array([[[0], [white]]], dtype))
    assert np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))).tolist() == [[0, 255]]


def test_check_draws_the_augmented_batch(job, cli):
    mirrored = "data.augment=[{type: flip, direction: vertical, probability: 1}]"
    for name, setting in (("a.png", "data.augment=[]"), ("b.png", mirrored)):
        assert cli("check", job, setting, "--picture", name)[0] == 0
    a, b = (
        np.asarray(Image.open(name))[GAP : GAP + SIDE, GAP : GAP + SIDE, 0] for name in ("a.png", "b.png")
    )
    stored = np.load("tiny.npz")["x"]
    assert np.array_equal(a, b[::-1]) and (stored == a[:: SIDE // 8, :: SIDE // 8]).all(axis=(1, 2)).any()
    assert cli("check", job, "--picture", "a.png")[0] == 2
    drawn = re.search(r"sees it: (.*)", cli("check", job, "data.augment=[mixup]")[1])[1]
    assert Image.open(drawn).height == 3 * (SIDE + CAPTION + GAP) + GAP


def scalars(folder, tag):
    (content,) = (path.read_bytes() for path in (folder / "tensorboard").iterdir())
    while content:
        (size,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        yield from ((event.step, value.simple_value) for value in event.summary.value if value.tag == tag)


def test_tensorboard_gets_each_epoch_once_across_a_resumption(job):
    with pytest.raises(Interrupted):
        cnnctl.train(job, out="run", tensorboard=True, watcher=Stopper(STEPS + 1))
    run = cnnctl.train(job, out="run", resume=True, tensorboard=True)
    wanted = [(line["epoch"], pytest.approx(line["val_loss"])) for line in run.history]
    assert list(scalars(run.folder, "val_loss")) == wanted


def test_a_forwarding_watcher_passes_on_all_that_a_watcher_hears():
    assert {name for name in vars(Watcher) if name[0] != "_"} <= vars(ForwardingWatcher).keys()


def test_tensorboard_without_its_extra_is_refused_before_training(job, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    status, _, error = cli("train", job, "--tensorboard", "--out", "run")
    assert status == 2 and "[tensorboard]" in error and not (job.parent / "run").exists()
