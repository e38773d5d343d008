"""Explains a model's answers with Grad-CAM, and writes the pictures of `predict --explain`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cnnctl.api.picture_folders import PictureFolder
from cnnctl.api.predictions import Answers
from cnnctl.data import Samples, Signature
from cnnctl.data.samples import Array
from cnnctl.errors import InputError
from cnnctl.report.heat_maps import draw_heat, undo_resize
from cnnctl.report.originals import recover_image
from cnnctl.report.pictures import encode_png
from cnnctl.tasks import Prediction
from cnnctl.tasks.base import Answer
from cnnctl.tasks.multi_label import Tags
from cnnctl.training.grad_cam import GradCam, list_explainable_outputs
from cnnctl.training.storage.folder import choose_empty_folder

LONGEST_SIDE = 1024  # The picture of a larger image is shrunk to this many pixels.


@dataclass(frozen=True, eq=False)
class Explanation:
    """An answer, with the parts of its image that speak for it."""

    answer: Answer
    name: str  # This class, or this target of a regression, is explained.
    heat: Array = field(repr=False)  # This is Grad-CAM's map, unscaled and at the feature map's size.
    picture: Array = field(repr=False)  # This is the (H, W, 3) image, with the heat laid over it.
    file: str | None = None  # If the picture has been written to a file, this is its path.

    @property
    def path(self) -> str:
        return self.answer.path

    def to_json(self) -> dict[str, Any]:
        return self.answer.to_json() | {"explanation": self.file}

    def cells(self) -> dict[str, str | float]:
        return self.answer.cells()

    def png(self) -> bytes:
        return encode_png(Image.fromarray(self.picture))

    def _repr_png_(self) -> bytes:
        """A notebook shows this picture."""
        return self.png()


def choose_explained_output(signature: Signature) -> str:
    """Return the first output that Grad-CAM can explain, or refuse a model that has none."""
    if signature.preprocessing.is_rows:
        raise InputError("--explain draws on images, and this model takes rows of features.")
    if outputs := list_explainable_outputs(signature):
        return outputs[0]
    raise InputError(
        "--explain applies only to classification, multi_label and regression, and this model does "
        f"{signature.task.type}."
    )


def explain_answers(
    answers: list[Answer], samples: Samples, signature: Signature, grad_cam: GradCam
) -> Iterator[Explanation]:
    """Explain the answer that each of these samples got."""
    names, rule = signature.outputs[grad_cam.output].names, signature.preprocessing
    indices = {name: index for index, name in enumerate(names)}
    own = (answer.outputs[grad_cam.output] if isinstance(answer, Answers) else answer for answer in answers)
    channels = np.array([indices[_get_leading_class(answer) or names[0]] for answer in own], np.int32)
    heats = grad_cam.compute_heat(samples, channels)
    for answer, row, channel, heat in zip(answers, samples.rows.tolist(), channels, heats):
        picture = recover_image(samples, signature, row, LONGEST_SIDE)
        drawn = draw_heat(picture, undo_resize(heat, rule, picture.shape[:2]))
        yield Explanation(answer, names[channel], heat, drawn)


def write_explanations(explanations: Iterable[Explanation], folder: Path) -> Iterator[Explanation]:
    """Write each picture into a folder that must be new or empty."""
    pictures = PictureFolder(choose_empty_folder(folder, folder, "--explain"))
    for explanation in explanations:
        path = pictures.write(explanation.path, explanation.png())
        yield replace(explanation, file=str(path))


def _get_leading_class(answer: Answer) -> str | None:
    """If no class of a multi-label answer applies, the likeliest one leads. A regression has no classes."""
    if isinstance(answer, Tags) and not answer.classes:
        return max(answer.all_probabilities, key=answer.all_probabilities.__getitem__)
    return answer.classes[0] if isinstance(answer, Prediction) else None
