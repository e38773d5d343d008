"""The commands. Each one imports the engine when it runs, so that --help answers at once."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cnnctl.cli import completion
from cnnctl.cli.arguments import (
    DEVICE_HELP,
    AsJson,
    CsvFile,
    JobFile,
    Overrides,
    Plugins,
    RunPath,
    Tta,
    parse_class_share,
    parse_size,
    split_paths_and_settings,
)
from cnnctl.cli.text import format_count, format_estimate, say, say_json, say_table
from cnnctl.errors import InputError
from cnnctl.installation import VERSION
from cnnctl.shell import format_command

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


@app.command()
def examples(
    names: Annotated[
        list[str] | None,
        Argument(metavar="NAME", help="Examples to copy.", autocompletion=completion.list_example_names),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Where the copies go. [default: jobs]")] = None,
) -> None:
    """List the example jobs, or copy some with their data."""
    from cnnctl.api.examples import copy_examples, list_examples

    if names:
        for job in copy_examples(names, out or "jobs"):
            say(f"Ready: {format_command('cnnctl', 'train', job)}")
    elif out:
        raise InputError("--out needs the name of an example, as in: cnnctl examples quickstart --out DIR")
    else:
        say_table(["name", "example"], [], ([each.name, each.description] for each in list_examples()))
        say("\nTo copy one here with its data: cnnctl examples NAME")


@app.command()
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
    from cnnctl.api import starter

    job = starter.init(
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


@app.command()
def train(
    job: JobFile,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run folder. [default: runs/NAME]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, or else start it.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write TensorBoard events.")] = False,
    _plugins: Plugins = None,
) -> None:
    """Train a job and write a run folder."""
    from cnnctl.api import jobs
    from cnnctl.cli import progress, views
    from cnnctl.training.parallel.placement import detect_world

    with progress.watch_progress(sys.stdout) as watcher:
        run = jobs.train(
            job, overrides or (), out=out, resume=resume, tensorboard=tensorboard, watcher=watcher
        )
    if detect_world().rank == 0:
        views.show_run(run)


@app.command()
def sweep(
    job: JobFile,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder. [default: sweeps/NAME]")] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue or join the sweep in --out, or else start it.")
    ] = False,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Search for the best settings, or cross-validate a job."""
    from cnnctl.api import sweeps
    from cnnctl.cli import progress, sweep_views

    with progress.watch_progress(sys.stderr if as_json else sys.stdout) as watcher:
        result = sweeps.sweep(job, overrides or (), out=out, resume=resume, watcher=watcher)
    if as_json:
        say_json(result.to_json())
    else:
        sweep_views.show_sweep(result)


