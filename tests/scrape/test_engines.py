import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from epp.config.resolved import EngineSpec, MetricSpec, ScrapeSettings
from epp.core.types import Metrics
from epp.scrape.engines import EngineMappings
from epp.scrape.page import Page

GIE_LABEL = "inference.networking.k8s.io/engine-type"


def read(page, labels=None, **settings):
    page = Page(page.encode() if isinstance(page, str) else page)
    engine = EngineMappings(ScrapeSettings(**settings)).detect(page, labels or {})
    return engine and engine.read(page)


def oracle(text, name):
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return [(s.labels, s.value) for s in samples if s.name == name and abs(s.value) < float("inf")]


NAMES = ["vllm:waiting", "vllm:waiting_by_reason", "ray_vllm:waiting", "waiting"]
label_values = st.lists(st.sampled_from([*'"\\\n{},= #né', "vllm:waiting 9", "\nvllm:waiting 9"]), max_size=5)


@st.composite
def lines(draw):
    name = draw(st.sampled_from(NAMES))
    if draw(st.integers(0, 5)) == 0:
        return draw(st.sampled_from(["", f"# HELP {name} {name} 3", f"# TYPE {name} gauge", f"#{name} 4"]))
    labels = draw(st.dictionaries(st.sampled_from(["a", "b", "waiting"]), label_values.map("".join)))
    escaped = {k: v.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") for k, v in labels.items()}
    pairs = draw(st.sampled_from([",", ", "])).join(f'{k}="{v}"' for k, v in escaped.items())
    braces = draw(st.sampled_from([f"{{{pairs}}}", f"{{{pairs},}}"] if pairs else ["", "{}"]))
    value = draw(st.floats().map(repr) | st.sampled_from(["3", "+Inf", "NaN", "1.7e+09", "-1"]))
    indent, gap, stamp = (draw(st.sampled_from(c)) for c in (["", " "], [" ", "  "], ["", " 1700000000000"]))
    return f"{indent}{name}{braces}{gap}{value}{stamp}"


@given(st.lists(lines(), max_size=8), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_the_byte_search_agrees_with_the_full_parser(lines, newline, ended):
    text = newline.join(lines) + newline * ended
    for name in NAMES:
        assert Page(text.encode()).find(MetricSpec(name)) == oracle(text, name)


def test_the_byte_search_agrees_with_the_full_parser_on_real_pages(shared):
    pages = sorted((shared / "samples/metrics").glob("*.txt"))
    assert len(pages) >= 11
    for path in pages:
        text = path.read_text()
        expected = {}
        for family in text_string_to_metric_families(text):
            for sample in family.samples if family.type == "gauge" else ():
                if sample.value == sample.value:
                    expected.setdefault(sample.name, []).append((sample.labels, sample.value))
        assert expected
        assert {name: Page(text.encode()).find(MetricSpec(name)) for name in expected} == expected


@given(
    st.lists(
        st.sampled_from([b"vllm:num_requests_waiting", b"1e308", *(bytes([c]) for c in b'{}"\\=a, \n1\xff')])
    )
)
def test_no_page_raises(pieces):
    assert read(b"vllm:num_requests_running 1\n" + b"".join(pieces)).running == 1


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("captured-vllm", ("vllm", 3, 2, 0.011019283746556474, 128, 364)),
        ("captured-vllm-lora", ("vllm", 0, 2, 0.0055096418732781816, 128, 364, 1, {"b"})),
        ("captured-vllm-lora-idle", ("vllm", 0, 0, 0, 128, 364, 1)),
        ("vllm-new-a", ("vllm", 0, 0, 0, 16, 144)),
        ("vllm-new-b", ("vllm", 0, 0, 0, 16, 3511)),
        ("vllm-old", ("vllm", 0, 0, 0, 16, 81767, 0)),
        ("sglang-old", ("sglang", 2826, 162, 0.28)),
        ("sglang-new-tail", ("sglang", 0, 0, 0)),
        ("triton-trtllm", ("triton-tensorrt-llm", 1, 1, 0.4875, 64, 6239)),
        ("llamacpp", ("llama.cpp", 0, 0)),
        ("captured-llamacpp", ("llama.cpp", 0, 0)),
    ],
)
def test_real_pages_need_no_label(shared, file, expected):
    page = (shared / f"samples/metrics/{file}.txt").read_bytes()
    extras = dict.fromkeys(
        ["max_running", "generated_tokens", "cache_queries", "cache_hits", "process_start"]
    )
    tier = {"offloads": True, "offload_tokens": 2_843_392} if file == "sglang-new-tail" else {}
    assert replace(read(page), at=0, **extras) == Metrics(0, 0, *expected, **tier)


