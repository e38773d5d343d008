"""The interface of a target kind, and the values that the data pipeline passes to it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from cnnctl.graph.builder import Graph
from cnnctl.graph.expr import Expr, Value
from cnnctl.graph.tensor import Shape, Tensor
from cnnctl.tasks.arrays import Array, Indices

Size = tuple[int, int]  # This is a height and a width.
Window = tuple[slice, slice]  # These are the rows and the columns of a part of an image.
# This takes a row of the batch and a position (y, x) in its augmented image. It returns the position in the
# stored image that the pixel came from, and whether that position is inside the image.
SourcePosition = Callable[[Expr, Expr, Expr], tuple[Expr, Expr, Expr]]


class Resizer(Protocol):
    """Says how images are brought to the network's size, so that their targets can follow."""

    @property
    def stored_size(self) -> Size | None:
        """The size of a stored image, or None if each image keeps its own size."""

    @property
    def decoder(self) -> int:
        """The version of the decoder that reads the images."""

    @property
    def identity(self) -> str:
        """A text that differs between any two ways of resizing, for use in cache keys."""

    def resize_mask(self, mask: Array, padding: int) -> Array:
        """Resize a mask as its image is resized, without blending its values."""

    def locate_image(self, size: Size) -> Window:
        """Return the part of the network's input that shows an image of this size. The rest is padding."""


class Mix(NamedTuple):
    """A blend of each row of a batch with another row, as mixup and cutmix make."""

    partner: Callable[[Expr], Expr]  # This gives the other row.
    share: Callable[[Expr], Expr]  # This gives the weight of the other row, from 0 to 1.


class Warp(NamedTuple):
    """One move of the pixels. The new image has `parts`, and each is read from one row of the batch."""

    # This takes a row, a part and a position (y, x) in the new image, and returns that in the old image.
    source: Callable[[Expr, Expr, Expr, Expr], tuple[Expr, Expr]]
    is_affine: bool = True  # Boxes can follow only an affine move.
    parts: int = 1
    row: Callable[[Expr, Expr], Expr] = lambda n, part: n
    window: Callable[[Expr, Expr], Sequence[Value]] | None = None  # This gives a part's x0, y0, x1 and y1.


class Occlusion(NamedTuple):
    """A rectangle of each image that was painted over."""

    window: Callable[[Expr], Sequence[Value]]  # This takes a row, and gives x0, y0, x1 and y1.


@dataclass(frozen=True)
class AugmentedBatch:
    """Records what the augmentations did to a batch of images, so that the targets can do the same."""

    graph: Graph
    samples: Tensor  # This holds the index of each row's stored sample.
    size: Size
    source: SourcePosition
    mixes: Sequence[Mix]
    changes: Sequence[Warp | Occlusion]  # These are the single steps, in order. `source` joins their moves.

    @property
    def rows(self) -> int:
        return self.samples.size


class Tile(NamedTuple):
    """A part of a large image. Tiles overlap, but only one of them answers for each pixel."""

    corner: tuple[int, int]  # The tile starts here in the image.
    kept: Window  # The tile answers for these of its pixels.
    place: Window  # These are the same pixels in the image.


class Tally(ABC):
    """Collects what scoring needs from each batch, so that no batch has to stay in memory.

    One tally can score several passes over the same data, such as the validations of several epochs. Each
    batch then holds its samples once for every pass, one pass after another.
    """

    @abstractmethod
    def add(self, values: Array, y: Array) -> None:
        """Add the network's output for a batch, and the batch's stored targets."""

    def close(self) -> None:  # noqa: B027 - Most tallies have nothing to release.
        """Release any temporary file."""


class TargetKind(ABC):
    """Everything that depends on the form of a target. The defaults suit one that describes a whole sample.

    In all methods, `width` is the number of the task's classes or numbers.
    """

    mistakes_shown: ClassVar[int] = 24  # A report shows this many of the worst answers.
    picture_side: ClassVar[int] = 160  # A report or a batch shows a sample with this longer side, in pixels.
    follows_mosaic: ClassVar[bool] = False  # This says whether it can join the targets of several images.

    # Storage

    def store(self, targets: Any, sizes: Indices, resizer: Resizer) -> Array:
        """Turn the result of `Task.read_targets` into an array with a row for each sample.

        `sizes` holds each image's height and width before resizing, or zeros if it is unreadable.
        """
        stored: Array = targets
        return stored

    def list_notes(self, y: Array) -> list[str]:
        """Tell the user what `store` changed or left out."""
        return []

    def make_hashable(self, y: Array) -> Array:
        """Return an array whose rows identify these stored targets by their bytes."""
        return y

    @abstractmethod
    def make_blank(self, width: int, size: Size) -> Array:
        """Return zeros with the shape and type of one stored target, for images of this size."""

    def get_output_shape(self, width: int, size: Size) -> Shape:
        """Return the shape of one sample's output in an exported model, with the channels first."""
        return (width,)

    def find_resize_problem(self, resize: str) -> str | None:
        """Return the reason why `data.resize` cannot have this value, or None if it can."""
        return "patch applies only to segmentation." if resize == "patch" else None

    def cut_tile(self, target: Array, tile: Tile, size: Size) -> Array:
        """Return the target of one tile or patch. Only a kind that allows `resize: patch` needs this."""
        raise NotImplementedError

    def join_tiles(self, answers: Iterable[tuple[Tile, Array]], size: Size) -> Array:
        """Join the answers for an image's tiles. Only a kind that allows `resize: patch` needs this."""
        raise NotImplementedError

    # Augmentation

    @abstractmethod
    def augment(self, stored: Tensor, batch: AugmentedBatch, width: int) -> Tensor:
        """Record the ops that gather a batch's targets and change them as its images were changed."""

    # Scoring

    @abstractmethod
    def start_tally(self, width: int, passes: int) -> Tally:
        """Return an empty tally, from which the task computes its metrics."""

    @abstractmethod
    def find_class(self, y: Array, index: int) -> Array:
        """Return whether each of these stored targets has the class with this index."""

    # Pictures. Each is an (H, W, 3) array of uint8.

    def draw_target(self, picture: Array, target: Array, names: Sequence[str] = ()) -> Array:
        """Draw a stored or augmented target on its image."""
        return picture

    def draw_mistake(self, pictures: Sequence[Array], target: Array, answer: Array) -> Sequence[Array]:
        """Return what a report shows of a wrong answer, given the pictures of the sample's inputs."""
        return pictures

    def write_caption(self, augmented: Array, names: Sequence[str]) -> str | None:
        """Describe one augmented target, or return None if the stored target's label will do."""
        return None
