"""Facts about this copy of cnnctl: its version, its bundled files, and how to install its extras."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from cnnctl.errors import InputError
from cnnctl.shell import format_command

VERSION = "0.3.0"
PACKAGE = Path(__file__).parent
IN_SOURCE_TREE = not (PACKAGE / "model_zoo").is_dir()


def find_bundled(folder: str) -> Path:
    """Find the folder `jobs` or `model_zoo`. A wheel has it inside the package, a source tree beside it."""
    return (PACKAGE.parent if IN_SOURCE_TREE else PACKAGE) / folder


def list_bundled(folder: str) -> list[str]:
    """List the names of the YAML files in `jobs` or `model_zoo`, without their suffix."""
    return sorted(path.stem for path in find_bundled(folder).glob("*.yaml"))


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import of an optional package into an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f"To add the {extra} extra, run\n  {format_install_command(extra)}"
        raise InputError(f"{purpose} needs {error.name}, which is not installed. {remedy}") from None


def format_install_command(extra: str) -> str:
    """Give the command that installs an extra.

    It never asks a package index for `cnnctl`, because someone else may own that name there. It names the
    extra's own packages instead, which works even if the wheel that this copy came from is gone.
    """
    if IN_SOURCE_TREE:
        return format_pip_command("install", "-e", f"{PACKAGE.parent}[{extra}]")
    return format_pip_command("install", *_list_requirements(extra))


def _list_requirements(extra: str) -> Iterator[str]:
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    for requirement in map(Requirement, requires("cnnctl") or ()):
        if requirement.marker and requirement.marker.evaluate({"extra": extra}):
            requirement.marker = None
            yield str(requirement)


def format_pip_command(action: str, *arguments: str) -> str:
    """Give a pip command for the running environment, which works even if that is not activated."""
    from importlib.metadata import distributions

    # find_spec("pip") must not be used here. It makes setuptools believe that pip is running, and
    # setuptools then fails to import in this process.
    if any(distributions(name="pip")):
        return format_command(sys.executable, "-m", "pip", action, *arguments)
    # The environments that uv makes have no pip.
    return format_command("uv", "pip", action, "--python", sys.executable, *arguments)
