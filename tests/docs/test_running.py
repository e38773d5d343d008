"""Each page's shell and Python blocks, in order, in a folder of its own."""

import os
import socket
import subprocess
import sys
import sysconfig

import pytest

import cnnctl
from tests.docs.fixtures import CLASSES, write_data, write_hub_cache
from tests.docs.pages import PAGES, ROOT, blocks, name

pytestmark = pytest.mark.manual

COMMAND = f"""\
#!/bin/sh
case $1 in
  train) set -- "$@" train.time_limit=0.5 ;;
  sweep) set -- "$@" train.time_limit=0.5 sweep.trials=2 ;;
  tune) set -- "$@" tune.budget=0.5 ;;
esac
exec '{sys.executable}' -m cnnctl "$@"
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """With a `cnnctl` that cuts training, sweeps and tuning short, and with no way to the internet."""
    folder = tmp_path_factory.mktemp("machine")
    (folder / "cnnctl").write_text(COMMAND)
    (folder / "cnnctl").chmod(0o755)
    write_hub_cache(folder)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        yield {
            **os.environ,
            **dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], proxy),
            "HOME": str(folder),
            "HF_HUB_CACHE": str(folder),
            "HF_HUB_OFFLINE": "1",
            "PIP_NO_INDEX": "1",
            "PATH": os.pathsep.join([str(folder), sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
        }


@pytest.fixture
def workspace(page, tmp_path):
    """The README and the guides start from data. Other pages may also take a finished run for granted."""
    write_data(tmp_path)
    text = "".join(block.text for block in blocks(page) if block.runs)
    for data in CLASSES if page.parent.name == "docs" else ():
        if f"runs/{data}" in text:
            cnnctl.train(
                tmp_path / "job.yaml", [f"data.train={tmp_path / data}"], out=tmp_path / "runs" / data
            )
    return tmp_path


@pytest.mark.parametrize("page", [p for p in PAGES if any(block.runs for block in blocks(p))], ids=name)
def test_the_page_runs(page, workspace, environment):
    for block in blocks(page):
        if block.file:
            (workspace / block.file).write_text(block.text, "utf-8")
        elif block.runs:
            script = workspace / "block"
            script.write_text(block.text, "utf-8")
            shell = ["bash", "-e", "-o", "pipefail"]
            command = [sys.executable, script, "one.jpg"] if block.language == "python" else [*shell, script]
            done = subprocess.run(command, cwd=workspace, env=environment, capture_output=True, timeout=600)
            assert done.returncode == 0, f"{block.place}\n{(done.stdout + done.stderr).decode()[-3000:]}"
