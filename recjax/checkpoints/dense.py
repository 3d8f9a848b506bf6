"""The dense model and its optimizer state, which Orbax holds as a flat tree of arrays."""

import zlib

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx

from recjax.checkpoints.table_files import copy_to_host
from recjax.errors import InputError
from recjax.storage import Path
from recjax.training.state import TrainState


def variables(state: TrainState) -> dict[str, nnx.Variable]:
    """Returns them by names such as `model.top.layers.0.kernel`. Orbax refuses empty ones."""
    return {
        ".".join(map(str, (part, *path))): node
        for part in ("model", "optimizer")
        for path, node in nnx.iter_graph(getattr(state, part))
        if isinstance(node, nnx.Variable) and node.get_value().size
    }


def snapshot(state: TrainState) -> dict[str, np.ndarray]:
    arrays = {name: each.get_value().addressable_data(0) for name, each in variables(state).items()}
    for array in arrays.values():
        array.copy_to_host_async()
    return {name: copy_to_host(array) for name, array in arrays.items()}


def checksums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}


def read(checkpoint: Path, expected: dict[str, int]) -> dict[str, np.ndarray]:
    """Returns the saved arrays, if they have the `expected` checksums."""
    try:
        arrays = ocp.PyTreeCheckpointHandler().restore(epath.Path(checkpoint))
    except Exception as error:  # Orbax and TensorStore raise many kinds for a bad file.
        cause = str(error).partition(" [")[0]
        raise InputError(f"The dense model in {checkpoint} is damaged ({cause}).") from error
    if checksums(arrays) != expected:
        raise InputError(f"The dense model in {checkpoint} is damaged: its values have changed.")
    return arrays


def assign(variable: nnx.Variable, value: np.ndarray) -> None:
    """Sets a replicated variable, which may be abstract."""
    sharding = variable.get_value().sharding
    variable.set_value(jax.make_array_from_callback(value.shape, sharding, lambda _: value))
