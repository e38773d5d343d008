"""Turns a labelled source into samples. Policies decide how inputs are stored, and tasks read the targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cnnctl.data.cache.digests import hash_rows, hash_table_rows, join_digests
from cnnctl.data.prepare.arrays import convert_to_stored, describe_native
from cnnctl.data.prepare.resizer import ImageResizer
from cnnctl.data.prepare.tables import describe_rows
from cnnctl.data.preprocessing import Decoding, Policy
from cnnctl.data.ragged import measure_sizes
from cnnctl.data.samples import Array, Indices, Progress, Samples
from cnnctl.data.sources import Source
from cnnctl.data.sources.base import Images, are_rows
from cnnctl.errors import InputError
from cnnctl.tasks import Task


class _StoredInput(NamedTuple):
    x: Array
    digests: Array
    identities: Array
    sizes: Indices  # An unreadable image has the size (0, 0).
    decoding: Decoding
    failures: dict[int, str]  # This maps each unreadable row to "path: cause".


def prepare_samples(
    source: Source, tasks: Mapping[str, Task], policies: Mapping[str, Policy], progress: Progress | None
) -> tuple[Samples, dict[str, Decoding]]:
    """Return the samples, and the decoding that was chosen for each input.

    The targets are read first, so that a mistake in them is reported before the slow decoding of images.
    """
    targets = {name: tasks[name].read_targets(annotation) for name, annotation in source.annotations.items()}
    inputs = {name: _store_input(source, name, policies[name], progress) for name in source.inputs}
    main_name = min(source.inputs, key=lambda name: are_rows(source.inputs[name]))
    main = inputs[main_name]
    resizer = ImageResizer(main.decoding)
    failures = [pair for stored in inputs.values() for pair in stored.failures.items()]
    samples = Samples(
        inputs={name: stored.x for name, stored in inputs.items()},
        targets={
            name: tasks[name].kind.store(target, main.sizes, resizer) for name, target in targets.items()
        },
        rows=np.delete(np.arange(len(source.images), dtype=np.int32), [row for row, _ in failures]),
        paths=source.lines or (source.images if isinstance(source.images, list) else None),
        skipped=[*dict.fromkeys(cause for _, cause in failures)],
        digests=join_digests([stored.digests for stored in inputs.values()]),
        sizes=main.sizes,
        input_digests={name: stored.digests for name, stored in inputs.items()},
        identities={name: stored.identities for name, stored in inputs.items()},
        unpadded_sizes={name: each.sizes for name, each in inputs.items() if each.decoding.resize == "pad"},
        canvas=_find_canvas_of_0_2(source.inputs[main_name], main),
    )
    return samples, {name: stored.decoding for name, stored in inputs.items()}


def check_unreadable(splits: Sequence[Samples], unreadable: str) -> list[str]:
    """Raise one error for the unreadable files of all splits. If the job skips them, return a note."""
    causes = [cause for samples in splits for cause in samples.skipped]
    listing = f"{len(causes):,} file(s) cannot be used:\n" + "\n".join(f"  {cause}" for cause in causes)
    if causes and (unreadable != "skip" or not all(splits)):
        raise InputError(f"{listing}\nRepair or remove them, or set data.unreadable to skip.")
    return [f"{listing}\nThey are skipped."] if causes else []


def _store_input(source: Source, name: str, policy: Policy, progress: Progress | None) -> _StoredInput:
    images = source.inputs[name]
    origin = source.origin if len(source.inputs) == 1 else f"{source.origin} ({name})"
    if (table := source.tables.get(name)) and table.encoders:  # Its raw values are encoded after the split.
        digests, decoding = hash_table_rows(table.values), describe_rows(len(table.names))
        return _StoredInput(table.values, digests, digests, measure_sizes(table.values), decoding, {})
    if not isinstance(images, list) and (stored := _use_in_place(images, origin, policy)):
        return stored
    from cnnctl.data.cache.images import store_images  # This imports Pillow, which tables do not need.

    entry, label = store_images(images, origin, policy, progress)
    if label.failures and not isinstance(images, list):
        row = min(label.failures)
        raise InputError(f"{origin}: sample {row} {label.failures[row]}.")
    causes = {row: f"{images[row]}: {cause}" for row, cause in label.failures.items()}
    identities, sizes = entry.records["identity"].copy(), entry.records["size"].copy()
    return _StoredInput(entry.array, entry.digests, identities, sizes, label.decoding, causes)


def _use_in_place(given: Array, origin: str, policy: Policy) -> _StoredInput | None:
    """Use an array without caching it. Return None if it must go through the image decoder."""
    decoding = policy(describe_native(given))
    x = convert_to_stored(given, decoding, origin)
    if x is None:
        return None
    is_table = decoding.is_rows and x.dtype == np.float64 and not decoding.is_from_0_2
    digests = hash_table_rows(x) if is_table else hash_rows(x)
    identities = digests if x is given else hash_rows(given)
    return _StoredInput(x, digests, identities, measure_sizes(given), decoding, {})


def _find_canvas_of_0_2(images: Images, stored: _StoredInput) -> tuple[int, int] | None:
    """Version 0.2.0 padded the images of a patch job to the largest size, counting skipped files too."""
    if stored.decoding.stored_size or not stored.decoding.is_from_0_2:
        return None
    from cnnctl.data.decoder.pillow import read_size

    skipped_sizes = [read_size(str(images[row])) for row in stored.failures]
    height, width = np.max([stored.sizes.max(axis=0), stored.decoding.size, *skipped_sizes], axis=0).tolist()
    return height, width
