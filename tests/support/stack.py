"""What an end-to-end test imports: the picker and Envoy as real processes, and scripted model servers.

with (
    ModelServers(2) as servers,
    Picker("--endpoints", servers.endpoints) as picker,
    Envoy(picker) as envoy,
):
    response = envoy.client.post("/v1/completions", json={"model": "m", "prompt": "hi"})
    assert servers.served(response).requests[-1].json()["prompt"] == "hi"
"""

import base64

import psutil
from google.protobuf import json_format, struct_pb2

from epp.tools.testbed.process import free_port
from epp.tools.testbed.programs import SUBSET_HEADER, Envoy, Picker
from epp.tools.testbed.samples import Samples
from tests.support.model_server import ModelServer, ModelServers

__all__ = ["Envoy", "ModelServer", "ModelServers", "Picker", "Samples", "alive", "free_port", "subset_hint"]


def subset_hint(value):
    """Request headers that make `Envoy` send a subset hint: a list of addresses, or any other JSON value."""
    message = json_format.ParseDict(value, struct_pb2.Value())
    return {SUBSET_HEADER: base64.b64encode(message.SerializeToString()).decode()}


def alive(pid):
    """False for a zombie too, since a container may have nothing that reaps orphans."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
