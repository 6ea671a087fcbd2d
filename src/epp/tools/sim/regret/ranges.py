"""The ranges of the search. A case takes one value of each trait, in proportion to the weights here.

Do not narrow a range because the policy does badly in it.
"""

REQUESTS = 800
WARM_UP_SHARE = 0.2
"""The first requests are not scored."""
TIMEOUT_S = 60.0
"""Clients hang up after this. It is also the latency of a request that fails in any way, under every policy."""
FIRST_FRESH_SEED = 1_000_000
"""Tune on lower seeds only, and report on these."""

RANGES: dict[str, dict[str, int]] = {
    "engine": {
        "qwen3-32b": 2,
        "llama3-8b": 1,
        "inference-sim": 3,  # Prompts are a fifth as long on it, and answers a twelfth.
        "parallel-prefill": 1,  # Its form, at a GPU's speeds and with 64 slots.
        "steep-batching": 1,  # Each running request adds 13% to a step.
        "8-slots": 1,
        "16-slots": 1,
        "no-cache": 1,
        "small-cache": 1,  # A quarter of the KV, so memory fills.
        "4-token-chunks": 1,
        "speculative": 1,  # 2.5 tokens a step.
    },
    "pods": {"2": 1, "3": 1, "4": 3, "8": 3},
    "mix": {
        "equal": 12,
        "half-slow": 2,  # At half speed.
        "one-slow": 1,  # At a third.
        "one-4-token-chunks": 2,
        "one-speculative": 1,  # Twice as fast at decoding, in half as many chunks.
        "half-few-slots": 1,  # Four.
        "one-no-cache": 1,
        "one-short-context": 1,  # About 70% of requests do not fit it.
    },
    "prompts": {
        "unique-short": 2,  # 400 tokens at the median.
        "unique-long": 2,  # 6,000.
        "one-prefix": 2,  # 16,384 shared, and 50 of its own.
        "one-prefix-long-tail": 1,  # 15,360 and 1,500.
        "4-prefixes": 1,  # 16,384 and 50.
        "16-prefixes": 1,  # The same.
        "many-prefixes": 2,  # 12,288 and 1,000. They fill two thirds of the pool's cache, up to 100 of them.
        "hot-among-many": 1,  # The same, with 80% on one.
        "sessions": 3,  # Ten growing conversations for each pod.
    },
    "answers": {"30": 1, "150": 2, "400": 1},  # Tokens at the median.
    "arrivals": {
        "poisson": 4,
        "bursts": 1,  # Every 150 requests, up to 60 come at once.
        "clients-join": 3,  # A closed loop, which fills over the first third of the run.
        "clients-at-once": 1,
    },
    # The share of what round robin could serve on the pods that keep working. See `sizing.py`.
    "load": {"0.05": 1, "0.3": 2, "0.55": 2, "0.7": 2, "0.85": 2},
    "fault": {
        "none": 18,
        "429": 2,  # At once, like the next three.
        "404": 1,
        "500": 1,
        "503": 1,
        "flaky-429": 1,  # Three requests in ten.
        "flaky-500": 1,
        "back-pressure-429": 1,  # Past a number of open requests.
        "back-pressure-503": 2,
        "hangs": 1,  # With frozen gauges.
        "hangs-and-pings": 1,
        "cuts-streams": 1,
        "error-events": 1,
        "restarts": 2,
        "sleeps": 1,
        "forgets": 1,  # Its cache, with no sign in its metrics.
        "slows": 1,
        "joins-late": 2,
        "leaves": 1,  # A new pod takes its place, unless the fault lasts.
    },
    "reach": {"one": 4, "half": 2, "all-but-one": 1, "all": 2},  # The pods that have the fault.
    "timing": {
        "always": 2,
        "from-midway": 2,  # From 30% of the requests.
        "a-while": 3,  # From 30% to 50%.
        "2-seconds": 2,  # From 30%.
    },
    "clients": {
        "plain": 14,
        "poisoned": 2,  # A quarter more requests: one, repeated, that every pod answers with 500.
        "over-long": 1,  # 2% more, which fit no pod.
        "count-tokens": 1,  # A quarter more, answered at once.
        "many-answers": 1,  # A tenth ask for 8 answers.
        "images": 1,  # A fifth carry 1 to 32 images of 250 tokens.
        "billing-line": 1,  # Each prompt opens with a new line, which the engine drops.
        "adapter-on-demand": 1,  # 80% use an adapter that one pod lists. The others would load it.
        "adapter-or-404": 1,  # 40% do, and half the pool answers 404 for it.
        "adapter-on-one": 1,  # One pod's share of requests do, and all the others answer 404.
        "suffixed-adapter": 1,  # The same, named `base:adapter`.
        "rerank-on-one": 1,  # The same, for a model behind /v1/rerank.
        "bypass": 1,  # A fifth go straight to a quarter of the pods, unseen but in their metrics.
    },
    "responses": {"streamed": 6, "whole": 1, "hidden": 1},
    "usage": {"none": 1, "tokens": 1, "cached": 1},
    "gauges": {"true": 4, "idle-kv-0.1": 1, "no-capacity": 1},
}
