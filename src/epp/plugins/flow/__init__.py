"""The plugins of flow control and admission: ordering, fairness, usage limits and saturation."""
