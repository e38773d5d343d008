"""Builds a job's network, loss and optimizer in plain PyTorch. Tests and benchmarks compare with them."""

import math
import operator
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import nn

from cnnctl.layers import INPUT, Learned, resolve_layers, walk_layers
from tests.peer_detection import Detect, compute_detection_loss


class Peer(nn.Module):
    """A list of our layers as a PyTorch module, which takes NCHW inputs.

    Its state_dict has our parameter names, and also batch norm's num_batches_tracked. `shape` is (height,
    width, channels). A 1x1 output map is returned as (N, units). With several inputs or outputs, `shape`
    and `classes` are mappings by name, and so is the result.
    """

    def __init__(self, layers, shape, classes):
        super().__init__()
        layers, self._shapes = resolve_layers(layers), shape if isinstance(shape, dict) else {INPUT: shape}
        self._ends = classes if isinstance(classes, dict) else {}
        self.decay_mult, self.lr_mult = {}, {}
        sources = {name for layer in walk_layers(layers) for name in layer.sources}
        builder = _Builder(self, classes, sources | self._ends.keys())
        for name, (height, width, channels) in self._shapes.items():
            builder.examples[name] = torch.zeros(2, channels, height, width, device="meta")
        self._steps, _ = builder.chain(layers, next(iter(builder.examples.values())), writable=False)
        self.to_empty(device="cpu")
        for module in self.modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
        self.train()

    def forward(self, *inputs):
        kept = dict(zip(self._shapes, inputs))
        last = _run_steps(self._steps, inputs[0], kept)
        return {name: _squeeze_pixel(kept[name]) for name in self._ends} or _squeeze_pixel(last)


def _squeeze_pixel(y):
    return y.flatten(1) if y.shape[2:] == (1, 1) else y


def _run_steps(steps, x, outputs):
    for name, sources, function, branches in steps:
        inputs = [outputs[source] for source in sources] if sources else [x]
        if branches:
            inputs = [_run_steps(branch, inputs[0], outputs) for branch in branches]
        x = function(*inputs)
        if name:
            outputs[name] = x
    return x


class _Builder:
    """Finds each layer's input shape by running the layers on tensors without values."""

    def __init__(self, root, classes, read_again):
        self.root, self.classes, self.read_again = root, classes, read_again
        self.examples, self.modules = {}, {}

    def chain(self, layers, x, writable):
        steps = []
        for layer in layers:
            inputs = [self.examples[source] for source in layer.sources] or [x]
            branches = [self.chain(getattr(layer, key), inputs[0], False) for key in layer.branches]
            function = self.make_function(layer, inputs[0], inplace=writable and not layer.sources)
            x = self.examples[layer.name] = function(*([y for _, y in branches] or inputs))
            kept = layer.name in self.read_again
            steps.append((layer.name if kept else None, layer.sources, function, [s for s, _ in branches]))
            writable = layer.type in ("conv", "batch_norm", "dense", "residual", "add") and not kept
        return steps, x

    def make_function(self, layer, x, inplace):
        if getattr(layer, "share", None):
            return _share_parameters(self.modules[layer.share], layer)
        with torch.device("meta"):
            classes = self.classes.get(layer.name) if isinstance(self.classes, dict) else self.classes
            function = MODULES[layer.type](layer, x, classes, inplace)
        if isinstance(function, nn.Module):
            self.modules[layer.name] = function
            self.register(layer, function)
        return function

    def register(self, layer, module):
        if not isinstance(layer, Learned):
            self.root.add_module(f"_{len(self.modules)}", module)
            return
        *path, last = layer.name.split(".")
        parent = self.root
        for part in path:
            if part not in parent._modules:
                parent._modules[part] = nn.Module()
            parent = parent._modules[part]
        if last in parent._modules:  # The names of earlier layers start with this one's.
            module._modules.update(parent._modules[last]._modules)
        parent._modules[last] = module
        for role in layer.roles:
            name = f"{layer.name}.{role}"
            self.root.lr_mult[name], self.root.decay_mult[name] = layer.get_multipliers(role)
            getattr(module, role).requires_grad_(self.root.lr_mult[name] > 0)


