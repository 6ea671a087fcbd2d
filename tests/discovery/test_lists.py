"""Endpoints from `--endpoints` and from a file."""

import asyncio
import json
import socket

import pytest

from epp.config.resolved import FileDiscovery
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.discovery.file import EndpointsFile
from epp.discovery.static import EndpointList, parse_endpoints
from epp.tools.testbed.wait import eventually
from tests.support.discovery import Changes, addresses, becomes, running

FILE = """\
endpoints:
  - name: a
    address: 127.0.0.2
    port: "8000"
    labels: {version: 1.10, gpu: yes, spot: null}
  - {name: b, namespace: prod, address: "::1", port: 8001}
"""
IN_FILE = {"a": "127.0.0.2:8000", "b": "[::1]:8001"}


@pytest.fixture(autouse=True)
def names(monkeypatch):
    known = {"dual": ["::1", "127.0.0.5"], "six": ["::1"], "many.svc": ["127.0.0.7", "127.0.0.6"]}

    def look_up(host, *_, **__):
        if host not in known:
            raise socket.gaierror(-2, "Name or service not known")
        return [(socket.AF_INET6 if ":" in ip else socket.AF_INET, 0, 0, "", (ip, 0)) for ip in known[host]]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "127.0.0.2:1, 127.0.0.3:2,\n127.0.0.2:1,",
            {"127.0.0.2:1": "127.0.0.2:1", "127.0.0.3:2": "127.0.0.3:2"},
        ),
        ("[::1]:80,[0:0::1]:80", {"[::1]:80": "[::1]:80"}),
        ("a=127.0.0.2:1,b.2=[::1]:1", {"a": "127.0.0.2:1", "b.2": "[::1]:1"}),
        (
            "http://dual:81/, a=HTTP://[::1]:2/v1{zone=west}, http://six/v1/, http://127.0.0.2",
            {"dual:81": "127.0.0.5:81", "a": "[::1]:2", "six:80": "[::1]:80", "127.0.0.2:80": "127.0.0.2:80"},
        ),
        ("dual:80,six:81", {"dual:80": "127.0.0.5:80", "six:81": "[::1]:81"}),
        ("many.svc:80", {"many.svc:80@127.0.0.6": "127.0.0.6:80", "many.svc:80@127.0.0.7": "127.0.0.7:80"}),
    ],
)
def test_the_flag_gives_ip_addresses(text, expected):
    assert {endpoint.name: endpoint.address for endpoint in parse_endpoints(text)} == expected


def test_the_flag_gives_labels():
    text = 'a=[::1]:1{llm-d.ai/role=prefill, zone="west",}, many.svc:80{v=1.10} 127.0.0.2:1{},[::1]:1{spare=}'
    assert [endpoint.labels for endpoint in parse_endpoints(text)] == [
        {"llm-d.ai/role": "prefill", "zone": "west", "spare": ""},
        {"v": "1.10"},
        {"v": "1.10"},
        {},
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (" , ", "is empty"),
        ("127.0.0.1:80;zone=west", "labels go in braces"),
        ("127.0.0.1:80,zone=west", "labels go in braces"),
        ("127.0.0.1:80 {zone=west}", "labels go in braces"),
        ("127.0.0.1:80{zone=west,127.0.0.1:81", "one pair of braces"),
        ("127.0.0.1:80{zone: west}", "'zone: west' is not a label"),
        ("127.0.0.1:80{zone=west,zone=east}", "zone has two values"),
        ("127.0.0.1", "write HOST:PORT"),
        ("::1:80", r"\[::1\]:8000"),
        ("https://127.0.0.1:80", "give the server's http:// URL"),
        ("grpc://127.0.0.1:80", "must start with http://"),
        ("http:/127.0.0.1:80", "write HOST:PORT or a URL"),
        ("http://", "write HOST:PORT or a URL"),
        ("http://127.0.0.1:80/v1/completions", "remove /v1/completions"),
        ("http://127.0.0.1:80?a", "'80\\?a' is not a port"),
        ("http://me:secret@127.0.0.1:80", ": remove the user and password from the URL; [a-z ]*$"),
        ("127.0.0.1:80/v1", "write HOST:PORT or a URL"),
        ("127.0.0.1:0", "1 to 65535"),
        ("127.0.0.1:65536", "1 to 65535"),
        ("127.0.0.1:http", "'http' is not a port"),
        ("127.0.0.256:80", "neither an IP address nor a host name"),
        ("a=127.0.0.1:80,a=127.0.0.1:81", "the name a is taken"),
        ("127.1:80", "neither"),
        ("127.0.0.1:80,absent:80", "'absent:80': cannot resolve"),
    ],
)
def test_a_bad_flag_is_explained(text, complaint):
    with pytest.raises(SetupError, match=f"^--endpoints.*{complaint}"):
        parse_endpoints(text)


