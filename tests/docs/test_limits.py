"""Each figure in docs/limits.md is followed by a comment that names its constant."""

import re
from importlib import import_module

import pytest

from tests.docs.pages import ROOT

ROWS = re.findall(r"\| ([\d,]+) (\w+ )?<!-- ([\w.]+) -->", (ROOT / "docs/limits.md").read_text("utf-8"))
UNITS = {"": 1, "MiB ": 2**20, "GiB ": 2**30}
NOT_ON_INPUT = {"job.validation.MAX_REPORTED", "export.onnx.int8.MAX_SCORED"}


@pytest.mark.parametrize(("figure", "unit", "constant"), ROWS, ids=[row[2] for row in ROWS])
def test_the_figure_is_the_codes(figure, unit, constant):
    module, _, name = constant.rpartition(".")
    assert int(figure.replace(",", "")) * UNITS[unit] == getattr(import_module(f"cnnctl.{module}"), name)


def test_every_limit_on_input_is_listed():
    package = ROOT / "cnnctl"
    constants = {
        ".".join([*path.relative_to(package).with_suffix("").parts, name]).replace(".__init__", "")
        for room in ("job", "layers", "optim", "data", "tasks", "export")
        for path in (package / room).rglob("*.py")
        for name in re.findall(r"^(MAX_\w+) =", path.read_text("utf-8"), re.MULTILINE)
    }
    assert constants - NOT_ON_INPUT <= {constant for *_, constant in ROWS}, "add a row to docs/limits.md"
