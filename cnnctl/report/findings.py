"""Fills each output's section of the report, in one pass over the validation data."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing

import numpy as np

from cnnctl.data import Data
from cnnctl.data.batches.inference import compute_answers, group_into_blocks
from cnnctl.data.ragged import is_ragged
from cnnctl.data.samples import Array
from cnnctl.report.classification import ClassificationSection
from cnnctl.report.detection import DetectionSection
from cnnctl.report.ranking import ProbabilitySection, SimilaritySection
from cnnctl.report.regression import RegressionSection
from cnnctl.report.sections import Section
from cnnctl.report.segmentation import SegmentationSection
from cnnctl.tasks.scoring import Batch, Scoreboard, Scorer

# Any other task gets a plain `Section`.
SECTIONS: dict[str, type[Section]] = {
    "classification": ClassificationSection,
    "detection": DetectionSection,
    "multi_label": ProbabilitySection,
    "regression": RegressionSection,
    "segmentation": SegmentationSection,
    "similarity": SimilaritySection,
}


def collect_findings(data: Data, scorer: Scorer, batches: Iterable[Batch]) -> dict[str, Section]:
    """Return a section for each output. `batches` are the best checkpoint's outputs for `data.val`."""
    val, signature = data.val, data.signature
    if val is None:
        return {}
    sections = {
        name: SECTIONS.get(task.type, Section)(task, val, val.targets[name])
        for name, task in signature.outputs.items()
    }
    with closing(Scoreboard(scorer)) as scoreboard:

        def score_and_answer(batch: Batch) -> dict[str, Array]:
            scoreboard.add(batch)
            return compute_answers(batch, signature)

        start = 0
        for block in group_into_blocks(map(score_and_answer, batches), val, signature):
            rows = val.rows[start : start + len(next(iter(block.values())))]
            for name, answers in block.items():
                y = val.targets[name][rows]
                sections[name].add(rows, answers, np.stack([*y]) if is_ragged(y) else y)
            start += len(rows)
        scores = scoreboard.score(len(val))
    for name, section in sections.items():
        section.finish(scores.outputs.get(name, scores))
    return sections
