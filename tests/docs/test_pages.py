"""What can be checked without running a page: links, jobs, command lines and the generated reference."""

import re
import shlex
import subprocess
import sys

import pytest
import typer
import yaml

from cnnctl.cli.commands import app
from cnnctl.job import load_job
from cnnctl.job.zoo import list_featured_names
from tests.docs.pages import PAGES, ROOT, SHELLS, anchors, blocks, inline, name
from tests.job.schemas import accepted

BLOCKS = [block for page in PAGES for block in blocks(page)]
# A page that saves a module of its own types shows its jobs to be valid by running them.
WITH_OWN_TYPES = [page for page in PAGES if any(b.file and b.language == "python" for b in blocks(page))]
JOBS = [b for page in PAGES if page not in WITH_OWN_TYPES for b in blocks(page) if b.language == "yaml"]
BASE = "data: {train: photos}\nmodel: lenet\n"


def links(page):
    """The file and the anchor of each link within the project."""
    addresses = (
        token.attrs.get("href") or token.attrs["src"] for token in inline(page, "link_open", "image")
    )
    parts = (address.partition("#") for address in addresses if "://" not in address)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert {*PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


def test_every_block_is_fenced_with_its_language():
    known = (*SHELLS, "python", "yaml", "toml", "json", "text")
    assert [block.place for block in BLOCKS if block.language not in known] == []


@pytest.mark.parametrize("block", JOBS, ids=lambda block: block.place)
def test_jobs_are_valid(block, tmp_path):
    """A part of a job is laid over a whole one, and a list is some layers."""
    given = yaml.safe_load(block.text)
    text = yaml.dump({"model": {"layers": given}}) if isinstance(given, list) else block.text
    if "extends" not in given:
        text = f"extends: base.yaml\n{text}"
    (tmp_path / yaml.safe_load(text)["extends"]).write_text(BASE, "utf-8")
    (tmp_path / "shown.yaml").write_text(text, "utf-8")
    assert load_job(tmp_path / "shown.yaml").model.resolved_layers
    assert accepted(yaml.safe_load(text))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_command_lines_name_real_commands_and_options(page):
    """Those in sentences too, and in blocks that cannot run."""
    lines = [line for block in blocks(page) if block.language in SHELLS for line in block.text.splitlines()]
    lines += [token.content for token in inline(page, "code_inline")]
    program = typer.main.get_command(app)
    for call in re.findall(r"(?:^|[ /])cnnctl +([^&|>;#\n]*)", "\n".join(lines), re.MULTILINE):
        words = shlex.split(re.sub(r"\[(?=-)|(?<!\w)\]|(?<=[A-Za-z])\]+(?= |$)", "", call))
        command = program if not words or words[0].startswith(("-", "@")) else program.commands[words[0]]
        options = {"--help", *(option for parameter in command.params for option in parameter.opts)}
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= options, call


def test_every_command_and_option_is_described():
    manual = "\n".join(page.read_text("utf-8") for page in PAGES)
    overview = (ROOT / "docs/commands.md").read_text("utf-8")
    commands = typer.main.get_command(app).commands
    options = {option for each in commands.values() for given in each.params for option in given.opts}
    assert [command for command in commands if f"| `cnnctl {command}" not in overview] == []
    assert {option for option in options if option.startswith("--")} <= {*re.findall(r"--[\w-]+", manual)}


def test_the_reference_is_what_the_schema_gives(tmp_path):
    """In a process of its own, as other tests register types."""
    subprocess.run([sys.executable, "-m", "tools.reference", tmp_path / "page.md"], cwd=ROOT, check=True)
    current = (tmp_path / "page.md").read_text("utf-8") == (ROOT / "docs/reference.md").read_text("utf-8")
    assert current, "docs/reference.md is stale. Run: python -m tools.reference"


def test_the_zoo_is_listed():
    assert {*list_featured_names()} <= {token.content for token in inline(ROOT / "docs/layers.md", "code_inline")}
