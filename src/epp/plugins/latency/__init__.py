"""Upstream's plugins for latency objectives. They keep its formulas, and take predictions from the cost model."""
