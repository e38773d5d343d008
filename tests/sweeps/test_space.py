"""A mistake in the space must show before any trial runs, and leave no folder."""

from pathlib import Path

import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from cnnctl import InputError
from cnnctl.installation import find_bundled
from cnnctl.job import dump_job, load_job
from cnnctl.job.loader import JobDocument
from cnnctl.sweeps.space import SearchSpace


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{}", "has nothing to sweep"),
        ("{optimizer.rl: [1, 2]}", "line 17: optimizer.rl: unknown key 'rl'"),
        ("{optimizer.lr: 0.1}", "give a list of choices"),
        ("{optimizer.lr: []}", "give a list of choices"),
        ("{optimizer.lr: [0.1, 0.1]}", "lists a choice twice"),
        ("{optimizer.lr: [0.1, fast]}", "line 17: optimizer.lr"),
        ("{optimizer.lr: {low: 1, high: 0.1}}", "must be above low"),
        ("{optimizer.lr: {low: 0, high: 1, log: true}}", "must be above 0"),
        ("{optimizer.lr: {low: 0.1}}", "high"),
        ("{optimizer: {lr: [0.1, 0.2]}}", "one dotted key"),
        ("{model.layers.3.rate: {low: 0, high: 2}}", "line 17: model.layers.3.rate"),
        ("{train.epochs: {low: 1.5, high: 3}}", "line 17: train.epochs"),
        ("{sweep.trials: [1, 2]}", "not a setting that can vary"),
        ("{data.val: [0.1, 0.2]}", "changes the validation samples"),
        ("{train.monitor: [loss, accuracy]}", "changes the metric"),
        ("{train.monitor: [loss], loss.smoothing: [0, 0.1]}", "changes the loss"),
        ("{data.val: [none], seed: [0, 1]}", "data.val is none"),
        ("{parallel.workers: [1, 2]}", "each trial runs on one device"),
    ],
)
def test_a_bad_space_is_refused(job, cli, space, message):
    job.write_text(f"{job.read_text()}sweep:\n  space: {space}\n")
    status, _, error = cli("sweep", job)
    assert status == 2 and message in error and not Path("sweeps").exists()


def test_a_range_is_of_whole_numbers_only_where_the_key_needs_them(job):
    ranges = [f"sweep.space.{key}={{low: 1, high: 4}}" for key in ("train.epochs", "optimizer.lr")]
    space = SearchSpace(JobDocument.read(job, [*ranges, "sweep.space.train.epochs.high=5"]))
    assert space.distributions == {
        "train.epochs": IntDistribution(1, 5),
        "optimizer.lr": FloatDistribution(1, 4),
    }


def test_the_first_trial_takes_the_job_s_defaults(job):
    space = SearchSpace(JobDocument.read(job, ["sweep.space.loss.smoothing={low: 0, high: 0.2}"]))
    assert space.find_own_params() == {"loss.smoothing": 0}


def test_a_run_does_not_record_the_sweep(job):
    assert dump_job(load_job(job, ["sweep.folds=3"])) == dump_job(load_job(job))


def test_an_override_inside_a_section_that_varies_is_refused(job, cli):
    status, _, error = cli("sweep", job, "sweep.space.optimizer=[sgd, adamw]", "optimizer.lr=0.5")
    assert status == 2 and "the sweep varies optimizer." in error


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("data.size=[16, 32]", "changes the size at which masks are scored"),
        ("data.resize=[stretch, patch]", "changes the size at which masks are scored"),
        ("task.ignore=[null, 255]", "changes the targets"),
    ],
)
def test_a_segmenter_s_trials_score_the_same_pixels(space, message):
    job, size = find_bundled("jobs") / "segmentation.yaml", "data.size=16"
    with pytest.raises(InputError, match=message):
        SearchSpace(JobDocument.read(job, [size, f"sweep.space.{space}"]))
    patches = [size, "data.resize=patch", "sweep.space.data.size=[16, 32]"]
    assert SearchSpace(JobDocument.read(job, patches)).trials == 2
