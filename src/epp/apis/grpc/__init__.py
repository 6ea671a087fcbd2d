"""Reads gRPC model APIs. It is imported at the first such request, and it never changes a byte."""
