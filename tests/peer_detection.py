"""A detector's last layer and its loss in plain PyTorch, with dense tensors of objects x cells."""

import torch
import torch.nn.functional as F
from torch import nn


class Detect(nn.Module):
    """Returns (N, 4 + classes, cells, 1), and keeps each cell's column, row and stride in `grid`."""

    def __init__(self, strides):
        super().__init__()
        self.strides, self.grid = strides, None

    def forward(self, *maps):
        outputs, grids = [], []
        for logits, boxes, stride in zip(maps[::2], maps[1::2], self.strides):
            axes = (torch.arange(size, dtype=boxes.dtype, device=boxes.device) for size in boxes.shape[2:])
            cells = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1]).flatten(1)
            offsets, log_sizes = boxes.flatten(2).chunk(2, dim=1)
            centres, sizes = (cells + 0.5 + offsets) * stride, 4 * stride * log_sizes.clamp(max=8).exp()
            outputs.append(torch.cat([centres - sizes / 2, centres + sizes / 2, logits.flatten(2)], 1))
            grids.append(F.pad(cells, (0, 0, 0, 1), value=stride))
        self.grid = torch.cat(grids, 1).T
        return torch.cat(outputs, 2)[..., None]


def measure_overlap(a, b):
    """Return the IoU and the union of boxes that broadcast."""
    sides = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    union = measure_area(a) + measure_area(b) - intersection + 1e-7
    return intersection / union, union


def measure_area(boxes):
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


@torch.no_grad()
def assign(spec, boxes, logits, target, grid):
    """Return each cell's box in the target, its weight, its score to learn, and whether it is ignored."""
    truth, labels = target[:, :, None, :4], target[..., 4].long()
    cells, strides = grid[:, :2], grid[:, 2:]
    points, centres = (cells + 0.5) * strides, (truth[..., :2] + truth[..., 2:]) / 2
    distances, halves = (points - centres).abs(), (truth[..., 2:] - truth[..., :2]) / 2
    is_near = ((centres / strides).floor() - cells).abs() <= 2
    is_candidate = (is_near & (distances <= halves.clamp(min=strides.min()))).all(3) & (labels >= 0)[
        ..., None
    ]

    iou, _ = measure_overlap(boxes[:, None], truth)
    scores = logits.sigmoid().mT.gather(1, labels.clamp(min=0)[..., None].expand_as(iou))
    alignment = torch.where(is_candidate, scores**spec.alpha * (iou + 1e-6) ** spec.beta, -1)
    best = alignment.topk(min(spec.top_k, iou.shape[2])).indices
    is_chosen = torch.zeros_like(is_candidate).scatter_(2, best, True) & is_candidate

    owner = torch.where(is_chosen, (iou * 2**14).floor().clamp(min=1), 0).argmax(1)
    has_won = torch.zeros_like(is_chosen).scatter_(1, owner[:, None], True) & is_chosen
    alignment = alignment * has_won
    weight = alignment / alignment.amax(2, keepdim=True).clamp(min=torch.finfo(iou.dtype).tiny)
    quality = weight * (iou * has_won).amax(2, keepdim=True)
    is_in_crowd = ((distances <= halves).all(3) & (labels == -2)[..., None]).any(1)
    return owner, weight.sum(1), quality.sum(1), is_in_crowd & ~has_won.any(1)


def compute_detection_loss(spec, output, target, grid):
    """Return the batch's mean loss. `output` and `grid` come from `Detect`, and `target` is (N, boxes, 5)."""
    boxes, logits = output[:, :4, :, 0].mT, output[:, 4:, :, 0].mT
    target = target[:, : max(int((target[..., 4] != -1).any(0).cumsum(0).argmax()) + 1, 1)]  # Drops padding.
    owner, weight, quality, is_ignored = assign(spec, boxes, logits, target, grid)
    owned = target.gather(1, owner[..., None].expand(-1, -1, 5))
    wanted = torch.zeros_like(logits).scatter_(2, owned[..., 4:].long().clamp(min=0), quality[..., None])
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    class_loss = (((logits.sigmoid() - wanted).square() * entropy).sum(2) * ~is_ignored).sum()

    is_positive = weight > 0
    ours, theirs = boxes[is_positive], owned[is_positive][:, :4]
    iou, union = measure_overlap(ours, theirs)
    hull = (torch.maximum(ours[:, 2:], theirs[:, 2:]) - torch.minimum(ours[:, :2], theirs[:, :2])).prod(
        1
    ) + 1e-7
    box_loss = (weight[is_positive] * (1 - iou + (hull - union) / hull)).sum()
    return (class_loss + spec.box_weight * box_loss) / (target[..., 4] >= 0).sum(1).clamp(min=1).sum()
