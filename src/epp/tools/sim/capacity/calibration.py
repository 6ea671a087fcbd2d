"""Chooses and fits an engine model for a trace, and measures its error on a part that the fit did not see."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean, median
from typing import Any

from epp.core.errors import SetupError
from epp.tools.sim.capacity.fitting import Fit, Fitter, fitted_keys
from epp.tools.sim.capacity.replay import (
    METRICS,
    Error,
    Predictions,
    Served,
    by_endpoint,
    errors,
    most_at_once,
    replay,
    served_in,
)
from epp.tools.sim.capacity.windows import MIN_REQUESTS, Recording, Say
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES, EngineModel
from epp.tools.sim.report import Table, percent, seconds

POOR_FIT = 0.25
"""A median error above this gets a warning."""
_MOSTLY = 0.7
_WINDOW_S = 300
_HELD_OUT_SHARE = 0.3
_CLEARLY_BETTER = 0.9
"""Another kind of engine must cut the loss to this share, so that noise does not choose it."""
_HOPELESS = 10
"""A kind of engine whose loss is this multiple of the best one's is fitted no further."""
_USUAL = ENGINES[DEFAULT_ENGINE]


@dataclass(frozen=True, slots=True)
class Calibration:
    model: EngineModel
    fitted_requests: int
    held_out_requests: int
    errors: dict[str, Error]
    """On the requests that were held out."""
    assumptions: Sequence[str]
    warnings: Sequence[str]

    def settings(self) -> dict[str, Any]:
        """The contents of its engine file."""
        model = self.model
        others = ["kv_tokens", "max_running", "prefix_cache", "parallel" if model.parallel else "step_tokens"]
        times = {key: float(f"{getattr(model, key):.4g}") for key in fitted_keys(model)}
        return times | {key: getattr(model, key) for key in others}

    def as_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "engine": self.settings(),
            "fitted_requests": self.fitted_requests,
            "held_out_requests": self.held_out_requests,
            "errors": {name: asdict(error) for name, error in self.errors.items()},
            "assumptions": self.assumptions,
            "warnings": self.warnings,
        }

    def table(self) -> Table:
        title = f"Fitted to {self.fitted_requests:,} requests, and checked on {self.held_out_requests:,} later ones"
        header = ["", "median error", "mean: recorded", "predicted", "p90: recorded", "predicted"]
        rows = [
            [
                METRICS[name],
                percent(e.median_error),
                *map(seconds, (e.recorded_mean, e.predicted_mean, e.recorded_p90, e.predicted_p90)),
            ]
            for name, e in self.errors.items()
        ]
        return Table(title, header, rows)


def calibrate(recording: Recording, kv_tokens: int | None, max_running: int | None, say: Say) -> Calibration:
    """`kv_tokens` and `max_running` are the engine's settings, where the operator knows them."""
    window = recording.busiest(_WINDOW_S)[0]
    served = served_in(window)
    scored = [each for each in served if each.scored]
    _refuse_if_thin(str(recording.path), served, scored)
    held_out = set(scored[int(len(scored) * (1 - _HELD_OUT_SHARE)) :])
    # Later requests slow the fitted ones, so the fit gets their arrivals. It never sees their times.
    last_end = max(each.ended for each in scored if each not in held_out)
    seen = [
        replace(each, scored=False, first_token=None) if each in held_out else each
        for each in served
        if each.sent <= last_end
    ]
    known_size = kv_tokens or min((e.record.kv_tokens for e in served if e.record.kv_tokens > 0), default=0)
    longest = max(each.record.input_length + each.record.output_length + 2 for each in served)
    size = min(10**9, max(known_size or _USUAL.kv_tokens, longest, 1024))
    start = replace(_USUAL, kv_tokens=size, max_running=max_running or _USUAL.max_running)
    model = _fit(seen, start, [] if max_running else _possible_limits(seen), say)
    predictions = replay(served, model)
    found = errors({each: times for each, times in predictions.items() if each in held_out})
    assumptions = [*_assumptions(served, model, size_known=bool(known_size)), *recording.notes()]
    warnings = list(_warnings(model, found, predictions))
    return Calibration(model, len(scored) - len(held_out), len(held_out), found, assumptions, warnings)


def _refuse_if_thin(name: str, served: Sequence[Served], scored: Sequence[Served]) -> None:
    if not served:
        raise SetupError(
            f"{name} has no timings to fit; record a new file with --record-trace. A trace of version 1 has none, "
            "nor have split requests, or responses that the gateway does not show the picker"
        )
    if len(scored) < 0.8 * MIN_REQUESTS:
        raise SetupError(
            f"{name} has {len(scored)} completed requests of known length, which is too few to "
            f"tell; record at least {MIN_REQUESTS}"
        )
    if most_at_once(served, lambda each: each.sent) < 3:
        raise SetupError(
            f"no server in {name} had more than two requests at once, which is too few to tell how load slows it; "
            "record at a busier time, or with fewer replicas"
        )


