"""Our picker beside the real GIE, llm-d and Envoy, on llm-d-inference-sim."""
