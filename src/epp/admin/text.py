"""A decision's JSON in words and figures, for a terminal."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime

from epp.admin import decisions
from epp.admin.decisions import VISIBLE, Json
from epp.admin.history import pack
from epp.core.types import Decision

_LABEL, _CELL = 36, 10
_BAR = 24
_LEADERS = 3
_LISTED = 10
_QUEUED = {"waiting": " in the queue", "aborted": ": the client left while it was queued"}


def show(lines: Iterable[str]) -> None:
    """Clients choose ids and model names, and a terminal would obey their control characters."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def explain(decision: Json, *, everyone: bool = False) -> Iterator[str]:
    """Without `everyone`, only the first few candidates of a large pool are listed."""
    yield from _story(decision)
    if decision["profiles"] is None:
        yield from ("", "Its candidates have made room for newer decisions.")
    for profile in decision["profiles"] or ():
        candidates = list(profile["candidates"])
        yield from ("", f"Profile {profile['name']}, candidates: {len(candidates)}")
        yield from _ranking(profile, candidates, None if everyone else _LISTED)
        yield ""
        yield from _comparison(profile | {"candidates": candidates}, numbered=True)


def brief(decision: Decision) -> Iterator[str]:
    """For a small pool with short names. The table is 69 columns wide; sentences are left unwrapped."""
    for run in decision.runs:
        found = decisions.profile(pack(run), decision.excluded)
        found["candidates"] = list(found["candidates"])
        if len(decision.runs) > 1:
            yield f"Profile {run.profile}:"
        for culprit, group in _ruled_out(found["candidates"]).items():
            yield f"Ruled out by {culprit}: {', '.join(c['name'] for c in group)}."
        yield from _comparison(found)


def _comparison(profile: Json, *, numbered: bool = False) -> Iterator[str]:
    """The pick beside its nearest rivals, part by part, and why it won."""
    leaders = [c for c in profile["candidates"] if not c["filtered_by"]][:_LEADERS]
    if not numbered:
        leaders.sort(key=lambda c: c["name"])

    def row(label: str, form: Callable[[float | None], str], values: Sequence[float | None]) -> str:
        return _line(label, [form(value) for value in values])

    if len(leaders) > 1 and profile["scorers"]:
        names = [f"#{i}" if numbered else c["name"] for i, c in enumerate(leaders, 1)]
        yield _line("", ["*" * (c["pick"] == 1) + name for c, name in zip(leaders, names, strict=True)])
        if "cached_tokens" in leaders[0]["facts"]:
            yield row("expects cached tokens", _count, [c["facts"]["cached_tokens"] for c in leaders])
        for term in profile["terms"]:
            values = [c["terms"][term["name"]] for c in leaders]
            if any(value is None or abs(value) >= VISIBLE for value in values):
                yield row(term["name"] + (f" ({term['meaning']})" if term["meaning"] else ""), _ms, values)
        if profile["terms"]:
            label = "= cost (lowest wins)" if profile["basis"] == "cost" else "= cost"
            yield row(label, _ms, [c["cost_seconds"] for c in leaders])
        if profile["basis"] == "score":
            for scorer in profile["scorers"]:
                name, weight = scorer["name"], scorer["weight"]
                yield row(f"{name} x{weight:g}", _score, [weight * c["scores"][name] for c in leaders])
            yield row("= score (highest wins)", _score, [c["total"] for c in leaders])
    yield f"Why {next((c['name'] for c in leaders if c['pick'] == 1), 'none')}: {profile['why']}"


def _story(d: Json) -> Iterator[str]:
    def forecast(pair: Json, form: Callable[[float | None], str]) -> str:
        known = pair["actual"] is not None or pair["predicted"] is not None
        return f"{form(pair['actual'])}, predicted {form(pair['predicted'])}" * known

    result = f"{d['status'] or ''} {d['state']}".strip()
    if d["duration_seconds"] is not None:
        result += f" after {_ms(d['duration_seconds'])}"
    if not d["endpoint"] and d["state"] in _QUEUED:
        result += _QUEUED[d["state"]]
    rewrite = f" -> {d['target_model']}" * (d["target_model"] not in ("", d["model"]))
    lines = {
        "Request": d["id"],
        "Time": f"{datetime.fromtimestamp(d['time'], UTC):%Y-%m-%d %H:%M:%S} UTC",
        "Path": d["path"],
        "Model": d["model"] + rewrite + (f", by {d['rule']}" if d["rule"] else ""),
        "Priority": str(d["priority"]),
        "Sent to": _where(d["endpoint"]) if d["endpoint"] else "nowhere",
        **{stage.capitalize(): _where(endpoint) for stage, endpoint in d["stages"].items()},
        "Served by": d["moved"] and f"{d['served']}, by the gateway's choice",
        "Result": result,
        "Error": d["error"],
        "Failed plugins": ", ".join(d["plugin_faults"]),
        "Upload and queue": _ms(d["wait_seconds"]),
        "First token": forecast(d["ttft_seconds"], _ms),
        "Cached tokens": forecast(d["cached_tokens"], _count),
        "Tokens": d["prompt_tokens"] and f"{_count(d['prompt_tokens'])} in, {_count(d['output_tokens'])} out",
    }
    yield from (f"{name:<18}{text}" for name, text in lines.items() if text)


def _ranking(profile: Json, candidates: list[Json], limit: int | None) -> Iterator[str]:
    key, form = ("cost_seconds", _ms) if profile["basis"] == "cost" else ("total", _score)
    scored = [c for c in candidates if not c["filtered_by"]]
    shown = scored[:limit]
    width = max((len(_where(c)) for c in shown), default=0)
    top = max((c[key] or 0 for c in shown), default=0) or 1
    for rank, c in enumerate(shown, 1):
        mark = f"{'*' * (c['pick'] == 1)}#{rank}"
        bar = "=" * round(_BAR * (c[key] or 0) / top)
        yield f"{mark:>5} {_where(c):<{width}} {form(c[key]):>{_CELL}} {bar}".rstrip()
    if len(shown) < len(scored):
        yield f"      and {len(scored) - len(shown)} more; --all lists them"
    for culprit, group in _ruled_out(candidates).items():
        yield f"  Ruled out by {culprit}:"
        yield from (f"      {_where(c)}" for c in group[:limit])
        if limit and len(group) > limit:
            yield f"      and {len(group) - limit} more; --all lists them"


def _ruled_out(candidates: Sequence[Json]) -> dict[str, list[Json]]:
    groups = defaultdict(list)
    for candidate in candidates:
        if candidate["filtered_by"]:
            groups[candidate["filtered_by"]].append(candidate)
    return groups


def _where(endpoint: Json) -> str:
    name, address = endpoint["name"], endpoint["address"]
    return str(name) if name == address else f"{name} ({address})"


def _ms(seconds: float | None) -> str:
    return "unknown" if seconds is None else f"{seconds * 1000:,.0f} ms"


def _score(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.3f}"


def _count(value: float | None) -> str:
    return "unknown" if value is None else f"{value:,.0f}"


def _line(label: str, cells: Sequence[str]) -> str:
    if len(label) > _LABEL:
        label = f"{label[: _LABEL - 8]}...{label[-5:]}"
    return label.ljust(_LABEL) + "".join(f" {cell:>{_CELL}}" for cell in cells)
