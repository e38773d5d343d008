"""Sends the answers of `predict` to a CSV file, to JSON or to the terminal."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from cnnctl.api.result_tables import Cells, write_table
from cnnctl.cli.text import format_count, say, say_table
from cnnctl.tasks import Prediction
from cnnctl.tasks.base import Answer
from cnnctl.tasks.detection import Detections
from cnnctl.training.storage.outputs import OutputFile

MAX_BUFFERED_BYTES = 2**24  # JSON beyond this size waits in a temporary file.


def report_predictions(predictions: Iterable[Answer], table: OutputFile | None, as_json: bool) -> None:
    """Only the terminal's table needs all answers in memory, for the widths of its columns."""
    if as_json:
        _print_json(predictions, table)
    elif table:
        count = _write_csv(predictions, table)
        say(f"Wrote {format_count(count, 'row')} to {table.path}", sys.stderr if table.is_stdout else None)
    else:
        _show_predictions(list(predictions))


def _show_predictions(predictions: Sequence[Answer]) -> None:
    rows = []
    for prediction in predictions:
        cells = _format_ranking(prediction) if type(prediction) is Prediction else prediction.cells()
        texts = [cell if isinstance(cell, str) else f"{cell:.6g}" for cell in cells.values()]
        rows.append([prediction.path, *texts])
    say_table(["path", *cells], [], rows)


def _format_ranking(prediction: Prediction) -> dict[str, str | float]:
    pairs = enumerate(zip(prediction.classes, prediction.probabilities), 1)
    return {f"#{rank}" if rank > 1 else "class": f"{name} {share:.1%}" for rank, (name, share) in pairs}


def _write_csv(predictions: Iterable[Answer], table: OutputFile) -> int:
    with table.open() as file:
        return write_table(file, ((answer.path, row) for answer in predictions for row in _list_rows(answer)))


def _list_rows(answer: Answer) -> Sequence[Cells]:
    return answer.list_rows() if isinstance(answer, Detections) else [answer.cells()]


def _print_json(predictions: Iterable[Answer], table: OutputFile | None) -> None:
    """Nothing is printed until all samples are done, so a failure leaves no half of a list."""
    with tempfile.SpooledTemporaryFile(MAX_BUFFERED_BYTES, "w+") as buffer:
        predictions = _copy_as_json(predictions, buffer)
        if table:
            _write_csv(predictions, table)
        else:
            for _ in predictions:
                pass
        buffer.seek(0)
        shutil.copyfileobj(buffer, sys.stdout)


def _copy_as_json(predictions: Iterable[Answer], file: IO[str]) -> Iterator[Answer]:
    """Pass the answers on, and write them to the file as a list with one item on each line."""
    file.write("[")
    for number, answer in enumerate(predictions):
        file.write((",\n " if number else "") + json.dumps(answer.to_json()))
        yield answer
    file.write("]\n")
