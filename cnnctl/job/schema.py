"""The JSON Schema of a job file, for editors."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import models_json_schema

from cnnctl.job.blocks import MAX_REPEAT
from cnnctl.job.sections import Job
from cnnctl.job.zoo import zoo_names
from cnnctl.spec import Kind

Schema = dict[str, Any]
REPEAT = {"repeat": {"type": "integer", "minimum": 0, "maximum": MAX_REPEAT}, "first": {"type": "object"}}
BLOCK = {
    "type": "object",
    "properties": {"args": {"type": "object"}, "layers": {"type": "array"}},
    "required": ["layers"],
    "additionalProperties": False,
}


def job_schema() -> Schema:
    """It covers what is written as well as what is validated: shorthand, blocks and `extends`."""
    families = {family.__name__: family.registry for family in Kind.__subclasses__()}
    models = [Job, *(member for registry in families.values() for member in registry.values())]
    links, schema = models_json_schema([(model, "validation") for model in models])
    definitions: Schema = _linked(schema["$defs"])
    names = {model: link["$ref"].rpartition("/")[2] for (model, _), link in links.items()}
    for family, registry in families.items():
        members = [definitions[names[member]] for member in registry.values()]
        bare = [name for name, member in zip(registry, members) if not member.get("required")]
        definitions[family] = {
            "anyOf": [{"enum": bare}, *(links[m, "validation"] for m in registry.values())]
        }
        for member in members if family == "Layer" else ():
            member["properties"] |= REPEAT
    job = _with_file_syntax(definitions.pop("Job"), definitions, [*families["Layer"]])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **job, "$defs": definitions}


def _linked(schema: Any) -> Any:
    """With each mention of a family turned into a reference."""
    if isinstance(schema, list):
        return [_linked(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    linked = {key: _linked(value) for key, value in schema.items()}
    if isinstance(linked.get("family"), str):
        linked["$ref"] = f"#/$defs/{linked.pop('family')}"
    return linked


def _with_file_syntax(job: Schema, definitions: Schema, layer_types: list[str]) -> Schema:
    block_name = {"type": "string", "not": {"enum": layer_types}}
    block_use = {"type": "object", "properties": {"type": block_name}, "required": ["type"]}
    definitions["Layer"]["anyOf"] += [block_name, block_use]
    definitions["ModelSpec"]["properties"]["blocks"] = {"type": "object", "additionalProperties": BLOCK}
    sections = job["properties"]
    sections["extends"] = {"type": "string", "description": "A job file whose settings this one changes."}
    sections["model"] = {"anyOf": [sections["model"], {"enum": zoo_names()}]}
    sections["memory"] = {"anyOf": [sections["memory"], definitions["MemorySpec"]["properties"]["level"]]}
    return {
        **job,
        "if": {"not": {"required": ["extends"]}},
        "then": {"required": job["required"]},
        "required": [],
    }
