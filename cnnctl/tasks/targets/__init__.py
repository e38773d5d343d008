"""The kinds of target: a class, a vector of numbers, a mask, or boxes.

A kind says how its targets are stored, augmented, tallied for scoring, and drawn. Each task names its kind
in `Task.kind`, and the rest of cnnctl calls the kind's methods without asking which kind it is.
"""

from cnnctl.tasks.targets.base import TargetKind
from cnnctl.tasks.targets.boxes import BoxTarget
from cnnctl.tasks.targets.classes import ClassTarget
from cnnctl.tasks.targets.masks import MaskTarget
from cnnctl.tasks.targets.vectors import VectorTarget

__all__ = ["BoxTarget", "ClassTarget", "MaskTarget", "TargetKind", "VectorTarget"]
