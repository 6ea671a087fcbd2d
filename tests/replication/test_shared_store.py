"""Replicas in one process, joined by a real Valkey. Their times are shortened."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from epp.config.options import Settings
from epp.core.errors import SetupError
from epp.replication import sharing, valkey
from epp.replication.sharing import Sharing
from epp.replication.valkey import Location, Store, StoreError
from epp.tools.testbed.relay import Relay
from epp.tools.testbed.valkey import Valkey
from epp.tools.testbed.wait import eventually
from tests.support.replicas import Replica, prompt
from tests.support.stack import free_port

STREAM = "epp:default:pool:events"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(sharing, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(sharing, "_RETRY_S", 0.05)
    monkeypatch.setattr(valkey, "TIMEOUT_S", 30.0)
    monkeypatch.setattr(valkey, "SNAPSHOT_TTL_S", 60.0)


@pytest.fixture
def store():
    with Valkey() as server:
        yield server


@pytest.fixture
async def join():
    """Starts a replica, and returns it once it is ready."""

    async def stop(replica):
        replica.task.cancel()
        await asyncio.wait([replica.task])
        assert replica.task.cancelled(), replica.task.exception()

    async def start(url, pool="pool", **settings):
        replica = Replica(f"replica-{len(started)}", clock=time.monotonic, pool=pool)
        started.append(replica)
        replica.sharing = Sharing(Settings(shared_state_url=url, **settings), replica.router, replica.outbox)
        replica.status, replica.task = replica.sharing.status, asyncio.create_task(replica.sharing.run())
        replica.stop = lambda: stop(replica)
        stack.push_async_callback(replica.stop)
        await eventually(lambda: replica.sharing.ready, "the replica to be ready")
        return replica

    started = []
    async with AsyncExitStack() as stack:
        yield start


def sees(replica, inflight):
    return eventually(lambda: replica.inflight == inflight, f"{replica.name} to count {inflight}")


def is_(replica, state):
    return eventually(lambda: replica.status()["state"] == state, f"{replica.name} to be {state}")


async def test_a_newcomer_has_the_history_and_the_open_bookings_when_it_is_ready(store, join):
    a, witness = await join(store.url), await join(store.url)
    a.route(prompt("trimmed"), to=1)
    await sees(witness, [0, 1, 0])
    await eventually(lambda: len(store.client.get("epp:default:pool:open:replica-0")) > 100, "the snapshot")
    store.client.xtrim(STREAM, 0, approximate=False)
    for home in range(3):
        a.serve(prompt(f"talk {home}"), to=home)
    await eventually(lambda: store.client.xlen(STREAM), "the batch")

    b = await join(store.url)
    assert b.inflight == [0, 1, 0]
    assert b.status() | {"lag_seconds": 0} == {
        "state": "sharing",
        "store": f"{store.url}/0",
        "error": None,
        "peers": 2,
        "remote_requests": 1,
        "lag_seconds": 0,
    }
    assert [b.serve(prompt(f"talk {home}", 6500)) for home in (0, 2)] == [0, 2]


async def test_a_newcomer_that_cannot_catch_up_in_time_skips_ahead(store, join, monkeypatch, caplog):
    monkeypatch.setattr(sharing, "CATCH_UP_S", 0.0)
    gone = Replica("gone")
    for _ in range(200):
        gone.serve()
        store.client.xadd(STREAM, {"m": gone.outbox.take()})
    b = await join(store.url)
    assert b.status()["state"] == "sharing" and "events are skipped" in caplog.text


async def test_what_a_long_dead_replica_left_open_is_gone_before_a_newcomer_is_ready(store, join):
    gone = Replica("gone")
    gone.route()
    store.client.xadd(STREAM, {"m": gone.outbox.take()})
    assert (await join(store.url)).inflight == [0, 0, 0]


async def test_bookings_outlive_the_expiry_time_but_not_their_replica(store, join, monkeypatch):
    monkeypatch.setattr(valkey, "SNAPSHOT_TTL_S", 0.3)
    async with Relay(store.port) as relay:
        a, b = await join(f"redis://127.0.0.1:{relay.port}"), await join(store.url)
        a.route(to=2)
        await asyncio.sleep(2 * valkey.SNAPSHOT_TTL_S)
        await sees(b, [0, 0, 1])
        relay.cut()
        await sees(b, [0, 0, 0])
        await eventually(lambda: store.client.scard("epp:default:pool:replicas") <= 1, "it to be forgotten")
        relay.up = True
        await sees(b, [0, 0, 1])


async def test_a_replica_that_stops_says_so_at_once(store, join):
    a, b = await join(store.url), await join(store.url)
    a.route(to=0)
    await sees(b, [1, 0, 0])
    await a.stop()
    assert not store.client.keys("*replica-0")
    await sees(b, [0, 0, 0])


@pytest.mark.parametrize("trouble", ["restarted empty", "frozen", "full"])
async def test_replicas_route_on_without_the_store_and_rejoin(store, join, monkeypatch, caplog, trouble):
    monkeypatch.setattr(valkey, "TIMEOUT_S", 0.5 if trouble == "frozen" else 30)
    begin, end = {
        "restarted empty": (store.stop, store.start),
        "frozen": (
            lambda: store.process.signal(signal.SIGSTOP),
            lambda: store.process.signal(signal.SIGCONT),
        ),
        "full": (
            lambda: store.client.config_set("maxmemory", 1),
            lambda: store.client.config_set("maxmemory", 0),
        ),
    }[trouble]
    a, b = await join(store.url), await join(store.url)
    a.route(to=0)
    ending = a.route(to=1)
    await sees(b, [1, 1, 0])
    begin()
    await is_(a, "alone")
    await is_(b, "alone")
    assert "routes on its own bookings" in caplog.text and b.status()["error"]
    if trouble != "full":
        await sees(b, [0, 0, 0])
    ending.release(complete=True)
    b.route(to=2)
    c = await join(store.url)
    end()
    for replica in a, b, c:
        await is_(replica, "sharing")
        await sees(replica, [1, 0, 1])


@pytest.mark.parametrize("got_through", [False, True])
async def test_a_write_that_fails_is_made_again_and_counts_once(store, join, monkeypatch, got_through):
    a, b = await join(store.url), await join(store.url)
    publish = Store.publish

    async def fail_once(self, batches):
        monkeypatch.setattr(Store, "publish", publish)
        if got_through:
            await publish(self, batches)
        raise StoreError("cut")

    monkeypatch.setattr(Store, "publish", fail_once)
    a.router.responses.remember("first", a.store.endpoints[1])
    await eventually(lambda: Store.publish is publish, "the failure")
    a.router.responses.remember("second", a.store.endpoints[2])
    await eventually(lambda: b.router.responses.holder("second"), "the later event")
    assert b.router.responses.holder("first") is b.store.endpoints[1]
    assert (b.sharing._mirror.applied, a.outbox.dropped) == (2, 0)


async def test_the_stream_expires_from_its_first_write(store):
    connection = Store(Location.parse(store.url), "default", "pool")
    await connection.publish([b"batch"])
    await connection.close()
    assert 3500 < store.client.ttl(STREAM) <= 3600


async def test_a_store_too_small_for_the_history_is_trimmed_until_it_takes_writes(store, join):
    for _ in range(128):
        store.client.xadd(STREAM, {"m": bytes(32_000)})
    a, b = await join(store.url), await join(store.url)
    store.client.config_set("maxmemory", store.client.info("memory")["used_memory"] - (1 << 20))
    a.router.responses.remember("resp_1", a.store.endpoints[1])
    await eventually(lambda: b.router.responses.holder("resp_1"), "the event")
    await is_(a, "sharing")
    assert 1 < store.client.xlen(STREAM) <= 65


async def test_a_store_whose_clock_went_back_is_read_from_its_start(store, join):
    store.client.xadd(STREAM, {"m": b"not ours"}, id=f"{2**50}-0")
    a, b = await join(store.url), await join(store.url)
    store.client.flushall()
    a.router.responses.remember("resp_1", a.store.endpoints[1])
    await eventually(lambda: b.router.responses.holder("resp_1"), "the event")


async def test_pools_in_one_store_do_not_mix(store, join):
    a, b = await join(store.url), await join(store.url)
    others = [await join(store.url, pool="pool:events"), await join(f"{store.url}/1")]
    for other in others:
        other.route(to=1)
    await eventually(lambda: not any(other.outbox.pending for other in others), "their batches")
    a.route(to=0)
    await sees(b, [1, 0, 0])
    assert [(other.inflight, other.status()["peers"]) for other in others] == [([0, 1, 0], 0)] * 2


async def test_the_store_holds_a_bounded_history_and_every_key_expires(store, join, monkeypatch):
    monkeypatch.setattr(sharing, "HISTORY_BYTES", 5000)
    a = await join(store.url)
    for i in range(20):
        for _ in range(5):
            a.serve(prompt(i))
        await eventually(lambda: not a.outbox.pending, "the batch")
    await eventually(
        lambda: 2500 < sum(len(fields[b"m"]) for _, fields in store.client.xrange(STREAM)) <= 5000, "the trim"
    )
    await eventually(
        lambda: all(store.client.ttl(key) > 0 for key in store.client.scan_iter()), "expiry times"
    )


async def test_an_account_that_may_only_read_write_and_connect_is_enough(store, join):
    rules = "on >secret ~epp:default:pool:* +@read +@write +@connection"
    store.client.execute_command("ACL", "SETUSER", "epp", *rules.split())
    url = store.url.replace("//", "//epp:secret@") + "/1"
    a, b = await join(url), await join(url)
    a.route(to=0)
    await sees(b, [1, 0, 0])
    assert (b.status()["state"], store.client.acl_log()) == ("sharing", [])


async def test_the_stores_clock_is_read_also_while_it_is_full(store, monkeypatch):
    with monkeypatch.context() as skewed:
        skewed.setattr(time, "time", lambda: 0.0)
        reader = Store(Location.parse(store.url), "default", "pool")
    for maxmemory in 0, 1:
        store.client.config_set("maxmemory", maxmemory)
        assert (await reader.snapshots("me", [])).now == pytest.approx(time.time(), abs=30)
    await reader.close()


async def test_a_password_may_be_rotated_and_is_never_shown(join, tmp_path, caplog):
    (file := tmp_path / "password").write_bytes(b"\xef\xbb\xbfformer-secret\r\n")
    with Valkey("--requirepass", "p@ss/w:rd") as store:
        a = await join(store.url, shared_state_password_file=file)
        b = await join(store.url.replace("//", "//default:p%40ss%2Fw%3Ard@"))
        assert (a.status()["state"], b.status()["state"]) == ("alone", "sharing")
        shown = str([a.status(), b.status(), *map(vars, caplog.records)])
        assert "password" in a.status()["error"] and not any(
            s in shown for s in ("former-secret", "p@ss", "p%40ss")
        )
        file.write_bytes(b"\xef\xbb\xbfp@ss/w:rd\r\n")
        await is_(a, "sharing")


def certificate_for_localhost(directory):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=store")
    now, day, pem = datetime.now(UTC), timedelta(1), serialization.Encoding.PEM
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    paths = directory / "tls.crt", directory / "tls.key"
    paths[0].write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


async def test_tls_checks_the_certificate_and_the_name(join, tmp_path):
    cert, key = certificate_for_localhost(tmp_path)
    port = free_port()
    tls = ["--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with Valkey(*tls):
        trusting = await join(f"rediss://localhost:{port}", shared_state_ca_file=cert)
        assert trusting.status()["state"] == "sharing"
        for host, authority in ("localhost", None), ("127.0.0.1", cert):
            doubting = await join(f"rediss://{host}:{port}", shared_state_ca_file=authority)
            assert "CERTIFICATE_VERIFY_FAILED" in doubting.status()["error"]


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://:hunter2@localhost",
        "redis://:hunter2",
        "redis://:hunter2/x@localhost",
        "redis://:hunter2#@localhost",
        "redis://localhost?password=hunter2",
        "redis://localhost/hunter2",
        "redis://:hunter2@localhost:99999",
        "redis://:hunter2@[::1",
        "redis://hunter2@localhost",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(SetupError, match="--shared-state-url") as refusal:
        Location.parse(url)
    assert "hunter2" not in str(refusal.value)


def test_bad_files_are_refused(tmp_path):
    (text := tmp_path / "text").write_text("hunter2")
    for url, password, authority, complaint in (
        ("redis://[::1]", tmp_path / "absent", None, "cannot read .*absent: No such file"),
        ("redis://:other@[::1]", text, None, "keep one"),
        ("redis://[::1]", None, text, "rediss://"),
        ("rediss://[::1]", None, text, "no PEM certificate"),
    ):
        with pytest.raises(SetupError, match=complaint):
            Location.parse(url, password, authority)
