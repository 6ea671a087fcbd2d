"""The plugins of flow control: ordering, fairness and saturation."""
