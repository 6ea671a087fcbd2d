import re
from random import Random

import pytest

from epp.apis.slo_headers import read_targets
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.decision import Scores
from epp.core.errors import Code, Rejected, SetupError
from epp.core.model_rules import Rule
from epp.core.types import Endpoint, Metrics, Request, Route, Usage
from epp.plugin import Context, Observer, register
from epp.telemetry import series
from epp.telemetry.metrics import Telemetry
from epp.telemetry.rows import MAX_ROWS
from epp.testkit import config
from tests.support.routing import completed, route, submit
from tests.support.stack import Samples

ALL = ("gie", "llm-d", "v0.5")


@register("test-plugin")
class Plugin:
    """Picks the first endpoint, and believes that 25 tokens are cached there."""

    def route(self, request, run):
        return Route(run("default"))

    def filter(self, request, endpoints):
        return [] if request.model == "filtered" else endpoints

    def score(self, request, endpoints):
        if request.model == "faulty":
            raise RuntimeError("broken")
        return Scores([0.0] * len(endpoints), facts={"cached_tokens": [25, *[0] * (len(endpoints) - 1)]})

    def pick(self, request, endpoints, scores):
        return endpoints[:1]

    def saturation(self, endpoints):
        return 0


class Rig:
    def __init__(self, *schemes, endpoints=2):
        self.now = 100.0
        self.store = Datastore("pool", "ns")
        self.telemetry = Telemetry(self.store, lambda: self.now, schemes=schemes or ["gie"], staleness=2)
        text = config({"name": "mine", "type": "test-plugin"}, saturationDetector={"pluginRef": "mine"})
        self.configured = build_router(
            self.store, lambda: self.now, Random(0), text, observers=[self.telemetry]
        )
        self.router = self.configured.router
        self.store.set_endpoints(
            Endpoint(f"p{i}-rank-0", f"127.0.0.{i + 1}", 8000, "ns", f"p{i}") for i in range(endpoints)
        )

    def route(self, model="m", **fields):
        defaults = {"api": "chat", "body_bytes": 500, "prompts": [b"x" * 400], "arrived": self.now}
        return route(self.router, Request(model=model, **defaults | fields))

    def serve(self, model="m", status=200, **fields):
        booking = self.route(model, stream=True, **fields)
        booking.respond(status)
        self.now += 0.5
        booking.first_token()
        self.now += 1.5
        booking.response_bytes = 3000
        booking.release(complete=True, usage=Usage(100, 4, 64))

    def page(self):
        page = Samples(self.telemetry.render().decode())
        series = [(sample.name, *sample.labels.items()) for sample in page.samples]
        assert len(series) == len(set(series))
        return page


@pytest.mark.parametrize(
    ("gie", "llm_d", "value"),
    [
        ("request_total", "request_total", 2),
        ("running_requests", "request_running", 1),
        ("request_duration_seconds_sum", "request_duration_seconds_sum", 2),
        ("request_sizes_sum", "request_size_bytes_sum", 1000),
        ("response_sizes_sum", "response_size_bytes_sum", 3000),
        ("input_tokens_sum", "request_input_tokens_sum", 100),
        ("output_tokens_sum", "request_output_tokens_sum", 4),
        ("normalized_time_per_output_token_seconds_sum", "request_ntpot_seconds_sum", 0.5),
    ],
)
def test_every_scheme_shows_the_same_observation(gie, llm_d, value):
    rig = Rig(*ALL)
    rig.serve(fairness_id="a")
    rig.route(fairness_id="b")
    page = rig.page()
    for name in (f"inference_objective_{gie}", f"inference_model_{gie}", f"llm_d_epp_{llm_d}"):
        assert page.value(name, model_name="m") == value, name
    assert len(page.find(f"inference_objective_{gie}")) == 1


