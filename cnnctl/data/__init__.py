"""Sources, decoding, splits, batches and augmentation."""

from cnnctl.data.augment import Augmentation
from cnnctl.data.batches.assembly import Fields, assemble, prepare_for_device
from cnnctl.data.dataset import Data, SplitRow
from cnnctl.data.inspection import DataChecks, audit
from cnnctl.data.load import choose_columns, download, load_data, load_samples
from cnnctl.data.prepare.unlabelled import load_images
from cnnctl.data.preprocessing import Expected, Preprocessing
from cnnctl.data.samples import Samples
from cnnctl.data.signature import Signature
from cnnctl.data.spec import DataSpec
from cnnctl.data.survey import Survey, survey

__all__ = [
    "Augmentation",
    "Data",
    "DataChecks",
    "DataSpec",
    "Expected",
    "Fields",
    "Preprocessing",
    "Samples",
    "Signature",
    "SplitRow",
    "Survey",
    "assemble",
    "audit",
    "choose_columns",
    "download",
    "load_data",
    "load_images",
    "load_samples",
    "prepare_for_device",
    "survey",
]  # fmt: skip
