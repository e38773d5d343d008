"""Sources, decoding, splits, batches and augmentation."""

from cnnctl.data.assembly import assemble
from cnnctl.data.augment import Augmentation
from cnnctl.data.inspection import Audit, Survey, audit, survey
from cnnctl.data.load import download, load_data, load_samples
from cnnctl.data.preprocessing import Expected, Preprocessing
from cnnctl.data.samples import Data, Samples, SplitRow
from cnnctl.data.spec import DataSpec
from cnnctl.data.unlabelled import load_images

__all__ = [
    "Audit", "Augmentation", "Data", "DataSpec", "Expected", "Preprocessing", "Samples", "SplitRow", "Survey",
    "assemble", "audit", "download", "load_data", "load_images", "load_samples", "survey",
]  # fmt: skip
