"""Validation must measure new data, and a split that the user made must be kept."""

import io
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from cnnctl.data import DataSpec, audit, load_data, survey
from cnnctl.data.split.components import link_samples
from cnnctl.data.split.stratified import draw_validation
from cnnctl.errors import InputError
from cnnctl.tasks import Task


def load(train, earlier=None, **settings):
    return load_data(DataSpec(train=train, **settings), earlier=earlier)


def straddling(data, keys):
    """The keys that samples on both sides have."""
    keys = np.asarray(keys)
    return set(keys[data.train.rows].ravel().tolist()) & set(keys[data.val.rows].ravel().tolist())


def scenes(count, seed=0, side=96):
    """Smooth random pictures, whose detail falls with frequency as a photo's does."""
    rng = np.random.default_rng(seed)

    def layer(cells):
        coarse = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
        return np.asarray(coarse.resize((side, side), Image.BICUBIC), float)

    return [
        Image.fromarray(np.uint8(0.6 * layer(4) + 0.3 * layer(8) + 0.1 * layer(24))) for _ in range(count)
    ]


def compressed(image):
    image.save(file := io.BytesIO(), "JPEG", quality=20)
    return Image.open(file)


CHANGES = [
    lambda image: image,
    lambda image: ImageEnhance.Brightness(image).enhance(0.5),
    lambda image: image.point(lambda value: 255 * (value / 255) ** 0.7),
    lambda image: image.resize((24, 24)),
    lambda image: image.crop((3, 1, 95, 93)),
    compressed,
]


def stacked(images):
    return np.stack([np.asarray(image.resize((32, 32))) for image in images])


@given(st.lists(st.integers(1, 60), min_size=1, max_size=6), st.floats(0.01, 0.99), st.integers(0, 2**32 - 1))
def test_each_class_gives_its_fraction(sizes, fraction, seed):
    y = np.repeat(np.arange(len(sizes)), sizes)
    chosen = draw_validation(y, np.arange(len(y)), fraction, seed)
    wanted = [min(max(1, round(size * fraction)), size - 1) for size in sizes]
    assert np.bincount(y[chosen], minlength=len(sizes)).tolist() == wanted


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20), st.integers(0, 99), st.booleans()), min_size=1),
    st.integers(0, 9),
)
def test_linked_samples_stay_together_and_every_class_trains(samples, seed):
    y, *keys, must_train = np.array(samples).T
    chosen = draw_validation(y, link_samples(*keys), 0.3, seed, must_train > 0)
    assert all(not set(key[chosen]) & set(key[~chosen]) for key in keys)
    assert set(y[~chosen]) == set(y) and not must_train[chosen].any()


def test_one_more_near_copy_moves_only_a_few_samples():
    y, exact = np.arange(1000) % 2, np.arange(1000)
    joined = np.where(exact == 2, 0, exact)
    before, after = (draw_validation(y, groups, 0.1, 0, exact_groups=exact) for groups in (exact, joined))
    assert before.sum() == 100 and (before != after).sum() <= 4


