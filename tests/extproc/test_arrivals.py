"""Shedding the picker's own overload, on a clock that only work moves."""

from collections import deque
from dataclasses import dataclass
from random import Random

import pytest

from epp.config.options import Settings
from epp.core.model_rules import Rule
from epp.extproc.arrivals import OVERLOADED_REPLY, Arrivals
from epp.extproc.backlog import Backlog
from tests.extproc.test_exchange import (
    Proxy,
    destination,
    request_body,
    request_headers,
    response_headers,
    set_headers,
)

BOUND_S = Settings().max_loop_lag


@dataclass(eq=False)
class Visit:
    loop: "Loop"
    at: float
    priority: int

    def start(self):
        began, ended, times = self.loop.slow
        self.loop.now += self.loop.pick_s * (times if began <= self.loop.now < ended else 1)
        self.loop.served.append((self, self.loop.now - self.at))

    def shed(self):
        self.loop.now += 0.00002
        self.loop.refused.append((self, self.loop.now - self.at))


class Loop:
    """An event loop that can route 1,000 requests a second."""

    def __init__(self, max_lag_s=BOUND_S, pick_s=0.001, slow=(0, 0, 1), read_s=0.0):
        """`slow` is from when and until when the machine is slow, and how many times."""
        self.slow, self.read_s = slow, read_s
        self.now, self.pick_s, self.served, self.refused, self._turns = 0.0, pick_s, [], [], []
        self.arrivals = Arrivals(Backlog(self._turns.append), lambda: self.now, max_lag_s)

    def idle(self, seconds):
        """Only the picker's timer runs."""
        for _ in range(seconds * 10):
            self.now += 0.1
            self.arrivals.tick()
        return self

    def run(self, times, priority=lambda number: 0, pause=None):
        """`pause` is when the process is stopped, and for how long."""
        coming = deque(Visit(self, at, priority(number)) for number, at in enumerate(times))
        while coming or self._turns:
            for _ in range(1000):
                if coming and coming[0].at <= self.now:
                    self.arrivals.add(visit := coming.popleft(), visit.priority)
                    self.now += self.read_s * (visit in self.arrivals.waiting)
                else:
                    break
            if pause and self.now >= pause[0] and self._turns:
                self.now, pause = self.now + pause[1], None
            if self._turns:
                self._turns.pop()()
            elif coming:
                self.now = max(self.now, coming[0].at)
        assert not self.arrivals.waiting and not pause
        return self


def steady(rate, seconds, start=0.0):
    return [start + number / rate for number in range(int(rate * seconds))]


def poisson(rate, seconds):
    rng = Random(0)
    return sorted(rng.uniform(0, seconds) for _ in range(rate * seconds))


@pytest.mark.parametrize("rate", [150, 300])
def test_past_its_capacity_the_rest_are_served_and_the_excess_is_refused_at_once(rate):
    loop = Loop(pick_s=0.01).run(poisson(rate, 30))
    assert sum(visit.at + wait < 30 for visit, wait in loop.served) > 0.95 * 3000
    assert max(wait for _, wait in loop.refused) < 1
    assert max(wait for visit, wait in loop.refused if visit.at > 10) < 0.1
    assert max(wait for visit, wait in loop.served if visit.at > 20) < 0.5
    assert loop.arrivals.refused == {0: len(loop.refused)}


@pytest.mark.parametrize("before", [0, 500])
def test_a_line_longer_than_any_burst_is_cut_long_before_the_bound(before):
    loop = Loop().run(steady(before, 5) + steady(3000, 4, start=5))
    assert min(visit.at + wait for visit, wait in loop.refused) < 6.4
    assert max(wait for _, wait in loop.refused) < 1
    assert max(wait for _, wait in loop.served) < 1.6


def test_a_long_pause_of_a_busy_picker_refuses_nothing_although_its_line_grows_for_over_a_second():
    loop = Loop(pick_s=0.0007, read_s=0.0003).run(poisson(700, 12), pause=(2, 6))
    assert not loop.refused


