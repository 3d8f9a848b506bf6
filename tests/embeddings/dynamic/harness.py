"""A small problem with static, hash or offloaded tables, for recjax and for the NumPy reference."""

import jax
import numpy as np
from flax import nnx

import recjax
from recjax.embeddings.dynamic import saving
from recjax.embeddings.dynamic.saved_format import read_parts
from recjax.embeddings.initial_values import initial_rows
from recjax.storage import Path
from tests.embeddings import reference

SEED, NUM_IDS, DIM, BATCH_SIZE, RATE = 7, 2000, 4, 24, 0.1
RULES = {
    "Adagrad": recjax.Adagrad(RATE, eps=1e-3, initial_accumulator=0.1),
    "Adam": recjax.Adam(RATE, eps=1e-3),
}
# Name: optimizer. The last is always static and on the devices.
TABLES = {"items": "Adagrad", "users": "Adam", "devices": "Adagrad"}
# Name: table, combiner, bag size.
FEATURES = {
    "item": ("items", "sum", 1),
    "history": ("items", "mean", 4),
    "user": ("users", "sum", 3),
    "device": ("devices", "sum", 1),
}
# The key of each id in a hash table. The most frequent are those that are easy to get wrong.
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, NUM_IDS)
KEYS[:7] = 0, -1, -(2**63), 2**63 - 1, 5, 2**32 + 5, recjax.NO_ID


def make_batches(count, seed=1):
    """Returns batches in the reference's form: ids, lengths, weights and targets by feature."""
    rng = np.random.default_rng(seed)

    def feature(table, size):
        shape = BATCH_SIZE, size
        ids = (rng.zipf(1.15, shape) - 1) % (5 if table == "devices" else NUM_IDS)
        return (
            ids.astype(np.int32),
            rng.integers(size + 1, size=BATCH_SIZE, dtype=np.int32),
            rng.uniform(0.2, 1.5, shape).astype(np.float32),
            rng.normal(size=(BATCH_SIZE, DIM)).astype(np.float32),
        )

    return [{n: feature(t, size) for n, (t, _, size) in FEATURES.items()} for _ in range(count)]


@nnx.jit(donate_argnums=(0, 1))
def _step(embed, row_optimizer, batch):
    activations, route = embed(batch.ids)

    def loss_fn(activations):
        errors = (activations[name] - batch.dense[:, i] for i, name in enumerate(FEATURES))
        return sum(0.5 * (each**2).sum() / len(each) for each in errors)

    loss, grads = jax.value_and_grad(loss_fn)(activations)
    row_optimizer.update(embed, route, grads)
    return loss


