import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import cnnctl
from cnnctl import InputError
from cnnctl.training.storage.checkpoint import Checkpoint, Damaged, read_checkpoint, read_weights

# A run that was stopped in its second epoch. These files are never regenerated.
FORMAT_1 = Path(__file__).parent / "format_1"
CHECKPOINT = FORMAT_1 / "last.safetensors"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_bytes())


def test_format_1_still_predicts():
    model = cnnctl.load(CHECKPOINT)
    scores = model.evaluate(FORMAT_1 / "tiny.npz").scores
    assert model.classes == EXPECTED["classes"]
    assert scores.metrics == pytest.approx(EXPECTED["metrics"], rel=1e-4)


def test_format_1_still_resumes(tmp_path):
    for name in ("last.safetensors", "metrics.jsonl"):
        shutil.copy(FORMAT_1 / name, tmp_path)
    run = cnnctl.train(FORMAT_1 / "tiny.yaml", out=tmp_path, resume=True)
    assert [line["val_loss"] for line in run.history] == pytest.approx(EXPECTED["val_losses"], rel=1e-3)


def test_a_checkpoint_survives_being_written_again(tmp_path):
    first = read_checkpoint(CHECKPOINT)
    (tmp_path / "copy").write_bytes(b"".join(first.pieces()))
    second = read_checkpoint(tmp_path / "copy")
    assert second.record == first.record
    np.testing.assert_equal(second.tensors, first.tensors)


def test_any_damage_is_named(tmp_path):
    content, path, rng = CHECKPOINT.read_bytes(), tmp_path / "damaged", np.random.default_rng(0)
    header = 8 + int.from_bytes(content[:8], "little")
    for place in [*range(8), *rng.integers(8, header, 300), *rng.integers(header, len(content), 20)]:
        flipped = bytearray(content)
        flipped[place] ^= 1 << rng.integers(8)
        for damaged in (flipped, content[:place]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match="damaged"):
                read_checkpoint(path)


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    checkpoint = read_checkpoint(CHECKPOINT)
    with monkeypatch.context() as patch:
        patch.setattr("cnnctl.training.storage.checkpoint.FORMAT", 2)
        (tmp_path / "later").write_bytes(b"".join(Checkpoint(checkpoint.record, checkpoint.tensors).pieces()))
    with pytest.raises(InputError, match=r"format 2, .* Upgrade"):
        read_checkpoint(tmp_path / "later")


def test_a_pickle_is_refused(tmp_path):
    (tmp_path / "model.pt").write_bytes(pickle.dumps({"head.bias": np.zeros(3)}))
    with pytest.raises(Damaged, match="not a safetensors file"):
        read_weights(tmp_path / "model.pt")
