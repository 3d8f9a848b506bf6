"""Keys for the arrays of strings that are handed to a pipeline or a predictor."""

import numpy as np
import pyarrow as pa

from recjax.data.conversion import values
from recjax.errors import InputError


def as_keys(name: str, array: np.ndarray) -> np.ndarray:
    """Gives strings the keys that a column of text in a file gets. `None` and NaN are empty.

    An array of numbers is returned as it is.
    """
    if array.dtype.kind not in "OTU":
        return array
    items = [str(x) if isinstance(x, int | np.integer) else x for x in array.ravel().tolist()]
    try:
        texts = pa.array(items, pa.large_string(), from_pandas=True)
    except pa.ArrowException as error:
        raise InputError(
            f"The ids of {name!r} are objects, and not all are strings ({error}). Give an array of "
            "integers, or one of strings."
        ) from error
    return values.keys(texts, "text", ()).values.reshape(array.shape)
