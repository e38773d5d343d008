import signal
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

import cnnctl
from cnnctl import InputError
from cnnctl.layers import Pointwise
from cnnctl.training.storage.checkpoint import read_checkpoint
from tests.runs import Notes, outcome

pytestmark = pytest.mark.usefixtures("job")
LAYERS = [{"type": "dense", "units": 4}, "tanh", {"type": "dense", "units": "classes"}]


class Quartic(Pointwise):
    type: Literal["quartic"] = "quartic"

    def formula(self, output, target):
        return (output - target) * (output - target) * (output - target) * (output - target)


def table(text=None, rows=60, **settings):
    """By default y = 500 + 30 a, where the column a has a mean that float32 would lose it in."""
    noise = np.random.default_rng(0).standard_normal(rows).tolist()
    lines = "".join(f"{1e9 + a},7,{500 + 30 * a}\n" for a in noise)
    Path("t.csv").write_bytes((text or "a,same,y\n" + lines).encode())
    data = {"train": "t.csv", "label": "y", **settings.pop("data", {})}
    train = {"epochs": 80, "batch_size": "full", **settings.pop("train", {})}
    usual = {"device": "reference", "model": {"layers": LAYERS}, "optimizer": "rprop", "loss": "mse"}
    return usual | {"data": data, "train": train} | settings


@pytest.mark.parametrize(
    "text",
    [
        "a,b,y\n1.5,2,3\n4,-5e1,6\n",
        "\ufeffA;B;Y\r\n1,5;2;3\r\n;;\r\n\r\n4;-50,0;6",
        "Results, 2020\n\na,b,y,,\n 1.5 ,2,3,,\n4,-50,6,,\n",
        ',400,410,y\n0,"1,5",2,3\n1,4,-50,6\n',
    ],
)
def test_a_table_gives_the_same_however_it_was_saved(text):
    train = cnnctl.check(table(text, data={"val": "none"})).data.train
    assert train.x[:, 0, 0].tolist() == [[1.5, 2], [4, -50]] and train.y.tolist() == [[3], [6]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,y\n1,2\n\n3,\n", "line 4, column 'y': the cell is empty"),
        ("a,y\n1,2\n2,n/a\n", "line 3, column 'y': 'n/a' is not"),
        ("a,y\n1,2\ninf,3\n", "line 3, column 'a'"),
        ("a,y\n1,2\n2020_01,3\n", "line 3, column 'a'"),
        ('a,y\n"1,234",2\n', "thousands or decimals"),
        ("a;y\n1,5;2\n1.23;3\n", "has a comma"),
        ("a;y\n1,5;950\n2;9.500\n", "line 3, column 'y': does the point"),
        ('a,y\n"x\ny",1\n', "line 2, column 'a'"),
        ('a,y\n"1\n",1\n2,x\n', "line 4, column 'y'"),
        ("0,1,2,3\n5,6,7,8\n", "line 1: is this a header"),
    ],
)
def test_a_bad_cell_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        cnnctl.check(table(text))


def test_a_column_of_ids_is_left_out_unless_the_job_names_it():
    job = table("id,a,y\n" + "".join(f"{3 * i},{i % 3},{i / 7}\n" for i in range(30)))
    assert cnnctl.check(job).data.preprocessing.columns == ("a",)
    assert cnnctl.check(job, {"data.features": ["id", "a"]}).data.preprocessing.columns == ("id", "a")


def test_a_total_is_refused_although_its_title_is_in_a_column_that_is_left_out():
    rows = "".join(f"town{i},{i % 3},{i / 7}\n" for i in range(30))
    with pytest.raises(InputError, match="line 32: the row of 'Total' looks like a total"):
        cnnctl.check(table(f"name,a,y\n{rows}Total,30,62.1\n"))


def test_an_id_is_flagged_and_init_leaves_it_out():
    cnnctl.check(
        table("n,a,y\n" + "".join(f"{i},{i % 3},{i / 7}\n" for i in range(30))), watcher=(notes := Notes())
    )
    data = cnnctl.check(cnnctl.init("t.csv").path).data
    assert "'n' looks like an id" in notes.text
    assert (data.preprocessing.columns, data.signature.task.type) == (("a",), "regression")


