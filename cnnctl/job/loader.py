"""Reads jobs from text, and writes them back.

Reading has four stages. `document.py` parses the YAML. `editing.py` applies `extends` and the overrides.
`blocks.py` expands the model's blocks. `validation.py` makes the `Job`, or explains what is wrong.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Self

import yaml

from cnnctl.job.blocks import expand_blocks
from cnnctl.job.document import FLOAT, LocatedDict, read_file, read_text
from cnnctl.job.editing import apply_extends, apply_override
from cnnctl.job.plugins import PluginsSpec
from cnnctl.job.sections import Job
from cnnctl.job.validation import AnySpec, validate_document

UNNAMED_SOURCE = "the job"  # Messages use this in place of a file name.


@dataclass(frozen=True)
class JobDocument:
    """A job as it is written, with `extends` and the overrides applied. It has not been validated."""

    settings: LocatedDict
    source: str

    @classmethod
    def read(cls, path: str | Path, overrides: Sequence[str] = ()) -> Self:
        path = Path(path)
        settings = apply_extends(read_file(path), str(path))
        if "name" not in settings:
            settings.put("name", path.stem, str(path))
        return cls(reduce(apply_override, overrides, settings), str(path))

    @classmethod
    def parse(cls, job: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Self:
        # JSON is valid YAML, so a mapping can take the same route as a file.
        is_text = isinstance(job, str)
        text = job if isinstance(job, str) else json.dumps({**job}, default=_to_json, ensure_ascii=False)
        settings = apply_extends(read_text(text, UNNAMED_SOURCE, Path.cwd(), is_text), UNNAMED_SOURCE)
        return cls(reduce(apply_override, overrides, settings), UNNAMED_SOURCE)

    def validate(self) -> Job:
        settings = self.settings.copy()
        if "plugins" in settings:
            # Without its plug-ins, a job would be full of unknown types, which would hide the cause.
            self.validate_section("plugins", PluginsSpec)
        if isinstance(settings.get("model"), LocatedDict):
            settings["model"] = expand_blocks(settings["model"])
        return validate_document(Job, settings, self.source)

    def validate_section(self, key: str, spec: type[AnySpec]) -> AnySpec:
        """Validate one section alone, with a `spec` that has just this key."""
        section = LocatedDict(self.settings.location)
        section.put(key, self.settings[key], self.settings.locations[key])
        return validate_document(spec, section, self.source)


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """Read a job file and apply overrides of the form `dotted.key=value`. A mistake raises InputError."""
    return JobDocument.read(path, overrides).validate()


def parse_job(job: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    """Make a job from YAML text or from a mapping. Its paths are relative to the working directory."""
    return JobDocument.parse(job, overrides).validate()


def _to_json(value: Any) -> Any:
    """Convert a spec to a mapping, and any other object, such as a path, to text."""
    return value.model_dump(mode="json", by_alias=True) if hasattr(value, "model_dump") else str(value)


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e3`. PyYAML follows YAML 1.1 and sees text there, but we read a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", FLOAT, list("-+.0123456789"))


def dump_job(job: Job) -> str:
    """Write every setting of a run as YAML, with absolute paths and expanded blocks."""
    settings = job.model_dump(mode="json", by_alias=True, exclude_none=True)
    return dump_yaml(settings)


def dump_yaml(value: Any, is_one_line: bool = False) -> str:
    """Write plain values so that reading them as a job gives them back."""
    style: dict[str, Any] = {
        "default_flow_style": is_one_line or None,
        "width": sys.maxsize if is_one_line else None,
    }
    return str(yaml.dump(value, None, _Dumper, sort_keys=False, allow_unicode=True, **style))
