"""Which samples of a data set are copies or near-copies of each other, over all of its splits."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from cnnctl.data.cache.results import load_or_compute
from cnnctl.data.prepare.resizer import locate_padded
from cnnctl.data.ragged import is_ragged
from cnnctl.data.samples import Array, Indices, Samples
from cnnctl.data.split.components import flag_templates, has_repeats, link_samples
from cnnctl.data.split.equal_rows import find_chance_repeats
from cnnctl.data.split.near_copies import LENGTH, describe_images, group_near_copies
from cnnctl.data.split.record import find_image_inputs
from cnnctl.tasks.targets.base import Size

SEARCH_VERSION = 2  # Increase this when the search for near-copies changes, because its results are cached.
BLOCK_BYTES = 2**18  # of images that are described at a time, which keeps them in the processor's cache
FEW_REPEATS = 0.01  # If a smaller share of a table's rows repeat, all repeats count as copies.
# Roboflow names each augmented copy of cat.jpg like cat_jpg.rf.HASH.jpg.
AUGMENTED_COPY = re.compile(r"\.rf\.[0-9A-Za-z]{16,}\.\w+\Z")


class Relations:
    """Relates the samples of several sources, which are numbered consecutively.

    `copies` and `near_copies` have a row of labels for each sample: one for each of its images, or one for a
    row of a table. Two samples that share a label are related.
    """

    def __init__(self, sources: Sequence[Samples], classes: Indices, fraction: float) -> None:
        """Sets of near-copies are kept small enough to hold out `fraction` of each of the `classes`."""
        self._sources, self._classes, self._fraction = sources, classes, fraction
        self._starts = np.cumsum([0, *map(len, sources)])
        self._images = find_image_inputs(sources[0])
        self.by_chance = np.zeros(self._starts[-1], bool)  # the rows of a table that repeat by chance
        self.copies = self._label_images() if self._images else self._label_rows()

    @cached_property
    def near_copies(self) -> Array:
        """Copies count as near-copies too."""
        if not self._images:
            return self.copies
        sizes = [own for source in self._sources for own in source.unpadded_sizes.values()]
        arrays = (
            np.array([SEARCH_VERSION, self._fraction]),
            self._digests,
            self.copies,
            self._classes,
            *sizes,
        )
        key = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        labels = load_or_compute("near-copies", key, self._search)
        similar = np.frombuffer(labels, np.int32).astype(int).reshape(self.copies.shape)
        if len(self._images) == 1 and has_repeats(originals := self._label_originals()):
            return link_samples(similar, originals)[:, None]
        return similar

    def name(self, sample: int) -> str:
        """Give the file or line of a sample."""
        number = int(self._starts.searchsorted(sample, "right")) - 1
        source = self._sources[number]
        return source.name(source.rows[sample - self._starts[number]])

    def _gather(self, values: Callable[[Samples], Array]) -> Array:
        return np.concatenate([values(source)[source.rows] for source in self._sources])

    @cached_property
    def _digests(self) -> Array:
        return self._gather(lambda source: np.stack([source.input_digests[n] for n in self._images], axis=1))

    def _label_images(self) -> Array:
        """Label each image with the place where it first occurs."""
        _, first, inverse = np.unique(self._digests.ravel(), return_index=True, return_inverse=True)
        labels = first[inverse]
        if len(self._sources[0].inputs) > 1:
            labels = np.where(flag_templates(self._digests).ravel(), np.arange(len(labels)), labels)
        return labels.reshape(self._digests.shape)

    def _label_originals(self) -> Array:
        """Give one label to the files in a folder whose names show that they were made from one image."""
        labels, first = np.arange(self._starts[-1]), dict[str, int]()
        for source, start in zip(self._sources, self._starts.tolist()):
            for sample, row in enumerate(source.rows.tolist() if source.paths else (), start):
                if match := AUGMENTED_COPY.search(path := source.name(row)):
                    labels[sample] = first.setdefault(path[: match.start()], sample)
        # If most files share a name, it is one such as image.jpg, which identifies nothing.
        return np.where(np.bincount(labels)[labels] > len(labels) / 2, np.arange(len(labels)), labels)

    def _label_rows(self) -> Array:
        """Label each copied row with the place where it first occurs, and each other row with its own."""
        digests = self._gather(lambda source: source.digests)
        own = np.arange(len(digests))
        if not has_repeats(digests):
            return own[:, None]
        _, first, inverse, counts = np.unique(
            digests, return_index=True, return_inverse=True, return_counts=True
        )
        if len(first) < (1 - FEW_REPEATS) * len(digests):
            rows = self._gather(lambda source: np.concatenate([*source.inputs.values()], axis=3)[:, 0, 0])
            self.by_chance = find_chance_repeats(rows[first], counts)[inverse]
        return np.where(self.by_chance, own, first[inverse])[:, None]

    def _search(self) -> bytes:
        """Search the distinct images alone, as many copies of one would hide its neighbours."""
        distinct = np.sort(np.unique(self._digests.ravel(), return_index=True)[1])
        samples, inputs = np.divmod(distinct, len(self._images))

        descriptors = np.empty((len(distinct), LENGTH), np.float32)
        for at, images in self._read_blocks(samples, inputs):
            descriptors[at] = describe_images(images)
        labels = np.arange(self.copies.size)
        labels[distinct] = distinct[group_near_copies(descriptors, self._classes[samples], self._fraction)]
        return bytes(labels[self.copies].astype(np.int32).tobytes())

    def _read_blocks(self, samples: Array, inputs: Array) -> Iterator[tuple[Array, Array]]:
        """Yield blocks of these images, each after its places in the given lists."""
        for source, start, end in zip(self._sources, self._starts, self._starts[1:]):
            for number, name in enumerate(self._images):
                (places,) = np.nonzero((start <= samples) & (samples < end) & (inputs == number))
                for block, images in _read_images(source, name, source.rows[samples[places] - start]):
                    yield places[block], images


def _read_images(source: Samples, name: str, rows: Indices) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of an input's images, each after its places in `rows`.

    Padding is cut off, because its edges would make all images of the same proportions look alike.
    """
    images, places = source.inputs[name], np.arange(len(rows))
    if is_ragged(images):
        yield from ((at, image[None]) for at, image in zip(places[:, None], images[rows]))
        return
    images, step = np.asarray(images), max(1, BLOCK_BYTES // images[0].nbytes)
    parts = [(places, (slice(None), slice(None)))]
    if name in source.unpadded_sizes:
        by_size: dict[Size, list[int]] = {}
        for place, (height, width) in enumerate(source.unpadded_sizes[name][rows].tolist()):
            by_size.setdefault((height, width), []).append(place)
        parts = [(np.array(own), locate_padded(size, images.shape[1:3])) for size, own in by_size.items()]
    for own, (down, across) in parts:
        for first in range(0, len(own), step):
            block = own[first : first + step]
            yield block, images[rows[block], down, across]
