"""Draws a detector's answers on their images, and writes the pictures of `predict --draw`."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from cnnctl.api.picture_folders import PictureFolder
from cnnctl.api.predictions import Answers
from cnnctl.data import Samples, Signature
from cnnctl.data.samples import Array
from cnnctl.errors import InputError
from cnnctl.report.originals import recover_image
from cnnctl.tasks import Detection
from cnnctl.tasks.base import Answer
from cnnctl.tasks.box_pictures import Outline, choose_colour, draw_outlines
from cnnctl.tasks.detection import Detections
from cnnctl.training.storage.folder import choose_empty_folder


@dataclass(frozen=True, eq=False)
class Drawing:
    """An answer, and its image with the boxes on it."""

    answer: Answer
    picture: Array = field(repr=False)  # This is (H, W, 3), at the upright image's own size.

    def jpeg(self) -> bytes:
        content = io.BytesIO()
        Image.fromarray(self.picture).save(content, "JPEG", quality=90, subsampling="4:4:4")
        return content.getvalue()

    def _repr_jpeg_(self) -> bytes:
        """A notebook shows this picture."""
        return self.jpeg()


def assign_colours(signature: Signature) -> dict[str, int]:
    """Number the classes that get boxes, or refuse a model that has none."""
    tasks = [task for task in signature.outputs.values() if isinstance(task, Detection)]
    if not tasks:
        raise InputError(f"--draw applies only to detection, and this model does {signature.task.type}.")
    return {name: index for index, name in enumerate(name for task in tasks for name in task.classes)}


def draw_answers(
    answers: Iterable[Answer], samples: Samples, signature: Signature, colours: dict[str, int]
) -> Iterator[Drawing]:
    for answer, row in zip(answers, samples.rows.tolist()):
        outputs = answer.outputs.values() if isinstance(answer, Answers) else [answer]
        outlines = [
            Outline(box, choose_colour(colours[name]), f"{name} {score:.0%}")
            for own in outputs
            if isinstance(own, Detections)
            for box, name, score in zip(own.boxes, own.classes, own.scores)
        ]
        yield Drawing(answer, draw_outlines(recover_image(samples, signature, row), outlines))


def write_drawings(drawings: Iterable[Drawing], folder: Path) -> Iterator[Answer]:
    """Write each picture into a folder that must be new or empty, and pass its answer on."""
    pictures = PictureFolder(choose_empty_folder(folder, folder, "--draw"))
    for drawing in drawings:
        pictures.write(drawing.answer.path, drawing.jpeg(), extension="jpg")
        yield drawing.answer
