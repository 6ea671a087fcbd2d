"""The default policy on engines with a host tier, between one that ignores the tier and one that is told the truth."""

from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import patch

from benchmarks.routing.lab import ENGINE, SEEDS, show
from epp.plugins.cost.estimate import RequestEstimate
from epp.plugins.cost.model import CostModel
from epp.plugins.cost.tiers import TierSize
from epp.tools.sim.policies import POLICIES
from epp.tools.sim.pool import SimulatedPool
from epp.tools.sim.workloads import Job

_REQUESTS = 4000
_TIERED = replace(ENGINE, host_tokens=4 * ENGINE.kv_tokens)
_CASES = {"conversation": (3.5, 0.9), "many-sessions": (7.0, 0.5)}
"""The rate, and the most that mean TTFT may be as a share of that with the tier ignored."""
_MOST_OVER_TRUTH = 1.05


@contextmanager
def _told_the_truth():
    """The policy reads the engines' caches, with no lag. It also still knows the prompts that are on their way."""
    engines, prompts = {}, {}
    publish, estimate_of, match = SimulatedPool._publish, CostModel.estimate, RequestEstimate.match

    def note_engines(pool):
        publish(pool)
        engines.update(pool.engines)

    def note_prompt(model, request):
        estimate = estimate_of(model, request)
        prompts[id(estimate)] = request.state[Job].prompt
        return estimate

    def true_match(estimate, loads):
        prompt, (_, pinned) = prompts[id(estimate)], match(estimate, loads)
        scale, most = estimate.prompt_tokens / prompt.tokens, estimate.prompt_tokens - 1
        return [
            min(
                most,
                max(engines[load.endpoint].cached(prompt.blocks) * scale, size / estimate.bytes_per_token),
            )
            for load, size in zip(loads, pinned, strict=True)
        ], pinned

    def true_share(estimate, load):
        engine, blocks = engines[load.endpoint], prompts[id(estimate)].blocks
        return 1 - engine.cached(blocks, or_host=False) / held if (held := engine.cached(blocks)) else 0.0

    with ExitStack() as patches:
        patches.enter_context(patch.object(SimulatedPool, "_publish", note_engines))
        patches.enter_context(patch.object(CostModel, "estimate", note_prompt))
        patches.enter_context(patch.object(RequestEstimate, "match", true_match))
        patches.enter_context(patch.object(RequestEstimate, "offloaded_share", true_share))
        yield


MODES = {
    "Tier ignored": (lambda: patch.object(TierSize, "tokens", lambda *_: 0.0), False),
    "Size learned": (nullcontext, False),
    "Size reported": (nullcontext, True),
    "Told the truth": (_told_the_truth, True),
}
"""Each with its changes to the policy, and whether the engines' metrics give the tier's size."""


def mean_ttft(lab, case, mode, seeds):
    patches, shown = MODES[mode]
    engines = [replace(_TIERED, shows_host_tokens=shown)] * 8
    options = {"contender": POLICIES["default"], "requests": _REQUESTS, "engines": engines}
    with patches():
        return lab.mean(case, f"default-tiers/{mode}", seeds, _CASES[case][0], **options)["ttft_mean"]


def host_tier(lab):
    rows, met = [], True
    for case, (rate, most) in _CASES.items():
        if case == "conversation" and not lab.trace:
            continue
        ignored, *ours, truth = ttft = [mean_ttft(lab, case, mode, SEEDS) for mode in MODES]
        met &= max(ours) <= min(most * ignored, _MOST_OVER_TRUTH * truth)
        rows.append([case, f"{rate:g}", *(f"{seconds:.3f}" for seconds in ttft)])
    show("With a host tier of four times the device: mean TTFT, s", ["Workload", "Rate", *MODES], rows)
    return None if lab.requests else met
