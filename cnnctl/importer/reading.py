"""Reads an ONNX file, together with the weights that it keeps in other files."""

from __future__ import annotations

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import external_data_helper

from cnnctl.errors import InputError

MAX_BYTES = 2**31 - 2**24  # This is protobuf's limit, less room for the outputs that tracing adds.
MAX_NODES = 50_000
MAX_QUOTED = 80

OpKey = tuple[str, str, str]  # An op or a function is known by its domain, its name and its overload.


def read_model(path: Path) -> tuple[onnx.ModelProto, list[Path]]:
    """Return the model with its functions inlined, and all the files that it was read from."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give an .onnx file.")
    _check_size(path, path.stat().st_size)
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # The class of a decoding error belongs to protobuf, which is not our dependency.
        model = onnx.ModelProto()
    if not model.graph.node or not model.graph.output or any(map(_has_damaged_text, _walk_messages(model))):
        raise InputError(f"{path} is damaged, or is not an ONNX model. Export the network to ONNX first.")
    files = [path, *_load_external_data(model, path)]
    if model.functions:
        model = _inline_functions(model, path)
    _check_node_count(path, len(model.graph.node))
    _replace_erfc(model.graph)
    return model, files


def quote(text: str) -> str:
    """Quote text from a model for a message. It is cut short, and its control characters are spelt out."""
    return repr(text if len(text) <= MAX_QUOTED else f"...{text[-MAX_QUOTED:]}")


def _inline_functions(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """Check the limits first, because functions that call each other can make a small file a huge model."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    calls = {key: _list_calls(function) for key, function in functions.items()}
    nodes, nbytes = dict[OpKey, int](), dict[OpKey, int]()  # These are for one call, after inlining.
    try:
        for key in filter(functions.__contains__, TopologicalSorter(calls).static_order()):
            nodes[key] = 1 + sum(nodes.get(call, 1) for call in calls[key])
            nbytes[key] = functions[key].ByteSize() + sum(nbytes.get(call, 0) for call in calls[key])
    except CycleError:
        raise InputError(f"{path} is damaged: one of its functions calls itself.") from None
    outermost = _list_calls(model.graph)
    _check_node_count(path, sum(nodes.get(call, 1) for call in outermost))
    _check_size(path, sum(nbytes.get(call, 0) for call in outermost))
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is damaged: {quote(str(error))}") from None


def _list_calls(body: onnx.GraphProto | onnx.FunctionProto) -> list[OpKey]:
    """List the op or function that each node calls, including the nodes of subgraphs."""
    nodes = (part for part in _walk_messages(body) if isinstance(part, onnx.NodeProto))
    return [(node.domain, node.op_type, node.overload) for node in nodes]


def _replace_erfc(graph: onnx.GraphProto) -> None:
    """tf2onnx writes Keras's GELU with `Erfc`, which is not an ONNX op. It is 1 - erf."""
    for place in reversed([place for place, node in enumerate(graph.node) if node.op_type == "Erfc"]):
        node = graph.node[place]
        erf, one = (f"{''.join(node.output)}/{part}" for part in ("erf", "one"))
        graph.initializer.append(onnx.helper.make_tensor(one, onnx.TensorProto.FLOAT, [], [1]))
        graph.node.insert(place + 1, onnx.helper.make_node("Sub", [one, erf], node.output))
        node.op_type, node.output[:] = "Erf", [erf]


def _check_node_count(path: Path, count: int) -> None:
    if count > MAX_NODES:
        raise InputError(f"{path} is over the limit of {MAX_NODES:,} nodes.")


def _check_size(path: Path, nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 2 GiB, including its weights.")


def _load_external_data(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Move all external data into the model, so that nothing else ever follows a path that it names."""
    folder = path.absolute().parent.resolve()
    tensors = (part for part in _walk_messages(model) if isinstance(part, onnx.TensorProto))
    files, nbytes = set(), path.stat().st_size
    for tensor in list(filter(external_data_helper.uses_external_data, tensors)):
        location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        try:
            file = (folder / location).resolve()
            if not file.is_relative_to(folder):
                raise InputError(
                    f"{path} keeps weights in {quote(location)}, which leads outside its folder, so they "
                    "were not read. Put the file itself, not a link, beside the model."
                )
            if not file.is_file():
                raise InputError(f"{path} keeps weights in {quote(location)}. Put that file beside it.")
            nbytes += external_data_helper.ExternalDataInfo(tensor).length or file.stat().st_size
            _check_size(path, nbytes)
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
            raise InputError(f"{path}: cannot read {quote(location)}: {quote(str(error))}") from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
        files.add(file)
    return sorted(files)


def _walk_messages(message: Any) -> Iterator[Any]:
    """Yield every part of a model, including those in attributes, subgraphs and functions."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            value = getattr(message, field.name)
            is_single = hasattr(value, "DESCRIPTOR")
            for part in ([value] if message.HasField(field.name) else []) if is_single else value:
                yield from _walk_messages(part)


def _has_damaged_text(message: Any) -> bool:
    """Protobuf gives bytes for a text that is not UTF-8."""
    fields = (field.name for field in message.DESCRIPTOR.fields if field.type == field.TYPE_STRING)
    values = (getattr(message, name) for name in fields if name != "doc_string")
    return any(isinstance(text, bytes) for v in values for text in ([v] if isinstance(v, str | bytes) else v))
