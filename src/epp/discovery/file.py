"""The `file-discovery` plugin: endpoints from a YAML or JSON file, in llm-d's format."""

import asyncio
import json
import logging
from functools import partial
from pathlib import Path

import yaml
from yaml._yaml import CParser

from epp.config.resolved import FileDiscovery
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.types import Endpoint
from epp.discovery.dns import REFRESH_INTERVAL_S, HostNames, Resolve, look_up
from epp.discovery.static import endpoints_at, parse_port

log = logging.getLogger(__name__)

_MAX_BYTES = 1 << 20
_FIELDS = "name", "namespace", "address", "port", "labels", "drain"
_EXAMPLE = "endpoints: [{name: a, address: 127.0.0.1, port: 8000}]"


class EndpointsFile:
    """Fills the datastore from the file. Follows its host names, and its changes if `watchFile` is set."""

    def __init__(
        self,
        store: Datastore,
        settings: FileDiscovery,
        interval: float = 0.5,
        dns_interval_s: float = REFRESH_INTERVAL_S,
    ) -> None:
        self._store = store
        self._path = settings.path
        self._watch = settings.watch
        self._interval = interval
        self._dns_interval_s = dns_interval_s
        self._names = HostNames()
        self._content = _read(self._path)
        self._first = self._parse(self._content)
        # Each reading of the file ends before the next begins, so that an older one cannot replace a newer.
        self._reading = asyncio.Lock()
        self._refusal = ""

    def error(self) -> str | None:
        """Why the last good endpoints are being kept, if they are."""
        return self._refusal or self._names.error()

    async def run(self) -> None:
        self._store.set_endpoints(self._first)
        self._store.synced = True
        async with asyncio.TaskGroup() as group:
            group.create_task(self._follow_names())
            if self._watch:
                group.create_task(self._follow_file())

    async def _follow_names(self) -> None:
        while True:
            await asyncio.sleep(self._dns_interval_s)
            if await self._names.refresh():
                try:
                    await self._publish()
                except SetupError as error:
                    log.warning("Keeping the last good endpoints: %s", error)

    async def _follow_file(self) -> None:
        # Comparing content sees renames, a ConfigMap's symlink swaps and network file systems alike.
        previous = self._content
        while True:
            await asyncio.sleep(self._interval)
            try:
                content = await asyncio.to_thread(_read, self._path)
                # Half of a file that is being written in place can be valid, so it must read the same twice.
                stable, previous = content == previous, content
                if content == self._content:
                    self._refusal = ""
                elif stable:
                    await self._publish(content)
                    log.info("Read %d endpoints from %s", len(self._store.endpoints), self._path)
            except SetupError as error:
                if self._refusal != str(error):
                    self._refusal = str(error)
                    log.warning("Keeping the last good endpoints: %s", error)

    async def _publish(self, content: bytes | None = None) -> None:
        """Sets the endpoints from this content, or for None from the last good content."""
        async with self._reading:
            content = self._content if content is None else content
            self._store.set_endpoints(await asyncio.to_thread(self._parse, content))
            self._content = content

    def _parse(self, content: bytes) -> list[Endpoint]:
        return self._names.resolving(partial(_parse, content, self._path))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        fix = "check --endpoints-file, or the `path` of the file-discovery plugin"
        raise SetupError(f"{path}: {error.strerror}; {fix}") from None
    if len(content) > _MAX_BYTES:
        raise SetupError(f"{path}: an endpoints file may hold 1 MiB at most")
    return content


class _NodeError(Exception):
    """A mistake in the file. Its text starts with the line number."""

    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"{node.start_mark.line + 1}: {message}")


class _QuickLoader(yaml.composer.Composer, CParser, yaml.resolver.Resolver):
    """libyaml's parser, five times as fast as PyYAML's. Its composer is left out, as deep nesting crashes it."""

    def __init__(self, text: str) -> None:
        CParser.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        yaml.resolver.Resolver.__init__(self)


def _compose(text: str) -> list[yaml.Node]:
    try:
        return list(yaml.compose_all(text, _QuickLoader))  # type: ignore[arg-type]
    except yaml.YAMLError:
        # PyYAML's own parser names the character at fault, and takes the surrogate pairs that JSON may have.
        return list(yaml.compose_all(text, yaml.SafeLoader))


