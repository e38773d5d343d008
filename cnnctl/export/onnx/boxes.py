"""A detector's outputs: non-maximum suppression inside the model, as `tasks/suppression.py` does it."""

from __future__ import annotations

from collections.abc import Collection

import onnx

from cnnctl.export.onnx.builder import GraphBuilder, Port
from cnnctl.export.onnx.operators import END, Value
from cnnctl.layers.detection import CORNERS

CANDIDATES = "candidates"  # The nodes of this layer hold the network's output before suppression.


def add_suppression(
    graph: GraphBuilder, cells: Value, min_score: float, max_overlap: float, max_boxes: int
) -> dict[str, Port]:
    """Add the outputs `boxes`, `scores` and `classes`, which have `max_boxes` rows for each image.

    The best box comes first. The rows after the last box have the class -1, and zeros otherwise.
    """
    graph.layer = CANDIDATES
    candidates = graph.add("Identity", cells.name)
    graph.layer = "suppression"
    listed = graph.reshape(candidates, [cells.channels, -1])
    corners = graph.add("Transpose", graph.slice(listed, {1: range(CORNERS)}), perm=[0, 2, 1])
    scores = graph.add("Sigmoid", graph.slice(listed, {1: range(CORNERS, END)}))  # (N, classes, cells)
    count, zero = graph.add_integers([max_boxes]), graph.add_floats(0)
    limits = graph.add_floats([max_overlap]), graph.add_floats([min_score])
    kept = graph.add("NonMaxSuppression", corners, scores, count, *limits)

    # The operator lists the boxes of all images together. To sort them for each image, they go back to their
    # places among zeros. More zeros follow, in case there are fewer candidates than `max_boxes`.
    shape = graph.add("Shape", scores)
    sparse = graph.add(
        "ScatterND", graph.add("ConstantOfShape", shape), kept, graph.add("GatherND", scores, kept)
    )
    padded = graph.add("Pad", graph.add("Flatten", sparse), graph.add_integers([0, 0, 0, max_boxes]))
    best, places = graph.add_with_outputs("TopK", 2, padded, count)

    cell_count, last_axis = graph.slice(shape, {0: range(2, 3)}), graph.add_integers([2])
    cell = graph.add("Unsqueeze", graph.add("Mod", places, cell_count), last_axis)
    is_box = graph.add("Greater", best, zero)
    boxes = graph.add("GatherND", corners, cell, batch_dims=1)
    boxes = graph.add("Where", graph.add("Unsqueeze", is_box, last_axis), boxes, zero)
    classes = graph.add("Where", is_box, graph.add("Div", places, cell_count), graph.add_integers(-1))
    return {
        "boxes": Port(boxes, (max_boxes, CORNERS)),
        "scores": Port(best, (max_boxes,)),
        "classes": Port(classes, (max_boxes,), "int64"),
    }


def expose_candidates(content: bytes) -> tuple[bytes, Collection[str]]:
    """Return the model with the boxes before suppression as further outputs, and the names of those.

    An export is checked on these. After suppression, the least rounding could change which boxes are kept.
    """
    model = onnx.load_from_string(content)
    names = [node.name for node in model.graph.node if node.name.startswith(f"{CANDIDATES}/Identity")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model.SerializeToString(), names
