"""The commands. Each one imports the engine when it runs, so that --help answers at once."""

from typing import Annotated

import typer
from typer import Option

from cnnctl.cli.commands import authoring, jobs, runs
from cnnctl.cli.text import say
from cnnctl.installation import VERSION

app = typer.Typer(
    no_args_is_help=True,
    epilog="To begin: cnnctl examples, or cnnctl init YOUR-DATA.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"cnnctl {VERSION}")
        raise typer.Exit


@app.callback()
def _declare_options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train convolutional networks from a YAML job file."""


# --help lists the commands in this order.
app.command()(authoring.examples)
app.command()(authoring.init)
app.command()(jobs.train)
app.command()(jobs.sweep)
app.command()(jobs.check)
app.command()(jobs.audit)
app.command()(jobs.tune)
app.command()(jobs.bench)
app.command()(runs.evaluate)
app.command()(runs.predict)
app.command()(runs.embed)
app.command()(runs.inspect)
app.command()(runs.export)
app.command()(runs.compare)
app.command("import")(authoring.import_onnx)
app.command()(authoring.zoo)
app.command()(authoring.devices)
app.command()(authoring.schema)
