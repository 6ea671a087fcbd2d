"""KV events correct the default policy's cache model. Blocks have 16 tokens, and a token has 4 bytes."""

import pytest

from epp.plugin import KvEvent, Usage
from tests.plugins.cost.rig import Pool
from tests.support.replicas import Replica, prompt


def stored(blocks, parent=None, session=0, tier="gpu"):
    return KvEvent("stored", tier, list(blocks), parent, 16, session)


def removed(blocks, tier="gpu"):
    return KvEvent("removed", tier, list(blocks)[::-1])


class Engine(Pool):
    """One endpoint, whose events the test writes."""

    def __init__(self, **gauges):
        super().__init__(1, **gauges)
        self.publish()
        self.sessions = iter(range(1, 10_000))

    def publish(self, *events):
        self.store.events.kv_events(self.endpoints[0], events)
        assert not self.router.guard.faults.total()

    def begin(self, text, blocks, parent=None, named=True):
        booking = self.send(text, kv_session=next(self.sessions))
        self.publish(stored(blocks, parent, booking.request.kv_session if named else 0))
        return booking

    def end(self, booking, cached=0, output=1, reports=True):
        usage = Usage(booking.request.prompt_bytes // 4, output, cached) if reports else None
        booking.respond(200)
        booking.first_token()
        booking.release(complete=True, usage=usage)

    def wait(self):
        self.now += 3
        self.publish()
        self.scrape_all()

    def compute(self, text, blocks, parent=None, cached=0, offloaded=False):
        booking = self.begin(text, blocks, parent)
        if offloaded:
            self.publish(stored(blocks, tier="cpu"))
        self.end(booking, cached)
        self.wait()

    def tiers(self, text):
        match = self.model.cache_match(self.request(text, target_model="base"), self.endpoints[0])
        return {tier: round(tokens) for tier, tokens in match.tokens.items() if tokens}

    def held(self, text):
        """The match itself, whatever trust the test's usage has left it."""
        estimate = self.model.estimate(self.request(text, target_model="base"))
        return round(estimate.cached_tokens(self.model.loads[self.endpoints[0]]))


def about(tokens):
    """Our blocks are up to 220 tokens long at these depths."""
    return pytest.approx(tokens, abs=220) if tokens else 0


def test_a_prompt_shortens_as_the_engine_evicts_its_blocks():
    engine = Engine()
    engine.compute(text := engine.text(6400), range(100))
    assert engine.held(text) == 1599
    for left in (70, 30, 0):
        engine.publish(removed(range(left, 100)))
        assert engine.held(text) == about(16 * left)


@pytest.mark.parametrize("reports", [True, False])
def test_an_answers_blocks_and_a_shared_opening_are_told_from_the_rest(reports):
    engine = Engine()
    opening = engine.text(3200)
    engine.compute(opening + engine.text(3200), range(100))
    booking = engine.begin(text := opening + engine.text(3200), range(150, 200), parent=49)
    for block in range(200, 230):
        engine.publish(stored([block], block - 1, booking.request.kv_session))
    booking.lease.output_events = 480
    engine.end(booking, 800, 481, reports)
    engine.wait()
    engine.publish(removed(range(200, 230)), removed(range(50, 100)))
    assert engine.held(text) > 1550
    engine.publish(removed(range(150, 200)))
    assert engine.held(text) == about(800)


@pytest.mark.parametrize("reports", [True, False])
def test_with_no_session_in_events_runs_are_found_by_order_and_length(reports):
    engine = Engine()
    texts = [engine.text(size) for size in (6400, 3200, 3200)]
    runs = range(100), range(100, 150), range(200, 250)
    engine.publish(stored(range(500, 510)))
    bookings = [engine.begin(text, run, named=False) for text, run in zip(texts, runs, strict=True)]
    for index in 1, 2, 0:
        engine.end(bookings[index], reports=reports)
    engine.wait()
    engine.publish(removed(runs[1]), removed(range(500, 510)))
    assert [engine.held(text) for text in texts] == [1599, 0, 799]
    engine.publish(removed(runs[0]))
    assert [engine.held(text) for text in texts] == [0, 0, 799]


def test_a_prompt_is_no_use_past_a_block_that_is_gone():
    engine = Engine()
    engine.compute(text := engine.text(6400), range(100))
    engine.publish(removed(range(6, 14)))
    assert 0 < engine.held(text) <= 16 * 6


def test_a_hit_does_not_take_another_clients_run():
    engine = Engine()
    engine.compute(text := engine.text(6400), range(100))
    booking = engine.send(longer := text + engine.text(3200), kv_session=77)
    engine.publish(stored(range(200, 250), parent=999))
    engine.end(booking, 1600)
    engine.wait()
    engine.publish(removed(range(200, 250)))
    assert engine.held(longer) == 2399
    assert engine.model.anchors[engine.model.loads[engine.endpoints[0]]].anchored_share < 1


def test_a_store_may_come_after_the_response_and_an_eviction_before_the_tie():
    engine = Engine()
    engine.end(engine.send(text := engine.text(6400), kv_session=5))
    engine.now += 0.1
    engine.publish(stored(range(100), session=5), removed(range(50, 100)))
    engine.wait()
    assert engine.held(text) == about(800)


def test_a_late_removal_does_not_undo_a_request_that_stored_the_prompt_again():
    engine = Engine()
    engine.compute(text := engine.text(6400), range(100))
    engine.end(engine.send(text, kv_session=50))
    engine.publish(removed(range(100)))
    engine.publish(stored(range(100), session=50))
    engine.wait()
    assert engine.held(text) == 1599
    engine.publish(removed(range(100)))
    assert engine.held(text) == 0


def test_a_block_that_was_stored_twice_stays_until_both_copies_go():
    engine = Engine()
    engine.compute(text := engine.text(6400), range(100))
    engine.publish(stored(range(100)), removed(range(100)))
    assert engine.held(text) == 1599
    engine.publish(removed(range(100)))
    assert engine.held(text) == 0


@pytest.mark.parametrize("leaves", [removed(range(100)), KvEvent("cleared", "gpu")])
def test_a_prompt_goes_to_the_host_tier_and_back_and_then_away(leaves):
    engine = Engine()
    engine.compute(text := engine.text(6400), range(100), offloaded=True)
    engine.publish(leaves)
    assert engine.tiers(text) == {"cpu": 1599}
    engine.compute(text, range(100), cached=1584)
    assert engine.tiers(text) == {"gpu": 1599}
    engine.publish(leaves, removed(range(100), "cpu"))
    assert engine.held(text) == 0


def test_a_host_tier_of_any_size_is_remembered_though_it_was_full_before_we_came():
    engine = Engine(num_blocks=200)
    texts = [engine.text(6400) for _ in range(60)]
    for number, text in enumerate(texts):
        engine.compute(text, range(100 * number, 100 * number + 100), offloaded=True)
        for tier, prompts in ("gpu", 2), ("cpu", 50):
            engine.publish(removed(range(100 * (number - prompts), 100 * (number - prompts + 1)), tier))
    assert [engine.held(text) for text in texts] == [0] * 10 + [1599] * 50


def test_a_hit_in_the_host_tier_that_we_never_saw_stored_is_kept():
    engine = Engine()
    engine.compute(engine.text(6400), range(100), offloaded=True)
    engine.compute(text := engine.text(6400), range(100, 200), cached=1584)
    engine.publish(removed(range(100, 200)))
    assert engine.held(text) == about(1599)


def test_a_tier_that_only_metrics_show_is_left_to_the_estimate():
    engine = Engine(offloads=True)
    engine.compute(text := engine.text(6400), range(100))
    engine.publish(stored(range(500, 504), tier="storage"), removed(range(100)))
    assert engine.tiers(text) == {"cpu": 1599}


def test_after_a_loss_the_estimate_stands_and_after_a_restart_nothing_does():
    engine = Engine()
    engine.compute(text := engine.text(6400), range(100), offloaded=True)
    engine.publish(KvEvent("lost"), removed(range(100)), removed(range(100), "cpu"))
    assert engine.held(text) == 1599
    engine.publish(KvEvent("cleared"))
    assert engine.held(text) == 0


def test_what_is_remembered_is_bounded():
    engine = Engine()
    for number in range(3000):
        engine.publish(stored(range(40 * number, 40 * number + 40)))
    (anchors,) = engine.model.anchors.values()
    assert len(anchors._on_device) <= 1024 * 40
    anchors._memory.max_entries = 100
    for number in range(20):
        engine.compute(engine.text(6400), range(-100 * number - 100, -100 * number))
    engine.now += 200
    engine.publish()
    assert 0 < len(anchors._on_device) <= len(anchors._anchor_of) <= 100


def test_a_replica_anchors_the_requests_of_another():
    now = 0.0
    a, b = Replica("a", clock=lambda: now), Replica("b", clock=lambda: now)
    texts = prompt("kept", 6400), prompt("evicted", 6400)
    for session, text in enumerate(texts, 1):
        a.serve(text, to=0, kv_session=session)
    endpoint = b.store.endpoints[0]
    b.store.events.kv_events(endpoint, [stored(range(100, 200), session=2), stored(range(100), session=1)])
    b.hear(a)
    for events in [], [removed(range(100, 200))]:
        now += 1
        b.store.events.kv_events(endpoint, events)
    assert [
        b.route(text, to=0).decision.runs[0].columns[0].scores.facts["cached_tokens"] for text in texts
    ] == [[1599], [0]]
