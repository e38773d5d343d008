"""What a network takes and gives."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict

from cnnctl.data.preprocessing import Preprocessing
from cnnctl.tasks import Task


class Signature(BaseModel):
    """By name: how each input is prepared, and what each output means. A checkpoint keeps it."""

    model_config = ConfigDict(frozen=True)

    inputs: dict[str, Preprocessing]
    outputs: dict[str, Task]

    @property
    def preprocessing(self) -> Preprocessing:
        """Of the first input that is an image, if any is. Masks belong to that one."""
        return self.inputs[self.main]

    @property
    def main(self) -> str:
        return min(self.inputs, key=lambda name: self.inputs[name].is_rows)

    @property
    def task(self) -> Task:
        """Of the first output."""
        return next(iter(self.outputs.values()))

    @property
    def widths(self) -> dict[str, int]:
        """What `classes` stands for at each output."""
        return {name: len(task.names) for name, task in self.outputs.items()}
