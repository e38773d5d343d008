import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from cnnctl import InputError
from cnnctl.training.storage.checkpoint import Damaged, read_checkpoint, read_weights

CHECKPOINT = Path(__file__).parent / "format_1/arrays/last.safetensors"


def test_a_checkpoint_survives_being_written_again(tmp_path):
    first = read_checkpoint(CHECKPOINT)
    (tmp_path / "copy").write_bytes(b"".join(first.encode_pieces()))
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


def test_a_checkpoint_read_for_prediction_drops_the_optimizer_state_but_still_checks_it(tmp_path):
    whole = read_checkpoint(CHECKPOINT)
    np.testing.assert_equal(read_checkpoint(CHECKPOINT, for_resuming=False).tensors, whole.weights.tensors)
    state = max((array for name, array in whole.tensors.items() if "/history/" in name), key=np.size)
    content = CHECKPOINT.read_bytes()
    (tmp_path / "damaged").write_bytes(content.replace(state.tobytes(), bytes(state.nbytes)))
    with pytest.raises(InputError, match="checksum"):
        read_checkpoint(tmp_path / "damaged", for_resuming=False)


def test_what_was_read_outlives_a_change_to_the_file(tmp_path):
    (path := tmp_path / "copy").write_bytes(CHECKPOINT.read_bytes())
    checkpoint = read_checkpoint(path)
    path.write_bytes(bytes(path.stat().st_size))
    np.testing.assert_equal(checkpoint.tensors, read_checkpoint(CHECKPOINT).tensors)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    save_file({"bias": np.zeros(3)}, tmp_path / "later", {"cnnctl_format": "2"})
    with pytest.raises(InputError, match=r"format 2, .* Upgrade"):
        read_checkpoint(tmp_path / "later")


def test_a_pickle_is_refused(tmp_path):
    (tmp_path / "model.pt").write_bytes(pickle.dumps({"head.bias": np.zeros(3)}))
    with pytest.raises(Damaged, match="not a safetensors file"):
        read_weights(tmp_path / "model.pt")
