import re
from pathlib import Path

import pytest

from cnnctl.job import parse_job
from cnnctl.job.zoo import zoo_names
from cnnctl.layers import Layer, Loss
from cnnctl.layers.initializers import Initializer
from cnnctl.optim import Optimizer, Schedule
from cnnctl.tasks import Task

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = "".join((DOCS / f"{page}.md").read_text() for page in ("jobs", "layers", "tasks"))


def test_every_type_and_key_is_in_the_manual():
    kinds = [
        kind
        for family in (Layer, Loss, Initializer, Optimizer, Schedule, Task)
        for kind in family.registry.values()
        if kind.__module__.startswith("cnnctl.")
    ]
    keys = {field.alias or name for kind in kinds for name, field in kind.model_fields.items()}
    names = {kind.model_fields["type"].default for kind in kinds}
    assert keys | names | set(zoo_names()) <= set(re.findall(r"`(\w+)", MANUAL))


@pytest.mark.parametrize("example", re.findall(r"```yaml\n((?:data|model):.*?)```", MANUAL, re.DOTALL))
def test_the_examples_are_valid(example):
    assert parse_job(example, ["data.train=photos"]).model.resolved_layers