def test_real_vllm_shows_a_host_tier_and_its_speed_but_no_size(shared):
    records = map(json.loads, (shared / "samples/kv-events/10-offload.jsonl").read_text().splitlines())
    lines = next(record["lines"] for record in records if record["kind"] == "metrics")
    metrics = read("\n".join(["vllm:num_requests_running 0", *lines]).encode())
    assert (metrics.offloads, metrics.offload_tokens) == (True, None)
    assert (metrics.cache_queries, metrics.cache_hits) == (326, 160)
    assert metrics.offload_s_per_token == pytest.approx(2.84e-6, rel=0.01)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="9000"} 1', (True, 9000, 12)),
        ('vllm:simple_kv_offload_info{capacity_blocks="100"} 1', (True, 1600, 12)),
        ('vllm:simple_kv_offload_info{capacity_blocks="None"} 1', (False, None, 5)),
        ("vllm:kv_offload_store_bytes_total 0", (True, None, 12)),
        ("lmcache:local_cache_usage 1e9", (True, None, 12)),
        # With no tier, external hits are a prefill server's work.
        ("", (False, None, 5)),
    ],
)
def test_a_slower_tier_and_its_hits(line, expected):
    page = f"""vllm:num_requests_running 0
vllm:cache_config_info{{block_size="16",num_gpu_blocks="10"}} 1
vllm:prefix_cache_hits_total 5
vllm:external_prefix_cache_hits_total 7
{line}"""
    metrics = read(page.encode())
    assert (metrics.offloads, metrics.offload_tokens, metrics.cache_hits) == expected


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("captured-vllm", (None, 35, 2441, 896, 1798189191.98)),
        ("vllm-old", (None, 955, None, None, None)),
        ("sglang-old", (None, 7557572, None, None, None)),
        ("triton-trtllm", (512, None, None, None, None)),
        ("llamacpp", (None, 25352, 121315 + 2252970, 2252970, None)),
    ],
)
def test_real_pages_give_their_limit_and_counters(shared, file, expected):
    m = read((shared / f"samples/metrics/{file}.txt").read_bytes())
    assert (m.max_running, m.generated_tokens, m.cache_queries, m.cache_hits, m.process_start) == expected


@pytest.mark.parametrize(
    "queue", ["grammar", "prefill_prealloc", "prefill_bootstrap", "decode_prealloc", "decode_transfer"]
)
def test_sglangs_other_queues_are_waiting_requests_unless_a_flag_names_the_gauge(queue):
    ranks = "".join(f'sglang:num_{queue}_queue_reqs{{tp_rank="{rank}"}} 50\n' for rank in (0, 1))
    page = f"sglang:num_queue_reqs 1\nsglang:num_running_reqs 2\nmine 7\n{ranks}"
    assert (read(page).waiting, read(page).running) == (51, 2)
    assert read(page, overrides={"waiting": MetricSpec("mine")}).waiting == 7


