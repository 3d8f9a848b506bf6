import jax.numpy as jnp
import numpy as np
import pytest

from recjax.config.schedule import Schedule, ScheduleConfig
from recjax.errors import InputError


def rates(count, **settings):
    return np.asarray(Schedule(2.0, ScheduleConfig(**settings))(jnp.arange(count)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 2, 2]),
        ({"warmup_steps": 4}, [0.5, 1, 1.5, 2, 2]),
        ({"decay_steps": 4}, [1.125, 0.5, 0.125, 0, 0]),
        ({"warmup_steps": 2, "decay_steps": 2, "decay_power": 1}, [1, 2, 1, 0, 0]),
        (
            {"warmup_steps": 2, "decay_start": 4, "decay_steps": 4, "end_rate": 0.3},
            [1, 2, 2, 2, 1.125, 0.5, 0.3, 0.3, 0.3],
        ),
        (
            {"warmup_steps": 4, "decay_start": 6, "decay_steps": 2, "plateau": 0.75},
            [0.5, 1, 1.5, 1.5, 1.5, 2, 0.5, 0],
        ),
        ({"decay_steps": 2, "end_rate": 3.0}, [2, 2, 2]),
        ({"decay": "cosine", "warmup_steps": 2, "decay_steps": 3}, [1, 2, 1.5, 0.5, 0, 0]),
        ({"decay": "cosine", "decay_steps": 3, "end_rate": 1.0}, [1.75, 1.25, 1, 1]),
    ],
)
def test_rates_of_the_first_updates(settings, expected):
    np.testing.assert_allclose(rates(len(expected), **settings), expected, rtol=1e-6)


def test_the_decay_is_exact_past_the_integers_of_float32():
    schedule = Schedule(1.0, ScheduleConfig(decay_start=2**25, decay_steps=4, decay_power=1))
    assert schedule(jnp.arange(2**25 - 1, 2**25 + 3)).tolist() == [1, 0.75, 0.5, 0.25]


def test_a_frozen_table_stays_frozen_under_an_end_rate():
    assert not Schedule(0.0, ScheduleConfig(decay_steps=2, end_rate=0.1))(jnp.arange(4)).any()


def test_the_first_update_without_a_rate_is_known():
    settings = {"warmup_steps": 2, "decay_steps": 3}
    assert ScheduleConfig(**settings).zero_from == 1 + rates(9, **settings).tolist().index(0)
    assert ScheduleConfig(**settings, end_rate=0.1).zero_from is None


def test_equal_schedules_are_one_key():
    assert len({Schedule(0.1, ScheduleConfig(warmup_steps=3)) for _ in range(2)}) == 1


@pytest.mark.parametrize("settings", [{"warmup_steps": 5, "decay_start": 4}, {"plateau": 0.5}])
def test_a_misplaced_decay_start_is_refused(settings):
    with pytest.raises(InputError, match="decay_start"):
        ScheduleConfig(**settings)


@pytest.mark.parametrize("settings", [{}, {"decay_steps": 5, "decay_power": 1}])
def test_a_cosine_that_would_be_ignored_or_changed_is_refused(settings):
    with pytest.raises(InputError, match="cosine"):
        ScheduleConfig(decay="cosine", **settings)