def test_labels_are_upstreams_and_sorted():
    rig = Rig(*ALL)
    rig.store.models.set_rewrites([Rule("canary", "m", [("m-2", None)])])
    rig.store.models.set_objectives({"urgent": 2})
    rig.store.set_metrics(rig.store.endpoints[0], Metrics(at=rig.now, waiting=3))
    rig.serve(objective="urgent", fairness_id="team")
    lines = rig.page().text.splitlines()
    flow = 'fairness_id="team",model_name="m",priority="2"'
    duration = "inference_objective_request_duration_seconds_bucket"
    for line in (
        'inference_objective_request_total{model_name="m",priority="2",target_model_name="m-2"} 1',
        'inference_model_request_total{model_name="m",target_model_name="m-2"} 1',
        f'llm_d_epp_request_total{{{flow},target_model_name="m-2"}} 1',
        f'llm_d_epp_request_ttft_seconds_sum{{{flow},streaming="true",target_model_name="m-2"}} 0.5',
        f'llm_d_epp_request_streaming_tpot_seconds_sum{{{flow},target_model_name="m-2"}} 0.5',
        'inference_objective_prompt_cached_tokens_sum{model_name="m",target_model_name="m-2"} 64',
        'inference_objective_running_requests{model_name="m"} 0',
        f'{duration}{{model_name="m",target_model_name="m-2",le="1.5"}} 0',
        f'{duration}{{model_name="m",target_model_name="m-2",le="2"}} 1',
        'inference_pool_per_pod_queue_size{model_server_pod="p0-rank-0",name="pool"} 3',
        'llm_d_epp_per_endpoint_queue_size{model_server_endpoint="p0-rank-0",name="pool"} 3',
        'inference_extension_scheduler_attempts_total{namespace="ns",pod_name="p0",port="8000",'
        'status="success",target_model_name="m-2"} 1',
        'inference_extension_model_rewrite_decisions_total{model_name="m",model_rewrite_name="canary",'
        'target_model="m-2"} 1',
        'inference_extension_plugin_duration_seconds_count{extension_point="Scorer",plugin_name="mine",'
        'plugin_type="test-plugin"} 1',
        "inference_extension_scheduler_e2e_duration_seconds_count 1",
        "inference_extension_prefix_indexer_hit_ratio_sum 0.25",
        'llm_d_epp_prefix_indexer_hit_bytes_sum{plugin_name="mine",plugin_type="test-plugin"} 100',
        'inference_model_ready{model_name="m",pool_name="pool"} 1',
    ):
        assert line in lines
    assert not [line for line in lines if "_created" in line]
    types = [line for line in lines if line.startswith("# TYPE")]
    assert len(types) == len(set(types))


def test_bucket_bounds_are_spelled_as_go_does():
    rig = Rig()
    rig.serve()
    page = rig.page()
    sizes = [sample.labels["le"] for sample in page.find("inference_objective_request_sizes_bucket")]
    assert sizes[0] == "64"
    assert sizes[13:15] == ["524288", "1.048576e+06"]
    assert sizes[-2:] == ["1.073741824e+09", "+Inf"]
    ratios = [
        sample.labels["le"] for sample in page.find("inference_extension_prefix_indexer_hit_ratio_bucket")
    ]
    assert ratios == ["0", *(f"0.{i}" for i in range(1, 10)), "1", "+Inf"]


def test_buckets_are_the_contracts(shared):
    text = (shared / "contract/metrics.md").read_text()
    ours = {"LAT": series.DURATION, "OUT": series.OUTPUT_TOKENS, "NTPOT": series.NORMALIZED_PER_TOKEN}
    for name, bounds in (ours | {"FAST": series.FAST}).items():
        assert bounds == tuple(map(float, re.search(rf"\| {name} \| (.*) \|", text)[1].split()))


def test_an_upstream_prefix_scorer_fills_the_indexer_series():
    rig = Rig(*ALL)
    text = """
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins: [{type: prefix-cache-scorer, parameters: {autoTune: false, blockSizeTokens: 25}}]
"""
    rig.configured.reload(text)
    rig.serve()
    rig.serve()
    page = rig.page()
    for prefix in ("inference_extension_prefix_indexer", "llm_d_epp_prefix_indexer"):
        suffixes = ("size", "hit_ratio_count", "hit_ratio_sum", "hit_bytes_sum")
        assert [page.value(f"{prefix}_{suffix}") for suffix in suffixes] == [4, 2, 1, 400]


