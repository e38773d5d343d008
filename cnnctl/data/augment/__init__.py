"""Random changes to training images, as formulas that run inside the compiled step."""

from cnnctl.data.augment import colour, geometry, patches
from cnnctl.data.augment.base import Augmentation, Dice, Images

__all__ = ["Augmentation", "Dice", "Images", "colour", "geometry", "patches"]
