"""The failures that reach users as a message, not as a traceback."""

import contextlib
from collections.abc import Iterator


class InputError(Exception):
    """A mistake in what the user gave us. The message names the place, the cause and the remedy."""


class RunError(Exception):
    """Valid input, but the run could not go on: a diverged loss, a full disk, a lost device."""


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Surrounds the imports that only an optional part of the installation provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        remedy = f'In cnnctl\'s folder, run pip install ".[{extra}]"'
        raise InputError(f"{purpose} needs {error.name}, which is not installed. {remedy}") from None
