"""Endpoints that a user lists by hand."""

import asyncio
import ipaddress
import re
from collections.abc import Mapping
from functools import partial

from epp.core.addresses import join_address
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.types import Endpoint
from epp.discovery.dns import REFRESH_INTERVAL_S, HostNames, Resolve, look_up

_ADDRESS = re.compile(r"(?:\[([^\]]*:[^\]]*)\]|([^:/\[\]]+)):([^:/]*)")
_NAMED = re.compile(r"[\w.-]+=", re.ASCII)
_ITEM = re.compile(r"(?:\{[^}]*\}?|[^\s,{])+")
_LABELLED = re.compile(r"([^{}]*)(?:\{([^{}]*)\})?")
_LABEL = re.compile(r"""([\w./-]+)\s*=\s*(["']?)([\w.-]*)\2""", re.ASCII)
_LABELS_HINT = "labels go in braces, as in '127.0.0.1:8000{zone=west,tier=gold}'"
# A name's last part must start with a letter. Otherwise a mistyped IP address would be looked up in DNS.
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[A-Za-z][\w-]{0,62}\.?", re.ASCII)


class EndpointList:
    """Fills the datastore from `--endpoints` at once. `run` then follows the addresses of its host names."""

    def __init__(self, store: Datastore, text: str, dns_interval_s: float = REFRESH_INTERVAL_S) -> None:
        self._store = store
        self._parse = partial(parse_endpoints, text)
        self._names = HostNames()
        self.error = self._names.error
        self._dns_interval_s = dns_interval_s
        store.set_endpoints(self._names.resolving(self._parse))
        store.synced = True

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._dns_interval_s)
            if await self._names.refresh():
                self._store.set_endpoints(self._names.resolving(self._parse))


def parse_endpoints(text: str, resolve: Resolve = look_up) -> list[Endpoint]:
    """Reads `[name=]server[{key=value,...}],...`, as `--endpoints` takes it. A server is `host:port` or a URL."""
    found: dict[str, Endpoint] = {}
    names: set[str] = set()
    if "@" in text:
        # Checked first, because the other errors quote the list.
        raise SetupError(
            "--endpoints: remove the user and password from the URL; clients send their own keys"
        )
    for item in split_items(text):
        try:
            server, labels = split_labels(item)
            name, address = server.split("=", 1) if _NAMED.match(server) else ("", server)
            if name and name in names:
                raise ValueError(f"the name {name} is taken; give each server its own")
            names.add(name)
            for endpoint in endpoints_at(*_host_and_port(address, item), name, resolve=resolve):
                kept = found.setdefault(endpoint.address, endpoint)
                kept.labels = {**kept.labels, **labels}
        except ValueError as error:
            raise SetupError(f"--endpoints: {item!r}: {error}") from None
    if not found:
        raise SetupError("--endpoints is empty; write HOST:PORT,HOST:PORT,...")
    return list(found.values())


def split_items(text: str) -> list[str]:
    """Splits a list at the commas and spaces that are outside braces."""
    return _ITEM.findall(text)


def split_labels(item: str) -> tuple[str, dict[str, str]]:
    """Splits `thing{key=value,...}` into the thing and its labels. As in PromQL, a value may be quoted."""
    if not (match := _LABELLED.fullmatch(item)):
        raise ValueError("labels go in one pair of braces at the end, as in {zone=west,tier=gold}")
    labels: dict[str, str] = {}
    for pair in filter(None, map(str.strip, (match[2] or "").split(","))):
        if not (label := _LABEL.fullmatch(pair)):
            raise ValueError(
                f"{pair!r} is not a label; write KEY=VALUE with letters, digits, '-', '_' and '.', "
                "and '/' too in the key"
            )
        if labels.setdefault(label[1], label[3]) != label[3]:
            raise ValueError(f"the label {label[1]} has two values")
    return match[1], labels


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= 65535:
        raise ValueError(f"{text!r} is not a port; write a number from 1 to 65535")
    return int(text)


def endpoints_at(
    host: str,
    port: int,
    name: str = "",
    namespace: str = "",
    labels: Mapping[str, str] | None = None,
    resolve: Resolve = look_up,
) -> list[Endpoint]:
    """Makes an endpoint for each address of the host, since Envoy can only be sent to an IP. May block on DNS."""
    ips = resolve(host) if _HOST_NAME.fullmatch(host) else [_ip_address(host)]
    name = name or join_address(host, port)
    endpoints = []
    for ip in ips:
        own = name if len(ips) == 1 else f"{name}@{ip}"
        # The UID leaves the IP out, so that a server keeps its state when its host name gains another.
        endpoints.append(Endpoint(own, ip, port, namespace, own, f"{namespace}/{name}", labels or {}))
    return endpoints


def _ip_address(host: str) -> str:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        raise ValueError(f"{host!r} is neither an IP address nor a host name") from None
    if address.is_unspecified:
        raise ValueError(f"{host} is only for listening; give the server's address, such as 127.0.0.1")
    return str(address)


def _host_and_port(address: str, item: str) -> tuple[str, int]:
    """Reads `host:port`, or a URL such as an SDK takes for its base."""
    scheme, is_url, rest = address.partition("://")
    if is_url:
        if scheme.lower() == "https":
            raise ValueError(
                "model servers are reached in plain HTTP; give the server's http:// URL, or that of a TLS tunnel to it"
            )
        if scheme.lower() != "http":
            raise ValueError(f"a URL must start with http://, not {scheme}://")
        address, _, path = rest.partition("/")
        if path.rstrip("/") not in ("", "v1"):
            raise ValueError(f"requests keep their own paths, so remove /{path} from the URL")
        if ":" not in address.rpartition("]")[2]:
            address += ":80"
    if "=" in address or not (match := _ADDRESS.fullmatch(address)):
        hint = f"; {_LABELS_HINT}" if "=" in item else ""
        raise ValueError(f"write HOST:PORT or a URL, as in [::1]:8000 or http://127.0.0.1:8000{hint}")
    return match[1] or match[2], parse_port(match[3])