@pytest.mark.parametrize("source", ["flag", "file"])
async def test_dns_is_followed_and_an_outage_of_it_is_sat_out(source, names, tmp_path, caplog):
    store, path = Datastore(), tmp_path / "endpoints.yaml"
    path.write_text("endpoints: [{address: dual, port: 80, labels: {zone: west}}]")
    if source == "flag":
        discovery = EndpointList(store, "http://dual{zone=west}", dns_interval_s=0.01)
    else:
        discovery = EndpointsFile(store, FileDiscovery(path), dns_interval_s=0.01)
    async with running(discovery):
        await becomes(lambda: addresses(store), {"dual:80": "127.0.0.5:80"})
        changes = Changes(store)
        names["dual"] = ["127.0.0.5", "127.0.0.8"]
        # The server that stays is not removed and added again, which would lose its load and its cache.
        await becomes(lambda: changes.seen, ["+127.0.0.8:80"])
        del names["dual"]
        await eventually(lambda: "cannot resolve 'dual'" in caplog.text)
        assert len(store.endpoints) == 2
        assert "cannot resolve 'dual'" in discovery.error()
        names["dual"] = ["127.0.0.8"]
        await becomes(lambda: changes.seen, ["+127.0.0.8:80", "-127.0.0.5:80"])
        assert discovery.error() is None
    assert [(e.name, e.labels) for e in store.endpoints] == [("dual:80", {"zone": "west"})]
    assert caplog.text.count("cannot resolve") == 1


async def load(tmp_path, content):
    path, store = tmp_path / "endpoints.yaml", Datastore()
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    async with running(EndpointsFile(store, FileDiscovery(path))):
        await eventually(lambda: store.synced)
    return store


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        "\ufeff" + FILE.replace("\n", "\r\n\r\n"),
        FILE.encode("utf-16"),
        f"---\n{FILE}---\n",
        "base: &base {port: 8001, name: x}\n"
        + FILE.replace("port: 8001", "<<: *base").replace("::1", "[::1]"),
        *(
            json.dumps(
                {
                    "endpoints": [
                        {
                            "name": "a",
                            "address": "127.0.0.2",
                            "port": 8000,
                            "labels": {"version": "1.10", "gpu": "yes", "spot": None},
                        },
                        {"name": "b", "namespace": "prod", "address": "six", "port": "8001", "labels": None},
                    ]
                },
                indent=indent,
            )
            for indent in (None, "\t")
        ),
    ],
    ids=["plain", "windows", "utf-16", "markers", "anchors", "json", "json-tabs"],
)
async def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    store = await load(tmp_path, content)
    assert addresses(store) == IN_FILE
    assert [(e.namespace, e.labels) for e in store.endpoints] == [
        ("default", {"version": "1.10", "gpu": "yes", "spot": ""}),
        ("prod", {}),
    ]


