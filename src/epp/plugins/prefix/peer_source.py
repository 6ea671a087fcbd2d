"""llm-d's peer-to-peer source: tells the sidecar which other pod to pull a cached prefix from."""

from collections.abc import Mapping, Sequence

from pydantic import PositiveInt

from epp.plugin import Context, Endpoint, Observer, Params, Request, Route, register
from epp.plugins.prefix.producers import prefix_producer

SOURCE_HEADER = "x-kv-cache-source-host-port"


class PeerSourceParams(Params):
    prefix_match_info_producer_name: str = ""
    min_cached_token_delta: PositiveInt = 1
    prefill_profile_name: str = "prefill"


@register("p2p-source-producer")
class PeerSource(Observer):
    """Names a pod that has cached more of the prompt than the pod that will compute it."""

    def __init__(self, params: PeerSourceParams, context: Context) -> None:
        self._prefix = prefix_producer(context, params.prefix_match_info_producer_name)
        self._min_lead_tokens = params.min_cached_token_delta
        self._prefill = params.prefill_profile_name or "prefill"
        self._rng = context.rng
        if self._prefill not in ("prefill", *context.profiles):
            context.warn("has no effect: no profile has that name", "prefillProfileName")

    def route_chosen(self, request: Request, picks: Mapping[str, Sequence[Endpoint]], route: Route) -> None:
        match = self._prefix.match(request)
        size = match.block_tokens
        # A pull from a pod that does not answer would hold up the first token.
        blocks = {e: match.pullable_tokens(e) // size for e in match.held if _may_serve(request, e)}
        if not (most := max(blocks.values(), default=0)):
            return
        # A draw among the near-best keeps a popular prefix from being pulled from one pod only.
        sources = [e for e, held in blocks.items() if held and held >= most - 1]
        (source,) = self._rng.choices(sources, [1 / (1 + max(0, e.metrics.waiting or 0)) for e in sources])
        computing = (picks.get(self._prefill) or route.targets)[0]
        lead_tokens = (blocks[source] - match.tokens(computing) // size) * size
        if lead_tokens >= self._min_lead_tokens and source.address != computing.address:
            route.headers = {**route.headers, SOURCE_HEADER: source.address}


def _may_serve(request: Request, endpoint: Endpoint) -> bool:
    allowed = request.subset is None or not request.subset.isdisjoint((endpoint.host, endpoint.address))
    return allowed and not endpoint.failed_scrapes and not endpoint.metrics.asleep
