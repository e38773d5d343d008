"""The commands that take a trained run."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cnnctl.cli.arguments import (
    DEVICE_HELP,
    AsJson,
    CsvFile,
    Plugins,
    RunPath,
    Tta,
    parse_class_share,
    split_paths_and_settings,
)
from cnnctl.cli.text import format_count, say, say_json
from cnnctl.errors import InputError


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
    if result.trained:
        seen = f"{result.trained:,} of the {len(result.samples):,} samples are also in the training data"
        say(f"Warning: {seen}, which may flatter the scores.", sys.stderr)
    thresholds = {name: result.threshold(name, share) for name, share in recalls.items()}
    if csv:
        result.write_csv(csv)
    if as_json:
        found = {name: vars(threshold) for name, threshold in thresholds.items()}
        say_json(result.scores.to_json() | ({"thresholds": found} if found else {}))
    else:
        views.show_scores(result.scores, thresholds)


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

    if draw and explain:
        raise InputError("give --draw or --explain, not both.")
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

        predictions = write_drawings(model.draw(paths, tta=tta, thresholds=thresholds), draw)
    if predicts_masks(model.signature):
        from cnnctl.api.mask_folders import choose_mask_folder, write_masks

        predictions = write_masks(predictions, choose_mask_folder(masks, model.job.name))
    elif masks:
        task = model.signature.task.type
        raise InputError(f"--masks applies only to segmentation, and this model does {task}.")
    report_predictions(predictions, table, as_json)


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
    for warning in result.warnings:
        say(f"Warning: {warning}", sys.stderr)
