"""`make test-vllm`: the picker and Envoy in front of real vLLM on a CPU."""
