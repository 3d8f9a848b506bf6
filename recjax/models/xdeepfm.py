"""xDeepFM (Lian et al., 2018)."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.errors import InputError
from recjax.models.inputs import Fields, FirstOrder
from recjax.models.layers import DType, Tower, linear


class CIN(nnx.Module):
    """The compressed interaction network, each of whose layers multiplies by the fields once more.

    Map `o` of layer `k` is `sum(W[p, f, o] * x[k - 1][p] * x[0][f]) + b[o]`, over `p` and `f`.

    Args:
        sizes: Each layer's number of maps.
        relu: Whether each layer ends in a ReLU. The paper's does not.
        split: Whether a layer's first half only goes on, and only its second half to the result.
            The last layer goes there whole.

    Attributes:
        width: That of its result.
    """

    def __init__(
        self,
        num_fields: int,
        sizes: Sequence[int],
        *,
        relu: bool = False,
        split: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        if not sizes or (split and any(size % 2 for size in sizes[:-1])):
            raise InputError(
                "cin needs at least one layer, and with cin_split all but the last must have an "
                f"even size; got {list(sizes)}."
            )
        self.relu, self.split = relu, split
        passed = [size // 2 if split else size for size in sizes[:-1]]
        self.width = sum(passed) + sizes[-1]
        self.layers = nnx.List(
            linear(previous * num_fields, size, dtype=dtype, rngs=rngs)
            for previous, size in zip([num_fields, *passed], sizes, strict=True)
        )

    def __call__(self, fields: jax.Array) -> jax.Array:
        """Maps `float32[batch, fields, dim]` to `[batch, width]`, each map's sum over `dim`."""
        x = x0 = fields.swapaxes(1, 2)
        pooled = []
        for layer in self.layers:
            products = (x[..., :, None] * x0[..., None, :]).reshape(*x.shape[:2], -1)
            x = layer(products).astype(jnp.float32)
            x = result = jax.nn.relu(x) if self.relu else x
            if self.split and layer is not self.layers[-1]:
                x, result = jnp.split(x, 2, axis=2)
            pooled.append(result.sum(axis=1))
        return jnp.concatenate(pooled, axis=1)


class XDeepFM(nnx.Module):
    """A `DeepFM` with a compressed interaction network in place of the products of pairs.

    Args:
        cin, cin_relu, cin_split: `CIN`'s `sizes`, `relu` and `split`.

    The other arguments and the call are as in `DeepFM`.
    """

    wide_by_default = "all"

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        wide: Sequence[str] = (),
        num_labels: int = 1,
        cin: Sequence[int] = (64,),
        cin_relu: bool = False,
        cin_split: bool = False,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self.fields = Fields(num_dense, feature_dims, rngs=rngs)
        self.first_order = FirstOrder(num_dense, wide, num_labels)
        count, width = self.fields.count, self.fields.count * self.fields.dim
        self.cin = CIN(count, cin, relu=cin_relu, split=cin_split, dtype=dtype, rngs=rngs)
        self.cin_output = linear(self.cin.width, num_labels, rngs=rngs)
        self.deep = Tower(
            width,
            hidden,
            num_labels,
            dropout=dropout,
            batch_norm=batch_norm,
            dtype=dtype,
            rngs=rngs,
        )

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        fields = self.fields(dense, activations)
        outputs = self.cin_output(self.cin(fields)) + self.deep(fields.reshape(len(fields), -1))
        return self.first_order(outputs, dense, activations)
