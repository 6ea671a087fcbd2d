"""The store: where it is, and the few commands that we send it. It may be Valkey or Redis."""

import asyncio
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

from epp.core.addresses import join_address
from epp.core.errors import SetupError

TIMEOUT_S = 2.0
"""A store that takes longer to answer counts as down."""
SNAPSHOT_TTL_S = 5.0
"""How long a replica's bookings outlive its last heartbeat."""
HISTORY_TTL_S = 3600.0
"""How long the stream outlives the last replica."""
MAX_ENTRIES = 100_000
_SNAPSHOT_KEY = "roll"
"""Replicas of other releases look for snapshots under this name."""
_FORM = "write redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS"

Command = Sequence[bytes | str | int]
EntryId = tuple[int, int]
"""Milliseconds on the store's clock, and a count within one."""


class StoreError(Exception):
    """The store is away, slow or refusing. The text never holds the password."""


class StoreFull(StoreError):
    """The store has reached its `maxmemory`. It still lets us read and delete."""


@dataclass(frozen=True, slots=True)
class Location:
    host: str
    port: int
    db: int
    tls: bool
    user: str
    password: str = field(repr=False)
    password_file: Path | None
    ca_file: Path | None

    @classmethod
    def parse(cls, url: str, password_file: Path | None = None, ca_file: Path | None = None) -> Self:
        """Reads `--shared-state-url`. No error quotes it, because any part of a malformed URL may be the password."""
        try:
            parts = urlsplit(url.strip())
            port, db = parts.port, parts.path.strip("/") or "0"
            well_formed = parts.hostname and db.isascii() and db.isdecimal() and len(db) < 6 and port != 0
        except ValueError:
            well_formed = False
        if not well_formed or parts.query or parts.fragment or parts.scheme not in ("redis", "rediss"):
            raise SetupError(f"--shared-state-url is malformed; {_FORM}, and percent-encode the password")
        tls = parts.scheme == "rediss"
        if parts.password and password_file:
            raise SetupError(
                "--shared-state-url has a password, and so has --shared-state-password-file; keep one"
            )
        if ca_file:
            _check_ca(ca_file, tls)
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        location = cls(
            parts.hostname or "", port or 6379, int(db), tls, user, password, password_file, ca_file
        )
        try:
            secret = location.secret()
        except StoreError as error:
            raise SetupError(str(error)) from None
        if user and not secret:
            raise SetupError(f"--shared-state-url has a user and no password; {_FORM}")
        return location

    def secret(self) -> str:
        """The password. Its file is read for each connection, so that it can be rotated."""
        if not self.password_file:
            return self.password
        try:
            return self.password_file.read_text("utf-8-sig").strip("\r\n")
        except (OSError, UnicodeDecodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise StoreError(
                f"--shared-state-password-file: cannot read {self.password_file}: {why}"
            ) from None

    def __str__(self) -> str:
        return f"{'rediss' if self.tls else 'redis'}://{join_address(self.host, self.port)}/{self.db}"


def _check_ca(path: Path, tls: bool) -> None:
    if not tls:
        raise SetupError("--shared-state-ca-file needs a --shared-state-url that starts with rediss://")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise SetupError(f"--shared-state-ca-file: no PEM certificate in {path}: {error.strerror}") from None


@dataclass(frozen=True, slots=True)
class PeerSnapshots:
    """The other replicas' snapshots, and where the stream had got to when they were read."""

    now: float
    """On the store's clock."""
    last: EntryId
    """The stream's newest entry."""
    by_peer: dict[str, bytes | None]
    """None if the peer's snapshot has expired."""


class Store:
    """One connection, for one task. It connects when first used, and again after any failure."""

    def __init__(self, location: Location, namespace: str, pool: str) -> None:
        from redis.asyncio import Connection, RedisError, SSLConnection
        from redis.exceptions import OutOfMemoryError

        self._location = location
        self._kind: Any = SSLConnection if location.tls else Connection
        self._errors = (RedisError, OSError, UnicodeError)
        self._full = OutOfMemoryError
        self._connection: Any = None
        self._files: object = None
        self._prefix = f"epp:{quote(namespace, safe='')}:{quote(pool, safe='')}"
        self._stream = f"{self._prefix}:events"
        self._members = f"{self._prefix}:replicas"
        self._clock_offset_s = time.time() - time.monotonic()
        """The store's clock less our monotonic one. Until that is read, it is taken to agree with our wall clock."""

    async def publish(self, batches: Sequence[bytes]) -> None:
        await self._call(
            *(("XADD", self._stream, "MAXLEN", "~", MAX_ENTRIES, "*", "m", b) for b in batches),
            # This write may be the one that makes the stream.
            ("PEXPIRE", self._stream, int(HISTORY_TTL_S * 1000)),
        )

    async def heartbeat(self, name: str, snapshot: bytes, bookings: bytes) -> None:
        """Writes a replica's snapshot and open bookings, and keeps the pool's keys from expiring."""
        ttl, keep = int(SNAPSHOT_TTL_S * 1000), int(HISTORY_TTL_S * 1000)
        await self._call(
            ("SET", self._key("open", name), bookings, "PX", ttl),
            ("SET", self._key(_SNAPSHOT_KEY, name), snapshot, "PX", ttl),
            ("SADD", self._members, name),
            ("PEXPIRE", self._members, keep),
            ("PEXPIRE", self._stream, keep),
        )

    async def leave(self, name: str) -> None:
        await self._call(
            ("DEL", self._key(_SNAPSHOT_KEY, name), self._key("open", name)), ("SREM", self._members, name)
        )

    async def read(self, after: EntryId, count: int, wait_s: float = 0.0) -> list[tuple[EntryId, bytes]]:
        block: Command = ("BLOCK", max(1, int(wait_s * 1000))) if wait_s > 0 else ()
        command: Command = (
            "XREAD",
            "COUNT",
            count,
            *block,
            "STREAMS",
            self._stream,
            f"{after[0]}-{after[1]}",
        )
        (reply,) = await self._call(command, wait_s=max(0.0, wait_s))
        return [(_entry_id(entry), fields[1]) for entry, fields in reply[0][1]] if reply else []

    async def snapshots(self, me: str, known: Sequence[str]) -> PeerSnapshots:
        """The snapshots of the pool's other replicas, and of any more that are `known`."""
        (members,) = await self._call(("SMEMBERS", self._members))
        listed = {member.decode(errors="replace") for member in members}
        names = sorted(listed.union(known) - {me})
        *snapshots, newest = await self._call(
            *(("GET", self._key(_SNAPSHOT_KEY, name)) for name in names),
            ("XREVRANGE", self._stream, "+", "-", "COUNT", 1),
        )
        found = dict(zip(names, snapshots, strict=True))
        last = _entry_id(newest[0][0]) if newest else (0, 0)
        return PeerSnapshots(await self._now(), last, found)

    async def _now(self) -> float:
        """The store's clock, read from the id of an entry in a stream that keeps none.

        The usual ACLs do not allow `TIME`. A full store refuses the write, and the last reading then runs on.
        """
        key = f"{self._prefix}:clock"
        with suppress(StoreFull):
            entry, _ = await self._call(
                ("XADD", key, "MAXLEN", 0, "*", "m", ""), ("PEXPIRE", key, int(SNAPSHOT_TTL_S * 1000))
            )
            self._clock_offset_s = _entry_id(entry)[0] / 1000 - time.monotonic()
        return time.monotonic() + self._clock_offset_s

    async def open_bookings(self, name: str) -> bytes | None:
        found: bytes | None = (await self._call(("GET", self._key("open", name))))[0]
        return found

    async def forget(self, names: Sequence[str]) -> None:
        await self._call(("SREM", self._members, *names))

    async def trim(self, entries: int) -> None:
        await self._call(("XTRIM", self._stream, "MAXLEN", entries))

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.disconnect(nowait=True)

    def _key(self, kind: str, name: str) -> str:
        return f"{self._prefix}:{kind}:{name}"

    async def _call(self, *commands: Command, wait_s: float = 0.0) -> list[Any]:
        try:
            async with asyncio.timeout(TIMEOUT_S + wait_s):
                connection = self._current()
                await connection.send_packed_command(connection.pack_commands(commands))
                return [await connection.read_response() for _ in commands]
        except BaseException as error:
            # Replies may be left unread.
            await self.close()
            if not isinstance(error, self._errors):
                raise
            text = f"no answer within {TIMEOUT_S:g}s" if isinstance(error, TimeoutError) else str(error)
            # A server that does not know a command quotes its arguments.
            secret = self._location.secret()
            kind = StoreFull if isinstance(error, self._full) else StoreError
            raise kind(text.replace(secret, "***") if secret else text) from None

    def _current(self) -> Any:
        """The connection object, which is replaced only if the password or the CA file has changed.

        Making one loads the system's certificates, and that stalls the event loop.
        """
        at = self._location
        if self._connection is not None and self._connection.is_connected:
            return self._connection
        if (files := (at.secret(), at.ca_file and at.ca_file.read_bytes())) != self._files:
            options: dict[str, Any] = {
                "username": at.user or None,
                "password": files[0] or None,
                "socket_timeout": None,
            }
            if at.tls:
                options |= {"ssl_ca_certs": at.ca_file and str(at.ca_file), "ssl_check_hostname": True}
            self._connection = self._kind(host=at.host, port=at.port, db=at.db, protocol=2, **options)
            self._files = files
        return self._connection


def _entry_id(text: bytes) -> EntryId:
    milliseconds, _, count = text.partition(b"-")
    return int(milliseconds), int(count)
