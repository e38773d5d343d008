"""Keeps a sweep's trials in an Optuna study, which any number of processes can share.

The study is a journal file, which Optuna supports on NFS, where SQLite's locks are unsafe. A journal has no
heartbeat, so a process also holds a file lock for its trial. A running trial whose lock is free has lost its
process, and is run again.
"""

from __future__ import annotations

import contextlib
import json
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import filelock
import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from cnnctl.errors import InputError
from cnnctl.job.sweep import format_choice
from cnnctl.sweeps.folder import SweepFolder
from cnnctl.sweeps.results import Trial
from cnnctl.sweeps.space import Params, SearchSpace
from cnnctl.training.resuming import list_differences

STAGES = 10  # A trial reports its score after each tenth of its work, however many epochs it has.
FIRST_PRUNED_STAGE = 3
MAX_STARTS = 3  # A trial whose process has died this often is probably what kills it.
POLL_SECONDS = 0.5
MIN_TRIALS_FOR_IMPORTANCE = 10
# A setting is important if it sets this share of the best trials apart from the others. With a smaller
# share, twenty trials often rate a setting that has no effect above the one that decides the score.
TOP_SHARE = 0.5
OPTUNA_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED}


@contextlib.contextmanager
def silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Fold(NamedTuple):
    curve: list[tuple[float, float]]  # Each epoch has its validation score and loss.
    seconds: float


@dataclass(frozen=True)
class RunningTrial:
    """A trial that this process has claimed."""

    record: optuna.Trial
    settings: dict[str, Any]
    reported_stage: int  # A trial that is run again has already reported up to this stage.

    @property
    def number(self) -> int:
        return self.record.number + 1

    @property
    def finished_folds(self) -> list[Fold]:
        """A trial that is run again goes on after these."""
        return [Fold(*values) for values in self.record.user_attrs.get("folds", [])]

    def record_fold(self, fold: Fold) -> None:
        self.record.set_user_attr("folds", [*self.finished_folds, fold])
        self.record.set_user_attr("starts", 1)

    def should_prune(self, done: int, total: int, score: float) -> bool:
        """Report the score after `done` of `total` epochs or folds, and say whether to give the trial up."""
        stage = STAGES * done // total
        begins_stage = stage > STAGES * (done - 1) // total
        if not begins_stage or not max(FIRST_PRUNED_STAGE, self.reported_stage) <= stage < STAGES:
            return False
        if stage > self.reported_stage:
            self.record.report(score, stage)
        return self.record.should_prune()


