"""Fuzz targets: functions that take any bytes, and raise if the product gets them wrong."""

from importlib import import_module

TARGETS = {
    "framing": "transport",
    "frames": "transport",
    "chunks": "stream",
    "exchange": "stream",
    "request": "bodies",
    "large_request": "bodies",
    "any_api": "bodies",
    "upload": "bodies",
    "request_target": "bodies",
    "events": "bodies",
    "rewrite": "bodies",
    "restore": "bodies",
    "usage": "bodies",
    "grpc_frames": "grpc_bodies",
    "page": "scraping",
    "kv_message": "kv_events",
    "selector": "settings",
    "flags": "settings",
    "config": "settings",
    "endpoints": "settings",
}
"""The module of each."""


def load(name):
    return getattr(import_module(f"tests.fuzz.{TARGETS[name]}"), name)