@app.command()
def check(
    job: JobFile,
    overrides: Overrides = None,
    picture: Annotated[
        Path | None, Option(metavar="FILE", help="Draw a training batch to this new .png.")
    ] = None,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Validate a job and its data; show its layers and memory."""
    from cnnctl.api import jobs
    from cnnctl.cli import progress, views

    if picture:
        jobs.check_picture_path(picture)
    with progress.watch_progress() as watcher:
        result = jobs.check(job, overrides or (), watcher=watcher)
    drawn = result.write_picture(picture) if picture or (result.has_images and not as_json) else None
    if as_json:
        say_json(result.to_json())
    else:
        views.show_check(result)
    if drawn:
        say(f"A batch as the network sees it: {drawn}", sys.stderr if as_json else None)
    for warning in result.audit.warnings:
        say(f"Warning: {warning}", sys.stderr)


@app.command()
def audit(
    job: JobFile,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="The page. [default: audits/NAME.html]")] = None,
    weights: Annotated[
        str | None,
        Option(metavar="NAME", help="hf:timm/NAME or a folder, for features. [default: ConvNeXt-T]"),
    ] = None,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Find likely wrong labels, near-duplicates and outliers."""
    from cnnctl.api import audits
    from cnnctl.cli import progress
    from cnnctl.cli.audits import show_audit
    from cnnctl.job import load_job

    loaded = load_job(job, overrides or ())
    page = out or Path("audits", f"{loaded.name}.html")
    audits.make_audit_output(page).check()
    with progress.watch_progress() as watcher:
        result = audits.audit(loaded, weights=weights, watcher=watcher)
    result.write_page(page)
    if as_json:
        say_json(result.to_json())
    else:
        show_audit(result)
    say(f"The pictures are in {page}", sys.stderr if as_json else None)


@app.command()
def tune(
    job: JobFile,
    overrides: Overrides = None,
    every_candidate: Annotated[bool, Option("--all", help="Show the time of every candidate.")] = False,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Time every convolution algorithm, and keep the fastest."""
    from cnnctl.api import tuning
    from cnnctl.cli import engine_views, progress

    with progress.watch_progress() as watcher:
        result = tuning.tune(job, overrides or (), watcher=watcher)
    if as_json:
        say_json(result.to_json())
    else:
        engine_views.show_tuning(result, every_candidate)
    say(engine_views.format_step_times(result), sys.stderr if as_json else None)


@app.command()
def bench(
    job: JobFile, overrides: Overrides = None, as_json: AsJson = False, _plugins: Plugins = None
) -> None:
    """Time the training step, whole and by layer."""
    from cnnctl.api import jobs
    from cnnctl.cli import progress, views

    with progress.watch_progress() as watcher:
        result = jobs.bench(job, overrides or (), watcher=watcher)
    if as_json:
        say_json(result.to_json())
    else:
        views.show_benchmark(result)


@app.command()
def evaluate(
    run: RunPath,
    data: Annotated[list[str] | None, Argument(metavar="DATA", help=f"Labelled data. {DEVICE_HELP}")] = None,
    recall: Annotated[
        list[str] | None, Option(metavar="CLASS=SHARE", help="Find the threshold that gives this recall.")
    ] = None,
    tta: Tta = False,
    csv: CsvFile = None,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Score a run on its validation data, or on DATA."""
    from cnnctl.api.evaluation import check_threshold
    from cnnctl.api.model import load
    from cnnctl.api.result_tables import make_evaluate_output
    from cnnctl.cli import views

    sources, overrides = split_paths_and_settings(data or [])
    if len(sources) > 1:
        raise InputError(f"evaluate takes one DATA, not {len(sources)}. Give the folder that holds them.")
    recalls = dict(parse_class_share(text, "--recall") for text in recall or ())
    model = load(run, overrides)
    for name, share in recalls.items():
        check_threshold(model.signature.outputs, name, share)
    if csv:
        make_evaluate_output(csv, [*model.run_files, *map(Path, sources)]).check()
    result = model.evaluate(*sources, tta=tta)
    for skipped in result.skipped:
        say(f"Skipped {skipped}", sys.stderr)
    thresholds = {name: result.threshold(name, share) for name, share in recalls.items()}
    if csv:
        result.write_csv(csv)
    if as_json:
        found = {name: vars(threshold) for name, threshold in thresholds.items()}
        say_json(result.scores.to_json() | ({"thresholds": found} if found else {}))
    else:
        views.show_scores(result.scores, thresholds)


@app.command()
def predict(
    run: RunPath,
    paths: Annotated[
        list[str], Argument(metavar="PATH", help=f"Images, folders, CSV or .npz files. {DEVICE_HELP}")
    ],
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="How many classes to give. [default: 3]")
    ] = None,
    masks: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for masks. [default: masks/NAME]")
    ] = None,
    threshold: Annotated[
        list[str] | None, Option(metavar="CLASS=P", help="Answer CLASS from this probability on.")
    ] = None,
    tta: Tta = False,
    explain: Annotated[
        Path | None, Option(metavar="DIR", help="Write a Grad-CAM picture of each image to this new folder.")
    ] = None,
    draw: Annotated[
        Path | None, Option(metavar="DIR", help="Write each image with its boxes to this new folder.")
    ] = None,
    csv: CsvFile = None,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Give a run's answers for new samples: classes, values, masks or boxes."""
    from cnnctl.api.model import load
    from cnnctl.api.predictions import predicts_masks
    from cnnctl.api.result_tables import make_predict_output
    from cnnctl.cli.predictions import report_predictions

    paths, overrides = split_paths_and_settings(paths)
    model = load(run, overrides)
    table = make_predict_output(csv, [*model.run_files, *map(Path, paths)]) if csv else None
    if table:
        table.check()
    thresholds = dict(parse_class_share(text, "--threshold") for text in threshold or ())
    predictions = model.predictions(paths, top, tta=tta, thresholds=thresholds)
    if explain:
        from cnnctl.api.explanations import write_explanations

        explained = write_explanations(model.explain(paths, top, tta=tta, thresholds=thresholds), explain)
        predictions = explained if as_json else (explanation.answer for explanation in explained)
    if draw:
        from cnnctl.api.drawings import write_drawings

        if explain:
            raise InputError("give --draw or --explain, not both.")
        predictions = write_drawings(model.draw(paths, tta=tta, thresholds=thresholds), draw)
    if predicts_masks(model.signature):
        from cnnctl.api.mask_folders import choose_mask_folder, write_masks

        predictions = write_masks(predictions, choose_mask_folder(masks, model.job.name))
    elif masks:
        task = model.signature.task.type
        raise InputError(f"--masks applies only to segmentation, and this model does {task}.")
    report_predictions(predictions, table, as_json)