def _share_parameters(owner, layer):
    """Return a function that uses the owner's parameters, with this layer's own stride and padding."""
    if layer.type == "conv":
        return lambda x: F.conv2d(
            _pad_for(layer, x), owner.weight, owner.bias, layer.stride, 0, layer.dilation, layer.groups
        )
    return owner


def _compute_margins(layer, x):
    """Return the zeros on the left, right, top and bottom."""
    margins = []
    for axis in (1, 0):
        size, stride, total = x.shape[2 + axis], layer.stride[axis], layer.total_padding[axis]
        if layer.padding == "tf_same":
            total = max((math.ceil(size / stride) - 1) * stride + total + 1 - size, 0)
        elif layer.padding != "same":
            total = 2 * layer.padding[axis]
        margins += [total // 2, total - total // 2]
    return margins


def _pad_for(layer, x):
    return F.pad(x, _compute_margins(layer, x))


def _make_conv(layer, x, classes, inplace):
    channels = classes if layer.channels == "classes" else layer.channels
    left, right, top, bottom = _compute_margins(layer, x)
    uneven = (left, top) != (right, bottom)
    sizes = layer.kernel, layer.stride, 0 if uneven else (top, left), layer.dilation, layer.groups
    conv = nn.Conv2d(x.shape[1], channels, *sizes, bias=layer.bias)
    if uneven:
        conv.register_forward_pre_hook(lambda _, inputs: _pad_for(layer, inputs[0]))
    return conv


def _make_conv_transpose(layer, x, classes, inplace):
    channels = classes if layer.channels == "classes" else layer.channels
    sizes = layer.kernel, layer.stride, layer.padding, layer.output_padding, layer.groups
    return nn.ConvTranspose2d(x.shape[1], channels, *sizes, bias=layer.bias, dilation=layer.dilation)


class Dense(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1))[:, :, None, None]


class FrozenBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps
        )


def _make_batch_norm(layer, x, classes, inplace):
    module = nn.BatchNorm2d if layer.is_trainable else FrozenBatchNorm
    return module(x.shape[1], layer.eps, layer.momentum)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Scale(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def reset_parameters(self):
        nn.init.ones_(self.weight)

    def forward(self, x):
        return x * self.weight[:, None, None]


class LayerScale(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(channels))

    def reset_parameters(self):
        nn.init.constant_(self.gamma, 1e-5)

    def forward(self, x):
        return x * self.gamma[:, None, None]


class PixelDense(nn.Linear):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class GlobalResponseNorm(nn.Module):
    def __init__(self, channels, eps):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(channels)), nn.Parameter(torch.empty(channels))
        self.eps = eps

    def reset_parameters(self):
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x):
        norm = torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
        relative = norm / (norm.mean(1, keepdim=True) + self.eps)
        return x + torch.addcmul(self.bias[:, None, None], self.weight[:, None, None], x * relative)


def _make_upsample_to(layer, *_):
    def upsample(x, reference):
        y = F.interpolate(x, scale_factor=layer.scale, mode=layer.mode)
        rows, columns = (max(wanted - size, 0) for wanted, size in zip(reference.shape[2:], y.shape[2:]))
        if rows or columns:
            y = F.pad(y, (0, columns, 0, rows), "replicate")
        return y[..., : reference.shape[2], : reference.shape[3]]

    return upsample


class StochasticDepth(nn.Dropout):
    def forward(self, x):
        return x * super().forward(x.new_ones(len(x), 1, 1, 1))


def _make_slice(layer, *_):
    return lambda x: x[:, slice(*layer.channels), slice(*layer.height), slice(*layer.width)]


