"""Holds the load of requests whose responses the gateway never shows, as NGINX Gateway Fabric does not.

Such a request stays booked for as long as it is predicted to take, or until its engine's metrics show that
it is over. It then ends as `Outcome.UNSEEN`.
"""

from functools import partial

from epp.core.booking import Booking
from epp.core.events import RouterObserver
from epp.core.guard import number_from
from epp.core.router import Router
from epp.core.types import BYTES_PER_TOKEN, CallAt, Endpoint, Request
from epp.plugin.roles import Predictor

_TYPICAL_OUTPUT_TOKENS = 256
_MAX_OUTPUT_TOKENS = 1024
"""Clients set generous caps, and few answers come near them."""
_PREFILL_TOKENS_PER_S, _TIME_PER_TOKEN_S = 10_000, 0.025
"""The speeds that are assumed under a config with no predictor."""
_MIN_HOLD_S, _MAX_HOLD_S = 0.1, 60.0
_VISIBLE_AFTER_S = 1.0
"""By this age a request has reached its engine, and the engine's gauges count it."""
_MAX_HELD_ON_ENDPOINT = 4096


class UnseenResponses(RouterObserver):
    def __init__(self, router: Router, call_at: CallAt) -> None:
        self._router = router
        self._call_at = call_at
        self._held: dict[Endpoint, dict[Booking, float]] = {}
        """When each booking is due to end."""
        self._subscribed = False

    def hold(self, booking: Booking) -> None:
        """Takes over a booking whose request is on its way, and releases it later."""
        request, endpoint = booking.request, booking.lease.endpoint
        if not request.is_inference or len(self._held.get(endpoint, ())) >= _MAX_HELD_ON_ENDPOINT:
            booking.release(complete=False)
            return
        if not self._subscribed:
            # Not sooner, so that scrapes cost nothing more behind other gateways.
            self._subscribed = True
            self._router.store.subscribe(self)
        due = self._router.clock() + min(_MAX_HOLD_S, max(_MIN_HOLD_S, self._predict_s(request, endpoint)))
        self._held.setdefault(endpoint, {})[booking] = due
        self._call_at(due, partial(self._release, booking))
        # No status will come, and plugins let go of the prompt once they hear of the response.
        booking.respond(0)

    def scraped(self, endpoint: Endpoint) -> None:
        """Releases what the engine cannot still be working on, beginning with those that are due first."""
        metrics, held = endpoint.metrics, self._held.get(endpoint)
        if not held or metrics.running is None or metrics.waiting is None:
            return
        visible = [booking for booking in held if booking.lease.started <= metrics.at - _VISIBLE_AFTER_S]
        if (over := len(visible) - metrics.running - metrics.waiting) > 0:
            # Releasing wakes the queue, which must wait until every observer has heard of this scrape.
            for booking in sorted(visible, key=held.__getitem__)[:over]:
                self._call_at(self._router.clock(), partial(self._release, booking))

    def _release(self, booking: Booking) -> None:
        endpoint = booking.lease.endpoint
        if booking in (held := self._held.get(endpoint, {})):
            del held[booking]
            if not held:
                del self._held[endpoint]
            booking.release(complete=False)

    def _predict_s(self, request: Request, endpoint: Endpoint) -> float:
        tokens = min(request.max_tokens or _TYPICAL_OUTPUT_TOKENS, _MAX_OUTPUT_TOKENS) * request.has_output
        assumed_s = request.body_bytes / BYTES_PER_TOKEN / _PREFILL_TOKENS_PER_S + tokens * _TIME_PER_TOKEN_S
        if not (predictors := self._router.policy.with_role(Predictor)):
            return assumed_s
        arguments = (_duration_s, predictors[0].plugin, request, endpoint, tokens)
        return self._router.guard.call("Predictor", predictors[0], number_from, arguments, assumed_s)


def _duration_s(predictor: Predictor, request: Request, endpoint: Endpoint, output_tokens: int) -> float:
    prediction = predictor.predict(request, endpoint)
    return prediction.ttft_s + output_tokens * prediction.time_per_token_s
