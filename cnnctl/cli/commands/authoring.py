"""The commands that help to write a job."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cnnctl.cli import completion
from cnnctl.cli.arguments import (
    AsJson,
    Plugins,
    parse_size,
)
from cnnctl.cli.text import format_estimate, say, say_json, say_table
from cnnctl.errors import InputError
from cnnctl.shell import format_command


def examples(
    names: Annotated[
        list[str] | None,
        Argument(metavar="NAME", help="Examples to copy.", autocompletion=completion.list_example_names),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where the copies go. [default: jobs]")] = None,
) -> None:
    """List the example jobs, or copy some with their data."""
    import yaml

    from cnnctl.api.examples import copy_examples, list_examples

    if names:
        for job in copy_examples(names, out or "jobs"):
            command = "sweep" if "sweep" in yaml.safe_load(job.read_bytes()) else "train"
            say(f"Ready: {format_command('cnnctl', command, job)}")
    elif out:
        raise InputError("--out needs the name of an example, as in: cnnctl examples quickstart --out DIR")
    else:
        say_table(["name", "example"], [], ([each.name, each.description] for each in list_examples()))
        say("\nTo copy one here with its data: cnnctl examples NAME")


def init(
    data: Annotated[
        str, Argument(metavar="DATA", help="A folder, an archive, a data file, or a name such as cifar10.")
    ],
    out: Annotated[Path | None, Option(metavar="FILE", help="A new job file. [default: NAME.yaml]")] = None,
    label: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A CSV column to predict; may be repeated.")
    ] = None,
    feature: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A CSV column to learn from; may be repeated.")
    ] = None,
    task: Annotated[str | None, Option(metavar="NAME", help="Such as regression. [default: guessed]")] = None,
    layout: Annotated[
        str | None, Option(metavar="NAME", help="How to read DATA. [default: recognised]")
    ] = None,
    masks: Annotated[
        str | None, Option(metavar="NAME", help="The folder or name suffix of the masks to use.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of a CSV file, such as cp1252. [default: utf-8]")
    ] = None,
    scratch: Annotated[bool, Option("--scratch", help="Use no pretrained weights.")] = False,
    time: Annotated[
        str | None, Option(metavar="DURATION", help="How long training may take, such as 10m.")
    ] = None,
) -> None:
    """Write a starter job for some data, and show it."""
    from cnnctl.api.starter import command

    job = command.init(
        data,
        out,
        label=label or (),
        features=feature or (),
        task=task,
        layout=layout,
        masks=masks,
        encoding=encoding,
        scratch=scratch,
        time=time,
    )
    say(job.text)
    for note in job.notes:
        say(note, sys.stderr)
    say(f"Training should take about {format_estimate(job.seconds)} on {job.device}.", sys.stderr)
    say(f"Wrote {job.path}. Next: {format_command('cnnctl', 'train', job.path)}", sys.stderr)


def import_onnx(
    model: Annotated[Path, Argument(metavar="MODEL", help="An .onnx file.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .yaml file. The weights are written beside it.")],
    size: Annotated[
        str | None, Option(metavar="HxW", help="The image size, if the model leaves it open. [default: 224]")
    ] = None,
    _plugins: Plugins = None,
) -> None:
    """Turn an ONNX model into layers and weights that a job can fine-tune."""
    from cnnctl.api import importing

    result = importing.import_onnx(model, out, size=None if size is None else parse_size(size))
    for note in result.notes:
        say(note, sys.stderr)
    say(f"Wrote {result.layers} layers to {result.path}, and their weights to {result.weights}.")
    say(f"The outputs differ from onnxruntime's by {result.error:.1g} of their size.")
    say(f"To fine-tune it, write a job with `extends: {result.path}` and your data.")


def zoo(
    name: Annotated[
        str | None, Argument(help="A network, or hf:timm/NAME, whose layers to print for editing.")
    ] = None,
    task: Annotated[
        str | None, Option(help="Print it with this task's decoder, as for segmentation.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the networks that a job can name, or print the layers of one."""
    import yaml

    from cnnctl.api.zoo import describe_network, list_families, list_networks
    from cnnctl.cli import views

    if name and as_json:
        say_json(yaml.safe_load(describe_network(name, task)))
    elif name:
        say(describe_network(name, task))
    elif task:
        raise InputError("--task needs the name of a network, as in: cnnctl zoo resnet18 --task segmentation")
    elif as_json:
        say_json([vars(network) for network in list_networks()])
    else:
        views.show_zoo(list_networks(), list_families())


def devices(as_json: AsJson = False) -> None:
    """List the usable devices, and why others are not."""
    from cnnctl.backends.devices import list_devices

    found = list_devices()
    if as_json:
        say_json([vars(device) for device in found])
    else:
        rows = ([device.name, device.description, device.problem or "usable"] for device in found)
        say_table(["device", "hardware", "status"], [], rows)


def schema(_plugins: Plugins = None) -> None:
    """Print the JSON Schema of job files."""
    from cnnctl.job import build_job_schema

    say_json(build_job_schema())