def _parse(content: bytes, path: Path, resolve: Resolve = look_up) -> list[Endpoint]:
    """Reads the endpoints from YAML's nodes, which know their lines and keep a label such as 1.10 as typed."""
    try:
        text = content.decode(json.detect_encoding(content))
        if text.lstrip().startswith("{"):
            # JSON may be indented with tabs, which YAML refuses.
            text = text.replace("\t", " ")
        documents = [node for node in _compose(text) if not _is_null(node)]
        if len(documents) != 1:
            raise SetupError(f"{path}: expected one YAML document, such as `{_EXAMPLE}`")
        return _endpoints(documents[0], resolve)
    except _NodeError as error:
        raise SetupError(f"{path}:{error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "; replace its no-break spaces with ordinary ones" if "\u00a0" in text else ""
        fix = fix or ("; indent with spaces" if "'\\t'" in str(error.problem) else "")
        raise SetupError(f"{path}:{line}: not valid YAML: {error.problem}{fix}") from None
    except (UnicodeDecodeError, yaml.YAMLError, RecursionError):
        raise SetupError(f"{path}: not YAML or JSON text; save it as UTF-8") from None
    except (ValueError, OverflowError):
        raise SetupError(f"{path}: not valid YAML: a \\U escape names no character") from None


def _endpoints(root: yaml.Node, resolve: Resolve) -> list[Endpoint]:
    # Other top-level keys are left alone: they are where people keep their anchors.
    entries = _mapping(root, "the file").get("endpoints")
    if entries is not None and _is_null(entries):
        return []
    if not isinstance(entries, yaml.SequenceNode):
        raise _NodeError(entries or root, f"expected a list, as in `{_EXAMPLE}`")
    found: list[Endpoint] = []
    lines: dict[str, int] = {}
    for entry in entries.value:
        for endpoint in _entry(entry, resolve):
            for identity in (
                f"the address {endpoint.address}",
                f"the name {endpoint.namespace}/{endpoint.name}",
            ):
                if identity in lines:
                    raise _NodeError(
                        entry, f"{identity} is also on line {lines[identity]}; remove or change one"
                    )
                lines[identity] = entry.start_mark.line + 1
            found.append(endpoint)
    return found


def _entry(node: yaml.Node, resolve: Resolve) -> list[Endpoint]:
    fields = {key: value for key, value in _mapping(node, "an endpoint").items() if not _is_null(value)}
    for key, value in fields.items():
        if key not in _FIELDS:
            raise _NodeError(value, f"unknown field {key!r}; an endpoint has {', '.join(_FIELDS)}")
    labels = _mapping(fields.pop("labels"), "`labels`") if "labels" in fields else {}
    text = {key: _text(value, key) for key, value in fields.items()}
    if "/" in (address := text.get("address", "")) or address.count(":") == 1:
        raise _NodeError(
            node, f"give the host alone as `address`, and its port as `port`, as in `{_EXAMPLE}`"
        )
    for key in "address", "port":
        if not text.get(key):
            raise _NodeError(node, f"this endpoint has no `{key}`")
    if (drain := yaml.SafeLoader.bool_values.get(text.get("drain", "false").lower())) is None:
        raise _NodeError(fields["drain"], "`drain` must be true or false")
    try:
        endpoints = endpoints_at(
            text["address"].removeprefix("[").removesuffix("]"),
            parse_port(text["port"]),
            text.get("name", ""),
            text.get("namespace") or "default",
            {key: _text(value, key) for key, value in labels.items()},
            resolve,
        )
    except ValueError as error:
        raise _NodeError(node, str(error)) from None
    for endpoint in endpoints:
        endpoint.drain = drain
    return endpoints


def _mapping(node: yaml.Node, what: str) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise _NodeError(node, f"{what} must be a mapping, as in `{_EXAMPLE}`")
    fields: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = _text(key, "a key")
        if name == "<<":
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = _mapping(base, "what `<<` merges") | merged
        elif name in fields:
            raise _NodeError(key, f"{name!r} is given twice; is a `-` missing?")
        else:
            fields[name] = value
    return merged | fields


def _text(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _NodeError(node, f"{what} must be a single value")
    # JSON escapes some characters as two halves, which PyYAML leaves apart.
    text = str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return "" if _is_null(node) else text.strip()


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
