"""One spelling for each host and address, so that they can be compared as text."""

import ipaddress


def canonical_host(host: str) -> str:
    """Normalises an IP address, and strips its brackets. A host name is left alone."""
    if ":" not in host:
        return host
    try:
        return str(ipaddress.IPv6Address(host.strip("[]")))
    except ValueError:
        return host


def join_address(host: str, port: int | str) -> str:
    """`host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def canonical_address(text: str) -> str:
    """Normalises `host:port` to compare with `Endpoint.address`, or a bare host with `Endpoint.host`."""
    text = text.strip()
    if text.startswith("[") and "]:" in text:
        host, _, port = text.rpartition(":")
        return join_address(canonical_host(host), port)
    return text if text.count(":") == 1 else canonical_host(text)
