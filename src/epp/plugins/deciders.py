"""Deciders: whether a stage of a request is worth running on another pod."""

from pydantic import NonNegativeInt

from epp.plugin import Context, Endpoint, Params, Request, register
from epp.plugins.prefix.producers import input_tokens, prefix_producer

PREFIX_DECIDER = "prefix-based-pd-decider"


@register("always-disagg-pd-decider")
class AlwaysDecider:
    """Splits every request."""

    def splits(self, request: Request, decoder: Endpoint) -> bool:
        return True


@register("always-disagg-multimodal-decider")
class MediaDecider:
    """Splits every request that has media."""

    def splits(self, request: Request, decoder: Endpoint) -> bool:
        return request.has_media


class PrefixDeciderParams(Params):
    non_cached_tokens: NonNegativeInt = 0
    prompt_tokens: NonNegativeInt = 0
    prefix_match_info_producer_name: str = ""


@register(PREFIX_DECIDER)
class PrefixDecider:
    """Splits a request if enough of its prompt is missing from the decode pod's cache."""

    def __init__(self, params: PrefixDeciderParams, context: Context) -> None:
        if not params.non_cached_tokens:
            context.warn("is 0, so no request is split; raise it", "nonCachedTokens")
        self._min_uncached_tokens = params.non_cached_tokens
        self._min_prompt_tokens = params.prompt_tokens
        self._prefix = prefix_producer(context, params.prefix_match_info_producer_name)

    def splits(self, request: Request, decoder: Endpoint) -> bool:
        tokens = input_tokens(request)
        if not self._min_uncached_tokens or tokens < self._min_prompt_tokens:
            return False
        return tokens - self._prefix.match(request).tokens(decoder) >= self._min_uncached_tokens
