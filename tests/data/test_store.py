import gc
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cnnctl.data import DataSpec, load_data, load_samples
from cnnctl.data.cache.array_cache import ArrayCache
from cnnctl.data.decoder import workers
from cnnctl.data.preprocessing import Decoding
from cnnctl.errors import InputError, RunError
from cnnctl.tasks import Segmentation


def load(photos):
    """The stored pixels, and whether they had to be decoded."""
    calls = []
    data = load_data(DataSpec(train=photos), progress=lambda *call: calls.append(call))
    return data.train.x, bool(calls)


def test_images_are_decoded_once_and_outside_their_folder(photos):
    before = sorted(photos.rglob("*"))
    (first, built), (second, rebuilt) = load(photos), load(photos)
    assert built and not rebuilt and np.array_equal(first, second)
    assert isinstance(second, np.memmap) and sorted(photos.rglob("*")) == before


def test_identities_depend_on_the_source_alone(photos, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (20, 6, 6, 3), np.uint8)
    np.savez(tmp_path / "set.npz", x=x, y=np.arange(20) % 2)
    for source in (photos, tmp_path / "set.npz"):
        cold, warm, resized = (load_data(DataSpec(train=source, size=size)).train for size in (6, 6, 4))
        identities = cold.identities["input"]
        assert len(set(identities)) == len(cold.x)
        assert np.array_equal(identities, warm.identities["input"])
        assert np.array_equal(identities, resized.identities["input"])
        assert not np.isin(cold.input_digests["input"], resized.input_digests["input"]).any()


def test_a_change_is_noticed_despite_equal_size_and_date_and_spares_a_running_job(photos, save, empty_cache):
    path = save("photos/cat/a.bmp", np.zeros((8, 8, 3), np.uint8))
    status, (old, _) = path.stat(), load(photos)
    save("photos/cat/a.bmp", np.ones((8, 8, 3), np.uint8))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (load(photos)[0][0] == 1).all() and (old[0] == 0).all()
    assert len(list(empty_cache.rglob("*.pixels"))) == 1


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("pixels", lambda content: content[:-1]),
        ("pixels", lambda content: content[:-1] + bytes([content[-1] ^ 1])),
        ("json", lambda content: content[:20]),
        ("json", lambda content: content.replace(b'failures\\":{}', b'failures\\":{\\"3\\":\\"\\"}')),
    ],
)
def test_a_damaged_cache_is_rebuilt(photos, empty_cache, suffix, damage):
    wanted = np.array(load(photos)[0])
    (path,) = empty_cache.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    x, rebuilt = load(photos)
    assert rebuilt and np.array_equal(x, wanted)


def test_of_concurrent_runs_one_builds(photos):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(load, [photos] * 4))
    assert sum(built for _, built in results) == 1 and all(
        np.array_equal(x, results[0][0]) for x, _ in results
    )


def test_the_cache_is_as_deep_and_colourful_as_any_file(save, tmp_path):
    save("p/a/1.png", np.full((4, 4), 1, np.uint8))
    save("p/a/2.png", np.full((4, 4, 3), [1, 2, 255], np.uint8))
    save("p/a/3.png", np.full((4, 4), 1001, np.uint16))
    x, _ = load(tmp_path / "p")
    assert x.dtype == np.uint16 and x[:, 0, 0].tolist() == [[257] * 3, [257, 514, 65535], [1001] * 3]


def test_a_full_disk_is_reported_before_decoding(photos, empty_cache, monkeypatch):
    usage = shutil.disk_usage(photos)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(RunError, match=r"need 3.75 KiB.*CNNCTL_CACHE"):
        load(photos)
    assert not list(empty_cache.rglob("*.p*"))


def test_long_unused_entries_are_deleted(photos, empty_cache):
    load(photos)
    for path in empty_cache.rglob("*"):
        os.utime(path, (0, 0))
    load_data(DataSpec(train=photos, size=4))
    assert [path.stat().st_size for path in empty_cache.rglob("*.pixels")] == [20 * (4 * 4 * 3 + 16)]


def count_entries(cache):
    return len(list(cache.rglob("*.pixels")))


def test_the_least_recently_used_entries_go_first(photos, empty_cache, monkeypatch):
    def is_built(size):
        calls = []
        load_data(DataSpec(train=photos, size=size), progress=lambda *call: calls.append(call))
        gc.collect()
        return bool(calls)

    monkeypatch.setenv("CNNCTL_IMAGE_CACHE_LIMIT", "150kB")  # Two of these entries fit, but not three.
    assert is_built(30) and is_built(31)
    for path in empty_cache.rglob("*.json"):
        os.utime(path, (time.time() - 60,) * 2)
    assert not is_built(30) and is_built(32)
    assert sum(path.stat().st_size for path in empty_cache.rglob("*.pixels")) <= 150_000
    assert not is_built(30) and not is_built(32) and is_built(31)


