import re
from pathlib import Path
from random import Random

import pytest

from epp.core.errors import SetupError
from epp.plugin import Rejected, Ticket, Usage
from epp.plugins import quotas
from epp.testkit import config
from tests.support.replicas import Replica

TEXT = b"x" * 400


def with_quotas(*others, top=(), **parameters):
    return config("cost-scorer", *others, {"type": "tenant-quotas", "parameters": parameters}, **dict(top))


class Fleet(list):
    """Replicas on one clock."""

    def __init__(self, count=1, **parameters):
        self.now, self.text = 1000.0, with_quotas(**parameters)
        for _ in range(count):
            self.add(self.text)

    def add(self, text):
        self.append(Replica(str(len(self)), text, lambda: self.now))
        return self[-1]

    def share(self, age=0.0):
        for sender in self:
            for batch in sender.batches():
                for reader in self:
                    reader.mirror.apply(batch, age)
        assert not any(r.router.guard.faults.total() or r.mirror.refused.total() for r in self)


def send(replica, tenant="a", **fields):
    return replica.router.submit(replica.request(TEXT, fairness_id=tenant, **fields), lambda result: None)


def use(replica, tokens, tenant="a"):
    send(replica, tenant).release(complete=True, usage=Usage(tokens, 0))


def retry_after(replica, tenant="a"):
    """None if the tenant may send."""
    if isinstance(result := send(replica, tenant), Rejected):
        return int(result.headers["retry-after"])
    result.respond(400)
    result.release(complete=True)
    return None


def test_a_refusal_names_the_limit_and_the_time_at_which_it_ends():
    (replica,) = fleet = Fleet(default={"tokensPerMinute": 600})
    use(replica, 725)
    refusal = send(replica)
    assert (refusal.code.status, refusal.headers["retry-after"]) == (429, "13")
    assert "tenant 'a' is at its limit of 600 tokens a minute (tokensPerMinute)" in str(refusal)
    assert retry_after(replica, "b") is None
    assert not isinstance(send(replica, api="count_tokens", prefills=False), Rejected)
    fleet.now += 12
    assert retry_after(replica) == 1
    fleet.now += 1
    use(replica, 6000)
    assert retry_after(replica) == 60 and "try again in 600s" in str(send(replica))


def test_requests_in_flight_are_charged_before_they_end():
    (replica,) = Fleet(default={"tokensPerMinute": 600})
    results = [send(replica, max_tokens=50) for _ in range(6)]
    assert [isinstance(result, Rejected) for result in results] == [False] * 4 + [True] * 2


def test_a_request_is_one_request_wherever_the_gateway_moves_it():
    fleet = Fleet(2, default={"maxConcurrent": 1, "tokensPerMinute": 600})
    booking = send(fleet[0], to=0)
    booking.respond(200, "127.0.0.1:8001")
    fleet.share()
    assert all("1 requests at once (maxConcurrent)" in str(send(replica)) for replica in fleet)
    booking.release(complete=True, usage=Usage(600, 100))
    fleet.share()
    assert [retry_after(replica) for replica in fleet] == [11, 11]


def test_a_reload_changes_the_limits_and_keeps_the_accounts():
    (replica,) = Fleet()
    first = send(replica)
    replica.configured.reload(with_quotas(default={"maxConcurrent": 1, "tokensPerMinute": 600}))
    assert retry_after(replica)
    first.release(complete=True, usage=Usage(1000, 356))
    assert retry_after(replica) == 41
    replica.configured.reload(
        with_quotas(default={"tokensPerMinute": 600}, tenants={"a": {"maxConcurrent": 9}})
    )
    assert retry_after(replica) == 41
    replica.configured.reload(
        with_quotas(default={"tokensPerMinute": 1}, tenants={"a": {"tokensPerMinute": "unlimited"}})
    )
    assert retry_after(replica) is None


def test_with_a_queue_a_tenant_is_weighed_and_refused_before_it_waits():
    page = (Path(__file__).parents[2] / "docs/tenants.md").read_text()
    replica = Replica("a", re.search(r"(?s)```yaml\n(.*?)```", page)[1])
    assert not [note for note in replica.configured.config.notes if "no effect" in note]
    use(replica, 200_000)
    replica.store.set_endpoints([])
    assert isinstance(send(replica), Rejected) and len(replica.recorder.errors) == 1
    tickets = [send(replica, tenant) for tenant in ("search", "batch")]
    assert [t.request.tenant_weight for t in tickets if isinstance(t, Ticket)] == [2, 1]