@app.command()
def embed(
    run: RunPath,
    paths: Annotated[
        list[str], Argument(metavar="PATH", help=f"Images, folders, CSV or .npz files. {DEVICE_HELP}")
    ],
    to: Annotated[Path, Option(metavar="FILE", help="An .npz file, which gets `paths` and `embeddings`.")],
    _plugins: Plugins = None,
) -> None:
    """Write the features that a run's network gives to its head."""
    from cnnctl.api.embeddings import make_embed_output
    from cnnctl.api.model import load

    paths, overrides = split_paths_and_settings(paths)
    model = load(run, overrides)
    make_embed_output(to, [*model.run_files, *map(Path, paths)]).check()
    result = model.embed(paths)
    result.save(to)
    count, features = result.embeddings.shape
    say(f"Wrote {format_count(count, 'embedding')} of {format_count(features, 'feature')} to {to}")


@app.command()
def inspect(
    run: RunPath,
    image: Annotated[str, Argument(metavar="IMAGE", help="An image file.")],
    settings: Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Such as device=cpu.")] = None,
    layer: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this layer; may be repeated.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="A new folder. [default: inspect/IMAGE]")] = None,
    as_json: AsJson = False,
    _plugins: Plugins = None,
) -> None:
    """Write pictures and statistics of each layer's feature maps."""
    from cnnctl.api.inspection import check_folder, write_maps
    from cnnctl.api.model import load
    from cnnctl.cli import engine_views

    if out:
        check_folder(out)
    maps = load(run, settings or ()).inspect(image, layer or ())
    folder = write_maps(maps, out, Path(image).stem)
    if as_json:
        say_json([feature_map.statistics for feature_map in maps])
    else:
        engine_views.show_maps(maps)
    say(f"The pictures are in {folder}", sys.stderr if as_json else None)


@app.command()
def export(
    run: RunPath,
    to: Annotated[Path, Option(metavar="FILE", help="An .onnx, .safetensors or .npz file.")],
    settings: Annotated[
        list[str] | None, Argument(metavar="KEY=VALUE", help="Such as data.size=320.")
    ] = None,
    fixed_size: Annotated[
        bool, Option("--fixed-size", help="Give the ONNX model a fixed height and width.")
    ] = False,
    int8: Annotated[bool, Option("--int8", help="Quantize the ONNX model, and compare the two.")] = False,
    _plugins: Plugins = None,
) -> None:
    """Write a run as an ONNX model, or its weights for PyTorch."""
    from cnnctl.api.model import load

    model = load(run, settings or ())
    if int8:
        from cnnctl.cli import views

        result = model.export_int8(to, fixed_size=fixed_size)
        views.show_quantization(result)
    for note in result.notes if int8 else model.export(to, fixed_size=fixed_size):
        say(note, sys.stderr)
    say(f"Wrote {to}")


@app.command("import")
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


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN", help="Run folders.")], as_json: AsJson = False
) -> None:
    """Tabulate runs' scores and the settings that differ."""
    from cnnctl.api import comparison
    from cnnctl.cli import views

    result = comparison.compare(runs)
    for skipped in result.skipped:
        say(f"Skipped {skipped}, which has finished no epoch.", sys.stderr)
    if as_json:
        say_json(asdict(result))
    else:
        views.show_comparison(result)


@app.command()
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


@app.command()
def devices(as_json: AsJson = False) -> None:
    """List the usable devices, and why others are not."""
    from cnnctl.backends.devices import list_devices

    found = list_devices()
    if as_json:
        say_json([vars(device) for device in found])
    else:
        rows = ([device.name, device.description, device.problem or "usable"] for device in found)
        say_table(["device", "hardware", "status"], [], rows)


@app.command()
def schema(_plugins: Plugins = None) -> None:
    """Print the JSON Schema of job files."""
    from cnnctl.job import build_job_schema

    say_json(build_job_schema())
