"""Files to batches."""

from recjax.data.batch import Batch
from recjax.data.config import DataConfig, Synthetic
from recjax.data.groups import Categorical, Cross, Dense, Label
from recjax.data.loader import Dataset, Loader
from recjax.data.prepared import (
    PreparedData,
    encode_dataset,
    load_preprocessed,
    prepare,
    preprocess,
    read_keys,
)
from recjax.data.schema import Feature, SideTable
from recjax.data.transform import Transform

__all__ = [
    "Batch",
    "Categorical",
    "Cross",
    "DataConfig",
    "Dataset",
    "Dense",
    "Feature",
    "Label",
    "Loader",
    "PreparedData",
    "SideTable",
    "Synthetic",
    "Transform",
    "encode_dataset",
    "load_preprocessed",
    "prepare",
    "preprocess",
    "read_keys",
]
