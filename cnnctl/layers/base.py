"""The base classes of all layers, and the interface that a layer uses to add itself to a network."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cnnctl.graph.batch import Batch
from cnnctl.graph.builder import Graph
from cnnctl.graph.expr import Expr
from cnnctl.graph.tensor import Tensor
from cnnctl.layers.initializers import Initializer
from cnnctl.layers.parameters import Layout
from cnnctl.spec import TypedSpec, make_field_error

MAX_CHANNELS = 2**20
MAX_EXTENT = 1024  # This limits a kernel size, a stride, a dilation and a padding.


def _expand_to_pair(size: Any) -> Any:
    """Read a single number as both the height and the width."""
    is_sequence = isinstance(size, list | tuple)
    if isinstance(size, bool) or (is_sequence and len(size) != 2):
        raise ValueError("this must be a number or [height, width].")
    return size if is_sequence else (size, size)


def _check_name(name: str) -> str:
    parts = name.replace("_", "a").replace("-", "a").split(".")
    if not all(part.isalnum() for part in parts):
        raise ValueError(f"{name!r} cannot be a name. Use letters, digits, _ and -, with dots between parts.")
    return name


Extent = Annotated[int, Field(gt=0, le=MAX_EXTENT)]
Padding = Annotated[int, Field(ge=0, le=MAX_EXTENT)]
ExtentPair = Annotated[
    tuple[Extent, Extent], BeforeValidator(_expand_to_pair, Extent | tuple[Extent, Extent])
]
PaddingPair = Annotated[
    tuple[Padding, Padding], BeforeValidator(_expand_to_pair, Padding | tuple[Padding, Padding])
]
ChannelCount = Annotated[int, Field(gt=0, le=MAX_CHANNELS)]
Name = Annotated[str, Field(max_length=200), AfterValidator(_check_name)]
Role = Literal["weight", "bias", "gamma"]
Multiplier = Annotated[float, Field(ge=0)]


class Misfit(Exception):
    """A layer cannot take the input that it was given.

    The message only gives the reason. The network adds the layer's name, its line and its input's shape.
    """


class Builder(Protocol):
    """The network under construction. `Layer.build` receives it as `net`."""

    graph: Graph
    batch: Batch
    training: bool

    @property
    def classes(self) -> int:
        """The number that `units: classes` or `channels: classes` stands for in the current layer."""

    def chain(self, layers: Sequence[Layer], x: Tensor) -> Tensor:
        """Build nested layers one after another on `x`, and return the output of the last one."""

    def parameter(
        self, layer: Learned, role: Role, layout: Layout, init: Initializer, weight: Layout | None = None
    ) -> Tensor:
        """Declare the layer's weight or bias, and return its tensor.

        `init` applies unless the job names another initializer. For a bias, `weight` is the layout of the
        layer's weight, from which the initializer takes its fan-in and fan-out.
        """

    def statistic(self, layer: Learned, role: str, size: int, init: Initializer) -> Tensor:
        """Declare a vector that the layer updates without the optimizer, such as a running mean."""

    def get_random_stream(self, layer: Layer) -> Expr:
        """Return the layer's own stream for `batch.uniform`. The layer's class must set `is_random`."""

    def get_owner(self, layer: Learned) -> Learned:
        """Return the layer that this one names in `share`, or else the layer itself."""


class Layer(TypedSpec):
    """A layer of the network. If PyTorch has the same layer, it has the same meaning and defaults here."""

    branches: ClassVar[tuple[str, ...]] = ()  # These fields hold nested layers.
    is_random: ClassVar[bool] = False  # A layer that draws random numbers must set this.
    name: Name | None = Field(
        None,
        description="The name that `from`, `share` and weight files use for this layer. The default is the "
        "type and a number, such as `conv2`.",
    )
    from_: Name | tuple[Name, ...] | None = Field(
        None,
        alias="from",
        description="The layer or input that this layer reads. The default is the layer before it.",
    )

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.from_ is not None and len(self.sources) != 1:
            raise make_field_error(
                f"{self.type} reads one layer. To join several, use add, multiply or concat.", "from"
            )
        return self

    @property
    def sources(self) -> tuple[str, ...]:
        """The names in `from`. There are none if the layer reads the one before it."""
        if isinstance(self.from_, str):
            return (self.from_,)
        return self.from_ or ()

    def resolve_defaults(self, next_layer: Layer | None) -> Self:
        """Return the layer with the defaults filled in that depend on other settings.

        `next_layer` is the layer after this one, if it reads this one's output.
        """
        return self

    @abstractmethod
    def build(self, net: Builder, x: Tensor, /) -> Tensor:
        """Record the layer's ops and return its output. Feature maps are (batch, height, width, channels)."""


class Learned(Layer):
    """The base class of layers that have parameters. Each has a role, such as `weight` or `bias`."""

    # This says whether weight decay applies to the weight by default. It never does to the bias.
    decays_by_default: ClassVar[bool] = False
    init: Initializer | None = Field(
        None, description="How the weight is initialized. The default is the same as in PyTorch."
    )
    bias_init: Initializer | None = Field(
        None, description="How the bias is initialized. The default is the same as in PyTorch."
    )
    lr_mult: Multiplier | dict[Role, Multiplier] = Field(
        1.0,
        description="Multiplies the learning rate. Give one number for the layer, or one for each of its "
        "parameters: `weight` and `bias`, or `gamma` in `layer_scale`. A multiplier of 0 freezes the "
        "parameter.",
    )
    decay_mult: Multiplier | dict[Role, Multiplier] | None = Field(
        None,
        description="Multiplies the weight decay, and is written like `lr_mult`. The default is 1 for the "
        "weight of a convolution or dense layer, and 0 for every other parameter.",
    )
    share: Name | None = Field(
        None,
        description="Uses the parameters of this earlier layer, which must have the same type. The gradients "
        "of both layers are added.",
    )

    @model_validator(mode="after")
    def _check_parameter_settings(self) -> Self:
        for key in ("init", "bias_init", "lr_mult", "decay_mult"):
            value = getattr(self, key)
            if self.share and value != type(self).model_fields[key].default:
                raise make_field_error(f"{self.share!r} owns these parameters, so set {key} there.", key)
            named = value if isinstance(value, dict) else ["bias"] if key == "bias_init" and value else []
            if missing := [role for role in named if role not in self.roles]:
                raise make_field_error(
                    f"this {self.type} has no {missing[0]} for {key} to apply to. "
                    f"It has {' and '.join(self.roles)}.",
                    key,
                )
        return self

    @property
    def roles(self) -> tuple[Role, ...]:
        """The parameters that the layer has."""
        return ("weight", "bias")

    @property
    def is_trainable(self) -> bool:
        """Whether at least one of the layer's parameters is not frozen."""
        return any(self.get_multipliers(role)[0] for role in self.roles)

    def get_multipliers(self, role: Role) -> tuple[float, float]:
        """Return one parameter's multipliers of the learning rate and of the weight decay."""
        default_decay = 1.0 if self.decays_by_default and role == "weight" else 0.0
        return _get_for_role(self.lr_mult, role, 1.0), _get_for_role(self.decay_mult, role, default_decay)


def _get_for_role(setting: float | dict[Role, float] | None, role: Role, default: float) -> float:
    if isinstance(setting, dict):
        return setting.get(role, default)
    return default if setting is None else setting


def format_shape(sizes: Sequence[int]) -> str:
    """Write a shape as messages do, such as 28x28x1."""
    return "x".join(map(str, sizes))