def test_only_the_chosen_schemes_go_out():
    rig = Rig("llm-d")
    rig.serve()
    names = rig.page().names
    assert {"llm_d_epp_request_total", "epp_stale_endpoints", "process_cpu_seconds_total"} <= names
    assert not [name for name in names if name.startswith("inference_")]
    with pytest.raises(SetupError, match="'istio'; choose from gie, llm-d"):
        Rig("istio")


def test_errors_by_code():
    rig = Rig()
    rig.serve(status=503)
    rig.serve(status=404)
    rig.route().release(complete=False)
    with pytest.raises(Rejected):
        rig.route("filtered")
    rig.router.refused(Request(body_bytes=13), Rejected(Code.BAD_REQUEST, "not JSON"))
    rig.router.refused(Request(), Rejected(Code.TOO_LARGE, "too long"))
    page = rig.page()
    errors = page.find("inference_objective_request_error_total")
    assert {(s.labels["model_name"], s.labels["error_code"]): s.value for s in errors} == {
        ("m", "ModelServerError"): 1,
        ("filtered", "ResourceExhausted"): 1,
        ("", "BadRequest"): 1,
        ("", "RequestTooLarge"): 1,
    }
    assert page.value("inference_objective_request_total") == 3
    assert page.value("inference_objective_running_requests") == 0
    assert page.value("inference_objective_request_duration_seconds_count") == 2
    assert page.value("epp_request_ttft_seconds_count") is None
    assert page.value("inference_extension_scheduler_attempts_total", status="failure", pod_name="") == 1
    outcomes = {s.labels["outcome"]: s.value for s in page.find("epp_requests_finished_total")}
    assert outcomes == {"completed": 0, "refused": 1, "failed": 1, "aborted": 1}


def test_bodiless_requests_are_left_out():
    rig = Rig()
    rig.route("", api="", body_bytes=0).release(complete=True)
    rig.store.set_endpoints([])
    with pytest.raises(Rejected):
        rig.route("", api="", body_bytes=0)
    assert not [name for name in rig.page().names if "objective" in name or "scheduler" in name]


def test_faults_and_mismatches():
    rig = Rig()
    for served in ("127.0.0.1:8000", "127.0.0.2:8000", "127.0.0.9:8000", ""):
        with completed(rig.route("faulty")) as booking:
            booking.respond(200, served)
    page = rig.page()
    assert page.value("epp_served_endpoint_mismatches_total") == 2
    assert page.value("epp_plugin_faults_total", plugin_name="mine", extension_point="Scorer") == 4
    assert page.value("epp_request_ttft_seconds_count", streaming="false") == 4


def test_pool_gauges_cover_fresh_endpoints_and_known_values():
    rig = Rig(*ALL, endpoints=4)
    a, b, stale, _ = rig.store.endpoints
    a.metrics = Metrics(at=rig.now, waiting=2, running=1, kv_usage=0.5)
    b.metrics = Metrics(at=rig.now - 5, interval=2, waiting=6, running=2)
    stale.metrics = Metrics(at=rig.now - 5, interval=1, waiting=100, running=100, kv_usage=1)
    rig.route()
    page = rig.page()
    assert page.value("inference_pool_ready_pods", name="pool") == 2
    assert page.value("epp_stale_endpoints") == 2
    assert page.value("inference_pool_average_queue_size") == 4
    assert page.value("llm_d_epp_std_dev_queue_size") == 2
    assert page.value("inference_pool_average_running_requests") == 1.5
    assert page.value("inference_pool_average_kv_cache_utilization") == 0.5
    assert [s.value for s in page.find("inference_pool_per_pod_queue_size")] == [2, 6, 100]
    assert [s.value for s in page.find("epp_endpoint_inflight_requests")] == [1, 0, 0, 0]
    rig.now += 60
    assert rig.page().value("inference_pool_ready_pods") == 0
    assert rig.page().value("inference_pool_average_queue_size") is None


