"""Go's durations and Kubernetes' quantities, as flags and configs spell them."""

import re
from decimal import Decimal

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_SPAN = re.compile(f"{_NUMBER}({'|'.join(_SECONDS)})")
_QUANTITY = re.compile(rf"\+?{_NUMBER}(?:[eE]([+-]?\d\d?)|([kKMGTPE])(i?))?B?")


def parse_duration(text: str) -> float:
    """Seconds, from `50ms`, `1m30s` or `0`."""
    spans = text.removeprefix("+")
    if spans != "0" and (not spans or _SPAN.sub("", spans)):
        raise ValueError(f"{text!r} is not a duration; write it with a unit, as in 50ms, 30s or 1m30s")
    return float(sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(spans)))


def parse_quantity(text: str) -> int:
    """A count, from `1k`, `64Mi`, `10MiB` or `1e6`."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a quantity; write it as in 1000, 1k, 64Mi or 25MB")
    number, exponent, prefix, binary = match.groups()
    power = "KMGTPE".index(prefix.upper()) + 1 if prefix else 0
    return int(Decimal(number).scaleb(int(exponent or 0)) * (1024 if binary else 1000) ** power)