def test_a_burst_of_thousands_is_served_if_the_bound_has_room_for_it():
    assert not Loop(pick_s=0.0004, read_s=0.0001).run(steady(1e6, 0.005) + steady(500, 5, start=0.01)).refused


def test_the_lowest_priority_is_refused_first():
    loop = Loop(pick_s=0.01).run(steady(240, 30), lambda number: number % 3 - 1)
    refused = loop.arrivals.refused
    assert (refused[1], refused[-1] > 2300, 1400 < refused[0] < 1900) == (0, True, True)
    assert max(wait for visit, wait in loop.served if visit.priority == 1) < 0.1
    assert max(wait for visit, wait in loop.refused if visit.at > 5) < 1


def test_a_starved_priority_is_refused_rather_than_left_waiting():
    loop = Loop(pick_s=0.01).run(steady(112, 20), lambda number: -(number % 10 == 0))
    assert loop.arrivals.refused[-1] > 200
    assert max(wait for visit, wait in loop.served + loop.refused if visit.at > 5) < 1


@pytest.mark.parametrize("spread_s", [0.001, 0.5, 2])
@pytest.mark.parametrize("pick_s", [0.001, 0.004, 0.01])
def test_a_burst_of_a_thousand_is_served_even_by_a_slow_machine(spread_s, pick_s):
    assert not Loop(pick_s=pick_s).run(sorted(steady(1000 / spread_s, spread_s, 1) + poisson(30, 20))).refused


@pytest.mark.parametrize("slow", [(2, 4, 30), (2, 5, 10), (2, 7, 4)])
def test_a_slow_spell_refuses_nothing(slow):
    loop = Loop(pick_s=0.005, slow=slow).run(poisson(120, 15))
    assert not loop.refused
    assert 1 < max(wait for _, wait in loop.served) < BOUND_S


@pytest.mark.parametrize("pause_s", [0.3, 2, 6])
def test_one_pause_refuses_nothing(pause_s):
    assert not Loop(pick_s=0.005).run(poisson(120, 25), pause=(1.1, pause_s)).refused


def test_a_pause_while_a_burst_is_served_refuses_nothing():
    assert not Loop(pick_s=0.006).run(steady(1e6, 0.001) + poisson(50, 20), pause=(3.5, 6)).refused


def test_a_line_that_would_take_far_too_long_is_cut_although_it_shrinks():
    loop = Loop(pick_s=0.01).run(steady(1e6, 0.003))
    assert 1400 < len(loop.served) < 1600


def test_refusals_end_once_the_excess_has_and_the_line_fits_in_the_bound():
    loop = Loop(pick_s=0.01).run(steady(300, 20) + steady(80, 5, start=20) + steady(1e6, 0.001, start=25))
    assert 19.9 < max(visit.at for visit, _ in loop.refused) < 20.5
    loop = Loop(pick_s=0.01).run(steady(300, 6) + steady(50, 20, start=6))
    assert 2 < max(wait for visit, wait in loop.served if visit.at > 6) < 3.1


def test_waves_that_fit_are_served_once_the_picker_has_been_idle_after_an_overload():
    waves = [at for start in (20.8, 21.6, 22.4, 23.2) for at in steady(1e5, 0.0005, start)]
    assert max(visit.at for visit, _ in Loop(pick_s=0.01).run(steady(300, 20) + waves).refused) < 20


def test_a_line_that_empties_for_a_moment_does_not_end_the_overload():
    times = [at for at in steady(300, 30) if not 20 < at < 20.5]
    assert max(wait for visit, wait in Loop(pick_s=0.01).run(times).served if visit.at > 19) < 1


def test_an_overload_that_returns_after_a_lull_is_met_sooner():
    times = [at for at in steady(300, 30) if not 20 < at < 21.5]
    assert max(wait for visit, wait in Loop(pick_s=0.01).run(times).served if visit.at > 19) < 2


def test_quick_waves_that_fit_are_soon_served_after_an_overload_that_left_little_room():
    waves = [at for wave in range(40) for at in steady(1e5, 0.0006, 20 + wave / 4)]
    loop = Loop(pick_s=0.001, slow=(0, 20, 20)).run(steady(150, 20) + waves)
    assert 19 < max(visit.at for visit, _ in loop.refused) < 22


