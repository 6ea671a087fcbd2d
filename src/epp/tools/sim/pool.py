"""The model servers of a simulation, in virtual time: how they serve requests, fail, and are scraped."""

import logging
import math
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any

from epp.config.pacing import is_busy
from epp.core.datastore import Datastore
from epp.core.types import Endpoint
from epp.tools.sim.engine import Engine, Generation
from epp.tools.sim.observed import model_list
from epp.tools.sim.servers import Exchange, Server, make_engine
from epp.tools.sim.setup import Fault, Setup, Trouble, server_names

log = logging.getLogger(__name__)

Engines = dict[Endpoint, Engine]

_NETWORK_DELAY_S = 0.005
"""For a request to reach a server, from the gateway or from another server."""
_CHUNK_COUNT_INTERVAL_S = 1.0
_LISTING_DELAY_S = 5.0
"""Until the router learns that a server lists an adapter that it has loaded."""
_HUNG = (Trouble.HANGS, Trouble.PINGS)


class SimulatedPool:
    """Knows no router. `Simulation` adds routers and clients."""

    def __init__(self, setup: Setup, seed: int) -> None:
        self.now = 0.0
        self.setup = setup
        self.store = Datastore("simulated")
        self.servers: dict[str, Server] = {}
        """By UID, with those that have left the pool."""
        self.engines: Engines = {}
        """Those in the pool now."""
        self._names = server_names(len(setup.engines))
        self._seed = seed
        self._rng = Random(f"pool/{seed}")
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = count()
        self._scrape_intervals_s = (math.inf, math.inf)
        """For a busy server, and for an idle one."""
        self._chunks_counted_at = 0.0
        self._chunk_count_interval_s = _CHUNK_COUNT_INTERVAL_S
        self._members: dict[int, Server] = {}
        """Those in the pool now, by index."""
        for index in range(len(setup.engines)):
            # The first scrape is in the past, so that the first request finds metrics.
            self._add_server(index, self._rng.random() - 2)
        self._publish()

    def call_at(self, at: float, action: Callable[[Any], None], argument: Any) -> None:
        heappush(self._events, (at, next(self._order), action, argument))

    def _advance(self, until: float) -> None:
        events = self._events
        while events and events[0][0] <= until:
            self.now, _, action, argument = heappop(events)
            action(argument)
        if until < math.inf:
            self.now = until

    # Servers that come, go and fail.

    def _add_server(self, index: int, first_scrape_at: float) -> None:
        setup, uid = self.setup, str(len(self.servers))
        name = self._names[index]
        endpoint = Endpoint(
            name, "127.0.0.1", 8000 + index, pod=name, uid=uid, labels=setup.labels.get(index, {})
        )
        engine = make_engine(setup.engines[index], Random(f"engine/{self._seed}/{uid}"), leap=True)
        self.servers[uid] = self._members[index] = Server(index, endpoint, engine, setup, first_scrape_at)
        self._list_models(self.servers[uid])

    def _list_models(self, server: Server) -> None:
        server.endpoint.models = model_list(server.engine.model, sorted(server.adapters))

    def _publish(self) -> None:
        self.engines.clear()
        self.engines.update((server.endpoint, server.engine) for server in self._members.values())
        self.store.set_endpoints(self.engines)

    def _update_faults(self, next_job: int) -> None:
        for fault in self.setup.faults:
            if next_job == fault.end_job:
                self._end_fault(fault)
            elif next_job == fault.first_job:
                self._begin_fault(fault)
                if fault.end_job is None and fault.duration_s < math.inf:
                    self.call_at(self.now + fault.duration_s, self._end_fault, fault)

    def _begin_fault(self, fault: Fault) -> None:
        if fault.trouble is Trouble.ABSENT:
            for index in fault.servers:
                del self._members[index]
            self._publish()
            return
        for server in (self._members[index] for index in fault.servers):
            self._scrape(server)
            server.fault, engine = fault, server.engine
            if fault.trouble is Trouble.RESTARTS:
                self._restart(server)
            elif fault.trouble in (Trouble.SLEEPS, Trouble.FORGETS):
                engine.forget()
                server.cache_resets += fault.trouble is Trouble.SLEEPS
            elif fault.trouble is Trouble.SLOWS:
                engine.model = engine.model.slowed(3)
            elif fault.trouble in _HUNG:
                server.frozen_gauges = engine.gauges(self.now)
                for exchange in server.open:
                    self._abort(exchange)

    def _end_fault(self, fault: Fault) -> None:
        if fault.trouble is Trouble.ABSENT:
            for index in fault.servers:
                self._add_server(index, self.now)
            self._publish()
            return
        for server in (self._members[index] for index in fault.servers):
            self._scrape(server)
            server.fault, server.frozen_gauges = None, None
            server.engine.model = self.setup.engines[server.index]
            if fault.trouble in _HUNG:
                self._restart(server)
            elif fault.trouble is Trouble.SLEEPS:
                server.engine.forget()
                for exchange in [each for each in server.open if not each.generations]:
                    self._start(exchange)

    def _restart(self, server: Server) -> None:
        for exchange in list(server.open):
            if exchange.response:
                exchange.response.cut()
            self._end(exchange, "cut")
        server.engine.restart()
        server.cache_resets += 1

    # Serving.

    def _dispatch(self, exchange: Exchange, destination: Server) -> None:
        exchange.destination = destination
        self.call_at(
            self.now + max(_NETWORK_DELAY_S, exchange.server.engine.model.delay), self._arrive, exchange
        )
        if self.setup.timeout_s < math.inf:
            self.call_at(max(self.now, exchange.sample.sent + self.setup.timeout_s), self._time_out, exchange)

    def _arrive(self, exchange: Exchange) -> None:
        """Gives a request to the server of its next stage."""
        if exchange.ended or exchange.destination is None:
            return
        server, response = exchange.server, exchange.response
        # With split serving it is the destination that calls the prefill server, so both must work.
        status = exchange.destination.refusal(exchange) if exchange.prefill_server else None
        if status := status or server.refusal(exchange):
            if status == 400:
                log.warning("requests failed because they are larger than an engine's context or KV cache")
            if response:
                response.failed(status)
            self._end(exchange, str(status))
        elif exchange.job.call == "count-tokens":
            exchange.sample.first_token = self.now
            self._complete(exchange, 0)
        else:
            server.open[exchange] = None
            if server.trouble not in (*_HUNG, Trouble.SLEEPS):
                self._start(exchange)
            if response and not exchange.prefill_server:
                response.accepted()

    def _start(self, exchange: Exchange) -> None:
        job, server = exchange.job, exchange.server
        sequences, tokens, fault = job.sequences, job.output_tokens, server.fault
        if exchange.prefill_server:
            sequences = tokens = 1
        elif fault and fault.trouble in (Trouble.CUTS, Trouble.ERRS) and exchange.luck < fault.share:
            exchange.breaks, tokens = fault.trouble, max(1, tokens // 2)
        exchange.generations = [
            Generation(
                job.prompt.tokens, tokens, job.prompt.blocks, exchange, job.adapter, exchange.prefilled
            )
            for _ in range(sequences)
        ]
        self._scrape(server)
        for generation in exchange.generations:
            server.engine.submit(generation, self.now)
        self._schedule_step(server)
        if job.adapter and self.setup.adapters and job.adapter not in server.adapters:
            server.adapters.add(job.adapter)
            self.call_at(self.now + _LISTING_DELAY_S, self._list_models, server)

    def _schedule_step(self, server: Server) -> None:
        if server.engine.due != server.step_at:
            server.step_at = server.engine.due
            if server.step_at < math.inf:
                self.call_at(server.step_at, self._step, server)

    def _step(self, server: Server) -> None:
        if server.step_at != self.now:
            # An arrival or an abort has moved this step.
            return
        self._scrape(server)
        server.step_at = math.inf
        if changed := server.engine.step():
            self._deliver_metrics(server)
            for generation in changed:
                self._report(generation)
        self._schedule_step(server)

    def _report(self, generation: Generation) -> None:
        """Passes on a generation's first token or its end."""
        exchange: Exchange = generation.owner
        sample, response = exchange.sample, exchange.response
        if sample.first_token is None and not exchange.prefilled:
            sample.cached_tokens = generation.cached_tokens
        if generation.done:
            exchange.generations = [each for each in exchange.generations if each is not generation]
        if exchange.prefill_server:
            del exchange.prefill_server.open[exchange]
            exchange.prefill_server, exchange.prefilled = None, True
            decoder, sample.split = exchange.server, True
            decoder.link_free_at = max(decoder.link_free_at, self.now) + decoder.engine.transfer_s(generation)
            self.call_at(decoder.link_free_at + _NETWORK_DELAY_S, self._arrive, exchange)
            return
        if sample.first_token is None:
            sample.first_token = self.now
            if response:
                response.generated(1)
        if exchange.generations:
            return
        if response:
            response.generated(generation.output_tokens)
        if not exchange.breaks:
            # For several sequences this is the last one's, which found what the first had computed.
            self._complete(exchange, generation.cached_tokens)
            return
        if response and exchange.breaks is Trouble.CUTS:
            response.cut()
        elif response:
            response.failed(500)
        self._end(exchange, "cut" if exchange.breaks is Trouble.CUTS else "error event")

    def _complete(self, exchange: Exchange, cached_tokens: int) -> None:
        exchange.sample.ended = self.now
        if exchange.response:
            exchange.response.completed(cached_tokens)
        self._end(exchange)

    def _time_out(self, exchange: Exchange) -> None:
        if not exchange.ended:
            if exchange.response:
                exchange.response.abandoned()
            self._end(exchange, "timeout")

    def _abort(self, exchange: Exchange) -> None:
        server = exchange.server
        self._scrape(server)
        for generation in exchange.generations:
            server.engine.abort(generation, self.now)
        exchange.generations = ()
        self._schedule_step(server)

    def _end(self, exchange: Exchange, failure: str = "") -> None:
        exchange.ended, exchange.failure, exchange.response = True, failure, None
        if exchange.generations:
            self._abort(exchange)
        if exchange.destination:
            exchange.server.open.pop(exchange, None)
        self._ended(exchange)

    def _ended(self, exchange: Exchange) -> None:
        """Tells the request's client, if it waits for that."""

    # Keeping the router up to date.

    def _refresh(self) -> None:
        if self.now - self._chunks_counted_at >= self._chunk_count_interval_s:
            self._count_chunks()
        if self.setup.pacing:
            busy = sum(map(is_busy, self.store.endpoints))
            self._scrape_intervals_s = self.setup.pacing.intervals(busy, len(self._members) - busy)
            for server in self._members.values():
                self._deliver_metrics(server)

    def _count_chunks(self) -> None:
        """Shows the router that streams are moving. It would take a long answer for a stall otherwise."""
        self._chunks_counted_at = self.now
        for server in self.servers.values():
            for generation, tokens in server.engine.progress(self.now):
                exchange = generation.owner
                # The last of its sequences is the slowest, so the count never falls.
                if exchange.response and generation is exchange.generations[-1]:
                    exchange.response.generated(tokens)
            if server.trouble is Trouble.PINGS:
                for exchange in server.open:
                    if exchange.response:
                        exchange.response.pinged()

    def _scrape(self, server: Server) -> None:
        if server.next_scrape_at <= self.now:
            server.take_scrapes(self.now, self._scrape_intervals_s[not is_busy(server.endpoint)])

    def _deliver_metrics(self, server: Server) -> None:
        self._scrape(server)
        if (metrics := server.new_metrics(self.now)) and server.endpoint in self.engines:
            self.store.set_metrics(server.endpoint, metrics)