# Each entry makes a module or a function. It takes the layer, an example of its input, the number of
# classes, and whether it may overwrite its input.
MODULES = {
    "conv": _make_conv,
    "conv_transpose": _make_conv_transpose,
    "dense": lambda a, x, classes, _: Dense(
        x[0].numel(), classes if a.units == "classes" else a.units, a.bias
    ),
    "batch_norm": _make_batch_norm,
    "group_norm": lambda a, x, *_: nn.GroupNorm(a.groups, x.shape[1], a.eps),
    "layer_norm": lambda a, x, *_: ChannelNorm(x.shape[1], a.eps),
    "local_response_norm": lambda a, *_: nn.LocalResponseNorm(a.size, a.alpha, a.beta, a.k),
    "scale": lambda a, x, *_: Scale(x.shape[1]),
    "layer_scale": lambda a, x, *_: LayerScale(x.shape[1]),
    "global_response_norm": lambda a, x, *_: GlobalResponseNorm(x.shape[1], a.eps),
    "pixel_dense": lambda a, x, *_: PixelDense(x.shape[1], a.units, a.bias),
    "max_pool": lambda a, *_: nn.MaxPool2d(a.kernel, a.stride, a.padding, ceil_mode=a.ceil_mode),
    "avg_pool": lambda a, *_: nn.AvgPool2d(a.kernel, a.stride, a.padding, a.ceil_mode, a.count_include_pad),
    "global_avg_pool": lambda *_: nn.AdaptiveAvgPool2d(1),
    "relu": lambda a, x, classes, inplace: nn.ReLU(inplace),
    "relu6": lambda a, x, classes, inplace: nn.ReLU6(inplace),
    "leaky_relu": lambda a, *_: nn.LeakyReLU(a.negative_slope),
    "prelu": lambda a, x, *_: nn.PReLU(x.shape[1] if a.per_channel else 1),
    "gelu": lambda a, *_: nn.GELU(a.approximate),
    "silu": lambda *_: nn.SiLU(),
    "hard_swish": lambda *_: nn.Hardswish(),
    "hard_sigmoid": lambda *_: lambda x: F.relu6(x + 3) / 6,
    "sigmoid": lambda *_: nn.Sigmoid(),
    "tanh": lambda *_: nn.Tanh(),
    "softmax": lambda *_: nn.Softmax(1),
    "stop_gradient": lambda *_: lambda x: x.detach(),
    "dropout": lambda a, *_: nn.Dropout(a.rate),
    "stochastic_depth": lambda a, *_: StochasticDepth(a.rate),
    "residual": lambda *_: operator.add,
    "add": lambda *_: lambda *inputs: reduce(operator.add, inputs),
    "multiply": lambda *_: lambda *inputs: reduce(operator.mul, inputs),
    "concat": lambda *_: lambda *inputs: torch.cat(inputs, 1),
    "distance": lambda a, *_: (
        lambda x, y: F.pairwise_distance(x.flatten(1), y.flatten(1), eps=a.eps)[:, None, None, None]
    ),
    "detect": lambda a, *_: Detect(a.strides),
    "pad": lambda a, *_: nn.ZeroPad2d((*a.padding[1], *a.padding[0])),
    "slice": _make_slice,
    "upsample": lambda a, *_: nn.Upsample(
        scale_factor=a.scale, mode=a.mode, align_corners=a.align_corners or None
    ),
    "upsample_to": _make_upsample_to,
}


class Manhattan(torch.optim.Optimizer):
    def __init__(self, parameters, lr, weight_decay):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                g = w.grad + group["weight_decay"] * w
                w -= group["lr"] * g.sign() * (g.abs() >= 1e-17)


class Muon(torch.optim.Optimizer):
    """Like torch.optim.Muon, but it also takes filters, keeps their precision, and uses AdamW for vectors."""

    def __init__(self, parameters, **settings):
        super().__init__(parameters, settings)
        vectors = [
            {**g, "params": [w for w in g["params"] if w.ndim == 1], "eps": 1e-8} for g in self.param_groups
        ]
        self.adamw = torch.optim.AdamW(vectors)

    @torch.no_grad()
    def step(self):
        for group, twin in zip(self.param_groups, self.adamw.param_groups):
            twin["lr"] = group["lr"]
            for w in (w for w in group["params"] if w.ndim > 1):
                g, momentum = w.grad.flatten(1), group["momentum"]
                average = self.state[w].setdefault("average", torch.zeros_like(g)).lerp_(g, 1 - momentum)
                x = g.lerp(average, momentum) if group["nesterov"] else average
                x, (a, b, c) = x / x.norm().clamp(min=group["eps"]), group["ns_coefficients"]
                for _ in range(group["ns_steps"]):
                    x = a * x + (b * x @ x.T + c * x @ x.T @ x @ x.T) @ x
                rate = torch.optim._muon._adjust_lr(group["lr"], group["adjust_lr_fn"], x.shape)
                w.mul_(1 - group["lr"] * group["weight_decay"]).sub_(rate * x.view_as(w))
        self.adamw.step()


