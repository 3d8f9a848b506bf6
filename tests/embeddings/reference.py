"""Embedding training in plain NumPy and float64, one id at a time. It imports nothing of recjax."""

import hashlib

import numpy as np


def mix(x):
    x %= 2**32
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def table_words(seed, name):
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:8], "little")


def rounded(table, seed, name, salt):
    """Returns a table after stochastic rounding to bfloat16."""
    a, _ = table_words(seed, name)
    words = [mix((a + row) % 2**24 ^ mix(salt)) for row in range(len(table))]
    noise = [[w * (mix(c + 1) | 1) % 2**32 >> 16 for c in range(table.shape[1])] for w in words]
    return (table.astype("f4").view("u4") + np.uint32(noise) >> 16 << 16).view("f4")


def initial_table(seed, name, num_rows, dim, scale):
    a, b = table_words(seed, name)
    bits = [[mix(mix(mix(row ^ a)) ^ mix(c + b)) for c in range(dim)] for row in range(num_rows)]
    return ((np.array(bits) >> 8) / 2**23 - 1) * scale


def factors(combiner, weights):
    divisor = {"mean": weights.sum(), "sqrtn": np.sqrt((weights**2).sum())}.get(combiner, 1)
    return weights / divisor if divisor else weights * 0


def visits(combiner, ids, lengths, weights):
    """Yields the place in the activations, the id and the factor of every id that counts."""
    for sample, length in enumerate(lengths):
        for k, factor in enumerate(factors(combiner, weights[sample, :length].astype(float))):
            yield (sample, k) if combiner == "none" else sample, ids[sample, k], factor


def look_up(table, combiner, ids, lengths, weights):
    result = np.zeros((*(ids.shape if combiner == "none" else ids.shape[:1]), table.shape[1]))
    for place, row, factor in visits(combiner, ids, lengths, weights):
        result[place] += factor * table[row]
    return result


class Optimizer:
    """The textbook form of each rule, for one table."""

    def __init__(self, name, shape):
        self.name, self.t = name, 0
        self.squares = np.full(shape, 0.0 if "Adam" in name else 0.1)
        self.linear = np.zeros(shape)

    def step(self, table, grads, touched, rate):
        self.t += 1
        for row in range(len(table)) if self.name == "EveryRowAdam" else touched:
            table[row] = self._row(
                table[row], grads[row], self.squares[row], self.linear[row], rate
            )

    def _row(self, w, g, squares, linear, rate):
        if self.name == "SGD":
            return w - rate * g
        if self.name in ("Adagrad", "RowwiseAdagrad"):
            squares += g**2 if self.name == "Adagrad" else np.mean(g**2)
            return w - rate * g / (np.sqrt(squares) + 1e-3)
        if self.name == "FTRL":
            linear += g - (np.sqrt(squares + g**2) - np.sqrt(squares)) / rate * w
            squares += g**2
            shrunk = np.sign(linear) * np.maximum(np.abs(linear) - 0.002, 0)
            return -shrunk / ((0.5 + np.sqrt(squares)) / rate + 0.1)
        linear[:] = 0.9 * linear + 0.1 * g
        squares[:] = 0.999 * squares + 0.001 * g**2
        first, second = 1 - 0.9**self.t, 1 - 0.999**self.t
        if self.name == "Adam":
            return w - rate * (linear / first) / (np.sqrt(squares / second) + 1e-3)
        return w - rate * np.sqrt(second) / first * linear / (np.sqrt(squares) + 1e-3)


def gradients(tables, features, batch):
    """Returns the loss, and each table's dense gradient and touched rows.

    The loss is half the squared distance of the activations from the batch's targets, per sample.
    `features` maps a name to its table and combiner, and `batch` to ids, lengths, weights, targets.
    """
    loss, grads = 0.0, {name: np.zeros_like(table) for name, table in tables.items()}
    touched = {name: set() for name in tables}
    for name, (table, combiner) in features.items():
        *bags, targets = batch[name]
        errors = look_up(tables[table], combiner, *bags) - targets
        loss += 0.5 * (errors**2).sum() / len(errors)
        for place, row, factor in visits(combiner, *bags):
            grads[table][row] += factor * errors[place] / len(errors)
            touched[table].add(row)
    return loss, grads, touched


def train(tables, features, batches, optimizer, rate_at):
    """Trains `tables` in place, and returns the losses."""
    optimizers = {name: Optimizer(optimizer, table.shape) for name, table in tables.items()}
    losses = []
    for step, batch in enumerate(batches):
        loss, grads, touched = gradients(tables, features, batch)
        for name, table in tables.items():
            optimizers[name].step(table, grads[name], touched[name], rate_at(step))
        losses.append(loss)
    return losses
