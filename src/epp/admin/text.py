"""Formats a decision's JSON as text for a terminal."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

from epp.admin import decisions
from epp.admin.decisions import VISIBLE, Json
from epp.admin.history import pack
from epp.core.decision import Decision
from epp.core.scheduler import SHORTLIST

_LABEL_WIDTH = 36
_CELL_WIDTH = 10
_BAR_WIDTH = 24
_MAX_COMPARED = 3
_MAX_LISTED = 10
_QUEUED = {"waiting": " in the queue", "aborted": ": the client left while it was queued"}


def show(lines: Iterable[str]) -> None:
    """Prints lines with control characters escaped, since clients choose the ids and model names in them."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def explain(decision: Json, *, everyone: bool = False) -> Iterator[str]:
    """The output of `epp explain`. Without `everyone`, only the first few candidates of a large pool are listed."""
    yield from _overview(decision)
    if decision["profiles"] is None:
        yield from ("", "Its candidates have made room for newer decisions.")
    for profile in decision["profiles"] or ():
        candidates = list(profile["candidates"])
        yield from ("", f"Profile {profile['name']}, candidates: {len(candidates)}")
        yield from _ranking(profile, candidates, None if everyone else _MAX_LISTED)
        yield ""
        yield from _comparison(profile | {"candidates": candidates}, numbered=True)


def brief(decision: Decision) -> Iterator[str]:
    """A short explanation, for a small pool with short names. Its table is 69 columns wide."""
    for run in decision.runs:
        found = decisions.profile(pack(run), decision.excluded)
        found["candidates"] = list(found["candidates"])
        if len(decision.runs) > 1:
            yield f"Profile {run.profile}:"
        for reason, group in _ruled_out(found["candidates"]).items():
            yield f"Ruled out by {reason}: {', '.join(c['name'] for c in group)}."
        yield from _comparison(found)


def _comparison(profile: Json, *, numbered: bool = False) -> Iterator[str]:
    """A table of the pick and the runners-up, term by term, and why it won."""
    best = [c for c in profile["candidates"] if not c["filtered_by"]][:_MAX_COMPARED]
    if not numbered:
        best.sort(key=lambda c: c["name"])

    def row(label: str, form: Callable[[float | None], str], values: Sequence[float | None]) -> str:
        return _line(label, [form(value) for value in values])

    if len(best) > 1 and profile["scorers"]:
        names = [f"#{i}" if numbered else c["name"] for i, c in enumerate(best, 1)]
        yield _line("", ["*" * (c["pick"] == 1) + name for c, name in zip(best, names, strict=True)])
        if "cached_tokens" in best[0]["facts"]:
            yield row("expects cached tokens", _count, [c["facts"]["cached_tokens"] for c in best])
        for term in profile["terms"]:
            values = [c["terms"][term["name"]] for c in best]
            if any(value is None or abs(value) >= VISIBLE for value in values):
                yield row(term["name"] + (f" ({term['meaning']})" if term["meaning"] else ""), _ms, values)
        if profile["terms"]:
            label = "= cost (lowest wins)" if profile["basis"] == "cost" else "= cost"
            yield row(label, _ms, [c["cost_seconds"] for c in best])
        if profile["basis"] == "score":
            for scorer in profile["scorers"]:
                name, weight = scorer["name"], scorer["weight"]
                yield row(f"{name} x{weight:g}", _score, [weight * c["scores"][name] for c in best])
            yield row("= score (highest wins)", _score, [c["total"] for c in best])
    yield f"Why {next((c['name'] for c in best if c['pick'] == 1), 'none')}: {profile['why']}"


