"""Weights from the Hugging Face hub, and what timm's config.json says of them."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from cnnctl.data import Expected
from cnnctl.data.samples import Downloaded
from cnnctl.errors import InputError, RunError

WEIGHTS, CONFIG = "model.safetensors", "config.json"


class _Input(BaseModel):
    input_size: tuple[PositiveInt, PositiveInt, PositiveInt]
    mean: tuple[float, ...]
    std: tuple[PositiveFloat, ...]
    interpolation: str = "bicubic"


class _Config(BaseModel):
    pretrained_cfg: _Input | None = None


def read_config(path: Path) -> Expected | None:
    """None if there is no such file, or it is not timm's."""
    try:
        given = _Config.model_validate_json(path.read_bytes()).pretrained_cfg if path.is_file() else None
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {error.errors()[0]['msg']}. Use another copy.") from None
    if given is None:
        return None
    channels, height, width = given.input_size
    bilinear = given.interpolation == "bilinear"
    return Expected(channels, given.mean, given.std, (height, width), "bilinear" if bilinear else "bicubic")


def fetch(source: str, progress: Downloaded) -> Path:
    """The weights of hf:OWNER/NAME[@REVISION], with their config beside them if they have one.

    A copy in the hub's cache is used unasked, so a job starts from the same weights, also offline.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, pinned = source.removeprefix("hf:").partition("@")
    revision, bar = pinned or None, _bar(source, progress)

    def get(name: str) -> str | None:
        cached = try_to_load_from_cache(repository, name, revision=revision)
        if cached is not None:
            return cached if isinstance(cached, str) else None  # the cache also knows what does not exist
        try:
            return str(hf_hub_download(repository, name, revision=revision, tqdm_class=bar))
        except errors.RemoteEntryNotFoundError:
            return None

    try:
        _, weights = get(CONFIG), get(WEIGHTS)
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        remedy = "Check the name, as in hf:timm/resnet18.a1_in1k. A private model needs `hf auth login`."
        raise InputError(f"model.weights: the hub has no {source}. {remedy}") from None
    except Exception as error:  # each release of the hub's client has its own HTTP library's errors
        remedy = f"Try again, or fetch {WEIGHTS} and {CONFIG} elsewhere and give model.weights their folder."
        raise RunError(f"cannot download {source}: {error}\n{remedy}") from None
    if weights is None:
        raise InputError(f"model.weights: {source} has no {WEIGHTS}, and pickled weights are never read.")
    return Path(weights)


def _bar(source: str, progress: Downloaded) -> Any:
    """The hub's client reports to a tqdm class, which would print."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **{**settings, "file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            progress(source, int(self.n), int(self.total or 0))

    return Bar
