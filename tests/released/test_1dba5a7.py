"""What users made with release 1dba5a7 still works: a plugin, and a recorded trace."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from epp.cli import main
from epp.testkit import config
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServer, ModelServers, Picker

KEPT = Path(__file__).parent / "1dba5a7"
EPP = (sys.executable, "-m", "epp")
BODY = {"model": "m", "prompt": "Hello", "max_tokens": 3, "stream": True}


def install_plugin(directory):
    """Lays it out as pip would."""
    shutil.copy(KEPT / "old_plugin.py", directory)
    (info := directory / "old_plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: old-plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[epp.plugins]\nold-zones = old_plugin:Zones\n")


def write_endpoints(path, servers):
    labels = {"east": {"zone": "east"}, "west": {"zone": "west"}, "nowhere": {}}
    rows = [{"name": n, "address": s.host, "port": s.port, "labels": labels[n]} for n, s in servers.items()]
    path.with_suffix(".new").write_text(json.dumps({"endpoints": rows}))
    path.with_suffix(".new").replace(path)


def test_a_plugin_gets_every_call_that_it_got_then(tmp_path):
    journal, endpoints = tmp_path / "journal", tmp_path / "endpoints.yaml"
    install_plugin(tmp_path)
    text = config(
        {
            "type": "old-zones",
            "name": "zones",
            "parameters": {"journalPath": str(journal), "homeZone": "west"},
        },
        "old-director",
        {"type": "file-discovery", "parameters": {"path": str(endpoints), "watchFile": True}},
        schedulingProfiles=[
            {"name": "main", "plugins": [{"pluginRef": "zones", "weight": 2}, {"pluginRef": "old-director"}]}
        ],
        featureGates=["flowControl"],
        flowControl={"saturationDetector": {"pluginRef": "old-director"}},
        dataLayer={"discovery": {"pluginRef": "file-discovery"}},
    )

    def calls():
        return [json.loads(line) for line in journal.read_text().split("\n")[:-1]]

    with ModelServers(3) as (east, west, nowhere):
        west.waiting = 4
        write_endpoints(endpoints, {"east": east, "west": west, "nowhere": nowhere})
        flags = f"--config-text={text}", "--metrics-staleness-threshold=30s"
        with Picker(*flags, env={"PYTHONPATH": tmp_path}, command=EPP) as picker, Envoy(picker) as envoy:

            def ask(tenant):
                body = BODY | {"stream_options": {"include_usage": True}}
                headers = {"x-tenant": tenant, "x-request-id": tenant}
                return envoy.client.post("/v1/completions", json=body, headers=headers)

            until(lambda: ["scraped", "west", True, 4, 16] in calls(), "a scrape", timeout=30)
            served, banned, busy = ask("acme"), ask("banned"), ask("busy")
            decision = picker.client.get(f"{picker.admin_url}/api/decisions/acme").json()
            faults = picker.metrics().value("epp_plugin_faults_total")
            write_endpoints(endpoints, {"east": east, "west": west})
            until(lambda: ["endpoint_removed", "nowhere"] in calls(), "the endpoint to leave", timeout=30)

    assert (served.status_code, served.headers["x-zone"], faults) == (200, "west", 0)
    assert west.requests[0].headers["x-helper"] == "east"
    assert (banned.status_code, banned.headers["x-reason"]) == (403, "banned")
    assert (busy.status_code, busy.headers["retry-after"]) == (429, "7")
    assert [
        (each["name"], each["filtered_by"], each["terms"], each["facts"])
        for each in decision["profiles"][0]["candidates"]
    ] == [
        ("west", None, {"distance": 0}, {"away": 0}),
        ("east", None, {"distance": 1}, {"away": 1}),
        ("nowhere", "zones", {}, {}),
    ]
    expected = [
        ["context", 30, ["main"], True],
        ["roles", True, True],
        ["endpoint_added", "nowhere", True],
        ["arrived", "completions", "m", True, 3, 0],
        ["saturation", 3],
        ["pick", [0, 2]],
        ["booked", "west", "", 1, True, True],
        ["booked", "east", "prefill", 1, True, True],
        ["responded", "west", 200, "acme"],
        ["first_token", "west", True, True],
        ["released", "east", "prefill", True, None],
        ["released", "west", "", True, 3],
        ["shared observer", "west"],
    ]
    assert [call for call in expected if call not in calls()] == []


def test_a_recorded_trace_is_replayed_whole(capsys):
    flags = ["--replicas=1", "--policies=default", "--json"]
    assert main(["simulate", f"--trace={KEPT / 'trace.jsonl'}", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    figures = result["policies"]["default"]
    # What the release made of it: two conversations of three turns, whose later turns find their prefix cached.
    assert (figures["requests"], figures["errors"]) == (6, 0)
    assert result["rate"] == pytest.approx(13.587, abs=0.001)
    assert figures["hit_ratio"] == pytest.approx(0.484, abs=0.01)


def test_a_restart_adds_to_a_recorded_trace(tmp_path):
    trace = Path(shutil.copy(KEPT / "trace.jsonl", tmp_path))
    before = trace.read_text()
    with ModelServer() as server:
        flags = f"--endpoints={server.address}", f"--record-trace={trace}", "--drain-delay=0s"
        with Picker(*flags, command=EPP) as picker, Envoy(picker) as envoy:
            envoy.client.post("/v1/completions", json=BODY).raise_for_status()
            picker.signal(signal.SIGTERM)
            assert picker.wait() == 0
    after = trace.read_text()
    assert after.startswith(before)
    added = json.loads(after.splitlines()[-1])
    assert added["input_bytes"] < 100
    assert list(added) == list(json.loads(before.splitlines()[-1]))