def test_a_set_over_the_limit_is_kept_whole(save, tmp_path, monkeypatch):
    monkeypatch.setenv("CNNCTL_IMAGE_CACHE_LIMIT", "1")
    for split in ("train", "val"):
        save(f"{split}/images/a.png"), save(f"{split}/masks/a.png", np.eye(8, dtype=np.uint8))
    spec, calls = DataSpec(train=tmp_path / "train", val=tmp_path / "val"), []
    for _ in range(3):
        data = load_data(spec, None, lambda *call: calls.append(call), {"output": (Segmentation(), ())})
        assert data.train.y.sum() == data.val.y.sum() == 8
        del data
        gc.collect()
    assert len(calls) == 2  # Each split was decoded once.


def test_an_entry_that_another_run_is_writing_is_not_evicted(photos, empty_cache, monkeypatch):
    monkeypatch.setenv("CNNCTL_IMAGE_CACHE_LIMIT", "1")
    with ArrayCache.open("other", []) as cache, cache.write_entry(8) as writer:
        writer.add(np.ones((1, 8), np.uint8), np.zeros(1, np.uint64))
        load(photos)
        assert writer.finish("other").array.sum() == 8 and count_entries(empty_cache) == 2


def test_a_limit_that_is_no_size_is_refused(photos, monkeypatch):
    monkeypatch.setenv("CNNCTL_IMAGE_CACHE_LIMIT", "plenty")
    with pytest.raises(InputError, match="CNNCTL_IMAGE_CACHE_LIMIT is 'plenty'"):
        load(photos)


AT_ONCE = workers._decode_now


def after_a_pause(*arguments):
    """Or this thread would finish before any helper had started."""
    time.sleep(0.1)
    return AT_ONCE(*arguments)


@pytest.mark.parametrize("python_seconds", [0, 100], ids=["threads", "processes"])
def test_workers_decode_as_this_thread_does(photos, monkeypatch, python_seconds):
    paths, decoding = [*map(str, sorted(photos.glob("*/*"))), "absent.png"], Decoding(size=(5, 5), channels=3)
    monkeypatch.setattr(workers, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(workers, "PROCESSES_PAY_AFTER", 0)
    monkeypatch.setattr(workers, "PYTHON_SECONDS", python_seconds)
    monkeypatch.setattr(workers, "count_usable_cores", lambda: 2)
    monkeypatch.setattr(workers, "_decode_now", after_a_pause)
    chunks, whole = list(workers.decode_all(paths, decoding)), workers.decode_chunk(paths, 0, decoding)
    assert np.array_equal(np.concatenate([chunk.pixels for chunk in chunks]), whole.pixels)
    assert chunks[-1].failures == whole.failures == {20: "no such file"}


def test_evaluation_finds_the_entry_that_training_built(photos, empty_cache):
    load_samples(photos, load_data(DataSpec(train=photos, size=4)).signature)
    assert len(list(empty_cache.rglob("*.pixels"))) == 1


def test_masks_are_read_once_until_they_or_their_meaning_change(save, tmp_path, monkeypatch):
    def masks(**settings):
        outputs = {"output": (Segmentation(**settings), ())}
        return load_data(DataSpec(train=tmp_path, val="none"), outputs=outputs).train.y

    save("images/a.png"), save("masks/a.png", np.eye(8, dtype=np.uint8))
    assert masks().sum() == 8
    with monkeypatch.context() as patch:
        patch.delattr("cnnctl.data.decoder.read_mask")
        assert isinstance(masks(), np.memmap)
    assert masks(classes={"a": 1, "b": 0}).sum() == 56
    save("masks/a.png", np.tri(8, dtype=np.uint8))
    assert masks().sum() == 36


def test_splits_from_one_folder_of_batches_keep_an_entry_each(tmp_path, empty_cache):
    for name, shade in (("data_batch_1", 1), ("test_batch", 2)):
        (tmp_path / f"{name}.bin").write_bytes(bytes([0, *[shade] * 3072]))
    load_data(DataSpec(train=tmp_path, val="none", size=4).model_copy(update={"val": tmp_path}))
    assert len(list(empty_cache.rglob("*.pixels"))) == 2
