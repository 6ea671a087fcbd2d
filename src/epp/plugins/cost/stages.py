"""The cost of a request whose prefill may run on another endpoint than its decoding.

Each term belongs to a stage. A split request pays the prefill's terms on one endpoint, the decoding's on another,
and `transfer` for the copy between them. It is split if that is less than any one endpoint would cost.

With a target for time per token, answers are packed on a few endpoints, where long prefills then seldom run. The
other endpoints have few answers to pause, and so become the prefill pods, for as long as the traffic needs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from epp.plugin import Endpoint
from epp.plugins.cost.answers import LEAST_GAIN
from epp.plugins.cost.endpoint_load import EndpointLoad
from epp.plugins.cost.links import HANDOVER_S, Links
from epp.plugins.cost.prediction import DECODE_TERMS, PREFILL_TERMS
from epp.plugins.cost.targets import MISS_S, Outlook, Risk

_SPLIT_S = 0.15
"""What a split must save, since a request that needs two pods has two ways to fail."""
_COPY_SHARE = 0.14
"""Decoding away from a prompt's cached prefix stores it twice, as a lost hit does, but computes nothing."""
_LINK_WAIT_WEIGHT = 1.6
"""A copy that joins a busy link also delays the copies that come after it."""
_PACKING_S = 2.5
"""What decoding on the last endpoint in the order of packing costs more than on the first."""
_MIN_PACKING_PREFILL_S = 0.3
"""If the typical prefill is shorter, it pauses answers too little for packing them to pay."""
_STEP_MARGIN = 1.14
"""An endpoint is packed only until this multiple of its step reaches the target for time per token."""
_LONG_PROMPT_TOKENS = 512
"""With no forecast to go by, a prompt is split if this many of its tokens are not cached."""


@dataclass(frozen=True, slots=True)
class Split:
    """The cheapest way to split a request."""

    prefiller: EndpointLoad
    decoder: EndpointLoad
    ttft_s: float
    link_tokens: float
    """Its own tokens to copy, and those that are ahead of them."""
    other_s: float | None
    """The rest of its predicted TTFT. None if that is too unsure to learn the link's speed by."""


def _can_prefill_for(prefiller: Endpoint, decoder: Endpoint) -> bool:
    """One header names the data-parallel rank for both stages, so a request cannot move between ranks."""
    same_rank = prefiller.rank == decoder.rank or prefiller.rank is None or decoder.rank is None
    return same_rank and prefiller.address != decoder.address


