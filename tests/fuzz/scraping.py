"""What model servers send to the scraper."""

import math
import re

from prometheus_client.parser import text_string_to_metric_families

from epp.config.resolved import MetricSpec, ScrapeSettings
from epp.scrape.engines import EngineMappings
from epp.scrape.page import Page
from tests.fuzz.target import target

NAME = "vllm:num_requests_waiting"
PAGE = rb"""# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="a \"b\" {c}\\"} 3.0
vllm:num_requests_waiting{engine="1",} 1e1 1700000000
# TYPE vllm:kv_cache_usage_perc gauge
vllm:kv_cache_usage_perc 0.5
vllm:lora_requests_info{max_lora="2",running_lora_adapters="a,b"} 1.7e9
vllm:cache_config_info{block_size="16",num_gpu_blocks="9"} 1
"""
ENGINES = EngineMappings(ScrapeSettings())
# The reference takes much that the format does not allow, so it is asked about well-formed lines only.
_LABEL = r'[a-z][a-z0-9_]*="(?:[^"\\]|\\[\\"n])*"'
WELL_FORMED = re.compile(rf"[a-z][a-z:_]*(?:\{{(?:{_LABEL},)*(?:{_LABEL})?\}})? [-+.0-9a-zA-Z]+(?: [0-9]+)?")


@target(
    [
        PAGE,
        b'sglang:num_queue_reqs{tp_rank="0",priority=""} 1\nsglang:max_total_num_tokens 9\nsglang:page_size 1',
    ],
    [NAME.encode(), *rb'NaN +Inf -1 1e308 \" \\ \n a="b", {}'.split()],
)
def page(data):
    """Any page gives sane metrics, and well-formed lines read as they do for prometheus-client."""
    if engine := ENGINES.detect(Page(data), {}):
        metrics = engine.read(Page(data))
        counts = metrics.waiting, metrics.running, metrics.block_size, metrics.num_blocks, metrics.max_lora
        assert all(n is None or (type(n) is int and n >= 0) for n in counts)
        assert 0 <= (metrics.kv_usage or 0) <= 1
    # A page that is read again, with what was learned of its layout, says the same.
    known = Page(data)
    assert known.find(MetricSpec(NAME)) == known.find(MetricSpec(NAME))
    for line in filter(WELL_FORMED.fullmatch, data.decode(errors="replace").split("\n")):
        try:
            samples = [s for family in text_string_to_metric_families(line) for s in family.samples]
        except (ValueError, OverflowError):
            continue
        wanted = [(s.labels, float(s.value)) for s in samples if s.name == NAME and abs(s.value) < 1e308]
        found = [
            sample for sample in Page(line.encode()).find(MetricSpec(NAME)) if math.fabs(sample.value) < 1e308
        ]
        assert found == wanted
