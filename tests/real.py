"""`make test-real`: conversations through Envoy and the picker to two real llama.cpp servers."""

import argparse
import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

import httpx
import openai

from epp.core.errors import SetupError
from epp.tools.testbed import fetch
from epp.tools.testbed.process import LOOPBACK, answers, free_port
from epp.tools.testbed.stack import Stack
from epp.tools.testbed.wait import until
from tests.support.stack import Samples

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTER_NEEDS = ["gguf==0.19.0", "huggingface_hub==2.8.0", "ml_dtypes==0.7.0", "safetensors==0.8.0"]
CITIES = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
QUESTIONS = ["What is the capital of {}?", "Name a food that people eat there.", "Name a river there."]


@dataclass
class Turn:
    country: str
    number: int
    server: str
    text: str
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token: float


def fetch_model():
    model = fetch.ROOT / "smollm2-135m-instruct-f16.gguf"
    if not model.exists():
        print(f"Fetching and converting {REPOSITORY} (260 MB, once)", flush=True)
        venv, partial = fetch.ROOT / "gguf-venv", model.with_suffix(".partial")
        converter = Path(__file__).parent / "support" / "gguf_model.py"
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        pip = [venv / "bin" / "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, *CONVERTER_NEEDS], check=True)
        subprocess.run([venv / "bin" / "python", "-I", converter, REPOSITORY, partial], check=True)
        partial.rename(model)
    return model


def start_llama(stack, program, model, name):
    port = free_port()
    # A slot for every conversation, so that the cache's size plays no part. Replies carry the alias.
    argv = [program, "--model", model, "--alias", name, "--host", LOOPBACK, "--port", port]
    argv += ["--parallel", len(CITIES), "--ctx-size", 2048 * len(CITIES), "--threads", 1]
    stack.run(name, [*argv, "--metrics", "--offline", "--no-webui"], lambda: answers(port, "/health"))
    return f"{LOOPBACK}:{port}"


def converse(client, country):
    rng = Random(country)
    notes = " ".join(f"On day {day} we walked {rng.randint(2, 30)} km in {country}." for day in range(1, 31))
    messages, turns = [{"role": "system", "content": f"{country} diary. {notes} Answer briefly."}], []
    for number, question in enumerate(QUESTIONS, 1):
        messages.append({"role": "user", "content": question.format(country)})
        began, first_token, text = time.monotonic(), None, ""
        options = {"max_tokens": 16, "temperature": 0, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(model="smol", messages=messages, stream=True, **options):
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                first_token = first_token or time.monotonic() - began
                text += piece
        messages.append({"role": "assistant", "content": text})
        usage = chunk.usage
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        turns.append(Turn(country, number, chunk.model, text, *counts, first_token))
    return turns


def report(conversations):
    print(f"{'conversation':14}{'turn':6}{'server':9}{'prompt':>7}{'cached':>8}{'first token':>13}  reply")
    for t in (turn for turns in conversations for turn in turns):
        counts = f"{t.prompt_tokens:7}{t.cached_tokens:8}{t.first_token:11.2f} s"
        print(f"{t.country:14}{t.number:<6}{t.server:9}{counts}  {' '.join(t.text.split())[:40]}")
    later = [turn for turns in conversations for turn in turns[1:]]
    cached, total = sum(turn.cached_tokens for turn in later), sum(turn.prompt_tokens for turn in later)
    print(f"\nFollow-up turns: {cached:,} of {total:,} prompt tokens were cached ({cached / total:.0%}).")


def check(conversations, metrics):
    for turns in conversations:
        country = turns[0].country
        assert CITIES[country] in turns[0].text, f"the answer about {country} is wrong: {turns[0].text!r}"
        for before, turn in itertools.pairwise(turns):
            assert turn.server == before.server, f"the conversation about {country} changed servers"
            assert turn.cached_tokens >= 0.9 * before.prompt_tokens, f"the cache missed for {country}"
    everything = [turn for turns in conversations for turn in turns]
    assert len({turn.server for turn in everything}) == 2, "one server got every conversation"
    until(lambda: metrics().value("inference_objective_running_requests") == 0, "requests to be released")
    for series, field in ("input_tokens", "prompt_tokens"), ("output_tokens", "output_tokens"):
        seen = metrics().value(f"inference_objective_{series}_sum")
        sent = sum(getattr(turn, field) for turn in everything)
        assert seen == sent, f"the picker counted {seen} {series}, and the client {sent}"
    queues = metrics().find("inference_pool_per_pod_queue_size")
    assert len(queues) == 2, "the picker did not read both servers' metrics"


def main():
    parser = argparse.ArgumentParser(prog="make test-real ARGS=...", description=__doc__)
    parser.add_argument("--config-file", help="a config for the picker (default: the built-in one)")
    config = parser.parse_args().config_file
    program = fetch.tool("llama-server")
    model = fetch_model()
    with Stack() as stack, ThreadPoolExecutor(len(CITIES)) as threads:
        addresses = [start_llama(stack, program, model, f"llama-{name}") for name in "ab"]
        picker = stack.picker(addresses, *(["--config-file", config] if config else []))
        http = stack.enter_context(httpx.Client(timeout=600, trust_env=False))
        url = f"{stack.envoy(picker).url}/v1"
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=600, http_client=http)
        conversations = list(threads.map(lambda country: converse(client, country), CITIES))
        report(conversations)
        check(
            conversations, lambda: Samples(http.get(f"http://{LOOPBACK}:{picker.metrics_port}/metrics").text)
        )
    print("Passed.")


if __name__ == "__main__":
    try:
        main()
    except (SetupError, fetch.ToolError, subprocess.CalledProcessError) as error:
        sys.exit(f"test-real: {error}")
