"""The files in a sweep's folder, and the locks by which several processes share it."""

from __future__ import annotations

import contextlib
import itertools
import shutil
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import filelock

from cnnctl.errors import InputError
from cnnctl.training.storage.files import explain_write_errors
from cnnctl.training.storage.folder import RunFolder


class SweepFolder:
    """The paths of a sweep's files, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = path / "trials.journal"
        self.best_job = path / "best.yaml"
        self.best_run = path / "best"  # It is a link to the winner's run.
        self.split = path / "split.csv"
        self.report = path / "report.html"
        self._locks = path / ".locks"

    def require_free(self, resume: bool) -> None:
        """Refuse to write over the user's files, or over a sweep that is not being resumed."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Give --out a folder.")
        files = (self.best_job, self.best_run, self.split, self.report)
        taken = [path for path in (*files, *self.path.glob("trial-*")) if path.exists()]
        if taken and not self.journal.exists():
            raise InputError(f"a sweep in {self.path} would overwrite {taken[0]}. Choose another --out.")
        if self.journal.exists() and not resume:
            remedy = "Add --resume to continue or join it, or choose another --out."
            raise InputError(f"{self.path} holds a sweep. {remedy}")

    @cached_property
    def lock(self) -> filelock.BaseFileLock:
        """A process holds this to start or finish a trial, and to write the results."""
        with explain_write_errors(self.path):
            self._locks.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self._locks / "sweep")

    def lock_trial(self, number: int) -> filelock.BaseFileLock | None:
        """Return None if another process is running this trial. A process that dies loses its locks."""
        lock = filelock.FileLock(self._locks / f"trial-{number}", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            return None
        return lock

    def locate_previous_job(self) -> Path:
        """Return a free name for the job of an earlier winner."""
        paths = (self.path / f"previous-best-{number}.yaml" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def locate_run(self, number: int) -> RunFolder:
        return RunFolder(self.path / f"trial-{number}")

    def remove_runs(self, numbers: Iterable[int]) -> None:
        """Delete these trials' checkpoints. A run that has been reported as the winner is the user's now."""
        for run in map(self.locate_run, numbers):
            if run.path.exists() and not run.report.exists():
                shutil.rmtree(run.path, ignore_errors=True)

    def link_best(self, run: RunFolder) -> None:
        with contextlib.suppress(OSError):  # Windows and some file systems allow no links.
            if self.best_run.is_symlink():
                self.best_run.unlink()
            self.best_run.symlink_to(run.path.name, target_is_directory=True)
