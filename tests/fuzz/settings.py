"""What operators type."""

import re
from contextlib import suppress
from pathlib import Path
from random import Random
from unittest.mock import patch

from epp.cli.flag_table import FLAGS
from epp.cli.flags import parse
from epp.config import build
from epp.core.errors import SetupError
from epp.discovery.file import _parse
from epp.discovery.selector import check_selector
from epp.plugin import Context
from tests.fuzz.target import target


def is_name(text):
    return len(text) <= 63 and bool(re.fullmatch(r"[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?", text))


def is_key(text):
    prefix, slash, name = text.rpartition("/")
    labels = all(re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", label) for label in prefix.split("."))
    return is_name(name) and (not slash or (labels and len(prefix) <= 253))


def is_requirement(tokens):
    match tokens:
        case [key] | ["!", key] | [key, "=" | "==" | "!="]:
            return is_key(key)
        case [key, "=" | "==" | "!=", value]:
            return is_key(key) and is_name(value)
        case [key, "<" | ">", value]:
            return is_key(key) and bool(re.fullmatch("[0-9]{1,18}", value))
        case [key, "in" | "notin", "(", *values, ")"]:
            return is_key(key) and all(
                not v.strip(" ") or is_name(v.strip(" ")) for v in " ".join(values).split(",")
            )
    return False


def is_selector(text):
    """The reference, token by token as in Kubernetes' grammar."""
    requirements, depth = [[]], 0
    for token in re.findall(r"[!=]=|[!=<>(),]|[^!=<>(), \t\r\n]+", text):
        depth += (token == "(") - (token == ")")
        if token == "," and not depth:
            requirements.append([])
        else:
            requirements[-1].append(token)
    return all(map(is_requirement, requirements))


@target(
    [b"app=vllm,example.com/role in (a, b,),!x,n>3", b"a != , b notin(),c==d"],
    [b" in ", b" notin ", b"!=", b"==", b"a.b/", b"x" * 62],
)
def selector(data):
    """The check agrees with a parser of the grammar."""
    text = data.decode(errors="replace")
    try:
        check_selector(text)
    except ValueError:
        assert not is_selector(text)
    else:
        assert is_selector(text)


def parsed(argv):
    try:
        return parse(argv, {})
    except SetupError:
        return None


@target(
    [
        b"--pool-name p -v=4 --secure-serving false --drain-timeout 1m30s --max-request-bytes=1.5Mi",
        b"--endpoint-selector a=b --endpoint-target-ports 1,2 --tls-min-version VersionTLS13 -grpcPort 1",
        b'--total-queued-requests-metric a{b="c"} --metric-names gie,v0.5 --refresh-metrics-interval 5ms',
    ],
    [*(f" --{flag.name}=".encode() for flag in FLAGS), *b"1e99 nan -1 0 9999999999 \xc2\xb2 true".split()],
)
def flags(data):
    """A command line is understood or explained, and one dash means the same as two."""
    argv = data.replace(b"\0", b"").decode(errors="surrogateescape").split(" ")
    settings = parsed(argv)
    if all(re.match(r"--[a-uw-z][^=]*=", arg) for arg in argv):
        assert repr(parsed([arg[1:] for arg in argv])) == repr(settings)


FLOW = b"""{apiVersion: llm-d.ai/v1alpha1, kind: EndpointPickerConfig, featureGates: [flowControl],
plugins: [&a {type: queue-scorer}], flowControl: {maxBytes: 1Gi, defaultRequestTTL: 1s, priorityBands: [{priority: 1}]}}"""


@target(
    [FLOW, *(path.read_bytes() for path in sorted(Path(__file__).parents[2].glob("config/examples/*.yaml")))],
    [
        b" " + word
        for word in b'null [] {} &a *a <<: .nan .inf 1e999 -1 0 !!binary !!set !!int 2001-13-01 "" ?'.split()
    ],
)
def config(data):
    """A config is built or explained. Any other exception would end a running picker at a reload."""
    try:
        build(data.decode(errors="replace"), "c.yaml", Context(lambda: 0.0, Random(1)))
    except SetupError as error:
        assert "c.yaml" in str(error)


@target(
    [
        b'a: &a {port: "1", labels: {x: y}}\nendpoints:\n- {<<: *a, name: "n", address: 127.0.0.1}\n- {<<: *a, address: "::1"}'
    ],
    [*config.words, b"\\ud800", b"\\U7fffffff"],
)
def endpoints(data):
    """An endpoints file gives distinct addresses and printable names, or is explained."""
    # A host name would be looked up, so only the form of an entry is fuzzed.
    with suppress(SetupError), patch("socket.getaddrinfo", side_effect=OSError):
        found = _parse(data, Path("e.yaml"))
        assert len({endpoint.address for endpoint in found}) == len(found)
        assert all(0 < endpoint.port < 65536 and endpoint.name.encode() for endpoint in found)
