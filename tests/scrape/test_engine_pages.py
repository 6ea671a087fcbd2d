"""A small page in each engine's form. Each also has look-alike series, which must not be read."""

import pytest

from epp.config.resolved import ScrapeSettings
from epp.core.types import Metrics
from epp.scrape.engines import EngineMappings
from epp.scrape.page import Page

VLLM_OLD = """\
# TYPE vllm:cache_config_info gauge
vllm:cache_config_info{block_size="16",num_cpu_blocks="70",num_gpu_blocks="900",num_gpu_blocks_override="None"} 1.0
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{model_name="org/m"} 5.0
vllm:num_requests_swapped{model_name="org/m"} 9.0
vllm:num_requests_waiting{model_name="org/m"} 3.0
vllm:cpu_cache_usage_perc{model_name="org/m"} 0.75
vllm:gpu_cache_usage_perc{model_name="org/m"} 0.25
vllm:lora_requests_info{max_lora="4",running_lora_adapters="a,b",waiting_lora_adapters="c"} 1.70000002e+09
vllm:lora_requests_info{max_lora="4",running_lora_adapters="gone",waiting_lora_adapters=""} 1.70000001e+09
"""
VLLM_NEW = """\
# HELP vllm:num_requests_waiting 99 is no sample.
# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="org/m"} 3.0
vllm:num_requests_waiting{engine="1",model_name="org/m"} 4.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="org/m",reason="capacity"} 2.0
vllm:num_requests_running{engine="0",model_name="org/m"} 5.0
vllm:num_requests_running{engine="1",model_name="org/m"} 6.0
vllm:kv_cache_usage_perc{engine="0",model_name="org/m"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="org/m"} 0.5
vllm:cache_config_info{block_size="32",engine="0",kv_cache_size_tokens="6400",num_gpu_blocks="999"} 1.0
vllm:cache_config_info{block_size="32",engine="1",kv_cache_size_tokens="6400",num_gpu_blocks="999"} 1.0
"""
SGLANG = """\
# TYPE sglang:num_running_reqs gauge
sglang:num_running_reqs{model_name="m",pp_rank="0",tp_rank="0"} 5.0
sglang:num_running_reqs{model_name="m",pp_rank="0",tp_rank="1"} 5.0
sglang:num_queue_reqs{model_name="m",pp_rank="0",tp_rank="0"} 3.0
sglang:num_queue_reqs{model_name="m",pp_rank="0",tp_rank="1"} 3.0
sglang:num_grammar_queue_reqs{model_name="m",pp_rank="0",tp_rank="0"} 9.0
sglang:swa_token_usage{model_name="m",pp_rank="0",tp_rank="0"} 0.75
sglang:token_usage{model_name="m",pp_rank="0",tp_rank="0"} 0.25
sglang:max_total_num_tokens{model_name="m",pp_rank="0",tp_rank="0"} 6400.0
sglang:page_size{model_name="m",pp_rank="0",tp_rank="0"} 64.0
"""
TRTLLM_SERVE = """\
# TYPE trtllm_num_requests_waiting gauge
trtllm_num_requests_waiting{model_name="m"} 3.0
trtllm_num_requests_running{model_name="m"} 5.0
trtllm_kv_cache_hit_rate{model_name="m"} 0.75
trtllm_kv_cache_utilization{model_name="m"} 0.25
trtllm_kv_cache_tokens_per_block{model_name="m"} 32.0
trtllm_kv_cache_max_blocks{model_name="m"} 900.0
"""
TRITON = """\
# TYPE nv_inference_exec_count counter
nv_inference_exec_count{model="a",version="1"} 9000
# TYPE nv_inference_pending_request_count gauge
nv_inference_pending_request_count{model="a",version="1"} 7
nv_inference_pending_request_count{model="b",version="1"} 1
"""
# The TensorRT-LLM backend adds its series to Triton's own.
TRITON_TRTLLM = f"""{TRITON}\
nv_trt_llm_request_metrics{{model="a",request_type="max",version="1"}} 64
nv_trt_llm_request_metrics{{model="a",request_type="active",version="1"}} 6
nv_trt_llm_request_metrics{{model="a",request_type="scheduled",version="1"}} 5
nv_trt_llm_request_metrics{{model="a",request_type="waiting",version="1"}} 3
nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type="free",model="a",version="1"}} 600
nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type="max",model="a",version="1"}} 800
nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type="fraction",model="a",version="1"}} 0.25
nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type="tokens_per",model="a",version="1"}} 32
"""
LLAMA_CPP = """\
# TYPE llamacpp:requests_processing gauge
llamacpp:requests_processing 5
llamacpp:requests_deferred 3
llamacpp:n_busy_slots_per_decode 1.5
"""

LOAD = {"waiting": 3, "running": 5, "kv_usage": 0.25}
ADAPTERS = {"max_lora": 4, "running_lora": {"a", "b"}, "waiting_lora": {"c"}}
CASES = {
    "vllm-old": (
        VLLM_OLD,
        Metrics(engine="vllm", **LOAD | {"waiting": 3 + 9}, block_size=16, num_blocks=900, **ADAPTERS),
    ),
    "vllm-new": (
        VLLM_NEW,
        Metrics(engine="vllm", waiting=7, running=11, kv_usage=0.375, block_size=32, num_blocks=400),
    ),
    "sglang": (SGLANG, Metrics(engine="sglang", **LOAD | {"waiting": 3 + 9}, block_size=64, num_blocks=100)),
    "trtllm-serve": (TRTLLM_SERVE, Metrics(engine="trtllm-serve", **LOAD, block_size=32, num_blocks=900)),
    "triton": (TRITON, Metrics(engine="triton", waiting=8)),
    "triton-trtllm": (
        TRITON_TRTLLM,
        Metrics(engine="triton-tensorrt-llm", **LOAD, block_size=32, num_blocks=800, max_running=64),
    ),
    "llama.cpp": (LLAMA_CPP, Metrics(engine="llama.cpp", waiting=3, running=5)),
}


@pytest.mark.parametrize(("page", "expected"), CASES.values(), ids=CASES)
def test_an_engine_is_recognised_and_its_page_read(page, expected):
    mapping = EngineMappings(ScrapeSettings()).detect(Page(page.encode()), {})
    assert mapping.read(Page(page.encode())) == expected
    assert mapping.missing(expected) == []