class Stages:
    """Prices one request on the outlook's endpoints, of which the first `decoders` may be its destination."""

    def __init__(self, outlook: Outlook, decoders: int, links: Links) -> None:
        self._outlook = outlook
        self._decoders = decoders
        self._links = links

    def price(self, prefillers: Sequence[int]) -> tuple[Risk, Split | None]:
        """Completes the forecast. The terms of a split's destination are those of the split."""
        outlook, links = self._outlook, self._links
        result, loads, now = outlook.result, outlook.loads, outlook.now
        if len(prefillers) == self._decoders == len(loads):
            self._pack()
        risk = outlook.add_terms(self._decoders)
        decoder = self._choose_decoder()
        destination = loads[decoder].endpoint
        if not (prefillers := [i for i in prefillers if _can_prefill_for(loads[i].endpoint, destination)]):
            return risk, None

        s_per_token, link_wait_s = links.s_per_token(now), links.wait_s(loads[decoder], now)
        transfer_s = link_wait_s + s_per_token * (
            outlook.estimate.prompt_tokens - result.cached_tokens[decoder]
        )
        prefiller, ttft_s, late, harm = self._choose_prefiller(prefillers, decoder, transfer_s)
        terms_s = {
            name: (name not in DECODE_TERMS) * column[prefiller]
            + (name not in PREFILL_TERMS) * column[decoder]
            for name, column in result.terms_s.items()
        }
        terms_s["late"], terms_s["harm"] = outlook.miss_s * late, outlook.miss_s * harm
        terms_s["transfer"] = _SPLIT_S + HANDOVER_S + transfer_s + self._arrival_s(decoder)
        self._keep_roles()
        if (cost_s := sum(terms_s.values())) >= min(result.cost_s[: self._decoders]):
            return risk, None

        risk = Risk(late, harm, ttft_s if link_wait_s or outlook.waits(prefiller) else 0.0)
        other_s = None if terms_s["memory_wait"] or result.terms_s["queue"][decoder] else ttft_s - transfer_s
        result.add_term("transfer", [0.0] * len(loads))
        for name, column in result.terms_s.items():
            result.terms_s[name] = [*column[:decoder], terms_s[name], *column[decoder + 1 :]]
        result.cost_s[decoder], result.ttft_s[decoder] = cost_s, ttft_s
        return risk, Split(loads[prefiller], loads[decoder], ttft_s, transfer_s / s_per_token, other_s)

    def _choose_decoder(self) -> int:
        outlook, costs_s = self._outlook, self._costs_without(PREFILL_TERMS)
        backlog_s = outlook.result.terms_s["backlog"]
        return min(
            range(self._decoders),
            key=lambda i: costs_s[i] + self._arrival_s(i) + backlog_s[i] + outlook.miss_s * outlook.slow[i],
        )

    def _choose_prefiller(
        self, prefillers: Sequence[int], decoder: int, transfer_s: float
    ) -> tuple[int, float, float, float]:
        """The endpoint, and with it the request's TTFT, its own misses, and its harm."""
        outlook, costs_s = self._outlook, self._costs_without(DECODE_TERMS)
        result, first_steps_s = (
            outlook.result,
            outlook.model.speeds.first_token_steps * outlook.steps_s[decoder],
        )
        # The first token also waits for the decoder's own backlog, but that passes during the prefill.
        ready_s = result.ttft_s[decoder] - result.terms_s["prefill"][decoder]
        ttft_s = [max(own_s + HANDOVER_S + transfer_s + first_steps_s, ready_s) for own_s in result.ttft_s]
        lates = [late + outlook.slow[decoder] for late in outlook.late(ttft_s)]
        best, harms = outlook.examine({i: costs_s[i] + outlook.miss_s * lates[i] for i in prefillers})
        return best, ttft_s[best], lates[best], harms[best]

    def _arrival_s(self, index: int) -> float:
        """What it costs others that a copy goes to this endpoint."""
        outlook = self._outlook
        wait_s = self._links.wait_s(outlook.loads[index], outlook.now)
        return _LINK_WAIT_WEIGHT * wait_s + _COPY_SHARE * outlook.result.terms_s["lost_hit"][index]

    def _costs_without(self, names: Sequence[str]) -> list[float]:
        terms_s = self._outlook.result.terms_s
        columns = [column for name, column in terms_s.items() if name not in (*names, "late", "harm")]
        return list(map(sum, zip(*columns, strict=True)))

    def _pack(self) -> None:
        """Lets answers gather on the first endpoints, until their steps are as long as the target allows."""
        outlook, model, loads = self._outlook, self._outlook.model, self._outlook.loads
        pause_s = (
            model.speeds.stall_share * model.speeds.prefill_s_per_work * model.lengths.prefill_work.value
        )
        if not (tpot_s := outlook.tpot_s) or pause_s < _MIN_PACKING_PREFILL_S or model.timing_trust.value < 1:
            return
        for name in "crowding", "decode":
            outlook.scale_term(name, 0.0)
        # Clearly faster endpoints come first. Names decide the rest, so that every replica packs the same ones.
        order = sorted(loads, key=lambda load: (round(2 * load.decode_slowdown.log_mean), load.endpoint.name))
        packing_s = {load: _PACKING_S * place / len(loads) for place, load in enumerate(order)}
        outlook.result.add_term("packing", [packing_s[load] for load in loads])
        outlook.slow = [
            self._slow_when_packed(*each, tpot_s) for each in zip(loads, outlook.steps_s, strict=True)
        ]

    def _slow_when_packed(self, load: EndpointLoad, step_s: float, tpot_s: float) -> float:
        """The chance that an answer ends before it has made up for the pauses that it meets on the endpoint."""
        busy = 1 - 1 / load.decode_stretch
        gain_s = min(tpot_s - _STEP_MARGIN * step_s, max(tpot_s - step_s / (1 - busy), LEAST_GAIN * tpot_s))
        return (
            self._outlook.model.answers.lengths.ends_during(0, 0, 1 + busy**2 / gain_s) if gain_s > 0 else 1.0
        )

    def _keep_roles(self) -> None:
        """While predicted times miss, long prompts go to the pods that can only prefill, which would else idle."""
        outlook, result = self._outlook, self._outlook.result
        if (doubt := 1 - outlook.model.timing_trust.value) and self._decoders < len(outlook.loads):
            most_cached = outlook.estimate.prompt_tokens - _LONG_PROMPT_TOKENS
            pairs = zip(result.terms_s["stall"], result.cached_tokens, strict=True)
            outlook.replace_term(
                "stall", [s + doubt * MISS_S * (cached <= most_cached) for s, cached in pairs]
            )
