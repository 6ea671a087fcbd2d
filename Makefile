PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile

.PHONY: help demo test lint format protos protos-check envoy-configs requirements test-real test-vllm image-test kind-e2e \
	bench-routing bench-regret bench-live bench-peers bench-prefill-heavy bench-overhead bench-replicas bench-limits bench-capacity bench-events soak fuzz

help: ## List the targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 22

$(VENV)/dev: requirements/dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --require-hashes -r requirements/dev.txt
	$(PIP) --no-deps --no-build-isolation -e .
	@touch $@

demo: $(VENV)/dev ## Run the picker, Envoy and simulated model servers on loopback
	@$(BIN)/epp demo $(ARGS)

test: $(VENV)/dev ## Run every test, fetching the programs that they need
	$(BIN)/python -m epp.tools.testbed.fetch
	$(BIN)/pytest -n 3 --dist loadfile $(ARGS)

lint: $(VENV)/dev protos-check ## Run ruff, mypy and import-linter, and check the generated stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/dev ## Format the code
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

protos: $(VENV)/dev ## Generate src/epp/_proto from protos/
	$(BIN)/python -m grpc_tools.protoc -I protos --python_out=src --pyi_out=src protos/epp/_proto/*.proto

protos-check: $(VENV)/dev
	@out=$$(mktemp -d) && trap 'rm -r $$out' EXIT && \
	$(BIN)/python -m grpc_tools.protoc -I protos --python_out=$$out --pyi_out=$$out protos/epp/_proto/*.proto && \
	diff -r -x __init__.py -x __pycache__ $$out/epp/_proto src/epp/_proto || \
	{ echo "The generated stubs are out of date: run 'make protos'."; exit 1; }

envoy-configs: $(VENV)/dev ## Generate config/envoy/ and the chart's sidecar config from src/epp/tools/envoy
	$(BIN)/python -m tests.support.envoy_examples

COMPILE := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate
requirements: ## Pin the dependencies again (needs uv)
	$(COMPILE) pyproject.toml --all-extras --group dev -o requirements/dev.txt
	$(COMPILE) pyproject.toml --extra cel --extra tracing -c requirements/dev.txt -o requirements/runtime.txt

test-real: $(VENV)/dev ## Route conversations to two real llama.cpp servers
	$(BIN)/python -m tests.real $(ARGS)

test-vllm: $(VENV)/dev ## Check cache predictions against real vLLM on a CPU, whose paths go in ARGS
	$(BIN)/python -m tests.vllm $(ARGS)

image-test: $(VENV)/dev ## Build the image with buildah and route a request through it
	$(BIN)/python -m tests.image $(ARGS)

kind-e2e: $(VENV)/dev ## Run the multi-port test through a Gateway in a kind cluster (needs Docker)
	$(BIN)/python -m tests.kind $(ARGS)

bench-routing: $(VENV)/dev ## Compare routing policies in the simulator
	$(BIN)/python -m benchmarks.routing $(ARGS)

bench-regret: $(VENV)/dev ## Search the simulator for cases where the default policy trails simple rules
	$(BIN)/python -m benchmarks.regret $(ARGS)

bench-live: $(VENV)/dev ## Compare routers live, in front of simulated model servers
	$(BIN)/python -m benchmarks.live $(ARGS)

bench-peers: $(VENV)/dev ## Compare with the real GIE and llm-d, whose paths go in ARGS
	$(BIN)/python -m benchmarks.peers $(ARGS)

bench-prefill-heavy: $(VENV)/dev ## Run the prefill-heavy profile against a baseline
	$(BIN)/python -m benchmarks.prefill_heavy $(ARGS)

bench-overhead: $(VENV)/dev ## Measure the picker's CPU, memory and added latency; ARGS="--against PATH" compares two builds
	$(BIN)/python -m benchmarks.overhead $(ARGS)

bench-replicas: $(VENV)/dev ## Measure replicas that share their state through Valkey
	$(BIN)/python -m benchmarks.replicas $(ARGS)

bench-capacity: $(VENV)/dev ## Check calibrate and plan on servers whose figures they are not told
	$(BIN)/python -m benchmarks.capacity $(ARGS)

bench-limits: $(VENV)/dev ## Measure how time and memory grow with the input
	$(BIN)/python -m benchmarks.limits $(ARGS)

bench-events: $(VENV)/dev ## Measure the CPU that KV events from 100 busy pods take
	$(BIN)/python -m benchmarks.kv_events $(ARGS)

soak: $(VENV)/dev ## Run 20 minutes of traffic and faults through Envoy and an API server
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz: $(VENV)/dev ## Run a coverage-guided fuzzer on the parsers
	$(BIN)/python -m tests.fuzz $(ARGS)