def test_an_overload_is_forgotten_while_the_picker_is_idle():
    loop = Loop(pick_s=0.0025).run(steady(1000, 8)).idle(10)
    refused = len(loop.refused)
    assert len(loop.run(steady(1000, 1, start=loop.now)).refused) == refused > 0


def test_an_idle_time_is_no_excuse_for_a_long_line_as_a_pause_is():
    loop = Loop(pick_s=0.0025).run(steady(300, 4)).idle(60)
    began = loop.now
    loop.run(steady(3000, 4, start=began))
    assert min(visit.at + wait for visit, wait in loop.refused) < began + 1.4


def test_a_bound_of_zero_refuses_nothing():
    assert not Loop(max_lag_s=0, pick_s=0.01).run(steady(300, 10)).refused


def waiting_proxy():
    backlog = Backlog((turns := []).append)
    proxy = Proxy(backlog=backlog)
    proxy.processor.arrivals = Arrivals(backlog, proxy.router.clock, 1.0)
    return proxy, turns


def test_a_new_request_waits_for_a_turn_and_is_not_routed_if_its_client_has_left():
    stays, turns = waiting_proxy()
    leaves = Proxy(processor=stays.processor)
    for proxy in (leaves, stays):
        assert proxy.feed(request_headers(), request_body()) == []
    leaves.exchange.close()
    turns.pop()()
    assert destination(stays.sent)
    assert (leaves.sent, len(stays.recorder.bookings), turns) == ([], 1, [])


def test_priority_comes_from_the_objective_or_else_from_the_model():
    proxy, _ = waiting_proxy()
    rules = proxy.router.store.models
    rules.set_objectives({"gold": 5})
    rules.set_inference_models([Rule("batch", "m", priority=-1)])
    for headers, body in [
        ({"x-gateway-inference-objective": "gold"}, b'{"model": "m"}'),
        ({}, b'{"metadata": {"model": "other"}, "model": "m"}'),
        ({}, b'{"model": 7}'),
        ({}, b'{"a":' + b"[" * 100_000),
    ]:
        Proxy(processor=proxy.processor).feed(request_headers(headers), request_body(body))
    assert list(proxy.processor.arrivals.waiting.values()) == [5, -1, 0, 0]


def overloaded():
    """A processor whose line is full."""
    proxy, loop = Proxy(), Loop(pick_s=0.01)
    while not loop.refused:
        for _ in range(3):
            loop.arrivals.add(Visit(loop, loop.now, 0), 0)
        loop._turns.pop()()
    proxy.processor.arrivals = loop.arrivals
    return proxy


def test_with_a_full_line_a_request_gets_503_at_its_headers_and_one_a_second_is_shown():
    first = overloaded()
    before = first.processor.arrivals.refused[0]
    for proxy in (first, Proxy(processor=first.processor)):
        response = proxy.feed(request_headers())[0].immediate_response
        assert (response.status.code, set_headers(response.headers)["retry-after"]) == (503, "1")
    assert (first.processor.arrivals.refused[0] - before, len(first.recorder.errors)) == (2, 1)


def test_with_a_full_line_a_call_is_refused_unread_unless_some_request_may_have_a_priority():
    assert waiting_proxy()[0].processor.refuse_early(None) is None
    proxy, counted = overloaded(), []
    processor, rules = proxy.processor, proxy.router.store.models
    processor.count_refusal, before = counted.append, processor.arrivals.refused[0]
    assert [processor.refuse_early(None) for _ in range(3)] == [OVERLOADED_REPLY] * 3
    assert (processor.arrivals.refused[0] - before, len(proxy.recorder.errors), len(counted)) == (3, 1, 2)

    rules.set_objectives({"gold": 5})
    assert processor.refuse_early(None) is None
    assert proxy.feed(request_headers())[0].immediate_response.status.code == 503
    rules.set_objectives({})
    rules.set_inference_models([Rule("critical", "m", priority=5)])
    assert processor.refuse_early(None) is None


