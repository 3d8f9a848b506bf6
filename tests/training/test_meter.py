import types

import jax.numpy as jnp

from recjax.training import meter


def test_steps_that_finish_before_they_are_read_keep_their_own_time(monkeypatch):
    clock = types.SimpleNamespace(now=1.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(meter, "time", clock)
    result = {"loss": jnp.ones(()).block_until_ready()}
    timed, speeds = meter.Meter(meter.Totals()), {}
    for step in range(1, 8):
        clock.now += 2
        for finished in timed.add({step: 100}, result, wait=step == 7):
            speeds[finished] = timed.take_means().get("samples_per_second")
    assert speeds == {1: None} | dict.fromkeys(range(2, 8), 50)
