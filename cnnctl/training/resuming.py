"""Records a run in its checkpoints, decides whether a job may continue that run, and repairs its folder."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from cnnctl.backends.base import Backend
from cnnctl.compiler.choices import Choices
from cnnctl.data import Data
from cnnctl.errors import InputError
from cnnctl.job import Job, parse_job
from cnnctl.plugins import describe_permission, get_allowed_plugins
from cnnctl.training.progress import compute_learning_rates, find_stop_reason
from cnnctl.training.step.algorithms import AlgorithmRecord
from cnnctl.training.step.planner import StepPlans
from cnnctl.training.storage.checkpoint import Checkpoint, Damaged, Progress, Record, read_checkpoint
from cnnctl.training.storage.files import write_file
from cnnctl.training.storage.folder import RunFolder
from cnnctl.training.summary import JobSummary

Note = Callable[[str], None]

# These keys only say where and for how long to train. The data is compared by content, so it may move.
MAY_CHANGE = (
    "device", "precision", "threads", "memory", "tune", "parallel", "data.train", "data.val", "data.test",
    "train.epochs", "train.time_limit", "train.checkpoint_every",
)  # fmt: skip


def make_record(job: Job, data: Data, platform: str, plans: StepPlans, progress: Progress) -> Record:
    return Record(
        job=_dump(job),
        layers=[layer.model_dump(mode="json", by_alias=True) for layer in job.model.resolved_layers],
        signature=data.signature,
        data_fingerprint=data.fingerprint,
        validation_samples=len(data.val) if data.val else 0,
        platform=platform,
        progress=progress,
        algorithms=AlgorithmRecord.from_choices(plans.backend, plans.choices).model_dump(),
        plugins={path.name: get_allowed_plugins()[path.name].digest for path in job.plugins},
    )


def parse_recorded_job(record: Record, overrides: Sequence[str] = (), **settings: Any) -> Job:
    """Return the job with exactly the layers that were trained, even if its zoo entry has changed since."""
    plugins = [plugin.path for name, plugin in get_allowed_plugins().items() if name in record.plugins]
    job = {**record.job, "plugins": plugins, "model": {"layers": record.layers}}
    return parse_job(job | settings, overrides)


def read_recorded_choices(record: Record, backend: Backend) -> Choices:
    return AlgorithmRecord.model_validate(record.algorithms).to_choices(backend)


def require_plugins(record: Record, folder: Path) -> None:
    """Refuse a run unless the user has allowed its plug-ins, and they are what they were in training."""
    allowed = {name: plugin.digest for name, plugin in get_allowed_plugins().items()}
    if missing := [name for name, digest in record.plugins.items() if allowed.get(name) != digest]:
        copies = {name: RunFolder(folder).plugins / Path(name).name for name in missing[:10]}
        permission = describe_permission(
            [copy if copy.is_file() else Path(copy.name) for copy in copies.values()]
        )
        version = "another version of " if missing[0] in allowed else ""
        raise InputError(f"the run in {folder} was trained with {version}{missing[0]!r:.200}. {permission}")


def require_known_types(record: Record, path: Path) -> None:
    """Refuse a run that used a layer, a loss or an optimizer that is not defined here."""
    try:
        parse_recorded_job(record)
    except InputError as error:
        raise InputError(
            f"{path} was trained with something that this installation lacks. Install or import the plug-in "
            f"that defines it, or upgrade cnnctl.\n{error}"
        ) from None


def recover_checkpoint(folder: RunFolder, job: Job, data_fingerprint: str, note: Note) -> Checkpoint | None:
    """Return the newest intact checkpoint, and make the folder's other files agree with it."""
    found = folder.read_latest_checkpoint(note)
    if found is None:
        folder.trim_metrics(0)
        return None
    checkpoint, path = found
    require_same_job(checkpoint.record, job, folder.path)
    if checkpoint.record.data_fingerprint != data_fingerprint:
        cause = "the data differs in its images, its labels or its split (data.train, val or test)"
        raise _make_refusal(folder.path, [cause])
    _repair_best(folder, checkpoint, job, note)
    folder.trim_metrics(checkpoint.record.progress.epoch)
    if path != folder.last:
        # Otherwise the next save would keep the damaged file as the previous one, and lose this good one.
        write_file(folder.last, checkpoint.encode_pieces())
    return checkpoint


