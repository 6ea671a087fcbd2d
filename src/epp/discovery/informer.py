"""Keeps a copy of one kind of object: list, then watch, and recover from whatever goes wrong."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from epp.discovery.kube import ApiError, Cluster, Json

log = logging.getLogger(__name__)

T = TypeVar("T")
State = Literal["syncing", "watching", "missing", "forbidden", "failing"]

# The server no longer has our resource version, or does not have it yet.
_VERSION_UNAVAILABLE = (410, 504)


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    group: str
    version: str

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    @property
    def root(self) -> str:
        return f"/apis/{self.group}/{self.version}" if self.group else f"/api/{self.version}"

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


@dataclass(frozen=True, slots=True)
class KindStatus:
    kind: str
    group: str
    state: State
    detail: str
    last_contact: float | None
    """When the copy was last known to be current, by `time.monotonic`."""


@dataclass(frozen=True, slots=True)
class WatchSettings:
    """How an informer pages, renews its watch and retries."""

    page_size: int = 100
    """A page is parsed in one go, so this bounds how long a list holds the event loop."""
    page_timeout_s: float = 30.0
    watch_s: int = 30
    """The server is asked to end each watch after this. One that outlasts it by `watch_grace_s` is dead."""
    watch_grace_s: float = 5.0
    max_quiet_watches: int = 10
    """List again after this many watches without even a bookmark: silence is all that an etcd restore shows."""
    first_retry_s: float = 0.2
    max_retry_s: float = 6.0
    """Also the wait before asking again for a kind that is missing or forbidden."""
    optional_wait_s: float = 10.0
    """How long the first sync waits for an optional kind that gives no clear answer."""


class Informer(Generic[T]):
    """Keeps `items` equal to the objects of one kind in a namespace, and calls `changed` when they change.

    `parse` keeps what is needed of an object, or returns None to leave it out.
    """

    def __init__(
        self,
        cluster: Cluster,
        kind: Kind,
        namespace: str,
        parse: Callable[[Json], T | None],
        changed: Callable[[], None],
        settings: WatchSettings,
        selectors: Mapping[str, str] | None = None,
    ) -> None:
        self.kind = kind
        self.items: dict[str, T] = {}
        """By UID, so that a late delete cannot remove a newcomer of the same name."""
        self.listed = False
        self.answered = False
        """It has been listed, or found to be missing or forbidden."""
        self._cluster = cluster
        self._namespace = namespace
        self._path = f"{kind.root}/namespaces/{namespace}/{kind.plural}"
        self._parse = parse
        self._changed = changed
        self._settings = settings
        self._selectors = selectors or {}
        self._state: State = "syncing"
        self._problem = "not listed yet"
        self._last_contact: float | None = None
        self._version = ""
        self._quiet_watches = 0
        self._retry_s = settings.first_retry_s

    def status(self) -> KindStatus:
        detail = self._problem or f"{len(self.items)} in use"
        return KindStatus(self.kind.name, self.kind.group, self._state, detail, self._last_contact)

    async def run(self) -> None:
        while True:
            try:
                if self._state != "missing" or await self._crd_installed():
                    if not self._version:
                        await self._list()
                    if await self._watch():
                        continue
            except ApiError as error:
                await self._recover(error)
            except (AttributeError, LookupError, TypeError) as error:
                self._version = ""
                self._set_state("failing", f"the API server's answer has an unexpected form: {error!r}")
            await asyncio.sleep(self._retry_s * random.uniform(0.75, 1.25))
            self._retry_s = min(self._retry_s * 2, self._settings.max_retry_s)

    async def _list(self) -> None:
        items: dict[str, T] = {}
        params = {**self._selectors, "limit": self._settings.page_size}
        while True:
            page = await self._cluster.request(
                "GET", self._path, params=params, timeout=self._settings.page_timeout_s
            )
            for raw in page["items"] or ():
                if (item := self._read(raw)) is not None:
                    items[raw["metadata"]["uid"]] = item
            if not (token := page["metadata"].get("continue")):
                break
            params["continue"] = token
        self._version, self._quiet_watches = page["metadata"]["resourceVersion"], 0
        self.items, self.listed, self.answered = items, True, True
        self._last_contact = time.monotonic()
        self._changed()

    async def _watch(self) -> bool:
        """Applies events until the watch ends.

        Returns False if it ended early. The caller then backs off, as a proxy may end every watch at once.
        """
        params = {
            **self._selectors,
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": self._settings.watch_s,
        }
        began = time.monotonic()
        deadline = self._settings.watch_s + self._settings.watch_grace_s
        async with self._cluster.stream(self._path, params, deadline) as events:
            self._set_state("watching", "")
            async for event in events:
                self._apply(event["type"], event["object"])
                # Reading buffered events does not yield, and a burst must not hold up tokens.
                await asyncio.sleep(0)
        if time.monotonic() - began < self._settings.watch_s / 2:
            return False
        self._quiet_watches += 1
        if self._quiet_watches > self._settings.max_quiet_watches:
            self._version = ""
        self._record_contact()
        return True

    def _apply(self, change: str, raw: Json) -> None:
        if change == "ERROR":
            raise ApiError(raw.get("code", 0), raw.get("message", "the watch failed"))
        self._version, self._quiet_watches = raw["metadata"]["resourceVersion"], 0
        self._record_contact()
        if change == "BOOKMARK":
            return
        uid = raw["metadata"]["uid"]
        item = None if change == "DELETED" else self._read(raw)
        if item == self.items.get(uid):
            return
        if item is None:
            del self.items[uid]
        else:
            self.items[uid] = item
        self._changed()

    def _read(self, raw: Json) -> T | None:
        if raw["metadata"].get("deletionTimestamp"):
            return None
        try:
            return self._parse(raw)
        except ValueError as error:
            log.warning("Ignoring %s %s: %s", self.kind.name, raw["metadata"]["name"], error)
            return None

    def _record_contact(self) -> None:
        self._last_contact, self._retry_s = time.monotonic(), self._settings.first_retry_s

    async def _recover(self, error: ApiError) -> None:
        if error.status in _VERSION_UNAVAILABLE and self._version:
            self._version = ""
            log.debug("Listing %s again: %s", self.kind, error)
            return
        if error.status not in (403, 404) or (error.status == 404 and not self.kind.group):
            self._set_state("failing", str(error))
            return
        # A Role that omits a kind gives 403 whether or not its CRD exists.
        if error.status == 404 or not await self._crd_installed():
            self.items = {}
            self._set_state("missing", f"its CRD is not installed in version {self.kind.version}")
        else:
            # The objects are kept: a server that is starting refuses everyone until it has read the Roles.
            self._set_state(
                "forbidden", f"grant list and watch on {self.kind} in namespace {self._namespace}"
            )
        if not self.listed:
            # Most likely this is how the cluster is set up, so there is no hurry.
            self._retry_s = self._settings.max_retry_s
        self._version, self.answered = "", True
        self._changed()

    async def _crd_installed(self) -> bool:
        """Asks API discovery, which needs no Role and leaves no denials in the audit log."""
        try:
            offered = await self._cluster.request("GET", self.kind.root)
        except ApiError as error:
            return error.status != 404
        return any(resource.get("name") == self.kind.plural for resource in offered.get("resources") or ())

    def _set_state(self, state: State, problem: str) -> None:
        if state != self._state:
            level = logging.WARNING if state in ("forbidden", "failing") else logging.INFO
            extra = {"kind": self.kind.name, "group": self.kind.group, "state": state}
            if problem:
                log.log(level, "Not watching %s (%s): %s", self.kind, state, problem, extra=extra)
            else:
                log.log(level, "Watching %s in namespace %s", self.kind, self._namespace, extra=extra)
        self._state, self._problem = state, problem