@pytest.mark.parametrize(("awake", "asleep"), [((1,), False), ((0,), True), ((0, 1), False), ((), False)])
def test_an_engine_sleeps_when_none_of_its_ranks_is_awake(awake, asleep):
    page = 'vllm:num_requests_waiting 0\nvllm:engine_sleep_state{sleep_state="discard_all"} 0\n'
    page += "".join(
        f'vllm:engine_sleep_state{{engine="{i}",sleep_state="awake"}} {n}\n' for i, n in enumerate(awake)
    )
    assert read(page).asleep is asleep
    assert read(page, engines={"vllm": EngineSpec(MetricSpec("vllm:num_requests_waiting"))}).asleep is asleep


FILLER = "".join(f'other_bucket{{le="{n}"}} 0.0\n' for n in range(1000))


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 10**9), min_size=3, max_size=3), st.booleans(), st.booleans()))
)
def test_a_remembered_layout_reads_as_a_new_search_does(scrapes):
    known = Page()
    for (a, b, c), moved, grown in scrapes:
        parts = [f"first {a}\n", FILLER, f'load{{r="0"}} {b}\nload{{r="1"}} {c}\n', FILLER]
        parts += [f'{name}{{model_name="{"m" * 100}"}} 1\n' for name in ("load", "new") if grown]
        text = "".join(parts[1:] + parts[:1] if moved else parts).encode()
        known.load(text)
        for spec in map(MetricSpec, ("first", "load", "new")):
            assert known.find(spec) == Page(text).find(spec)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("vllm:num_requests_waiting 1\nvllm:gpu_cache_usage_perc 0.5", ("vllm", 1, None, 0.5)),
        ("vllm_num_requests_running 1\nvllm_kv_cache_usage_perc 1.02", ("vllm", None, 1, 1)),
        ("sglang_num_queue_reqs 4\nsglang_max_total_num_tokens 900", ("sglang", 4, None, None, 1, 900)),
        ("sglang:token_usage 0\nsglang:page_size 64\nsglang:num_pages 9", ("sglang", None, None, 0, 64, 9)),
        (
            'sglang:token_usage 0\nsglang:cache_config_info{page_size="4",num_pages="9"} 1',
            ("sglang", None, None, 0, 4, 9),
        ),
        (
            "trtllm_num_requests_waiting 1\ntrtllm_num_requests_running 2\ntrtllm_kv_cache_utilization 0.3\n"
            "trtllm_kv_cache_tokens_per_block 32\ntrtllm_kv_cache_max_blocks 500",
            ("trtllm-serve", 1, 2, 0.3, 32, 500),
        ),
        (
            'nv_inference_pending_request_count{model="a"} 2\nnv_inference_exec_count{model="a"} 9000',
            ("triton", 2),
        ),
        ("llamacpp:requests_deferred 3\nllamacpp:requests_processing 2", ("llama.cpp", 3, 2)),
    ],
)
def test_each_engine(page, expected):
    assert replace(read(page), at=0) == Metrics(0, 0, *expected)


@pytest.mark.parametrize("page", ["", "<html>vllm:num_requests_waiting 1</html>", '[{"iter": 1}]', "up 1"])
def test_a_page_of_no_known_engine(page):
    assert read(page) is None


@pytest.mark.parametrize("bad", [" NaN", " +Inf", " -1", " many", "", '{a="b} 1', "{a} 1", " 1e300"])
def test_a_bad_sample_is_dropped_alone(bad):
    metrics = read(
        f"vllm:num_requests_waiting{bad}\nvllm:num_requests_running{bad}\nvllm:kv_cache_usage_perc{bad}\n"
        'vllm:num_requests_running{engine="1"} 4\n'
    )
    assert (metrics.waiting, metrics.running, metrics.kv_usage) == (None, 4, None)


def test_data_parallel_ranks_add_up():
    metrics = read(
        "".join(
            f'vllm:num_requests_waiting{{engine="{rank}"}} {waiting}\n'
            f'vllm:kv_cache_usage_perc{{engine="{rank}"}} {usage}\n'
            f'vllm:cache_config_info{{block_size="16",engine="{rank}",num_gpu_blocks="2000"}} 1\n'
            for rank, (waiting, usage) in enumerate([(0, 0.25), (7, 0.75)])
        )
    )
    assert (metrics.waiting, metrics.kv_usage, metrics.num_blocks) == (7, 0.5, 2000)