def test_twice_the_weight_is_twice_the_turns():
    band = {"defaultPriorityBand": {"fairnessPolicyRef": "token-fairness-policy"}}
    top = {"featureGates": ["flowControl"], "flowControl": band}
    replica = Replica("a", with_quotas("token-fairness-policy", tenants={"b": {"weight": 2}}, top=top))
    endpoints = list(replica.store.endpoints)
    replica.store.set_endpoints([])
    for tenant in "a" * 12 + "b" * 12:
        send(replica, tenant)
    replica.store.set_endpoints(endpoints)
    for _ in range(12):
        replica.router.flow.dispatch()
    assert [booking.request.fairness_id for booking in replica.recorder.bookings[:12]].count("b") == 8


def test_requests_that_waited_together_cannot_pass_the_cap_together():
    replica = Replica("a", with_quotas(default={"maxConcurrent": 2}, top={"featureGates": ["flowControl"]}))
    endpoints = list(replica.store.endpoints)
    replica.store.set_endpoints([])
    assert all(isinstance(send(replica), Ticket) for _ in range(3))
    replica.store.set_endpoints(endpoints)
    assert (len(replica.recorder.bookings), len(replica.recorder.errors)) == (2, 1)


@pytest.mark.parametrize(
    ("gates", "cause"), [([], "flowControl"), (["flowControl"], "token-fairness-policy")]
)
def test_weights_that_do_nothing_say_so(gates, cause):
    replica = Replica("a", with_quotas(tenants={"a": {"weight": 2}}, top={"featureGates": gates}))
    assert any("weights have no effect" in note and cause in note for note in replica.configured.config.notes)


@pytest.mark.parametrize(
    "quota",
    [{"weight": 0}, {"maxConcurrent": True}, {"tokensPerMinute": -1}, {"maxConcurrent": 1.5}, {"tpm": 1}],
)
def test_a_bad_quota_is_named(quota):
    with pytest.raises(SetupError, match=f"tenants.a.{next(iter(quota))}"):
        Fleet(tenants={"a": quota})


@pytest.mark.parametrize(("sharing", "quotas_used"), [(True, 1), (False, 2)])
def test_two_replicas_share_one_rate_or_else_each_enforces_it(sharing, quotas_used):
    """Streams of any length, none of which reports its usage."""
    fleet, rng, streams, tokens = Fleet(2, default={"tokensPerMinute": 6000}, burst="10s"), Random(7), [], 0
    for _ in range(600):
        fleet.now += 1
        if not isinstance(booking := send(rng.choice(fleet)), Rejected):
            streams.append((fleet.now + rng.uniform(0, 10), booking))
        for end, booking in streams:
            if end <= fleet.now and not booking.lease.outcome:
                booking.lease.output_events = booking.lease.output_bytes = output = rng.randrange(1, 1000)
                booking.release(complete=rng.random() < 0.8)
                tokens += len(TEXT) // 4 + output
        if sharing:
            fleet.share()
    assert tokens == pytest.approx(quotas_used * 60_000, rel=0.06)


@pytest.mark.parametrize(("age", "wait"), [(0, 41), (30, 11), (61, None)])
def test_a_new_replica_learns_recent_use_as_of_when_it_happened(age, wait):
    fleet = Fleet(2, default={"tokensPerMinute": 600})
    use(fleet[0], 1000, tenant := "\ud800" * 1000)
    fleet.share(age)
    assert retry_after(fleet[1], tenant) == wait


def test_losing_the_store_frees_remote_slots_and_keeps_what_was_charged():
    fleet = Fleet(2, default={"maxConcurrent": 1, "tokensPerMinute": 300})
    send(fleet[0])
    fleet.share()
    fleet[1].mirror.release_all()
    assert retry_after(fleet[1]) == 12
    fleet.now += 12
    assert retry_after(fleet[1]) is None


def test_a_replica_with_no_quotas_is_charged_to_nobody():
    fleet = Fleet(default={"maxConcurrent": 1})
    send(fleet.add(None), "default-flow")
    fleet.share()
    assert sum(fleet[0].inflight) == 1 and retry_after(fleet[0], "default-flow") is None


def test_accounts_are_bounded_and_those_that_matter_stay(monkeypatch):
    monkeypatch.setattr(quotas, "MAX_ACCOUNTS", 20)
    (replica,) = Fleet(default={"maxConcurrent": 1}, tenants={"listed": {"tokensPerMinute": 1}})
    send(replica, "open")
    use(replica, 100, "listed")
    for i in range(100):
        use(replica, 1, f"user{i}")
    assert len(replica.configured.context.plugins["tenant-quotas"]._accounts) == 20
    assert retry_after(replica, "open") and retry_after(replica, "listed")


@pytest.mark.parametrize("written", [1e6, "1000000", "1e+06"])
def test_a_limit_may_be_quoted_or_have_an_exponent(written):
    (replica,) = Fleet(default={"tokensPerMinute": written})
    use(replica, 1_500_000)
    assert retry_after(replica) == 31
