"""Writes docs/reference.md from the job schema. Run it as `python -m tools.reference [FILE]`."""

import sys
import textwrap
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

from cnnctl.job.schema import Schema, build_plain_schema, get_reference_name, list_members
from cnnctl.job.train import DURATION
from cnnctl.layers import Loss

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """\
<!-- Generated from the schema by `python -m tools.reference`. Edit the descriptions in the code. -->
# Job reference

This page lists every key of a job file. [Job files](jobs.md) explains the syntax.

- Wherever you choose a type, its name alone is short for `{type: name}`.
- A duration is a number of seconds, or has a unit: `90s`, `30m`, `2h`, `1.5d`.
- A pair of sizes is `[height, width]`. Messages give shapes as height x width x channels.
"""
# These are the definitions in the schema that get a section, in the order of the page.
HEADINGS = {
    "DataSpec": "data",
    "Normalize": "normalize by mean and std",
    "Percentiles": "normalize by percentiles",
    "ModelSpec": "model",
    "Block": "block",
    "OutputSpec": "output",
    "TrainSpec": "train",
    "MemorySpec": "memory",
    "TuneSpec": "tune",
    "ParallelSpec": "parallel",
    "SweepSpec": "sweep",
    "Range": "range",
    "Layer": "Layers",
    "Initializer": "Initializers",
    "Task": "Tasks",
    "Loss": "Losses",
    "Optimizer": "Optimizers",
    "Schedule": "Schedules",
    "Augmentation": "Augmentations",
}
# Many types of a family have these keys. Each group is listed once, at the top of the family's section.
COMMON_KEYS = {
    "Layer": [("name", "from", "repeat", "first"), ("init", "bias_init", "lr_mult", "decay_mult", "share")],
    "Schedule": [("warmup",)],
}
TYPE_NAMES = {
    "integer": "integer",
    "number": "number",
    "string": "text",
    "boolean": "true or false",
    "null": "",
}
BOUND_SIGNS = {"exclusiveMinimum": ">", "minimum": "≥", "exclusiveMaximum": "<", "maximum": "≤"}


def format_page() -> str:
    schema = build_plain_schema()
    definitions = schema["$defs"]
    contents = " · ".join(format_link(heading, name) for name, heading in HEADINGS.items())
    parts = [INTRODUCTION, contents, "## The job", format_keys(schema, schema["properties"])]
    for name, heading in HEADINGS.items():
        section = definitions[name]
        parts += [f"## {heading}", format_docstring(section["description"])]
        if "anyOf" in section:
            parts += format_family(name, definitions)
        else:
            parts.append(format_keys(section, section["properties"]))
    return "\n\n".join(part.strip() for part in parts) + "\n"


def format_family(family: str, definitions: Schema) -> list[str]:
    """Describe each type of a family. Those without keys of their own share one table."""
    by_type = {member["properties"]["type"]["const"]: member for member in list_members(family, definitions)}
    members = dict(sorted(by_type.items()))
    parts, common = format_common_keys(family, members)
    rows, subsections = [], []
    for name, member in members.items():
        description = member["description"]
        if family == "Loss":
            description += f"\n\nUse it for {' or '.join(Loss.registry[name].tasks)}."
        keys = [key for key, value in member["properties"].items() if value != common.get(key)]
        keys.remove("type")
        if keys:
            subsections += [f"### {name}", format_docstring(description), format_keys(member, keys)]
        else:
            rows.append([f"`{name}`", join_lines(description)])
    if rows:
        parts += ["These types have no keys of their own:", format_table(["Type", "Meaning"], rows)]
    return parts + subsections


def format_common_keys(family: str, members: dict[str, Schema]) -> tuple[list[str], Schema]:
    """Return the tables of a family's common keys, and the schema of each key in them."""
    parts, common = [], {}
    for keys in COMMON_KEYS.get(family, ()):
        names = [name for name, member in members.items() if keys[0] in member["properties"]]
        example = members[names[-1]]  # The first layer is `add`, whose `from` is not the common one.
        common |= {key: example["properties"][key] for key in keys}
        subject = "All types" if len(names) == len(members) else ", ".join(f"`{name}`" for name in names)
        parts += [f"{subject} take these keys:", format_keys(example, keys)]
    return parts, common


