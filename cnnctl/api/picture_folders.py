"""The folders in which `predict` writes a picture for each sample."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from cnnctl.training.storage.files import write_output


class PictureFolder:
    """Names each file after its sample. If that name is taken, the file is NAME-2.png, and so on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._counts = Counter[str]()  # Counting spares a search where thousands of samples share a name.

    def write(self, sample: str, content: bytes, suffix: str = "", extension: str = "png") -> Path:
        stem = re.sub(r"\.\w+$", "", Path(sample).name).replace(":", "-") + suffix
        while True:
            self._counts[stem] += 1
            number = f"-{self._counts[stem]}" if self._counts[stem] > 1 else ""
            if not (path := self._path / f"{stem}{number}.{extension}").exists():
                write_output(path, content)
                return path
