"""Checks what a running picker says of itself and of the gateway, in /api/pool."""

from collections.abc import Iterator

from epp.discovery.kube import Json
from epp.tools.doctor.findings import Finding, counted, some

_SILENT_WATCH_S = 300.0
_FAULT_SHARE = 0.1
"""A smaller share of requests misses its pick at any change of pods, which the gateway learns of a moment later."""
_KV_EVENT_FIXES = {
    "silent": "Check the engine's --kv-events-config, and that a NetworkPolicy admits its port. An engine that "
    "connects to the picker reaches one replica only, and needs the topic kv@IP:PORT@MODEL.",
    "gap": "If it keeps happening, check the network, and raise `hwm` in the engine's --kv-events-config.",
    "restart": "Read the pod's log for the cause. Events are followed again already.",
    "flood": "Give the engine larger blocks (SGLang: --page-size), or the picker more CPU.",
}
_UNREADABLE_FIX = (
    "Check that the port is that of vLLM's or SGLang's KV events. --kv-events=false turns them off."
)


def check_picker(pool: Json) -> Iterator[Finding]:
    picker = pool["picker"]
    role = {None: "", True: ", and leads", False: ", as a standby"}[picker["leader"]]
    if pool["synced"]:
        yield Finding(
            "ok",
            "picker",
            f"epp {picker['version']} runs with {counted(len(pool['endpoints']), 'endpoint')}{role}.",
        )
    else:
        fix = "Mend the faults of the pool and of RBAC. It then recovers without a restart."
        yield Finding("fault", "picker", "The picker has not read its pool, so it is not ready.", fix)
    if error := pool["config"]["error"]:
        message = f"The picker refused a change to its config, and would not start with it: {error}"
        yield Finding("fault", "config", message, "Correct the file; `epp check-config FILE` tries it.")
    # A picker of the first release reports none of the next three.
    for name in ("shadow", "canary"):
        if error := (pool.get(name) or {}).get("error"):
            message = (
                f"The picker refused a change to its {name} config, and would not start with it: {error}"
            )
            yield Finding("fault", "config", message, "Correct the file; `epp check-config FILE` tries it.")
    if pool["synced"] and (error := pool.get("discovery_error")):
        message = f"The picker keeps its last good endpoints: {error}"
        yield Finding("fault", "endpoints", message, "Correct the file or the name. It needs no restart.")
    if failing := [
        f"{e['name']} ({e['trouble']['cause']})"
        for e in pool["endpoints"]
        if (e.get("trouble") or {}).get("state") == "failing"
    ]:
        message = f"Failing requests, but not ejected: {some(failing)}."
        yield Finding(
            "warning", "failing", message, "Read those pods' logs. If all fail, check the requests."
        )
    if (sharing := picker["sharing"]) and sharing["state"] == "alone":
        message = (
            f"The picker shares no bookings, and routes on its own bookings and scrapes: {sharing['error']}"
        )
        yield Finding(
            "warning", "sharing", message, f"Check that {sharing['store']} is up, and its password."
        )
    for watch in pool["watches"]:
        silent = watch["state"] == "watching" and (watch["age_seconds"] or 0) > _SILENT_WATCH_S
        if (
            silent
            or watch["state"] == "failing"
            or (watch["state"] == "forbidden" and watch["kind"] == "Pod")
        ):
            message = f"The picker is not following {watch['kind']} objects, so what it knows may be old: {watch['detail']}."
            yield Finding("fault", "watches", message, "Check its Role, and its way to the API server.")
    if ejected := [
        f"{e['name']} ({(e.get('trouble') or e['health'])['cause']})"
        for e in pool["endpoints"]
        if e["health"] and e["health"]["state"] != "healthy"
    ]:
        fix = "Read those pods' logs. The picker takes each back once it answers again."
        yield Finding("warning", "ejected", f"Ejected for failing requests: {some(ejected)}.", fix)
    yield from _kv_events(pool["endpoints"])


def _kv_events(endpoints: list[Json]) -> Iterator[Finding]:
    # A picker of the first release does not report them.
    feeds = {e["name"]: feed for e in endpoints if (feed := e.get("kv_events"))}
    causes = {feed["cause"]: feed["detail"] for feed in feeds.values() if feed["cause"]}
    for cause, detail in causes.items():
        names = some(name for name, feed in feeds.items() if feed["cause"] == cause)
        message = f"KV events were missed, so the cache is estimated on {names}: {detail}."
        yield Finding("warning", "kv-events", message, _KV_EVENT_FIXES.get(cause, _UNREADABLE_FIX))
    if live := sum(feed["state"] == "live" for feed in feeds.values()):
        yield Finding(
            "ok", "kv-events", f"KV events arrive from {live} of {counted(len(endpoints), 'endpoint')}."
        )
    elif feeds and not causes:
        yield Finding(
            "skipped", "kv-events", "No KV event has come yet.", "Send a prompt of a few hundred words."
        )


def check_gateway(gateway: Json, bypass_after: float) -> list[Finding]:
    return [_bypass(gateway, bypass_after), _served(gateway)]


def _bypass(gateway: Json, limit: float) -> Finding:
    seconds, age = gateway["bypassed_seconds"], gateway["last_request_age_seconds"]
    if seconds is None:
        return Finding(
            "skipped", "bypass", "This replica is a standby, and gets no traffic.", "Ask the leader."
        )
    last = "it has seen no request yet" if age is None else f"its last request came {age:,.0f} s ago"
    if seconds and seconds >= limit:
        message = f"Pods have been busy for {seconds:,.0f} s while the picker saw no traffic; {last}."
        fix = (
            "Check that the HTTPRoute's backend is the InferencePool and not the pods' Service, that the gateway "
            "reaches the picker with the same TLS setting (FailOpen hides it if not), and that no client calls the "
            "pods directly. If other replicas are active, ask them too."
        )
        return Finding("fault", "bypass", message, fix)
    if age is None:
        return Finding(
            "skipped", "bypass", "The picker has seen no request yet.", "Send one through the gateway."
        )
    return Finding("ok", "bypass", f"Traffic reaches the picker: {last}.")


def _served(gateway: Json) -> Finding:
    counts = gateway["served"]
    known = counts["picked"] + counts["fallback"] + counts["elsewhere"]
    if not known:
        why = (
            "The gateway does not say which pod served a request."
            if counts["unreported"]
            else "No request has been answered yet."
        )
        return Finding("skipped", "served", why)
    if strays := counts["elsewhere"]:
        where = some(
            s["address"] + " (not in the pool)" * (not s["in_pool"]) for s in gateway["served_elsewhere"]
        )
        message = (
            f"The gateway served {strays} of the last {counted(known, 'request')} from other pods than were "
            f"picked: {where}."
        )
        fix = (
            "Check that its hosts are the pool's pods and ports, and that it reads the pick from where the picker puts "
            "it (--destination-endpoint-hint-key and -metadata-namespace)."
        )
        return Finding("fault" if strays >= _FAULT_SHARE * known else "warning", "served", message, fix)
    if counts["fallback"] >= _FAULT_SHARE * known:
        message = (
            f"The gateway took a fallback for {counts['fallback']} of the last {counted(known, 'request')}."
        )
        return Finding(
            "warning", "served", message, "Look for a pod that the gateway does not know or cannot reach."
        )
    return Finding("ok", "served", f"The gateway followed the pick for the last {counted(known, 'request')}.")