class Run:
    """A collection and its optimizer, trained as a user would."""

    def __init__(
        self, num_devices=1, *, cache_fraction=1.0, model_parallel=None, options=None, **table
    ):
        def spec(name, vocabulary_size=NUM_IDS, **fields):
            rule = RULES[TABLES[name]]
            return recjax.TableSpec(
                name, vocabulary_size, DIM, optimizer=rule, init_scale=0.5, **fields
            )

        tables = {name: spec(name, **table) for name in ("items", "users")}
        tables["devices"] = spec("devices", 5)
        features = [
            recjax.FeatureSpec(name, tables[of], combiner=combiner, bag_size=size)
            for name, (of, combiner, size) in FEATURES.items()
        ]
        devices = jax.devices()[:num_devices]
        plan = recjax.plan_tables(
            features,
            batch_size=BATCH_SIZE,
            sharding=recjax.ShardingConfig(model_parallel=model_parallel),
            target=devices,
            cache_fraction=cache_fraction,
        )
        self.is_hash = table.get("kind") == "hash"
        self.embed = recjax.EmbeddingCollection(
            features, plan=plan, devices=devices, **{"seed": SEED} | (options or {})
        )
        self.row_optimizer = recjax.RowOptimizer(self.embed)
        everywhere = jax.NamedSharding(self.embed.mesh, jax.P())
        self.embed.gradient_guard.set_value(jax.device_put(np.float32(0), everywhere))

    def pipeline(self, lookahead=2):
        return recjax.Pipeline(
            self.embed, lambda b: _step(self.embed, self.row_optimizer, b), lookahead=lookahead
        )

    def host_batch(self, batch):
        """Returns this host's rows of one of `make_batches`, with the targets as `dense`."""
        ids = {
            name: recjax.Bags(self._keys(FEATURES[name][0], ids), lengths, weights)
            for name, (ids, lengths, weights, _) in batch.items()
        }
        targets = np.stack([parts[3] for parts in batch.values()], axis=1)
        whole = recjax.Batch(targets, ids, targets[:, 0, 0], np.ones(BATCH_SIZE, bool))
        return jax.tree.map(lambda x: np.split(x, jax.process_count())[jax.process_index()], whole)

    def train(self, batches, *, pipelined=True):
        """Takes a step on each batch, and returns the losses."""
        stream, wait = map(self.host_batch, batches), (lambda x: x) if pipelined else float
        with self.pipeline(2 if pipelined else 0) as pipeline:
            losses = [wait(pipeline.progress(stream)) for _ in batches]
            self.stats = pipeline.stats()
        return np.array([float(loss) for loss in losses])

    def restore(self, folder, **options):
        parts = read_parts(Path(folder))
        saving.restore(Path(folder), parts, self.embed, self.row_optimizer, **options)

    def values(self, tables=TABLES):
        """Returns the rows and each optimizer state of every id."""
        result = {}
        for name in tables:
            keys = self._keys(name, np.arange(5 if name == "devices" else NUM_IDS))
            result[name] = self.embed.read_rows(name, keys)
            for spec in RULES[TABLES[name]].state_specs:
                state = self.row_optimizer.read_state(self.embed, name, spec.name, keys)
                result[f"{name} {spec.name}"] = state
        return result

    def train_both_ways(self):
        """Returns the losses and values after 20 steps one at a time, and 20 more pipelined."""
        result, batches = {}, make_batches(40)
        for way, some in ("plain", batches[:20]), ("pipelined", batches[20:]):
            before = getattr(self, "stats", {})
            result[f"{way} losses"] = self.train(some, pipelined=way == "pipelined")
            result |= {f"{way} {name}": each for name, each in self.values().items()}
            if self.embed.dynamic and self.embed.plan.placements[-1].table.cache_fraction < 1:
                for event in "evictions", "refetches":
                    assert self.stats[event] > before.get(event, 0) + 20, (way, self.stats)
        return result

    def _keys(self, table, ids):
        return KEYS[ids] if self.is_hash and table != "devices" else ids


def expected_both_ways(*, is_hash):
    """Returns what `train_both_ways` should, from the NumPy reference."""
    keys = {name: KEYS if is_hash else np.arange(NUM_IDS) for name in TABLES}
    keys["devices"] = np.arange(5)
    tables = {n: initial_rows(SEED, n, keys[n], dim=DIM, scale=0.5).astype(float) for n in TABLES}
    optimizers = {n: reference.Optimizer(rule, tables[n].shape) for n, rule in TABLES.items()}
    reads = {n: np.full((len(keys[n]), 1), not is_hash or n == "devices") for n in TABLES}
    features = {name: feature[:2] for name, feature in FEATURES.items()}
    result, batches = {}, make_batches(40)
    for way, some in ("plain", batches[:20]), ("pipelined", batches[20:]):
        losses = result[f"{way} losses"] = []
        for batch in some:
            loss, grads, touched = reference.gradients(tables, features, batch)
            losses.append(loss)
            for name, table in tables.items():
                optimizers[name].step(table, grads[name], touched[name], RATE)
                reads[name][list(touched[name])] = True
        for name, optimizer in optimizers.items():
            states = {" accumulator": optimizer.squares}
            if optimizer.name == "Adam":
                states = {" first_moment": optimizer.linear, " second_moment": optimizer.squares}
            for suffix, values in ({"": tables[name]} | states).items():
                result[f"{way} {name}{suffix}"] = values * reads[name]
    return result


def assert_same(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 0, tolerance, err_msg=name)