def test_model_ready_follows_rules_and_endpoints():
    rig = Rig()
    rig.store.models.set_inference_models([Rule("a", "adapter")])
    rig.store.models.set_rewrites([Rule("b", "exact", [("x", 1)]), Rule("c", None, [("y", 1)])])

    def ready():
        return {s.labels["model_name"]: s.value for s in rig.page().find("inference_model_ready")}

    assert ready() == {"adapter": 1, "exact": 1}
    rig.store.set_endpoints([])
    assert ready() == {"adapter": 0, "exact": 0}
    rig.store.models.set_inference_models([])
    assert ready() == {"exact": 0}


def test_a_departed_endpoint_leaves_no_series():
    rig = Rig(*ALL)
    rig.store.endpoints[0].metrics = Metrics(at=rig.now, waiting=1, kv_usage=0.1)
    booking = rig.route()
    assert '"p0' in rig.page().text
    rig.store.set_endpoints(rig.store.endpoints[1:])
    booking.release(complete=True)
    assert '"p0' not in rig.page().text


def count_series(rig, name):
    """Parses only one name's lines: the whole page has hundreds of thousands."""
    text = b"".join(piece for piece in rig.telemetry.pieces() if piece.startswith(name.encode()))
    return Samples(text.decode())


def test_names_that_clients_choose_are_capped_and_configured_ones_are_not():
    rig = Rig()
    rig.route("early")
    for i in range(MAX_ROWS + 200):
        rig.route(f"junk{i}")
    rig.store.models.set_inference_models([Rule("a", "plain"), Rule("b", "split", [("v2", 1)])])
    for model in ("early", "plain", "split", "v2"):
        rig.route(model)
    rig.route("plain", target_model="chosen-by-header")
    name = "inference_objective_request_total"
    page = count_series(rig, name)
    assert len(page.samples) == MAX_ROWS + 5
    assert page.value(name, model_name="other", target_model_name="other") == 201
    assert page.value(name, model_name="early") == 2
    for model, target in (("plain", "plain"), ("split", "v2"), ("v2", "v2"), ("plain", "other")):
        assert page.value(name, model_name=model, target_model_name=target) == 1
    attempts = count_series(rig, "inference_extension_scheduler_attempts_total").samples
    assert len(attempts) == 103
    assert sum(sample.value for sample in attempts) == MAX_ROWS + 206


def test_fairness_ids_are_capped_without_losing_the_model():
    rig = Rig("llm-d")
    for i in range(MAX_ROWS + 5):
        rig.route(fairness_id=f"user{i}")
    rig.route("later")
    page = count_series(rig, "llm_d_epp_request_total")
    assert len(page.samples) == MAX_ROWS + 2
    assert page.value("llm_d_epp_request_total", model_name="m", fairness_id="other") == 5
    assert page.value("llm_d_epp_request_total", model_name="later", fairness_id="default-flow") == 1


@pytest.mark.parametrize(
    ("model", "label"),
    [('a"} 1\\', None), ("modèle/模型", None), ("a\nb", "other"), ("\ud800", "other"), ("x" * 257, "other")],
    ids=range(5),
)
def test_a_model_name_stays_text(model, label):
    rig = Rig(*ALL)
    rig.serve(model, fairness_id=model)
    (sample,) = rig.page().find("llm_d_epp_request_total")
    assert sample.labels["model_name"] == sample.labels["fairness_id"] == (label or model)


def test_supplied_values_are_read_at_each_scrape_and_cannot_break_the_page():
    rig = Rig()
    ages = {"Pod": 1.5}
    rig.telemetry.supply({"open_streams": lambda: 1 / 0, "leader": lambda: None})
    rig.telemetry.supply({"scrapes": lambda: 7, "informer_age": lambda: ages})
    ages["Pod"] = 2.5
    page = rig.page()
    assert page.value("epp_informer_age_seconds", kind="Pod") == 2.5
    assert page.value("epp_scrapes_total") == 7
    assert not page.names & {"epp_open_streams", "epp_leader"}
    with pytest.raises(KeyError, match="need a row"):
        rig.telemetry.supply({"unlisted": lambda: 1})


