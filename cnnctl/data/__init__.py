"""Sources, decoding, splits, batches and augmentation."""

from cnnctl.data.assembly import assemble
from cnnctl.data.augment import Augmentation
from cnnctl.data.preprocessing import Expected, Preprocessing
from cnnctl.data.samples import Data, Samples, SplitRow
from cnnctl.data.spec import DataSpec

__all__ = ["Augmentation", "Data", "DataSpec", "Expected", "Preprocessing", "Samples", "SplitRow", "assemble"]