def _possible_limits(served: Sequence[Served]) -> list[int]:
    """Limits on running requests that would have made some wait."""
    sent = most_at_once(served, lambda each: each.sent)
    if generating := most_at_once(served, lambda each: each.first_token):
        # One answer's end and the next one's first token can reach the picker in either order.
        return [limit for limit in (generating, generating - 1) if 0 < limit < sent]
    return [2**k for k in range(10) if sent / 16 <= 2**k < sent]


def _fit(served: Sequence[Served], start: EngineModel, limits: Sequence[int], say: Say) -> EngineModel:
    fitter = Fitter(served)

    def better(best: Fit, steps: int, **changes: Any) -> Fit:
        say("Trying " + ", ".join(f"{key}: {value}".lower() for key, value in changes.items()))
        tried = fitter.improve(replace(best.model, **changes), 0)
        if tried.loss < _HOPELESS * best.loss:
            tried = fitter.improve(tried.model, steps)
        if tried.loss > _CLEARLY_BETTER * best.loss:
            return best
        # The further steps may have done the good, and not the change.
        undone = fitter.improve(
            replace(tried.model, **{key: getattr(best.model, key) for key in changes}), steps
        )
        return tried if tried.loss < _CLEARLY_BETTER * undone.loss else undone

    kinds = []
    for parallel in False, True:
        say(f"Fitting an engine that runs requests {'side by side' if parallel else 'in batches'}")
        kinds.append(fitter.improve(fitter.first_guess(replace(start, parallel=parallel)), 6))
    lowest = min(kind.loss for kind in kinds)
    for index, kind in enumerate(kinds):
        for limit in limits if kind.loss < _HOPELESS * lowest else ():
            kinds[index] = better(kinds[index], 3, max_running=limit)
    best = kinds[1] if kinds[1].loss < _CLEARLY_BETTER * kinds[0].loss else kinds[0]
    longest = max(each.record.input_length for each in served)
    for step_tokens in () if best.model.parallel else (16_384, 2048, 512):
        if min(step_tokens, _USUAL.step_tokens) < longest and step_tokens > min(best.model.max_running, 256):
            best = better(best, 2, step_tokens=step_tokens)
    hits = [each.record.cached_tokens for each in served]
    if not any(hits) and _shares_prefixes(served):
        reported = None not in hits
        best = (
            Fit(0, replace(best.model, prefix_cache=False))
            if reported
            else better(best, 3, prefix_cache=False)
        )
    say("Refining the best")
    return fitter.improve(best.model, 12).model


def _shares_prefixes(served: Sequence[Served]) -> bool:
    """Whether a tenth of the prompts begin as an earlier one on their endpoint did."""
    openings = [(each.record.endpoint, each.blocks[0]) for each in served if each.blocks]
    return len(openings) - len(set(openings)) > len(served) / 10


def _assumptions(served: Sequence[Served], model: EngineModel, *, size_known: bool) -> Iterator[str]:
    records = [each.record for each in served]
    yield (
        f"Servers are alike, and had no other traffic. The fit saw {len(by_endpoint(served))} of them, holding up "
        f"to {most_at_once(served, lambda each: each.sent)} requests each, with prompts of up to "
        f"{max(r.input_length for r in records):,} tokens. Beyond that, the model extrapolates."
    )
    if not size_known:
        yield f"The KV cache is taken to hold {model.kv_tokens:,} tokens, as no metric said. Give --kv-tokens."
    if model.max_running == _USUAL.max_running:
        yield "No limit on running requests showed. If the engine has one, give --max-running."
    if any(r.cached_tokens is None for r in records):
        yield "Where responses did not report cached tokens, cache hits were simulated from the prompts' hashes."
    if estimated := sum(r.estimated for r in records):
        yield f"{estimated / len(records):.0%} of responses had no usage, so their token counts are estimates."
    if all(each.first_token is None for each in served):
        yield "No response was streamed, so the time to the first token is inferred, and was not checked."


def _queued(each: Served, model: EngineModel) -> bool:
    """Whether its first token took several times as long as on an idle server."""
    tokens = each.record.input_length
    alone_s = (
        model.delay + model.overhead + model.base + tokens * (model.prefill + model.attention * tokens / 2)
    )
    return each.recorded().get("ttft", 0) > 4 * alone_s


def _warnings(model: EngineModel, found: dict[str, Error], predictions: Predictions) -> Iterator[str]:
    if (share := fmean(_queued(each, model) for each in predictions)) > _MOSTLY:
        yield (
            f"The servers were overloaded: {share:.0%} of requests queued. That shows their throughput, but little of "
            "their latency with room to spare. Calibrate on a quieter part of the trace too, and compare."
        )
    for name, error in found.items():
        if (off := max(error.median_error, abs(error.predicted_mean / error.recorded_mean - 1))) > POOR_FIT:
            yield f"The {METRICS[name]} is off by {off:.0%}, so a plan made with this engine is only rough."
    for requests in by_endpoint(predictions):
        ratio = median(each.recorded()["latency"] / predictions[each]["latency"] for each in requests)
        if len(requests) >= 20 and abs(ratio - 1) > POOR_FIT:
            yield f"{requests[0].record.endpoint!r} took {ratio:.2g} times as long as the model says."
