"""A segmenter's section of the report, which adds the legend of its masks."""

from __future__ import annotations

from typing import ClassVar

from cnnctl.report.sections import Section
from cnnctl.tasks.masks import IGNORED
from cnnctl.tasks.targets.masks import make_palette


class SegmentationSection(Section):
    template: ClassVar = "segmentation.html"

    @property
    def colours(self) -> dict[str, str]:
        """The CSS colour of each class but the first, which is not tinted."""
        palette = make_palette()
        return {
            name: f"#{palette[index].tobytes().hex()}" for index, name in enumerate(self.task.names) if index
        }

    @property
    def has_unlabelled(self) -> bool:
        """Whether any of the true masks that are shown has ignored pixels."""
        return any((self.y[mistake.row] == IGNORED).any() for mistake in self.worst)
