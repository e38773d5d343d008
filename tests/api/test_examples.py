import json
from pathlib import Path

import pytest

from cnnctl.api.examples import copy_examples, list_examples
from cnnctl.api.starter.command import init
from cnnctl.job import build_job_schema, load_job

pytestmark = pytest.mark.usefixtures("job")


@pytest.mark.parametrize("name", [example.name for example in list_examples()])
def test_a_copy_is_a_valid_job_with_its_data_beside_it(name):
    (path,) = copy_examples([name], "mine")
    job = load_job(path)
    assert job.name == name
    if isinstance(data := job.data.train, Path):
        assert data.is_file() and data.parent == Path("mine/data").absolute()
        assert "licence" in data.with_name("README.md").read_text()


def test_a_changed_copy_is_kept_and_nothing_is_written(cli):
    assert cli("examples", "xor")[:2] == cli("examples", "xor")[:2]
    Path("jobs/xor.yaml").write_text("mine")
    status, _, error = cli("examples", "iris", "xor")
    assert status == 2 and "other content" in error
    assert Path("jobs/xor.yaml").read_text() == "mine" and not Path("jobs/iris.yaml").exists()


def test_the_list_describes_each_and_a_misspelt_name_is_refused(cli):
    assert "Regression from a table\n" in cli("examples")[1]
    status, _, error = cli("examples", "irsi")
    assert status == 2 and "'iris'" in error and not Path("jobs").exists()


def test_a_new_job_names_the_schema_beside_it():
    for path in (init("tiny.npz", "a/b.yaml").path, *copy_examples(["xor"])):
        schema = path.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
        assert json.loads((path.parent / schema).read_text()) == build_job_schema()
