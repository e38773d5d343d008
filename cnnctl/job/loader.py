"""Jobs from and to text."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from cnnctl.job.blocks import expanded
from cnnctl.job.document import FRACTION, Table, read_file, read_text
from cnnctl.job.editing import overridden, with_bases
from cnnctl.job.sections import Job
from cnnctl.job.validation import validated

UNNAMED = "the job"


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """Read a job file and apply `dotted.key=value` overrides. A mistake raises InputError."""
    path = Path(path)
    document = with_bases(read_file(path), str(path))
    if "name" not in document:
        document.put("name", path.stem, str(path))
    return _finished(document, str(path), overrides)


def parse_job(job: str | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    """A job from YAML text or from plain values. Paths are relative to the working directory."""
    text = job if isinstance(job, str) else json.dumps(dict(job), default=_plain, ensure_ascii=False)
    document = read_text(text, UNNAMED, Path.cwd(), numbered=isinstance(job, str))
    return _finished(with_bases(document, UNNAMED), UNNAMED, overrides)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True) if hasattr(value, "model_dump") else str(value)


def _finished(document: Table, source: str, overrides: Sequence[str]) -> Job:
    for override in overrides:
        document = overridden(document, override)
    if isinstance(document.get("model"), Table):
        document["model"] = expanded(document["model"])
    return validated(Job, document, source)


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that only YAML 1.2 takes for a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", FRACTION, list("-+.0123456789"))


def dump_job(job: Job) -> str:
    """Every setting, with absolute paths and blocks written out. Parsing it gives an equal job."""
    settings = job.model_dump(mode="json", by_alias=True, exclude_none=True)
    return yaml.dump(settings, None, _Dumper, default_flow_style=None, sort_keys=False, allow_unicode=True)
