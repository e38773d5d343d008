"""Computes a pretrained backbone's features for a job's images, and keeps them in the cache.

Features are stored under a digest of each image's pixels. After files have been moved, relabelled or deleted,
a second audit therefore runs the network on no image again.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cnnctl.cache import get_cache_folder, write_atomically
from cnnctl.data import Preprocessing, Samples, Signature
from cnnctl.data.samples import Array
from cnnctl.errors import InputError, RunError
from cnnctl.job import Job, parse_job
from cnnctl.job.model import ModelSpec
from cnnctl.job.timm import HUB_PREFIX, find_network
from cnnctl.layers import INPUT, OUTPUT
from cnnctl.report.pictures import to_image
from cnnctl.tasks import Classification
from cnnctl.training.embedding import Embedder
from cnnctl.training.pretrained import IMAGENET, get_expected_input, match_weights, read_pretrained
from cnnctl.training.step.tracing import trace_network
from cnnctl.training.storage.checkpoint import Arrays, Weights, hash_tensors
from cnnctl.training.watcher import Watcher

VERSION = 1  # Increase this when the same pixels would give different features.
LEAST_SIDE, MOST_SIDE = 128, 224  # The backbone sees about as many pixels as a square between these sides.
STRIDE = 32  # Each side of its input is a multiple of this.
BATCH = 16  # A larger batch is no faster on a CPU, and a smaller one needs less memory.
Size = tuple[int, int]


def choose_size(height: float, width: float) -> Size:
    """Return the backbone's input size for such images. It halves them five times, so small ones grow."""
    side = math.sqrt(height * width)
    factor = min(max(side, LEAST_SIDE), MOST_SIDE) / side / STRIDE
    return max(1, round(height * factor)) * STRIDE, max(1, round(width * factor)) * STRIDE


class PretrainedExtractor:
    """A network with timm's weights, which runs on the job's device. It has never seen the job's labels."""

    def __init__(self, job: Job, weights: str, watcher: Watcher) -> None:
        if find_network(weights if weights.startswith("hf:") else Path(weights)) is None:
            raise InputError(
                f"--weights {weights}: these are not timm's weights for a network that `cnnctl zoo` lists. "
                f"Give {HUB_PREFIX}NAME, or a folder with such a model's config.json and model.safetensors."
            )
        settings = job.model_dump(mode="json", include={"device", "precision", "threads"})
        settings |= {"data": {"train": job.data.train}, "train": {"batch_size": BATCH}}
        self._job = parse_job({**settings, "model": ModelSpec.model_validate({"weights": weights})})
        self._watcher = watcher
        try:
            pretrained = read_pretrained(self._job, watcher)
        except (InputError, RunError) as error:  # Here, the job's own weights are not at fault.
            raise type(error)(str(error).replace("model.weights", "--weights")) from None
        assert pretrained is not None
        expected = get_expected_input(pretrained)
        self._expected = expected if expected.mean and expected.channels == 3 else IMAGENET
        self._tensors = self._match_tensors(pretrained)

    def extract(self, parts: Sequence[Samples], size: Size) -> Array:
        """Return a row of float16 features for each sample of all the `parts`, in order."""
        digests = np.concatenate([part.digests[part.rows] for part in parts])
        distinct, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
        path = self._locate_cache(size)
        known = _read_cache(path, distinct)
        missing = np.sort(firsts[[digest not in known for digest in distinct.tolist()]])
        try:
            for place, features in zip(missing, self._run(parts, missing, size)):
                known[int(digests[place])] = features
        finally:  # An audit that is interrupted goes on from here.
            if len(missing) and known:
                _write_cache(path, known)
        return np.stack([known[digest] for digest in distinct.tolist()])[inverse]

    def _match_tensors(self, pretrained: Weights) -> Arrays:
        """Check the weights against the network. Its head never runs, so that gets zeros."""
        signature = self._make_signature((LEAST_SIDE, LEAST_SIDE))
        shapes = {INPUT: (1, *signature.preprocessing.shape)}
        network = trace_network(self._job.model.resolved_layers, shapes, signature.widths).network
        matched = match_weights(pretrained, network, signature, self._job).tensors
        head = {p.name: np.zeros(p.torch_shape) for p in network.parameters if p.name not in matched}
        return {**matched, **head}

    def _run(self, parts: Sequence[Samples], places: Array, size: Size) -> Iterator[Array]:
        """Yield the features of the samples at these places. The network sees them as the page shows them."""
        images = [(part.x, row) for part in parts for row in part.rows.tolist()]
        embedder = Embedder(self._job, self._make_signature(size), self._tensors)
        for start in range(0, len(places), BATCH):
            chosen = [images[place] for place in places[start : start + BATCH]]
            pictures = [to_image(x[row]).convert("RGB") for x, row in chosen]
            x = np.stack([np.asarray(each.resize(size[::-1], Image.Resampling.LANCZOS)) for each in pictures])
            rows = np.arange(BATCH, dtype=np.int32) % len(x)  # A short batch would be compiled anew.
            yield from embedder.embed(Samples({INPUT: x}, {}, rows))[: len(x)].astype(np.float16)
            self._watcher.cached(start // BATCH + 1, math.ceil(len(places) / BATCH))

    def _make_signature(self, size: Size) -> Signature:
        mean, std = self._expected.mean, self._expected.std
        assert mean and std
        rule = Preprocessing(size=size, channels=3, mean=mean, std=std)
        return Signature(inputs={INPUT: rule}, outputs={OUTPUT: Classification(classes=("unused",))})

    def _locate_cache(self, size: Size) -> Path:
        job, expected = self._job, self._expected
        settings = (VERSION, job.data.train, job.model.zoo, job.precision, size, expected.mean, expected.std)
        key = hashlib.sha256(repr((settings, hash_tensors(self._tensors))).encode())
        return get_cache_folder("features") / f"{key.hexdigest()[:32]}.npz"


def _read_cache(path: Path, wanted: Array) -> dict[int, Array]:
    """Return the features of those of the `wanted` digests that the file has, if it can be read."""
    with contextlib.suppress(OSError, EOFError, ValueError, zipfile.BadZipFile), np.load(path) as file:
        is_wanted = np.isin(file["digests"], wanted)
        return dict(zip(file["digests"][is_wanted].tolist(), file["features"][is_wanted]))
    return {}


def _write_cache(path: Path, known: dict[int, Array]) -> None:
    content = io.BytesIO()
    np.savez(content, digests=np.array([*known], np.uint64), features=np.stack([*known.values()]))
    with contextlib.suppress(OSError):  # A full disk only costs the next audit its head start.
        write_atomically(path, content.getvalue())
