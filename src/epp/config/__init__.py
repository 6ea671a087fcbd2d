"""Reads an `EndpointPickerConfig` of any dialect, and builds what it describes."""

from epp.config.builder import ConfiguredRouter, WiredRouter, build_router
from epp.config.loader import build
from epp.config.source import read_file

__all__ = ["ConfiguredRouter", "WiredRouter", "build", "build_router", "read_file"]
