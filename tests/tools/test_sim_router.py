"""The simulator has what the server has: ejection, flow control, split stages, labels and the guard."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from epp.cli import main
from epp.core.errors import SetupError
from epp.core.events import RouterObserver
from epp.plugin import Observer, Outcome, register
from epp.tools.sim import report
from epp.tools.sim.engine import ENGINES
from epp.tools.sim.fleet import Fleet
from epp.tools.sim.policies import POLICIES, find_policy
from epp.tools.sim.selection import assign_labels, select
from epp.tools.sim.simulation import Setup, Simulation
from epp.tools.sim.stats import summarize
from epp.tools.sim.workloads import Job, PromptWriter, generate

ROOT = Path(__file__).parents[2]
MODEL = ENGINES["qwen3-32b"]
DEFAULT = POLICIES["default"].build
SPLIT = str(ROOT / "config/examples/prefill-decode.yaml")
ROLES = {0: {"llm-d.ai/role": "prefill"}, 1: {"llm-d.ai/role": "decode"}}
HEAD = "apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\n"
NAMES = ["a", "b", "c"]


class Leases(RouterObserver):
    def __init__(self):
        self.all = []

    def booked(self, lease):
        self.all.append(lease)


@pytest.fixture
def simulate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Plots take seconds to draw.
    monkeypatch.setattr(report, "find_spec", lambda name: None)

    def run(*flags):
        assert main(["simulate", "--workload=prefill-heavy", "--requests=100", *map(str, flags)]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out)["policies"] if "--json" in flags else printed

    return run


def test_a_failing_server_is_ejected_and_its_failures_are_counted(simulate):
    flags = "--replicas=4", "--requests=400", "--failing=2", "--policies=default,least-request"
    ours, peer = simulate(*flags, "--json").values()
    assert ours["ejections"] > 0 and 0 < ours["errors"] < 0.03 * ours["requests"]
    # It looks idle, so a rule without ejection sends it most of the traffic.
    assert peer["ejections"] == 0 and peer["errors"] > 0.5 * peer["requests"]
    assert re.search(r"errors +ejections\n", simulate(*flags).out)


@pytest.mark.parametrize("responses", ["streamed", "hidden", "whole"])
def test_an_overloaded_server_is_not_taken_for_stalled(responses):
    simulation = Simulation(Setup([MODEL] * 2, responses), DEFAULT, 0)
    samples = simulation.run(generate("prefill-heavy", count=700).jobs, 6)
    assert max(sample.ttft for sample in samples) > 100
    assert simulation.ejections() == 0


def test_chunks_show_that_a_long_answer_is_not_a_stall():
    """With no scrapes, and no request that ends, they are the only sign of life."""
    writer, leases = PromptWriter(0), Leases()
    jobs = [Job(at, writer.write(10), 20_000) for at in (*range(8), *range(100, 300, 20))]
    simulation = Simulation(Setup([MODEL] * 2, pacing=None), DEFAULT, 0, [leases])
    samples = simulation.run(jobs, 1)
    assert min(sample.ended for sample in samples) > samples[-1].sent
    assert simulation.ejections() == 0
    assert {(lease.streaming, lease.chunks) for lease in leases.all} == {(True, 20_000)}


def split(responses="streamed", engine=MODEL, failing=()):
    """Sends a long prompt and, much later, a short one. Returns their samples and leases."""
    writer, leases = PromptWriter(0), Leases()
    setup = Setup([engine] * 2, responses, labels=ROLES, failing=failing)
    simulation = Simulation(setup, find_policy(SPLIT).build, 0, [leases])
    samples = simulation.run([Job(0, writer.write(8000), 200), Job(100, writer.write(100), 200)], 1)
    assert [endpoint.inflight for endpoint in simulation.store.endpoints] == [0, 0]
    return samples, leases.all


def test_a_split_request_waits_for_one_prefill_and_for_the_transfer():
    (moved, _), _ = split()
    (free, _), _ = split(engine=replace(MODEL, transfer=0))
    prefill_s = 8000 * (MODEL.prefill + MODEL.attention * 4000)
    assert free.ttft == pytest.approx(prefill_s + 2 * MODEL.base, rel=0.08)
    assert moved.ttft - free.ttft == pytest.approx(8000 * MODEL.transfer)


def test_blocks_that_the_decode_server_has_are_not_transferred():
    writer, slow_network = PromptWriter(0), replace(MODEL, transfer=1e-3)
    first = writer.write(8192)
    jobs = [Job(0, first, 5), Job(100, writer.write(2048, first), 5)]
    simulation = Simulation(Setup([slow_network] * 2, labels=ROLES), find_policy(SPLIT).build, 0)
    cold, warm = simulation.run(jobs, 1)
    assert 8.192 < cold.ttft < 9 and 2.048 < warm.ttft < 2.5
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 8192)


@pytest.mark.parametrize("responses", ["streamed", "hidden", "whole"])
def test_the_prefill_lease_ends_when_the_picker_could_know(responses):
    (sample, _), (decode, prefill, short) = split(responses)
    places = [(lease.endpoint.name, lease.stage, lease.outcome) for lease in (decode, prefill, short)]
    assert places == [
        ("replica-1", "", Outcome.COMPLETED),
        ("replica-0", "prefill", Outcome.COMPLETED),
        ("replica-1", "", Outcome.COMPLETED),
    ]
    if responses == "hidden":
        # The headers come when the decode server has the request, one step before its first token.
        assert sample.first_token - prefill.ended_at == pytest.approx(MODEL.base, rel=0.1)
    else:
        assert prefill.ended_at == (sample.first_token if responses == "streamed" else sample.ended)


@pytest.mark.parametrize(("failing", "served"), [(0, [False, True]), (1, [False, False])])
def test_a_split_request_fails_with_either_of_its_servers(failing, served):
    samples, leases = split(failing={failing})
    assert [sample.ended is not None for sample in samples] == served
    assert [lease.outcome for lease in leases[:2]] == [Outcome.FAILED] * 2


def test_split_serving_keeps_prefills_from_slowing_other_answers(simulate):
    labels = "--labels=0-7{llm-d.ai/role=decode},0-4{llm-d.ai/role=prefill}"
    mixed, apart = simulate(labels, "--requests=300", f"--policies=default,{SPLIT}", "--json").values()
    assert apart["errors"] == 0
    assert apart["tpot_p99"] < 0.8 * mixed["tpot_p99"]


@pytest.mark.parametrize("delay_s", [None, 0.005])
def test_each_replica_of_a_fleet_queues_by_priority(delay_s):
    jobs = generate("prefill-heavy", count=400).with_priorities({1: 0.1, 0: 0.9}).jobs
    build = find_policy(str(ROOT / "config/examples/overload.yaml")).build
    fleet = Fleet(Setup([MODEL] * 4), build, 0, 3, delay_s)
    samples = fleet.run(jobs, 12)
    top, rest = (summarize([s for s in samples if s.priority == p], 1, 1) for p in (1, 0))
    assert top["errors"] == 0 < rest["errors"]
    assert top["ttft_p90"] < rest["ttft_p50"] / 2
    assert not any(router.flow.waiting for router in fleet.routers)


def test_the_docs_zone_scorer_sees_labels(simulate, tmp_path):
    page = (ROOT / "docs/plugins.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], module := {})
    register("test-sim-zone")(module["ZoneScorer"])
    config = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1].replace("zone-scorer", "test-sim-zone")
    (tmp_path / "zone.yaml").write_text(config)

    def mean_ttft(west):
        flags = "--replicas=2", "--slow-replicas=1", "--rate=0.1", "--policies=zone.yaml", "--json"
        return simulate(*flags, f"--labels={west}{{zone=west}}")["zone.yaml"]["ttft_mean"]

    assert mean_ttft("replica-1") > 1.2 * mean_ttft("replica-0")


def _fail(self, *args):
    raise RuntimeError(f"broken by {args!r:.200}")


PROFILE = "schedulingProfiles: [{name: default, plugins: [{pluginRef: mine}]}]"
FLOW = "featureGates: [flowControl]\nflowControl: "
ROLES_THAT_FAIL = {
    "filter": PROFILE,
    "score": PROFILE,
    "pick": PROFILE,
    "route": "",
    "admit": "",
    "booked": "",
    "saturation": FLOW + "{saturationDetector: {pluginRef: mine}}",
    "ceiling": FLOW + "{usageLimitPolicyPluginRef: mine}",
    "rank": FLOW + "{priorityBands: [{priority: 0, orderingPolicyRef: mine}]}",
    "take_turn": FLOW + "{priorityBands: [{priority: 0, fairnessPolicyRef: mine}]}",
}


@pytest.mark.parametrize("method", ROLES_THAT_FAIL)
def test_a_plugin_that_fails_shows_in_the_results(simulate, tmp_path, method):
    kind = f"test-sim-broken-{method}"
    methods = {method: _fail} | ({"due": _fail} if method == "take_turn" else {})
    register(kind)(type("Broken", (Observer,) if method == "booked" else (), methods))
    config = f"{HEAD}plugins: [{{type: {kind}, name: mine}}]\n{ROLES_THAT_FAIL[method]}"
    (tmp_path / "c.yaml").write_text(config)

    sound, broken = simulate("--policies=default,c.yaml", "--json").values()
    assert sound["plugin_faults"] == []
    (fault,) = broken["plugin_faults"]
    assert (fault["plugin_name"], fault["plugin_type"]) == ("mine", kind)
    assert fault["count"] >= 100

    printed = simulate("--policies=default,c.yaml")
    assert re.search(rf"plugin faults\ndefault .* 0\nc.yaml .* {fault['count']}\n", printed.out)
    assert "the plugin mine failed" in printed.out
    assert printed.err.count("Traceback") == 1


def test_servers_are_named_by_name_number_or_range():
    assert select("--failing", ["0-1", " c,"], NAMES) == {0, 1, 2}
    labels = assign_labels(["0-2{zone=east}, b{zone=west, tier=gold}", "2{tier=free}"], NAMES)
    assert labels == {
        0: {"zone": "east"},
        1: {"zone": "west", "tier": "gold"},
        2: {"zone": "east", "tier": "free"},
    }


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("zone=west", "write SERVERS{KEY=VALUE,...}"),
        ("{zone=west}", "write SERVERS"),
        ("a,b{zone=west}", "'a': write SERVERS"),
        ("d{zone=west}", "no server 'd'; give a name from a to c"),
        ("1-3{zone=west}", "within 0-2"),
        ("2-1{zone=west}", "no server '2-1'"),
        ("a{zone=west", "one pair of braces"),
    ],
)
def test_bad_labels_are_explained(text, complaint):
    with pytest.raises(SetupError, match=f"^--labels: .*{re.escape(complaint)}"):
        assign_labels([text], NAMES)