def test_with_a_full_line_a_first_message_without_an_objective_is_refused_undecoded():
    processor = overloaded().processor
    processor.router.store.models.set_objectives({"gold": 5})
    plain, gold = request_headers(), request_headers({"X-Gateway-Inference-Objective": "gold"})
    assert processor.refuse_early(plain.SerializeToString()) == OVERLOADED_REPLY
    assert processor.refuse_early(gold.SerializeToString()) is None
    processor.router.store.models.set_inference_models([Rule("critical", "m", priority=5)])
    assert processor.refuse_early(plain.SerializeToString()) is None


def test_with_a_full_line_a_reply_that_envoy_made_itself_passes():
    proxy, message = overloaded(), response_headers({":status": "401"})
    assert proxy.processor.refuse_early(message.SerializeToString()) is None
    (reply,) = proxy.feed(message)
    assert reply.response_headers is not None


def test_with_a_full_line_a_low_objective_is_refused_at_its_headers_whatever_its_model():
    proxy = overloaded()
    proxy.router.store.models.set_objectives({"batch": -1})
    proxy.router.store.models.set_inference_models([Rule("critical", "m", priority=5)])
    (reply,) = proxy.feed(request_headers({"x-gateway-inference-objective": "batch"}))
    assert (reply.immediate_response.status.code, proxy.processor.arrivals.refused[-1]) == (503, 1)


@pytest.mark.parametrize(
    ("headers", "models"),
    [
        ({"X-Gateway-Inference-Objective": "gold"}, []),
        ({"x-llm-d-inference-objective": "gold"}, []),
        ({}, [Rule("critical", "m", priority=5)]),
    ],
)
def test_a_request_that_may_outrank_a_full_line_is_read_and_joins_it(headers, models):
    proxy = overloaded()
    proxy.router.store.models.set_objectives({"gold": 5})
    proxy.router.store.models.set_inference_models(models)
    assert proxy.feed(request_headers(headers), request_body()) == []
    waiting = proxy.processor.arrivals.waiting
    assert list(waiting.values())[-1] == 5
    proxy.exchange.close()
    assert (5 in waiting.values(), proxy.processor.open_streams) == (False, 0)


@pytest.mark.parametrize("messages", [[], [response_headers({":status": "401"})]])
def test_with_a_full_line_a_call_still_ends_when_the_proxy_ends_it(messages):
    proxy = overloaded()
    proxy.feed(*messages)
    proxy.exchange.half_close()
    proxy.exchange.close()
    assert (proxy.status, proxy.processor.open_streams) == (0, 0)


def test_with_time_to_spare_a_request_is_routed_at_once_but_a_burst_waits_for_turns():
    loop = Loop(pick_s=0.0005)
    loop.arrivals.count_sleeps = lambda: sleeps
    for sleeps in range(1, 101):  # noqa: B007
        loop.now += 0.002
        loop.arrivals.add(Visit(loop, loop.now, 0), 0)
    assert len(loop.served) == 100
    for _ in range(100):
        loop.arrivals.add(Visit(loop, loop.now, 0), 0)
    assert len(loop.arrivals.waiting) >= 95


def test_requests_wait_for_turns_while_tokens_keep_the_loop_from_sleeping():
    loop = Loop(pick_s=0.0005)
    loop.arrivals.count_sleeps = lambda: 1
    for _ in range(100):
        loop.arrivals.add(Visit(loop, loop.now, 0), 0)
        loop.now += 0.01
    # Its one sleep earned 2 ms, which these picks use up.
    assert len(loop.served) == 4


@pytest.mark.parametrize(
    ("tokens_s", "caught_up", "started"), [(0.001, False, 7), (0.02, False, 1), (0.02, True, 7)]
)
def test_a_turn_starts_fewer_requests_when_tokens_took_long_and_left_no_time(tokens_s, caught_up, started):
    loop = Loop(pick_s=0.0003)
    for _ in range(100):
        loop.arrivals.add(Visit(loop, loop.now, 0), 0)
    loop.now += tokens_s
    loop.arrivals.caught_up = lambda: caught_up
    loop._turns.pop()()
    assert len(loop.served) == started