def test_a_long_chain_is_one_group():
    order = np.random.default_rng(0).permutation(5000)
    assert not link_samples(order // 2, (order + 1) // 2).any()


def test_the_split_follows_its_seed_and_is_listed(npz):
    first, again, other = (load(npz(), split_seed=seed) for seed in (0, 0, 1))
    assert [*first.split] == [*again.split] != [*other.split] and first.fingerprint != other.fingerprint
    assert [int(row.sample) for row in first.split if row.split == "val"] == first.val.rows.tolist()
    assert sorted([*first.train.rows, *first.val.rows]) == list(range(40)) and len(first.val) == 4


def test_groups_come_from_a_pattern_a_column_or_an_array(photos, npz):
    rows = [f"{path},{path.parent.name},{path.name[:4]}" for path in sorted(photos.glob("*/*"))]
    photos.with_suffix(".csv").write_text("\n".join(["path,kind,Pet", *rows]))
    arrays = npz(y=np.arange(40) // 20, pet=np.arange(40) // 2)
    for train, group in [(photos, "^(.+)_"), (photos.with_suffix(".csv"), "pet"), (arrays, "pet")]:
        data = load(train, group=group, val=0.3)
        assert not straddling(data, np.arange(40) // 2) and set(data.val.y[data.val.rows]) == {0, 1}


@pytest.mark.parametrize("group", ["(patient[0-9]+)", "(.+)/", "^[^/]+/([^/]+)"])
def test_a_group_may_be_a_folder(save, tmp_path, group):
    for patient, number in itertools.product(range(10), range(3)):
        save(f"scans/{'ab'[patient // 5]}/patient{patient}/slice{number}.png")
    data = load(tmp_path / "scans", group=group, val=0.4)
    assert len(data.val) == 12 and not straddling(data, np.arange(30) // 3)


def test_a_group_in_two_given_splits_is_refused(photos, save):
    val = save("val/cat/cat3_9.png").parents[1]
    with pytest.raises(InputError, match="'cat3' is in both"):
        load(photos, val=val, group="^(.+)_")


@pytest.mark.parametrize("shape", [(4, 4), (5,)], ids=["images", "measurements"])
def test_copies_never_straddle_the_split(npz, shape):
    originals = np.array([*range(20), *range(20), *[20] * 6])
    x = np.random.default_rng(0).integers(0, 256, (21, *shape), np.uint8)[originals]
    data = load(npz(x=x, y=np.array([0, 1] * 20 + [2] * 6)), val=0.3)
    assert not straddling(data, originals)
    assert audit(data).warnings == ["val has no samples of 1 class(es), such as '2'."]


def test_nothing_but_copies_cannot_be_split(npz):
    with pytest.raises(InputError, match="too few different samples"):
        load(npz(x=np.zeros((20, 4, 4))))


@pytest.mark.parametrize(
    ("columns", "levels", "one_hot"), [(3, 2, False), (1, 300, False), (9, 2, False), (6, 3, True)]
)
def test_rows_that_are_equal_by_chance_are_separate_samples(npz, columns, levels, one_hot):
    categories = np.random.default_rng(0).integers(0, levels, (2000, columns))
    x = np.eye(levels)[categories].reshape(2000, -1) if one_hot else categories
    data = load(npz(x=x, y=categories.sum(axis=1) % 2))
    seen = np.isin(data.val.digests[data.val.rows], data.train.digests[data.train.rows])
    assert len(data.val) == 200 and seen.mean() > 0.75
    assert len(load(npz(x=x[:1500]), val=npz("val", x=x[1500:])).train) > 1400


@pytest.mark.parametrize("distractors", [0, 2500], ids=["all pairs", "forest"])
def test_near_copies_stay_on_one_side(npz, distractors):
    near = stacked([change(scene) for scene in scenes(40) for change in CHANGES])
    x = np.concatenate([near, np.random.default_rng(0).integers(0, 256, (distractors, 32, 32, 3), np.uint8)])
    originals = np.append(np.arange(240) // 6, 40 + np.arange(distractors))
    data = load(npz(x=x, y=originals % 2), val=0.4)
    assert not straddling(data, originals) and len(data.val) == pytest.approx(0.4 * len(x), rel=0.05)
    assert "240 images have near-copies" in data.notes[-1]


@pytest.mark.parametrize("count", [20, 400])
@pytest.mark.parametrize("noise", [1, 12])
def test_images_that_all_look_alike_keep_their_share(npz, count, noise):
    y = np.arange(count) % 2
    x = stacked(scenes(2))[y] + np.random.default_rng(0).normal(0, noise, (count, 32, 32, 3))
    data = load(npz(x=np.uint8(x.clip(0, 255)), y=y), val=0.2)
    assert np.bincount(y[data.val.rows]).tolist() == [count // 10] * 2


def test_padding_makes_no_near_copies(save, tmp_path):
    """A few wide photos among square ones all get the same black bands."""
    pictures = [ImageEnhance.Contrast(scene).enhance(0.3) for scene in scenes(40)]
    for number, picture in enumerate(pictures):
        save(f"set/{number % 2}/{number}.png", picture.resize((96, 36)) if number < 4 else picture)
    save("set/0/smaller.png", pictures[0].resize((64, 24)))
    padded, stretched = (load(tmp_path / "set", size=32, resize=resize) for resize in ("pad", "stretch"))
    assert padded.notes == stretched.notes and "have near-copies" in padded.notes[0]


def test_near_copies_between_given_splits_are_reported(npz):
    pictures = scenes(30)
    val = npz("val", x=stacked([CHANGES[1](scene) for scene in pictures[:3]] + scenes(7, seed=1)))
    found = audit(data := load(npz(x=stacked(pictures)), val=val))
    assert found.near_copies == [("val", name, name) for name in "012"] and len(data.train) == 30
    assert found.warnings[0].startswith("3 val image(s) have a near-copy in training")


@pytest.mark.parametrize("shape", [(4, 4), (5,)], ids=["images", "measurements"])
@pytest.mark.parametrize("split", ["val", "test"])
def test_copies_of_held_out_samples_do_not_train(npz, shape, split):
    x = np.random.default_rng(0).random((60, *shape))
    data = load(npz(x=x[:40]), **{"val": "none", split: npz("held", x=x[30:])})
    assert data.train.rows.tolist() == list(range(30)) and len(data.splits[split]) == 30
    assert "Left 10 sample(s) out of training" in data.notes[0]
    with pytest.raises(InputError, match="every training sample is also"):
        load(npz(x=x), val=npz("held", x=x))


def test_one_image_on_several_rows_stays_on_one_side(npz):
    rng, patients = np.random.default_rng(0), np.arange(120) // 4
    scans = rng.integers(0, 256, (30, 4, 4), np.uint8)[patients]
    path = npz(y=patients % 2, scan=scans, chart=rng.random((120, 2)), blank=np.zeros_like(scans))
    data = load(path, inputs={name: name for name in ("chart", "scan", "blank")}, val=0.2)
    assert len(data.val) == 24 and not straddling(data, patients)


def test_pairs_that_share_their_images_are_split_by_image(npz):
    rng = np.random.default_rng(0)
    faces, pairs = rng.integers(0, 256, (100, 4, 4), np.uint8), rng.integers(0, 100, (2000, 2))
    path = npz(y=np.arange(2000) % 2, left=faces[pairs[:, 0]], right=faces[pairs[:, 1]])
    data = load(path, inputs={"left": "left", "right": "right"})
    assert not straddling(data, pairs) and len(data.train) > 1000
    assert len(data.val) / (len(data.val) + len(data.train)) == pytest.approx(0.1, abs=0.02)


def sides_of(data):
    return {name: sorted(map(samples.name, samples.rows)) for name, samples in data.splits.items()}


def test_a_split_in_folders_or_a_column_is_kept(save, tmp_path):
    splits = ["train"] * 8 + ["Valid"] * 4 + ["test"] * 2
    paths = [save(f"set/{'ab'[n % 2]}/{split}/{n}.png") for n, split in enumerate(splits)]
    flat = [save(f"flat/{n}.png") for n in range(14)]
    (tmp_path / "paths.csv").write_text("\n".join(["path,label", *(f"{p},{p.parts[-3]}" for p in paths)]))
    rows = (f"{path},{n % 2},{split}" for n, (path, split) in enumerate(zip(flat, splits)))
    (tmp_path / "column.csv").write_text("\n".join(["path,kind,Split", *rows]))
    for source, files in (("set", paths), ("paths.csv", paths), ("column.csv", flat)):
        parts = {"train": files[:8], "val": files[8:12], "test": files[12:]}
        assert sides_of(load(tmp_path / source)) == {k: sorted(map(str, own)) for k, own in parts.items()}
        assert survey(tmp_path / source).val_samples
    assert [*map(len, load(tmp_path / "set", val="none").splits.values())] == [8, 2]
    save("set/a/more/1.png")
    with pytest.raises(InputError, match=r"split of its own, but some samples are in 'a/more'"):
        load(tmp_path / "set")


def test_a_split_of_images_and_masks_is_kept(save, tmp_path):
    for n in range(10):
        split = "test" if n < 3 else "train"
        save(f"set/images/{split}/{n}.png")
        save(f"set/masks/{split}/{n}.png", np.eye(8, dtype=np.uint8))
    data = load_data(DataSpec(train=tmp_path / "set"), outputs={"output": (Task.parse("segmentation"), ())})
    assert {name: len(samples) for name, samples in data.splits.items()} == {"train": 6, "val": 1, "test": 3}
    assert all("/test/" in path.replace("\\", "/") for path in sides_of(data)["test"])


def test_what_trained_the_weights_never_validates(photos, save, tmp_path):
    first = load(photos, val=0.3)
    trained = {path.rpartition("photos")[2] for path in sides_of(first)["train"]}
    save("photos/cat/added.png")
    photos.rename(tmp_path / "moved")
    for size in (8, 5):
        second = load(tmp_path / "moved", first.split_record.trained_on, val=0.3, split_seed=1, size=size)
        assert len(second.val) == 6
        assert not trained & {path.rpartition("moved")[2] for path in sides_of(second)["val"]}
    everything = load(tmp_path / "moved", val="none").split_record.trained_on
    with pytest.raises(InputError, match=r"already trained model\.weights, so none of them can validate"):
        load(tmp_path / "moved", everything)


def test_what_trained_the_weights_is_left_out_of_a_given_split(save, tmp_path, npz):
    for number in range(12):
        save(f"set/{('train', 'val', 'test')[number // 4]}/{number % 2}/{number}.png")
    everything = load(tmp_path / "set/val", val="none").split_record.trained_on
    save("set/val/0/new.png")
    inside = load(tmp_path / "set", everything)
    settings = {"val": tmp_path / "set/val", "test": tmp_path / "set/test"}
    apart = load(tmp_path / "set/train", everything, **settings)
    restored = load(tmp_path / "set/train", apart.split_record, **settings)
    assert sides_of(inside) == sides_of(apart) == sides_of(restored)
    assert sides_of(apart)["val"] == [str(tmp_path / "set/val/0/new.png")] and len(apart.test) == 4


@pytest.mark.parametrize("is_apart", [False, True])
def test_the_relatives_of_what_trained_the_weights_are_left_out_too(tmp_path, is_apart):
    pictures = scenes(12)
    named = {f"train/{n % 2}/p{n}_a": pictures[n] for n in range(8)}
    named |= {"val/0/p8_seen": pictures[8], "val/0/p8_mate": pictures[9], "val/1/p10_new": pictures[10]}
    named |= {"val/0/p9_darker": CHANGES[1](pictures[8])}
    files = {f"set/{name}": picture for name, picture in named.items()}
    for name, picture in (files | {"old/0/a": pictures[8], "old/1/b": pictures[11]}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / f"{name}.png")
    seen = load(tmp_path / "old", val="none").split_record.trained_on
    where = (
        {"train": tmp_path / "set/train", "val": tmp_path / "set/val"}
        if is_apart
        else {"train": tmp_path / "set"}
    )
    data = load(earlier=seen, group="^([^_]+)_", **where)
    assert sides_of(data)["val"] == [str(tmp_path / "set/val/1/p10_new.png")]
    assert "and 2 that are related to them" in " ".join(data.notes)


def test_a_template_does_not_make_new_samples_count_as_trained_on(npz):
    scans, inputs = np.random.default_rng(0).integers(0, 256, (80, 4, 4), np.uint8), {"a": "x", "b": "blank"}
    first = load(npz(x=scans[:40], blank=np.zeros_like(scans[:40])), inputs=inputs)
    path = npz(x=scans[40:], blank=np.zeros_like(scans[40:]))
    assert len(load(path, first.split_record.trained_on, inputs=inputs).val) == 4


def test_a_group_may_have_unused_samples_in_a_reused_split(npz, tmp_path):
    sides = ["train"] * 29 + ["unused"] + ["val"] * 10
    (tmp_path / "split.csv").write_text(
        "sample,split\n" + "".join(f"{n},{side}\n" for n, side in enumerate(sides))
    )
    data = load(npz(patient=np.arange(40) // 10), group="patient", split=tmp_path / "split.csv")
    assert (len(data.train), len(data.val)) == (29, 10)


def test_a_table_remembers_its_rows_but_not_its_categories(npz):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (1000, 3))
    first = load(npz(x=x))
    seen = first.split_record.trained_on
    again = load(npz(x=np.concatenate([x, x[:2]])), seen, split_seed=1)
    assert not set(again.val.rows) & set(first.train.rows)
    assert len(load(npz(x=rng.integers(0, 2, (200, 3))), seen).val) >= 10
