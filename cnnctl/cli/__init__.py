"""The command line: its entry point, and the exit status for each kind of failure."""

from __future__ import annotations

import io
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from cnnctl.cli.commands import app
from cnnctl.cli.process import configure_process
from cnnctl.cli.text import say
from cnnctl.errors import InputError, RunError
from cnnctl.shell import format_command
from cnnctl.training.signals import Interrupted, on_stop_signal


def main(arguments: Sequence[str] | None = None) -> None:
    """Without `arguments`, Typer reads the command line, and expands the wildcards that Windows leaves."""
    configure_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows can encode few characters. This escapes the others, as stderr does by default.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with on_stop_signal(_interrupt), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}", sys.stderr)
            app(arguments, prog_name="cnnctl")
    except InputError as error:
        _fail(2, f"Error: {error}")
    except (RunError, OSError) as error:
        _fail(1, f"Error: {error}")
    except MemoryError:
        _fail(
            1,
            "Error: out of memory. Close other programs, or set a train.micro_batch or a smaller data.size.",
        )
    except Interrupted as stop:
        advice = _explain_resuming(stop, arguments or sys.argv[1:])
        _fail(128 + stop.cause, f"Stopped by {stop.cause.name}.{advice}")


def _interrupt(cause: signal.Signals) -> NoReturn:
    raise Interrupted(cause)


def _explain_resuming(stop: Interrupted, arguments: Sequence[str]) -> str:
    if stop.folder is None:
        return ""
    out = [] if any(a.partition("=")[0] == "--out" for a in arguments) else ["--out", str(stop.folder)]
    command = ["cnnctl", *(a for a in arguments if a != "--resume"), *out, "--resume"]
    return f" The progress is saved in {stop.folder}. To continue:\n  {format_command(*command)}"


def _fail(status: int, message: str) -> NoReturn:
    say(message, sys.stderr)
    sys.exit(status)
