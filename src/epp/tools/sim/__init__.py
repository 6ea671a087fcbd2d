"""Simulated GPUs: an engine model, workloads for it, and the tools that run them in virtual or real time."""
