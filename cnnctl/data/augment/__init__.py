"""Random changes to training images, as formulas that run inside the compiled step.

These classes change only the images, and record where each pixel came from and which samples were mixed.
Masks and other targets follow that record in the `augment` method of their kind, in `tasks/targets/`.
"""

from cnnctl.data.augment import colour, geometry, mixing, mosaic, rand_augment
from cnnctl.data.augment.base import Augmentation, Images, RandomNumbers

__all__ = [
    "Augmentation",
    "Images",
    "RandomNumbers",
    "colour",
    "geometry",
    "mixing",
    "mosaic",
    "rand_augment",
]