def test_a_hybrid_models_cache_is_sized_by_the_tokens_of_each_rank():
    labels = 'block_size="4",kv_cache_size_tokens="100000",num_gpu_blocks="900"'
    metrics = read("".join(f'vllm:cache_config_info{{engine="{rank}",{labels}}} 1\n' for rank in (0, 1)))
    assert metrics.block_size * metrics.num_blocks == 200_000


def test_tensor_parallel_copies_and_priority_parts_count_once():
    page = ""
    for dp, tp in ((0, 0), (0, 1), (1, 2), (1, 3)):
        ranks = f'dp_rank="{dp}",moe_ep_rank="{tp}",pp_rank="0",tp_rank="{tp}"'
        page += f"sglang:max_total_num_tokens{{{ranks}}} 1000\n"
        for priority, count in (("", 5), ("0", 2), ("9", 3)):
            page += f'sglang:num_running_reqs{{priority="{priority}",{ranks}}} {count}\n'
    metrics = read(page)
    assert (metrics.running, metrics.num_blocks) == (10, 2000)


def lora(running, waiting, at):
    labels = f'max_lora="4",running_lora_adapters="{running}",waiting_lora_adapters="{waiting}"'
    return f"vllm:lora_requests_info{{{labels}}} {at}\n"


def test_the_newest_adapter_series_wins_and_names_count_once():
    metrics = read(lora("old", "", 1) + lora("a, b,a", "b,c,", 3) + lora("x", "y", 2) + lora("z", "", "NaN"))
    assert (metrics.max_lora, metrics.running_lora, metrics.waiting_lora) == (4, {"a", "b"}, {"c"})


def test_adapter_series_that_have_piled_up():
    pile = [lora(f"a{i}", "", i) for i in range(6000)]
    assert read("".join(pile)).running_lora == {"a5999"}
    assert read(lora("first", "", 9000) + "".join(pile)).running_lora == {"first"}


def test_labels_and_the_default_engine_are_preferences():
    both = "vllm:num_requests_waiting 1\nvllm:num_requests_running 1\nsglang:num_queue_reqs 2"
    assert read(both).engine == "vllm"
    assert read(both, {GIE_LABEL: "sglang"}).engine == "sglang"
    assert read(both, {GIE_LABEL: "vllm", "llm-d.ai/engine-type": "sglang"}).engine == "sglang"
    assert read(both, {"mine": "sglang", GIE_LABEL: "vllm"}, engine_label="mine").engine == "sglang"
    assert read(both, {GIE_LABEL: "unheard-of"}, default_engine="sglang").engine == "sglang"
    assert read(both, {GIE_LABEL: "triton"}).engine == "vllm"


def test_a_config_adds_replaces_and_turns_off():
    page = 'vllm:num_requests_waiting 1\nvllm:num_requests_running 2\nq{kind="a"} 3\nq{kind="b"} 4'
    spec = EngineSpec(waiting=MetricSpec("q", (("kind", "b"),)))
    assert read("q 1\n" + page.split("\n", 2)[2], engines={"mine": spec}) == Metrics(engine="mine", waiting=4)
    assert read(page, engines={"vllm": spec}) == Metrics(engine="vllm", waiting=4)
    assert read(page, overrides={"waiting": MetricSpec("q"), "running": None}) == Metrics(
        engine="vllm", waiting=7
    )
    assert read("", engines={"none": EngineSpec()}, default_engine="none") == Metrics(engine="none")


def test_paths():
    engines = EngineMappings(ScrapeSettings())
    assert engines.paths({}) == ["/metrics", "/prometheus/metrics"]
    assert engines.paths({GIE_LABEL: "trtllm-serve"}) == ["/prometheus/metrics", "/metrics"]
    assert EngineMappings(ScrapeSettings(path="/stats")).paths({GIE_LABEL: "trtllm-serve"}) == ["/stats"]