def format_keys(section: Schema, keys: Iterable[str]) -> str:
    rows = []
    for key in keys:
        value = section["properties"][key]
        default = "required" if key in section.get("required", ()) else format_default(value.get("default"))
        rows.append([f"`{key}`", describe_type(value), default, join_lines(value["description"])])
    return format_table(["Key", "Takes", "Default", "Meaning"], rows)


def format_table(titles: list[str], rows: list[list[str]]) -> str:
    lines = []
    for cells in [titles, ["---"] * len(titles), *rows]:
        escaped = [cell.replace("|", r"\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


def format_docstring(text: str) -> str:
    """Convert a docstring to Markdown. An indented paragraph is a formula, and becomes a code block."""
    paragraphs = []
    for paragraph in text.split("\n\n"):
        if paragraph.startswith(" "):
            paragraphs.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        else:
            paragraphs.append(join_lines(paragraph))
    return "\n\n".join(paragraphs)


def join_lines(text: str) -> str:
    return " ".join(text.split())


def format_link(text: str, definition: str) -> str:
    anchor = HEADINGS[definition].lower().replace(" ", "-")
    return f"[{text}](#{anchor})"


def describe_type(value: Schema) -> str:
    """Say in words what values a schema accepts. Null is left out, because it only asks for the default."""
    if "$ref" in value:
        name = get_reference_name(value)
        return format_link(name.removesuffix("Spec").lower(), name)
    if "anyOf" in value:
        return describe_choices(value["anyOf"])
    if "const" in value or "enum" in value:
        return ", ".join(map(format_default, value.get("enum") or [value["const"]]))
    if "prefixItems" in value:
        items = [describe_type(item) for item in value["prefixItems"]]
        return f"{len(items)} x ({items[0]})" if len(set(items)) == 1 else f"[{', '.join(items)}]"
    if value["type"] == "array" or "object" in value["type"]:
        return describe_collection(value)
    return describe_scalar(value)


def describe_choices(schemas: list[Schema]) -> str:
    """Describe a union. A choice that is a pair or a list of the previous choice is shortened."""
    choices = [choice for choice in dict.fromkeys(map(describe_type, schemas)) if choice]
    if "duration" in choices:
        return "duration"
    shortened = choices[:1]
    for previous, choice in pairwise(choices):
        short_forms = {f"2 x ({previous})": "a pair", f"list of {previous}": "a list"}
        shortened.append(short_forms.get(choice, choice))
    return ", or ".join(shortened)


def describe_collection(value: Schema) -> str:
    limit = value.get("maxItems") or value.get("maxProperties")
    suffix = f", at most {limit:,}" if limit else ""
    item = value.get("items") or value.get("additionalProperties")
    if not isinstance(item, dict):
        return f"{'list' if value['type'] == 'array' else 'mapping'}{suffix}"
    items = describe_type(item)
    if " or " in items:
        items = f"({items})"
    if value["type"] == "array":
        return f"list of {items}{suffix}"
    keys = value.get("propertyNames", {})
    source = f" from {describe_type(keys)}" if "enum" in keys else ""
    return f"mapping{source} to {items}{suffix}"


def describe_scalar(value: Schema) -> str:
    if value.get("pattern") == DURATION:
        return "duration"
    name = "path" if value.get("format") == "path" else TYPE_NAMES[value["type"]]
    bounds = {sign: value[key] for key, sign in BOUND_SIGNS.items() if key in value}
    if name == "integer" and len(bounds) == 2:
        lowest = bounds[">"] + 1 if ">" in bounds else bounds["≥"]
        highest = bounds["<"] - 1 if "<" in bounds else bounds["≤"]
        return f"{lowest:,} to {highest:,}"
    conditions = []
    for sign, bound in bounds.items():
        number = f"{int(bound):,}" if 1000 < abs(bound) <= 2**32 else format_yaml(bound)
        conditions.append(f"{sign} {number}")
    return f"{name} {' and '.join(conditions)}".strip()


def format_default(value: Any) -> str:
    """Format a default value as code. That of a section is left out, because its own table shows it."""
    if isinstance(value, dict):
        value = value.get("type")
    return "" if value in (None, [], [None, None]) else f"`{format_yaml(value)}`"


def format_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(format_yaml, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return value
    return f"{value:g}".replace("e-0", "e-").replace("e+", "e")


if __name__ == "__main__":
    path = Path(sys.argv[1]) if len(sys.argv) > 1 else PAGE
    path.write_text(format_page(), "utf-8", newline="\n")
