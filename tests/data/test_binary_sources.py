import contextlib
import functools
import gzip
import hashlib
import http.server
import io
import struct
import tarfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from cnnctl.data import DataSpec, download, load_data
from cnnctl.data.layouts import read_source
from cnnctl.data.sources import Columns, known
from cnnctl.errors import InputError, RunError

X = np.random.default_rng(0).integers(0, 256, (6, 4, 5), np.uint8)
Y = np.array([0, 1, 2, 0, 1, 2], np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (6, 32, 32, 3), np.uint8)


def idx(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def cifar(*labels, images=COLOUR):
    return np.column_stack([*labels, images.transpose(0, 3, 1, 2).reshape(6, -1)]).tobytes()


def npz(write=np.savez, **arrays):
    write(content := io.BytesIO(), **arrays)
    return content.getvalue()


@pytest.fixture
def read(tmp_path):
    """Writes files, and reads the first."""

    def read(files):
        for name, content in files.items():
            content is None or (tmp_path / name).write_bytes(content)
        source = read_source(tmp_path / next(iter(files)), Columns())
        return SimpleNamespace(images=source.images, labels=source.annotations["output"].read_classes())

    return read


@pytest.mark.parametrize(
    "files",
    [
        {"a-images-idx3-ubyte": idx(X), "a-labels-idx1-ubyte": idx(Y)},
        {"a-images-idx3-ubyte.gz": gzip.compress(idx(X)), "a-labels-idx1-ubyte": idx(Y)},
        {"a-images.idx3-ubyte": idx(X), "a-labels.idx1-ubyte.gz": gzip.compress(idx(Y))},
        {"a-images.gz": idx(X.astype(">f4"), 0x0D), "a-labels.gz": idx(Y.astype(">i4"), 0x0C)},
        {"a.npz": npz(x=X, y=Y)},
        {"a.NPZ": npz(np.savez_compressed, x=np.asfortranarray(X[..., None], int), y=Y[:, None] * 1.0)},
    ],
)
def test_arrays_are_read_however_they_were_saved(read, files):
    source = read(files)
    assert np.array_equal(source.images, X[..., None]) and source.images.flags.c_contiguous
    assert source.labels.names == ("0", "1", "2") and np.array_equal(source.labels.y, Y)


@pytest.mark.parametrize(
    ("arrays", "names"),
    [
        ({"y": Y + 1}, ("1", "2", "3")),
        ({"y": np.array([-1, 2, 10])[Y]}, ("-1", "2", "10")),
        ({"y": np.array([b"007", b"NA", b"no"])[Y]}, ("007", "NA", "no")),
        ({"y": Y, "classes": ["z", "y", "x", "unused"]}, ("z", "y", "x", "unused")),
        ({"y": np.array(["z", "y", "x"])[Y], "classes": ["z", "y", "x"]}, ("z", "y", "x")),
    ],
)
def test_labels_keep_their_names(read, arrays, names):
    labels = read({"a.npz": npz(x=X, **arrays)}).labels
    assert labels.names == names and np.array_equal(labels.y, Y)


@pytest.mark.parametrize(
    "files",
    [
        {"data_batch_1.bin": cifar(Y), "batches.meta.txt": b"a\r\nb\r\nc\r\n\r\n"},
        {"train.bin": cifar(Y + 9, Y), "fine_label_names.txt": b"a\nb\nc\n"},
    ],
)
def test_cifar_batches_are_read_as_a_file_or_a_folder(read, tmp_path, files):
    for source in (read(files), read({".": None})):
        assert np.array_equal(source.images, COLOUR) and np.array_equal(source.labels.y, Y)
        assert source.labels.names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"images": idx(X)}, "labels are missing"),
        ({"labels": idx(Y)}, "holds labels"),
        ({"images": idx(X), "labels": idx(Y[:5])}, "6 samples need"),
        ({"images": idx(X)[:-1]}, "cut short"),
        ({"images": idx(X) + b"\0"}, "more than"),
        ({"images": struct.pack(">4I", 0x803, 2**31, 2**31, 28)}, "GiB of memory"),
        ({"a.tar.gz": gzip.compress(b"photos/")}, "unpack"),
        ({"a.pkl": b"\x80\x04"}, "not a kind of data"),
        ({"a.bin": cifar(Y)[:-1]}, "not a CIFAR batch"),
        ({"a.npz": b"text"}, "not an .npz"),
        ({"a.npz": npz(images=X, y=Y)}, "but .'images', 'y'."),
        ({"a.npz": npz(x=X, y=Y.astype(object))}, "never loaded"),
        ({"a.npz": npz(x=X[:0], y=Y[:0])}, "expected samples"),
        ({"a.npz": npz(x=COLOUR.transpose(0, 3, 1, 2), y=Y)}, "channels first"),
        ({"a.npz": npz(x=X * np.int32(3), y=Y)}, "bit depth"),
        ({"a.npz": npz(x=np.where(Y == 2, np.nan, 0)[:, None], y=Y)}, "sample 2 holds NaN"),
        ({"a.npz": npz(x=X * 1e300, y=Y)}, "too large"),
        ({"a.npz": npz(x=X, y=Y / 2)}, "row 1 is 0.5"),
        ({"a.npz": npz(x=X, y=Y * np.nan)}, "row 0 is nan"),
        ({"a.npz": npz(x=X, y=np.eye(3)[Y])}, "one-hot"),
        ({"a.npz": npz(x=X, y=Y + 1, classes=list("abc"))}, "row 2 is 3"),
        ({"a.npz": npz(x=X, y=Y, classes=list("aba"))}, "same name"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(read, tmp_path, files, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        read(files)
    assert str(tmp_path) in str(refusal.value)


@pytest.mark.parametrize(
    ("files", "checksummed"),
    [
        ({"images": idx(X), "labels": idx(Y)}, False),
        ({"images.gz": gzip.compress(idx(X), mtime=0), "labels": idx(Y)}, True),
        ({"a.npz": npz(x=X, y=Y, classes=list("abc"))}, True),
        ({"a.npz": npz(np.savez_compressed, x=X, y=Y)}, True),
        ({"a.bin": cifar(Y)}, False),
    ],
)
def test_fuzzed_files_are_refused_or_safe(read, files, checksummed):
    rng, (name, content) = np.random.default_rng(0), next(iter(files.items()))
    for _ in range(250):
        at = rng.integers(rng.choice([20, len(content)]))
        damaged = content[:at] + rng.bytes(rng.integers(4)) + content[at + rng.choice([0, 1, 2, 3, 10**6]) :]
        with contextlib.suppress(InputError):
            source = read({**files, name: damaged})
            y = source.labels.y
            assert np.isfinite(source.images).all() and len(source.images) == len(y)
            assert y.min() >= 0 and y.max() < len(source.labels.names)
            assert not checksummed or np.array_equal(source.images[..., 0], X)


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Puts a known data set's files on a loopback server, and gives the list of requests."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    def serve(name, files):
        for file, content in files.items():
            (tmp_path / file).write_bytes(content)
        sums = {file: hashlib.sha256(files[file]).hexdigest() for file in known.DOWNLOADS[name].files}
        url = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setitem(known.DOWNLOADS, name, known.Download(url, sums, known.DOWNLOADS[name].classes))
        return requests

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield serve
        server.shutdown()


def fashion():
    arrays = (X, Y, 255 - X[:2], Y[:2])
    return {name: gzip.compress(idx(a)) for name, a in zip(known.DOWNLOADS["fashion-mnist"].files, arrays)}


def test_a_known_set_downloads_once_and_validates_on_its_test_split(serve, empty_cache, capfd):
    requests, spec = serve("fashion-mnist", fashion()), DataSpec(train="fashion-mnist")
    data = load_data(spec)
    assert (len(data.train), len(data.val), data.classes[1], data.split) == (6, 2, "Trouser", None)
    assert "official test split" in data.notes[1] and capfd.readouterr() == ("", "")
    assert load_data(spec).fingerprint == data.fingerprint and len(requests) == 4
    next(empty_cache.rglob("train-images*")).write_bytes(b"damaged")
    assert load_data(spec).fingerprint == data.fingerprint and len(requests) == 5


def test_a_download_that_fails_its_checksum_is_not_kept(serve, tmp_path, empty_cache):
    serve("fashion-mnist", fashion())
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(255 - X)))
    with pytest.raises(RunError, match=r"cannot download .*SHA256"):
        load_data(DataSpec(train="fashion-mnist"))
    assert not list(empty_cache.rglob("*.gz"))


def test_cifar_is_unpacked_and_repaired(serve, empty_cache):
    files = {f"data_batch_{n}.bin": cifar(Y) for n in (1, 2)} | {"test_batch.bin": cifar(Y, images=~COLOUR)}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    requests = serve("cifar10", {"cifar-10-binary.tar.gz": packed.getvalue()})
    data = load_data(DataSpec(train="cifar10"))
    assert (len(data.train), len(data.val)) == (12, 6)
    next(empty_cache.rglob("data_batch_2.bin")).write_bytes(cifar(2 - Y))
    assert load_data(DataSpec(train="cifar10")).fingerprint == data.fingerprint and len(requests) == 1


def test_downloads_report_their_progress(serve, empty_cache):
    files, heard, spec = fashion(), {}, DataSpec(train="fashion-mnist")
    requests = serve("fashion-mnist", files)
    download(spec, lambda name, done, total: heard.update({name: (done, total)}))
    assert heard == {name: (len(content), len(content)) for name, content in files.items()}
    assert len(load_data(spec).train) == 6 and len(requests) == 4
