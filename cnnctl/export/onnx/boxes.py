"""A detector's outputs: non-maximum suppression inside the model, as `tasks/suppression.py` does it."""

from __future__ import annotations

from cnnctl.export.onnx.builder import GraphBuilder, Port
from cnnctl.export.onnx.operators import END, Value
from cnnctl.layers import OUTPUT
from cnnctl.layers.detection import CORNERS
from cnnctl.tasks.detection import USUAL_BOXES, Detection


def add_suppression(graph: GraphBuilder, output: str, cells: Value, task: Detection) -> dict[str, Port]:
    """Add the outputs `boxes`, `scores` and `classes`, which have `max_boxes` rows for each image.

    The best box comes first. The rows after the last box have the class -1, and zeros otherwise.
    If the job has named this `output`, the three names start with that name and an underscore.
    """
    max_boxes = task.max_boxes or USUAL_BOXES
    graph.layer = "suppression"
    candidates = graph.add_named("Identity", name_candidates(output), cells.name)
    listed = graph.reshape(candidates, [cells.channels, -1])
    corners = graph.add("Transpose", graph.slice(listed, {1: range(CORNERS)}), perm=[0, 2, 1])
    scores = graph.add("Sigmoid", graph.slice(listed, {1: range(CORNERS, END)}))  # (N, classes, cells)
    count, zero = graph.add_integers([max_boxes]), graph.add_floats(0)
    limits = graph.add_floats([task.max_overlap]), graph.add_floats([task.min_score])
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
    prefix = "" if output == OUTPUT else f"{output}_"
    return {
        f"{prefix}boxes": Port(boxes, (max_boxes, CORNERS)),
        f"{prefix}scores": Port(best, (max_boxes,)),
        f"{prefix}classes": Port(classes, (max_boxes,), "int64"),
    }


def name_candidates(output: str) -> str:
    """Return the name of the value that holds a detector's boxes and logits before suppression."""
    return f"{output}/candidates"
