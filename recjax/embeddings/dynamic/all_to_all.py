"""Sends arrays of any length between hosts, through a collective of their devices."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Message = Sequence[np.ndarray]
"""Vectors of `int32` words. Wider values travel as views."""

_SPEC = PartitionSpec("hosts", None, "local")


class HostAllToAll:
    """An all-to-all of messages. All hosts must call `send`, and its result, in one order.

    Each message has a buffer of one size, whose header says what size the sender's longest message
    needs. So every host learns when one did not fit, and all send again with more room.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.num_hosts = len({device.process_index for device in mesh.devices.flat})
        self._mesh = Mesh(mesh.devices.reshape(self.num_hosts, -1), ("hosts", "local"))
        self._words_per_device = 1024

    def send(self, messages: Sequence[Message]) -> Callable[[], Sequence[Message]]:
        """Starts to send `messages[h]` to host `h`.

        Returns:
            A function that waits for the messages to this host, and returns them by sender.
        """
        if self.num_hosts == 1:
            return lambda: messages
        num_local = self._mesh.shape["local"]
        contents = [
            np.concatenate([[len(message), *map(len, message)], *message], dtype=np.int32)
            for message in messages
        ]
        size, needed = self._words_per_device * num_local, 1 + max(map(len, contents))
        buffers = np.zeros((1, self.num_hosts, size), np.int32)
        buffers[0, :, 0] = needed
        for buffer, words in zip(buffers[0], contents if needed <= size else (), strict=False):
            buffer[1 : 1 + len(words)] = words
        sharding = NamedSharding(self._mesh, _SPEC)
        leaving = jax.make_array_from_process_local_data(sharding, buffers)
        if self._mesh.devices.flat[0].platform == "cpu":
            # XLA orders the collectives of independent programs only if a process has several
            # CPU devices. Otherwise hosts may start them in different orders, and deadlock.
            jax.block_until_ready(jax.live_arrays("cpu"))
            arriving = _exchange(self._mesh, leaving).block_until_ready()
        else:
            arriving = _exchange(self._mesh, leaving)
        arriving.copy_to_host_async()

        def receive() -> Sequence[Message]:
            parts = {shard.device: shard.data for shard in arriving.addressable_shards}
            received = np.concatenate([parts[d] for d in self._mesh.local_devices], axis=2)[0]
            if (most := int(received[:, 0].max())) <= size:
                return [_unpack(buffer[1:]) for buffer in received]
            self._words_per_device = max(self._words_per_device, most * 3 // 2 // num_local + 1)
            return self.send(messages)()

        return receive


def _unpack(words: np.ndarray) -> Message:
    lengths = words[1 : 1 + words[0]]
    return np.split(words[1 + len(lengths) :], np.cumsum(lengths))[:-1]


@functools.partial(jax.jit, static_argnums=0)
def _exchange(mesh: Mesh, buffers: jax.Array) -> jax.Array:
    exchange = functools.partial(
        jax.lax.all_to_all, axis_name="hosts", split_axis=1, concat_axis=1, tiled=True
    )
    return jax.shard_map(exchange, mesh=mesh, in_specs=_SPEC, out_specs=_SPEC)(buffers)