@pytest.mark.parametrize("content", ["endpoints: []", "endpoints:\n# - {address: 127.0.0.2, port: 1}"])
async def test_a_file_may_list_nothing(tmp_path, content):
    assert (await load(tmp_path, content)).endpoints == ()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", ": expected one YAML document"),
        (f"{FILE}---\n{FILE}", ": expected one YAML document"),
        (FILE.replace("endpoints", "endpoint"), ":1: expected a list"),
        ("- 127.0.0.1:80", ":1: the file must be a mapping"),
        ("endpoints:\n- 127.0.0.1:80", ":2: an endpoint must be a mapping"),
        (FILE.replace("    address", "    adress"), ":3: unknown field 'adress'"),
        (FILE.replace("port: 8001", "port: 8001, drain: soon"), ":6: `drain` must be true or false"),
        (FILE.replace(", port: 8001", ""), ":6: this endpoint has no `port`"),
        (FILE.replace("8001", "80010"), ":6: '80010' is not a port"),
        (FILE.replace("8001", "[1, 2]"), ":6: port must be a single value"),
        (FILE.replace("127.0.0.2", "127.0.0.2:8000"), ":2: give the host alone as `address`"),
        (FILE.replace("127.0.0.2", "http://localhost:8000"), ":2: give the host alone as `address`"),
        (FILE.replace("127.0.0.2", "127.0.0.300"), ":2: '127.0.0.300' is neither"),
        (FILE.replace("b, namespace: prod", "a"), ":6: the name default/a is also on line 2"),
        (FILE + "  - {address: 127.0.0.2, port: 8000}", ":7: the address 127.0.0.2:8000 is also on line 2"),
        (FILE.replace("    labels", "    name: c\n    labels"), ":5: 'name' is given twice"),
        (FILE.replace("    port", "   port"), ":4: not valid YAML"),
        ("endpoints:\n\t- name: a", ":2: .*indent with spaces"),
        ("endpoints:\n- name:\u00a0a\n  port: 1", ":.*no-break spaces"),
        ('a: "\\U00110000"', ": .*escape names no character"),
        ('a: "\\UFFFFFFFF"', ": .*escape names no character"),
        ("&loop {<<: *loop}", ": not YAML"),
        (b"\xff\x00\x80", ": not YAML"),
        pytest.param("#" * 2**20 + "\n", ": .*1 MiB", id="huge"),
    ],
)
async def test_a_bad_file_is_explained(tmp_path, content, complaint):
    with pytest.raises(SetupError, match=f"endpoints.yaml{complaint}"):
        await load(tmp_path, content)


async def test_a_name_in_jsons_escapes_is_text_that_can_be_encoded(tmp_path):
    (tmp_path / "e.json").write_text(
        r'{"endpoints": [{"name": "\ud83d\ude00\ud800", "address": "127.0.0.1", "port": 1}]}'
    )
    store = Datastore()
    async with running(EndpointsFile(store, FileDiscovery(tmp_path / "e.json", watch=False))):
        await becomes(lambda: [endpoint.name for endpoint in store.endpoints], ["\U0001f600\ufffd"])


def test_a_missing_file_stops_start_up(tmp_path):
    with pytest.raises(SetupError, match="absent: No such file"):
        EndpointsFile(Datastore(), FileDiscovery(tmp_path / "absent", watch=True))


async def test_a_config_map_is_followed_and_a_bad_version_is_sat_out(tmp_path, caplog):
    def publish(version, text):
        """As the kubelet does: the file is a link through `..data`, which is swapped."""
        (tmp_path / version).mkdir()
        if text is not None:
            (tmp_path / version / "endpoints.yaml").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").rename(tmp_path / "..data")

    path, store, unwatched = tmp_path / "endpoints.yaml", Datastore(), Datastore()
    path.symlink_to("..data/endpoints.yaml")
    publish("1", FILE)
    async with (
        running(EndpointsFile(store, FileDiscovery(path, watch=True), interval=0.01)) as source,
        running(EndpointsFile(unwatched, FileDiscovery(path), interval=0.01)),
    ):
        await becomes(lambda: addresses(store), IN_FILE)
        changes = Changes(store)
        for version, text, complaint in ("2", "endpoints: [", "not valid YAML"), ("3", None, "No such file"):
            publish(version, text)
            await eventually(lambda complaint=complaint: complaint in caplog.text)
            await asyncio.sleep(0.05)
            assert (caplog.text.count(complaint), changes.seen) == (1, [])
            assert complaint in source.error()
        publish("4", FILE.replace("8001", "9001"))
        await becomes(lambda: changes.seen, ["-[::1]:8001", "+[::1]:9001"])
        await becomes(source.error, None)
    assert addresses(unwatched) == IN_FILE