class SharedStudy:
    """Open it while holding the folder's lock."""

    def __init__(self, folder: SweepFolder, space: SearchSpace, identity: dict[str, Any]) -> None:
        """`identity` holds all that must be the same for every process, and after resuming."""
        self._folder, self._space = folder, space
        self._sign = space.reference.make_scorer().metrics[space.reference.monitor]
        self._direction = StudyDirection.MAXIMIZE if self._sign > 0 else StudyDirection.MINIMIZE
        self._storage = _open_journal(folder)
        pruner = optuna.pruners.MedianPruner() if space.spec.prune else optuna.pruners.NopPruner()
        self._study = optuna.create_study(
            storage=self._storage,
            sampler=optuna.samplers.RandomSampler(),  # `_propose` samples in a copy of the study.
            pruner=pruner,
            study_name="sweep",
            direction=self._direction,
            load_if_exists=True,
        )
        self._id = self._storage.get_study_id_from_name("sweep")
        if "identity" not in self._study.user_attrs:
            self._study.set_user_attr("identity", identity)
        if differences := list(list_differences(self._study.user_attrs["identity"], identity, ())):
            listed = "; ".join(differences[:10])
            raise InputError(f"cannot resume {folder.path}: {listed}. Undo that, or choose another --out.")

    def claim_trials(self, note: Callable[[str], None]) -> Generator[RunningTrial]:
        """Yield trials until all are finished. At the end this waits for those of other processes."""
        while True:
            with self._folder.lock:
                claimed = self._claim_abandoned() or self._claim_new()
                if not claimed and not self._list_running():
                    return
            if not claimed:
                note("Waiting for the trials that other processes are running.")
                time.sleep(POLL_SECONDS)
                continue
            frozen, lock = claimed
            trial = self._open_trial(frozen)
            try:
                yield trial
            except GeneratorExit:  # The process is stopping in good order, so this start does not count.
                with contextlib.suppress(optuna.exceptions.UpdateFinishedTrialError, OSError):
                    trial.record.set_user_attr("starts", 0)
                raise
            finally:
                lock.release()

    def finish(self, running: RunningTrial, trial: Trial) -> None:
        outcome = ("state", "score", "loss", "fold_scores", "epochs", "seconds", "reason")
        with self._folder.lock:
            running.record.set_user_attr("outcome", {name: getattr(trial, name) for name in outcome})
            if "folds" in running.record.user_attrs:  # Optuna would copy their long curves again and again.
                running.record.set_user_attr("folds", [])
            score = trial.score if trial.state == "complete" else None
            self._study.tell(running.record, score, OPTUNA_STATES.get(trial.state, TrialState.FAIL))

    def list_trials(self) -> list[Trial]:
        """List the trials that have finished. Their settings are plain values."""
        return [
            Trial(
                each.number + 1,
                json.loads(format_choice(self._space.decode(each.params))),
                **each.user_attrs["outcome"],
            )
            for each in self._study.get_trials(deepcopy=False)
            if each.state.is_finished()
        ]

    def get_settings(self, trial: Trial) -> dict[str, Any]:
        """Return a trial's settings as the job file has them, so that paths start from that file's folder."""
        return self._space.decode(self._study.get_trials(deepcopy=False)[trial.number - 1].params)

    def rank(self, trial: Trial) -> tuple[float, ...]:
        return trial.rank(self._sign)

    def measure_importances(self) -> dict[str, float]:
        """Rate the settings by PED-ANOVA. It needs only the trials' order, so pruned ones count too."""
        trials, frozen = sorted(self.list_trials(), key=self.rank), self._study.get_trials(deepcopy=False)
        distributions = self._space.distributions
        if len(trials) < MIN_TRIALS_FOR_IMPORTANCE or len(distributions) < 2:
            return {}
        ranked = optuna.create_study(direction="maximize")
        for place, trial in enumerate(trials):
            params = frozen[trial.number - 1].params
            ranked.add_trial(create_trial(value=place, params=params, distributions=distributions))
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=TOP_SHARE)
        shares = optuna.importance.get_param_importances(ranked, evaluator=evaluator)
        return {key: float(share) for key, share in shares.items()}

    def _list_running(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING])

    def _claim_abandoned(self) -> tuple[FrozenTrial, filelock.BaseFileLock] | None:
        for frozen in self._list_running():
            if not (lock := self._folder.lock_trial(frozen.number + 1)):
                continue
            trial, starts = self._open_trial(frozen), frozen.user_attrs["starts"]
            if starts < MAX_STARTS or self._space.trials == 1:
                trial.record.set_user_attr("starts", starts + 1)
                return frozen, lock
            reason = f"its process was killed {starts} times, perhaps for lack of memory."
            self.finish(trial, Trial(trial.number, trial.settings, "failed", None, reason=reason))
            lock.release()
        return None

    def _claim_new(self) -> tuple[FrozenTrial, filelock.BaseFileLock] | None:
        earlier = self._study.get_trials(deepcopy=False)
        if len(earlier) >= self._space.trials or not (lock := self._folder.lock_trial(len(earlier) + 1)):
            return None
        params, distributions = dict(self._propose(earlier)), self._space.distributions
        self._study.add_trial(
            create_trial(
                state=TrialState.RUNNING, params=params, distributions=distributions, user_attrs={"starts": 1}
            )
        )
        return self._study.get_trials(deepcopy=False)[-1], lock

    def _open_trial(self, frozen: FrozenTrial) -> RunningTrial:
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(self._id, frozen.number)
        record = optuna.Trial(self._study, trial_id)
        return RunningTrial(record, self._space.decode(frozen.params), frozen.last_step or 0)

    def _propose(self, earlier: list[FrozenTrial]) -> Params:
        """Choose untried settings by TPE. The first trial starts from the job's own values.

        The seed comes from the trial's number, so a sweep that is resumed goes on as an unbroken one would.
        """
        distributions = self._space.distributions
        seed = int(np.random.SeedSequence([self._space.reference.seed, len(earlier)]).generate_state(1)[0])
        copy = optuna.create_study(direction=self._direction, sampler=optuna.samplers.TPESampler(seed=seed))
        for trial in earlier:
            if trial.state is TrialState.FAIL:  # TPE would ignore it, and go on trying such settings.
                worst = -self._sign * math.inf
                trial = create_trial(value=worst, params=trial.params, distributions=distributions)
            copy.add_trial(trial)
        if not earlier:
            copy.enqueue_trial(self._space.find_own_params())
        params, tried = copy.ask(distributions).params, [trial.params for trial in earlier]
        copy.sampler = optuna.samplers.RandomSampler(seed)
        while params in tried:
            params = copy.ask(distributions).params
        return params


def _open_journal(folder: SweepFolder) -> JournalStorage:
    """Optuna's own lock is a file that outlives a killed process, so the folder's lock takes its place."""
    path = folder.journal
    backend = JournalFileBackend(str(path), cast("Any", folder.lock))
    with path.open("r+b") as file:  # Optuna would append to a line that a full disk has left unfinished.
        file.truncate(file.read().rfind(b"\n") + 1)
    try:
        return JournalStorage(backend)
    except (ValueError, LookupError):
        raise InputError(f"{path} is damaged. Restore it from a copy, or choose another --out.") from None