def _overview(decision: Json) -> Iterator[str]:
    def with_prediction(pair: Json, form: Callable[[float | None], str]) -> str:
        known = pair["actual"] is not None or pair["predicted"] is not None
        return f"{form(pair['actual'])}, predicted {form(pair['predicted'])}" * known

    result = f"{decision['status'] or ''} {decision['state']}".strip()
    if decision["duration_seconds"] is not None:
        result += f" after {_ms(decision['duration_seconds'])}"
    if not decision["endpoint"] and decision["state"] in _QUEUED:
        result += _QUEUED[decision["state"]]
    rewrite = f" -> {decision['target_model']}" * (decision["target_model"] not in ("", decision["model"]))
    prompt_tokens = decision["prompt_tokens"]
    lines = {
        "Request": decision["id"],
        "Time": f"{datetime.fromtimestamp(decision['time'], UTC):%Y-%m-%d %H:%M:%S} UTC",
        "Path": decision["path"],
        "Model": decision["model"] + rewrite + (f", by {decision['rule']}" if decision["rule"] else ""),
        "Tenant": decision.get("tenant"),
        "Priority": str(decision["priority"]),
        "Sent to": _name_and_address(decision["endpoint"]) if decision["endpoint"] else "nowhere",
        **{stage.capitalize(): _name_and_address(endpoint) for stage, endpoint in decision["stages"].items()},
        "Served by": decision["moved"] and f"{decision['served']}, by the gateway's choice",
        "Config": decision.get("config") == "canary" and "canary",
        "Shadow": (shadow := decision.get("shadow"))
        and f"{shadow['endpoint'] or 'nowhere'} ({shadow['result']})",
        "Result": result,
        "Error": decision["error"],
        "Failed plugins": ", ".join(decision["plugin_faults"]),
        "Upload and queue": _ms(decision["wait_seconds"]),
        "First token": with_prediction(decision["ttft_seconds"], _ms),
        "Targets": _targets(decision.get("targets") or {}),
        "Cached tokens": with_prediction(decision["cached_tokens"], _count),
        "Tokens": prompt_tokens and f"{_count(prompt_tokens)} in, {_count(decision['output_tokens'])} out",
    }
    yield from (f"{name:<18}{text}" for name, text in lines.items() if text)


def _targets(targets: Json) -> str:
    names = {"ttft_seconds": "first token in", "tpot_seconds": "each later one in"}
    parts = [f"{name} {_ms(targets[key])}" for key, name in names.items() if targets.get(key)]
    return ", ".join(parts) + {True: ": met", False: ": missed", None: ""}[targets.get("met")]


def _ranking(profile: Json, candidates: list[Json], limit: int | None) -> Iterator[str]:
    key, form = ("cost_seconds", _ms) if profile["basis"] == "cost" else ("total", _score)
    scored = [c for c in candidates if not c["filtered_by"]]
    shown = scored[:limit]
    width = max((len(_name_and_address(c)) for c in shown), default=0)
    top = max((c[key] or 0 for c in shown), default=0) or 1
    for rank, c in enumerate(shown, 1):
        mark = f"{'*' * (c['pick'] == 1)}#{rank}"
        bar = "=" * round(_BAR_WIDTH * (c[key] or 0) / top)
        yield f"{mark:>5} {_name_and_address(c):<{width}} {form(c[key]):>{_CELL_WIDTH}} {bar}".rstrip()
    if len(shown) < len(scored):
        yield f"      and {len(scored) - len(shown)} more; --all lists them"
    for reason, group in _ruled_out(candidates).items():
        if reason == SHORTLIST:
            yield f"  Not scored: {len(group):,} more. A large pool scores only a shortlist of likely winners."
            if limit:
                continue
        else:
            yield f"  Ruled out by {reason}:"
        yield from (f"      {_name_and_address(c)}" for c in group[:limit])
        if limit and len(group) > limit:
            yield f"      and {len(group) - limit} more; --all lists them"


def _ruled_out(candidates: Sequence[Json]) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for candidate in candidates:
        if candidate["filtered_by"]:
            groups[candidate["filtered_by"]].append(candidate)
    return groups


def _name_and_address(endpoint: Json) -> str:
    name, address = endpoint["name"], endpoint["address"]
    return str(name) if name == address else f"{name} ({address})"


def _ms(seconds: float | None) -> str:
    return "unknown" if seconds is None else f"{seconds * 1000:,.0f} ms"


def _score(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3f}"


def _count(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.0f}"


def _line(label: str, cells: Sequence[str]) -> str:
    if len(label) > _LABEL_WIDTH:
        label = f"{label[: _LABEL_WIDTH - 8]}...{label[-5:]}"
    return label.ljust(_LABEL_WIDTH) + "".join(f" {cell:>{_CELL_WIDTH}}" for cell in cells)
