"""The arguments that several commands share, and those that Typer cannot parse alone."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from cnnctl.cli import completion
from cnnctl.errors import InputError
from cnnctl.installation import list_bundled
from cnnctl.plugins import allow_plugin
from cnnctl.shell import format_command

DEVICE_HELP = "May be followed by device=, precision=, threads= or data.size=."


def _check_job_file(path: Path, ctx: Context) -> Path:
    """Explain what people often give instead of a job file: an example's name, a folder, or data."""
    if ctx.resilient_parsing:
        return path
    if not path.exists() and path.stem in list_bundled("jobs"):
        copy = format_command("cnnctl", "examples", path.stem)
        raise InputError(f"{path}: no such file. To get the example of that name: {copy}")
    if (inside := path / "job.yaml").is_file():
        raise InputError(f"{path} is a folder. Give the job file in it, {inside}.")
    if path.is_dir() or path.suffix.lower() in (".csv", ".npz"):
        init = format_command("cnnctl", "init", path)
        raise InputError(f"{path} is not a job file. If it is data, write a job for it: {init}")
    return path


def _allow_plugins(paths: list[Path] | None, ctx: Context) -> list[Path] | None:
    """The shell's completion also parses the command line, and that must not run anything."""
    for path in () if ctx.resilient_parsing else paths or ():
        allow_plugin(path)
    return paths


# Every command that reads a job or a run takes this option.
Plugins = Annotated[
    list[Path] | None,
    Option(
        "--plugin", metavar="FILE", help="Run this Python file of your own types.", callback=_allow_plugins
    ),
]
JobFile = Annotated[Path, Argument(metavar="JOB", help="The job file.", callback=_check_job_file)]
Overrides = Annotated[
    list[str] | None,
    Argument(
        metavar="KEY=VALUE",
        help="Changes to the job, such as train.epochs=3.",
        autocompletion=completion.complete_override,
    ),
]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder (its best checkpoint) or a checkpoint.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
Tta = Annotated[bool, Option("--tta", help="Average the outputs over the job's flips.")]
CsvFile = Annotated[Path | None, Option("--csv", metavar="FILE", help="Write a row per sample to this file.")]


def split_paths_and_settings(arguments: list[str]) -> tuple[list[str], list[str]]:
    """An argument is a setting if it reads as KEY=VALUE and no file has that name."""
    settings = [text for text in arguments if re.match(r"[\w.]+=", text) and not Path(text).exists()]
    paths = [text for text in arguments if text not in settings]
    return paths, settings


def parse_class_share(text: str, option: str) -> tuple[str, float]:
    """Return the class and the number of an option's CLASS=NUMBER."""
    try:
        name, share = text.rsplit("=", 1)
        return name, float(share)
    except ValueError:
        raise InputError(f"{option} {text}: write it as CLASS=0.99") from None


def parse_size(text: str) -> tuple[int, int]:
    """Read a height and a width, such as 240x320, or one number for both."""
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and len(side) < 10 for side in sides):
        raise InputError(f"--size {text}: write one number, or a height and a width such as 240x320.")
    return int(sides[0]), int(sides[-1])
