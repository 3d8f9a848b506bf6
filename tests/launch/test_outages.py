"""Google Cloud answers the installed gcloud with 503, and no slice may be lost or forgotten."""

import collections
import re

import pytest

from tests.launch.api import Refusal
from tests.launch.cloud import JOB, ROUTES

pytestmark = [pytest.mark.real_gcloud, pytest.mark.slow]

UNAVAILABLE = 503, "The service is currently unavailable."


class EachInTurn:
    """Fails each request of each gcloud command in turn, so that one launch meets every 503.

    The first try of a command fails at its first request, the second at its second, and so on
    until one gets through. When the launcher runs that command again later, it all begins anew.
    """

    def __init__(self):
        self.failed = collections.defaultdict(set)  # The requests, by command.
        self.process = {}  # The latest, by command.
        # The requests that fail, by process, however often gcloud repeats them. It shrugs some off.
        self.victims = {}
        self.seen = set()

    def __call__(self, request):
        key = request.method, re.sub(r"operation-\d+", "operation", request.path)
        self.seen.add(key)
        previous = self.process.get(request.command)
        if previous != request.process and previous not in self.victims:
            self.failed[request.command].clear()
        self.process[request.command] = request.process
        if key not in self.failed[request.command]:
            self.failed[request.command].add(key)
            self.victims.setdefault(request.process, set()).add(key)
        if key in self.victims.get(request.process, ()):
            raise Refusal(*UNAVAILABLE)


@pytest.mark.parametrize("route", ROUTES)
def test_a_503_at_each_call_in_turn(api, machines, launch, capsys, route):
    api.before = faults = EachInTurn()
    assert launch("train", *ROUTES[route], *JOB) == 0
    assert set().union(*faults.victims.values()) == faults.seen
    # Created once, run once to its end, and deleted only then.
    assert [change for change, _, name in api.changes if name == "ads"] == ["create", "delete"]
    assert capsys.readouterr().out == "hello from 0\n"
    assert machines.num_starts() == 1 and api.resources() == []
    print(f"{len(faults.victims)} gcloud commands met a 503, at {len(faults.seen)} endpoints")
    first = "127.0.0.1" if route == "instance" else "127.0.1.1"
    assert f"--coordinator={first}:8476" in machines.arguments(0)


@pytest.mark.parametrize(
    ("route", "has_begun"),
    [
        ("queued", lambda api: api.resources()),
        ("instance", lambda api: api.machines.num_starts()),
    ],
    ids=["in the queue", "during the run"],
)
def test_an_outage_longer_than_a_commands_tries_is_waited_out(
    api, launch, capsys, route, has_begun
):
    victims = set()

    def outage(request):
        if has_begun(api) and len(victims | {request.process}) <= 10:
            victims.add(request.process)
            raise Refusal(*UNAVAILABLE)

    api.before = outage
    assert launch("train", *ROUTES[route], *JOB) == 0
    assert len(victims) == 10
    assert [change for change, _, _ in api.changes] == ["create", "delete"]
    assert capsys.readouterr().out == "hello from 0\n"