def require_same_job(record: Record, job: Job, folder: Path) -> None:
    """Refuse a job that differs from the recorded one in a setting that may not change."""
    require_plugins(record, folder)
    before = parse_job(record.job)  # Parsing fills in the defaults of settings that later releases added.
    free = set(MAY_CHANGE)
    if _has_moved(before.model.weights, job.model.weights):
        free.add("model.weights")
    if isinstance(before.data.val, float) or isinstance(job.data.val, float):
        free.remove("data.val")  # The run keeps the split that it stored, so another share cannot apply.
    if differences := list(list_differences(_dump(before), _dump(job), free)):
        raise _make_refusal(folder, differences)
    if parse_recorded_job(record).model.resolved_layers != job.model.resolved_layers:
        raise _make_refusal(folder, ["the zoo entry has other layers"])


def describe_resumption(record: Record, job: Job, summary: JobSummary, kept_algorithms: bool) -> list[str]:
    """Say where the run continues, and what may make it differ from a run that was never stopped."""
    progress, before = record.progress, parse_job(record.job)
    may_differ = "so its bits may differ from an unbroken run's."
    notes = [f"Resuming in epoch {progress.epoch + 1}, after step {progress.step}."]
    if record.platform != summary.platform:
        notes.append(f"The run was on {record.platform}, {may_differ}")
    elif not kept_algorithms:
        notes.append(f"Some of the run's algorithms are ruled out now, {may_differ}")
    if before.parallel.arithmetic != job.parallel.arithmetic:
        notes.append(f"The run had other workers, {may_differ}")
    if before.train.epochs != job.train.epochs:
        notes.append(_describe_new_schedule(before, job, progress, summary.batching.steps))
    return notes


def _describe_new_schedule(before: Job, job: Job, progress: Progress, steps_per_epoch: int) -> str:
    next_step = progress.epoch * steps_per_epoch + progress.batch
    (old,) = compute_learning_rates(before, steps_per_epoch, max(next_step - 1, 0), 1)
    (new,) = compute_learning_rates(job, steps_per_epoch, next_step, 1)
    (last,) = compute_learning_rates(job, steps_per_epoch, job.train.epochs * steps_per_epoch - 1, 1)
    change = f"The schedule now spans {job.train.epochs} epochs, not {before.train.epochs}"
    if old == new == last:
        return f"{change}."
    return f"{change}: the learning rate moves from {old:.3g} to {new:.3g}, and ends at {last:.3g}."


def _repair_best(folder: RunFolder, latest: Checkpoint, job: Job, note: Note) -> None:
    """Deal with a lost best checkpoint now, so that the user does not find out only when the run ends."""
    progress = latest.record.progress
    if not progress.best_epoch or _read_if_intact(folder.best):
        return
    lost = f"{folder.best} is {'damaged' if folder.best.exists() else 'missing'}"
    is_over = find_stop_reason(progress, job.train) is not None
    if is_over and folder.report.exists() and not folder.best.exists():
        return  # The run was complete, so the user has taken the file away.
    for other in filter(None, [latest, _read_if_intact(folder.previous)]):
        if (other.record.progress.epoch, other.record.progress.batch) == (progress.best_epoch, 0):
            write_file(folder.best, other.encode_pieces())
            note(f"{lost}; it is restored from another checkpoint of epoch {progress.best_epoch}.")
            return
    if is_over:
        raise Damaged(f"{lost}. Restore it from a copy, or use {folder.last} in its place.")
    note(f"{lost}, so the weights of epoch {progress.best_epoch} are lost. A later epoch will be the best.")
    progress.best_epoch, progress.best_score, progress.improved_epoch = 0, None, progress.epoch


def _read_if_intact(path: Path) -> Checkpoint | None:
    try:
        return read_checkpoint(path) if path.exists() else None
    except Damaged:
        return None


def _has_moved(old: str | Path | None, new: str | Path | None) -> bool:
    """Tell whether a file has only changed its folder, as when a project is copied to another machine."""
    return isinstance(old, Path) and isinstance(new, Path) and old.name == new.name and not old.exists()


def _make_refusal(folder: Path, differences: Sequence[str]) -> InputError:
    listed = "; ".join(differences[:10])
    return InputError(f"cannot resume {folder}: {listed}. Undo that, or start afresh with another --out.")


def _dump(job: Job) -> dict[str, Any]:
    """The plug-ins are recorded by their content instead of their paths."""
    return job.model_dump(mode="json", by_alias=True, exclude={"plugins"})


def list_differences(old: Any, new: Any, free: Collection[str], key: str = "") -> Iterator[str]:
    """Describe each dotted key under `key` whose value has changed, unless it is one of the `free` keys."""
    if key in free or old == new:
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.get("type") == new.get("type"):
        for name in old | new:
            yield from list_differences(old.get(name), new.get(name), free, f"{key}.{name}".lstrip("."))
    else:
        yield f"{key} was {json.dumps(old):.80} and is now {json.dumps(new):.80}"