@pytest.mark.parametrize("loss", ["mse", "quartic"])
def test_answers_are_in_the_tables_units_whatever_its_columns_order(loss):
    model = cnnctl.load(cnnctl.train(table(loss=loss, precision="float32")))
    Path("new.csv").write_text(f"SAME,note,a\n7,x,{1e9 + 0.5}\n7,y,{1e9 - 1}\n")
    assert [p.values["y"] for p in model.predict("new.csv")] == pytest.approx([515, 470], abs=4)
    assert read_checkpoint(model.path).record.parameter_versions["dense1.bias"] > 0


def test_a_large_full_batch_is_sliced_exactly_but_never_through_a_batch_norm():
    job = table(rows=5000, optimizer={"type": "sgd", "lr": 0.1}, train={"epochs": 3})
    sliced, whole = (cnnctl.train(job, more).history[-1] for more in ([], ["train.micro_batch=5000"]))
    assert cnnctl.check(job).summary.batching.slices == 2
    assert sliced["val_loss"] == pytest.approx(whole["val_loss"], rel=1e-10)
    job["model"] = {"layers": ["batch_norm", *LAYERS]}
    assert cnnctl.check(job).summary.batching.slices == 1
    with pytest.raises(InputError, match="cannot be exact"):
        cnnctl.check(job, ["train.micro_batch=100"])


@pytest.mark.parametrize("train", [{"epochs": 150}, {"batch_size": 16, "patience": 3, "ema": 0.5}])
def test_many_epochs_in_one_call_give_the_same_bits(device, train):
    class Rounds(cnnctl.Watcher):
        count = 0

        def stepped(self, status):
            self.count += 1

    job, together, apart = table(device=device, train=train, data={"val": 0.3}), Rounds(), Rounds()
    first = cnnctl.train(job, watcher=together)
    second = cnnctl.train(
        job, ["train.checkpoint_every=0.9"], watcher=apart
    )  # This needs the host too often.
    assert together.count == 0 < apart.count
    assert outcome(first.folder) == outcome(second.folder)


def test_such_a_run_stops_on_a_signal_and_resumes_exactly():
    class Impatient(cnnctl.Watcher):
        def epoch_ended(self, metrics, best):
            signal.raise_signal(signal.SIGUSR1)

    job = table(train={"epochs": 140})
    with pytest.raises(cnnctl.Interrupted):
        cnnctl.train(job, out="run", watcher=Impatient())
    assert outcome(cnnctl.train(job, out="run", resume=True).folder) == outcome(cnnctl.train(job).folder)


def test_such_a_run_keeps_its_last_finite_epoch():
    with pytest.raises(cnnctl.RunError, match="NaN or infinite"):
        cnnctl.train(table(optimizer={"type": "sgd", "lr": 1e9}), out="run")
    last = read_checkpoint(Path("run/last.safetensors"))
    assert last.record.progress.epoch and all(np.isfinite(array).all() for array in last.tensors.values())


def test_a_run_whose_plug_in_is_gone_says_so(monkeypatch):
    run = cnnctl.train(table(loss="quartic", task="regression", train={"epochs": 1}))
    with pytest.raises(InputError, match=r"^the override"):
        cnnctl.load(run, "threads=0").evaluate()
    monkeypatch.delitem(Pointwise.registry, "quartic")
    with pytest.raises(InputError, match=r"(?s)best.safetensors .* plug-in .*'quartic'"):
        cnnctl.load(run).evaluate()


def test_y_is_a_feature_beside_a_label_but_may_be_the_target_beside_a_category():
    def features(header):
        job = table(f"{header}\n1,2,3\n4,5,6\n", data={"label": None, "val": "none"})
        return cnnctl.check(job).data.preprocessing.columns

    assert features("x,y,label") == ("x", "y")
    with pytest.raises(InputError, match="cannot tell which column"):
        features("x,y,category")
