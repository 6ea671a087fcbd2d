"""Starts vLLM on a CPU, with one layer of random weights: its caches are real, and its answers are noise."""

import json
import os
from pathlib import Path

from epp.tools.testbed.process import LOOPBACK, Process, answers, free_port

MODEL = "smol"
BLOCK_TOKENS, DEVICE_BLOCKS, HOST_BLOCKS = 32, 256, 1024
_BLOCK_BYTES = 24_576
"""Of one layer of SmolLM2-135M, in bfloat16."""
_START_S = 900

HOST_TIER = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "spec_name": "HostTier",
        "spec_module_path": "host_tier",
        "cpu_bytes_to_use": HOST_BLOCKS * _BLOCK_BYTES,
    },
}


def start_vllm(stack, venv, model, **more):
    """Returns its port. `more` are further flags, with underscores."""
    port = free_port()
    flags = {
        "model": model,
        "served_model_name": MODEL,
        "host": LOOPBACK,
        "port": port,
        "load_format": "dummy",
        "hf_overrides": {"num_hidden_layers": 1},
        "dtype": "bfloat16",
        "max_model_len": 2048,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 512,
        "block_size": BLOCK_TOKENS,
        "num_gpu_blocks_override": DEVICE_BLOCKS + 1,  # It keeps one for itself.
        "kv_events_config": {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"},
    } | more
    argv = [venv / "bin" / "python", "-m", "vllm.entrypoints.openai.api_server"]
    argv += ["--enforce-eager", "--enable-prompt-tokens-details"]
    for name, value in flags.items():
        argv += [f"--{name.replace('_', '-')}", json.dumps(value) if isinstance(value, dict) else value]
    env = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent),
        "VLLM_HOST_IP": LOOPBACK,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache.
    }
    process = Process("vLLM", argv, stack.directory / "vllm.log", env=env, cwd=stack.directory)
    stack.enter_context(process).wait_until(lambda: answers(port, "/health"), _START_S)
    return port
