"""Folds must be alike, and must part no group. A split that a run has written can be used again."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cnnctl.data import DataSpec, SplitRow, load_data
from cnnctl.data.cross_validation import draw_folds
from cnnctl.data.split import Side
from cnnctl.data.split.folds import assign_folds
from cnnctl.errors import InputError
from cnnctl.training.storage.tables import encode_csv
from tests.data.test_split import scenes


@settings(max_examples=40)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=60), st.integers(2, 6), st.integers(0, 9))
def test_lone_samples_are_dealt_evenly(classes, count, seed):
    folds = assign_folds(np.array(classes), np.arange(len(classes)), count, seed)
    held = np.zeros((count, 5), int)
    np.add.at(held, (folds, classes), 1)
    assert np.ptp(held, axis=0).max() <= 1 and np.ptp(held.sum(axis=1)) <= 1


def test_groups_stay_whole_and_classes_stay_in_proportion():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 200, 1000)
    classes = (groups % 10 == 0) + 2 * (rng.random(1000) < 0.3)
    folds = assign_folds(classes, groups, 5, 0)
    assert len({*zip(groups, folds)}) == len({*groups})
    for label in range(4):
        held = np.bincount(folds[classes == label])
        assert np.ptp(held) <= max(2, 0.15 * held.mean())


def test_one_more_near_copy_moves_only_a_few_samples():
    classes, groups = np.arange(1000) % 2, np.arange(1000)
    before, after = (assign_folds(classes, own, 5, 0) for own in (groups, np.where(groups == 2, 0, groups)))
    assert (before != after).sum() <= 10


@pytest.fixture
def photos(tmp_path):
    """Twenty scenes, each with a brighter near-copy. Each of ten patients has two scenes."""
    x = np.stack([np.asarray(scene) for scene in scenes(20, side=48)])
    x = np.concatenate([x, np.minimum(x, 251) + 4])
    np.savez(tmp_path / "photos.npz", x=x, y=np.arange(40) % 2, patient=np.arange(40) % 10)
    return tmp_path / "photos.npz"


@pytest.mark.parametrize(("group", "period"), [(None, 20), ("patient", 10)])
def test_each_sample_validates_once_beside_its_relatives(photos, group, period):
    splits = np.array(draw_folds(load_data(DataSpec(train=photos, group=group)), 5))
    assert ((splits == Side.val).sum(axis=0) == 1).all() and ((splits == Side.val).sum(axis=1) == 8).all()
    assert (splits[:, period:] == splits[:, :-period]).all()


def test_more_folds_than_groups_are_refused(photos):
    with pytest.raises(InputError, match="too few different samples or groups for 11 folds"):
        draw_folds(load_data(DataSpec(train=photos, group="patient")), 11)


def test_a_split_file_gives_its_split_to_the_same_samples_alone(photos, tmp_path):
    first, file = load_data(DataSpec(train=photos, val=0.3, split_seed=5)), tmp_path / "split.csv"
    file.write_bytes(encode_csv(SplitRow._fields, first.split))
    assert load_data(DataSpec(train=photos, split=file)).fingerprint == first.fingerprint
    file.write_bytes(encode_csv(SplitRow._fields, list(first.split)[:-1]))
    with pytest.raises(InputError, match=r"is of other data\. Its sample 40 is missing"):
        load_data(DataSpec(train=photos, split=file))