def _make_rprop(groups, min_step, max_step, weight_decay, **settings):
    assert not weight_decay, "PyTorch's Rprop has no weight decay"
    return torch.optim.Rprop(groups, step_sizes=(min_step, max_step), **settings)


OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "adadelta": torch.optim.Adadelta,
    "rmsprop": torch.optim.RMSprop,
    "rprop": _make_rprop,
    "manhattan": Manhattan,
    "muon": Muon,
}


def peer_optimizer(spec, peer, **extra):
    """Make one parameter group for each pair of multipliers. `extra` goes to PyTorch, as in fused=True."""
    groups = {}
    for name, parameter in peer.named_parameters():
        if peer.lr_mult[name]:
            groups.setdefault((peer.lr_mult[name], peer.decay_mult[name]), []).append(parameter)
    listed = [
        {"params": parameters, "lr": spec.lr * rate, "weight_decay": spec.weight_decay * decay}
        for (rate, decay), parameters in groups.items()
    ]
    return OPTIMIZERS[spec.type](listed, **spec.model_dump(exclude={"type"}), **extra)


def _make_dice(spec, weights):
    def loss(x, target):
        w = x.new_ones(x.shape[1]) if weights is None else weights
        labelled = (target != IGNORED)[:, None]
        t = F.one_hot(target * labelled[:, 0], x.shape[1]).permute(0, 3, 1, 2) * labelled
        p = x.softmax(1) * labelled
        dice = 1 - (2 * (p * t).sum((2, 3)) + spec.smooth) / ((p + t).sum((2, 3)) + spec.smooth)
        entropy = F.cross_entropy(x, target, w, ignore_index=IGNORED, reduction="none").sum((1, 2))
        pixels = (t.sum((2, 3)) * w).sum(1).clamp(min=1e-30)
        return (dice @ w / w.sum() + spec.cross_entropy * entropy / pixels).mean()

    return loss


def _make_focal(spec, weights):
    def loss(x, target):
        terms = (1 - x.softmax(1)).clamp(min=1e-30) ** spec.gamma * x.log_softmax(1)
        if target.is_floating_point():
            return -(terms * target * (1 if weights is None else weights)).sum(1).mean()
        return F.nll_loss(terms, target, weights, ignore_index=IGNORED if target.ndim == 3 else -100)

    return loss


def _make_sigmoid_focal(spec, weights):
    def loss(x, t):
        entropy = F.binary_cross_entropy_with_logits(x, t, pos_weight=weights, reduction="none")
        right = torch.lerp(1 - x.sigmoid(), x.sigmoid(), t)
        alpha = 1 if spec.alpha < 0 else (1 - spec.alpha) + (2 * spec.alpha - 1) * t
        return (alpha * (1 - right).clamp(min=1e-30) ** spec.gamma * entropy).mean()

    return loss


IGNORED = 255
# Each entry takes a loss and its class weights, and makes a function of the output and the target.
LOSSES = {
    "cross_entropy": lambda a, w: (
        lambda x, t: F.cross_entropy(
            x, t, w, ignore_index=IGNORED if t.ndim == 3 else -100, label_smoothing=a.smoothing
        )
    ),
    "binary_cross_entropy": lambda a, w: nn.BCEWithLogitsLoss(pos_weight=w),
    "mse": lambda *_: nn.MSELoss(),
    "l1": lambda *_: nn.L1Loss(),
    "huber": lambda a, _: nn.HuberLoss(delta=a.delta),
    "contrastive": lambda a, _: (
        lambda d, same: (same * d**2 + (1 - same) * F.relu(a.margin - d) ** 2).mean() / 2
    ),
    "dice": _make_dice,
    "focal": _make_focal,
    "sigmoid_focal": _make_sigmoid_focal,
    "task_aligned": lambda a, _: partial(compute_detection_loss, a),  # It also takes the grid of `Detect`.
}


def peer_loss(spec, class_weights=None):
    return LOSSES[spec.type](spec, class_weights)
