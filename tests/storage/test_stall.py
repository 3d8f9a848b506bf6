"""The stall watch of two hosts, with a clock and a coordinator that the test turns."""

from unittest import mock

import pytest

from recjax.training import stall


def test_a_host_waits_as_long_as_another_makes_progress(monkeypatch, capsys):
    clock, values = mock.Mock(), {}
    client = mock.Mock(key_value_try_get=values.get)
    client.key_value_set = lambda key, value, **_: values.update({key: value})
    monkeypatch.setattr(stall, "coordinator_client", lambda: client)
    monkeypatch.setattr(stall, "time", clock)
    monkeypatch.setattr(stall, "os", mock.Mock(_exit=mock.Mock(side_effect=SystemExit)))
    clock.monotonic.return_value = 0
    waiting, working = stall.StallWatch(10), stall.StallWatch(10)
    waiting.begin("preparing the data")

    def turns():
        for second in range(1, 100):
            clock.monotonic.return_value = second
            if second <= 50:
                working.tick()
            working._share()
            waiting._share()
            yield False

    waiting._done = mock.Mock(wait=mock.Mock(side_effect=turns()))
    with pytest.raises(SystemExit):
        waiting._watch()
    assert clock.monotonic() == 61 and "This one was preparing the data" in capsys.readouterr().err