def test_requests_and_departures_during_a_scrape_leave_a_sound_page():
    rig = Rig(*ALL, endpoints=200)
    rig.serve()
    pieces = []
    for i, piece in enumerate(rig.telemetry.pieces()):
        pieces.append(piece)
        if i % 10 == 0 and i < 300:
            rig.serve(f"m{i}")
            rig.store.set_endpoints(rig.store.endpoints[1:])
    page = Samples(b"".join(pieces).decode())
    name = "inference_objective_input_tokens"
    assert page.value(f"{name}_bucket", le="+Inf") == page.value(f"{name}_count") > 1


class Ledger(Observer):
    def released(self, lease):
        raise RuntimeError("broken")


@register("test-broken-watcher")
class BrokenWatcher(Observer):
    def __init__(self, context: Context):
        context.shared(Ledger, Ledger)

    def arrived(self, request):
        # Without a queue, the detector is asked only about requests that may be shed.
        request.priority = -1

    def booked(self, lease):
        raise RuntimeError("broken")

    def saturation(self, endpoints):
        return float("nan")


@pytest.mark.parametrize("gates", ["", "flowControl"])
def test_faults_of_observers_and_detectors_are_counted_under_their_config_names(gates):
    text = f"""
    apiVersion: llm-d.ai/v1alpha1
    kind: EndpointPickerConfig
    featureGates: [{gates}]
    plugins: [{{name: watcher, type: test-broken-watcher}}, {{type: queue-scorer}}]
    flowControl: {{saturationDetector: {{pluginRef: watcher}}}}
    """
    rig = Rig()
    rig.configured.reload(text)

    def faults():
        labels = {"plugin_name": "watcher", "plugin_type": "test-broken-watcher"}
        found = rig.page().find("epp_plugin_faults_total", **labels)
        return {sample.labels["extension_point"]: sample.value for sample in found}

    assert faults() == {"Observer": 0, "SaturationDetector": 0}
    submit(rig.router, Request(api="chat", body_bytes=9), (bookings := []).append)
    bookings[0].release(complete=True)
    assert faults() == {"Observer": 2, "SaturationDetector": 1}


def test_requests_with_targets_are_counted_by_result():
    rig = Rig()
    rig.serve()
    assert not rig.page().find("epp_slo_requests_total")
    rig.serve(ttft_target_s=0.6, tpot_target_s=0.6)
    rig.serve(ttft_target_s=0.4)
    rig.serve(tpot_target_s=0.4)
    rig.telemetry.abandoned(Request(model="m", target_model="m", arrived=rig.now - 2, ttft_target_s=1))
    rig.serve(status=429, ttft_target_s=1)
    with pytest.raises(Rejected):
        rig.route("filtered", ttft_target_s=1)
    invalid = Request(api="chat", headers={"x-slo-ttft-ms": "-1"})
    read_targets(invalid)
    route(rig.router, invalid)
    page = rig.page()
    counts = [page.value("epp_slo_requests_total", result=result) for result in ("met", "missed", "refused")]
    assert counts == [1, 3, 2]
    assert page.value("epp_slo_invalid_headers_total") == 1


@pytest.mark.parametrize("length", [8, 250])
def test_the_page_at_the_label_caps_is_small_enough_to_scrape_and_loses_no_observation(length):
    rig = Rig("gie", "llm-d")
    rig.store.models.set_inference_models([Rule("a", "chosen")])
    names = [f"{i:0{length}}" for i in range(MAX_ROWS)]
    for i, name in enumerate(names):
        rig.serve(name, fairness_id=name if i % 2 else "default-flow")
        rig.serve(name, fairness_id=name[::-1])
    rig.serve("chosen")
    text = rig.telemetry.render().decode()
    print(len(text) / 2**20, text.count("\n"))
    assert len(text) < 16 << 20
    for name in ("inference_objective_request_duration_seconds", "llm_d_epp_request_duration_seconds"):
        page = Samples("\n".join(re.findall(f"(?m)^{name}_count.*", text)))
        assert page.value(f"{name}_count") == 2 * MAX_ROWS + 1
        assert [page.value(f"{name}_count", model_name=m) for m in (names[0], names[-1], "chosen")] == [
            2,
            None,
            1,
        ]
