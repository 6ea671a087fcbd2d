"""Asks an engine for the port on which it publishes KV events."""

import ssl
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from epp.core.types import Endpoint
from epp.scrape.client import Client, ScrapeError

_TIMEOUT_S = 2.0
_PATHS = {"vllm": "/kv_event_sources", "sglang": "/server_info"}


class _VllmSource(Struct):
    endpoint: Annotated[
        str, Meta(pattern=r"^tcp://(\*|[0-9.]+|\[[0-9a-fA-F:.]*\]):[0-9]{1,5}\Z", max_length=512)
    ]
    """With a host name here, the engine connects to some subscriber, and has no port of its own."""


class _SglangSource(Struct):
    endpoint_port_base: int


class _SglangInfo(Struct):
    kv_events: _SglangSource


async def find_event_port(
    endpoint: Endpoint, port: int | None, tls: ssl.SSLContext | None, api_key: str
) -> int | None:
    """None if the engine publishes nothing, or does not say. Raises `OSError` if it gives no answer."""
    if (path := _PATHS.get(engine := endpoint.metrics.engine)) is None:
        return None
    client = Client(endpoint.host, port or endpoint.port, tls, _TIMEOUT_S)
    try:
        status, page = await client.get(path)
        if status in (401, 403) and api_key:
            status, page = await client.get(path, bearer=api_key)
    except ScrapeError as error:
        raise OSError(str(error)) from None
    finally:
        await client.close()
    if status >= 500:
        raise OSError(f"{path} answered {status}")
    return port_in(page, engine, endpoint.rank) if status == 200 else None


def port_in(page: bytes, engine: str, rank: int | None) -> int | None:
    """The port that the engine's answer gives for one rank. Any host in it is ignored."""
    try:
        if engine == "sglang":
            port = msgspec.json.decode(page, type=_SglangInfo).kv_events.endpoint_port_base + (rank or 0)
        else:
            sources = msgspec.json.decode(page, type=dict[int, _VllmSource])
            # It gives its ranks' numbers in the whole deployment, which need not begin with 0.
            (source,) = sources.values() if rank is None else [sources[min(sources) + rank]]
            port = int(source.endpoint.rpartition(":")[2])
    except (msgspec.DecodeError, ValueError, KeyError, RecursionError):
        return None
    return port if 0 < port < 65536 else None
