"""Credentials and access reviews, against a real API server."""

import os
import ssl
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from epp.core.errors import SetupError
from epp.discovery import kube
from epp.discovery.kube import ApiError, cluster_configured, connect, review_access
from epp.extproc.transport.tls import self_signed
from epp.tools.testbed.cluster import METRICS_RULES, REVIEW_RULES
from epp.tools.testbed.process import free_port
from tests.support.discovery import connected


@pytest.fixture(autouse=True)
def nowhere(monkeypatch, tmp_path):
    """Hides any cluster that the machine is set up for."""
    for name in "KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(kube, "SERVICE_ACCOUNT", tmp_path)


@pytest.fixture
def mount(cluster, monkeypatch, tmp_path):
    """Gives the process a service account's token, as the kubelet does."""

    def mount(token):
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", cluster.host)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
        (tmp_path / "ca.crt").write_bytes(cluster.ca.read_bytes())
        (tmp_path / "token").write_text(token)

    return mount


async def whoami(client):
    review = await client.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return review["status"]["userInfo"]["username"].rpartition(":")[2]


async def test_the_flag_beats_the_variable_then_the_pod_then_home(namespace, mount, monkeypatch, tmp_path):
    async def user(flag=None):
        assert cluster_configured(flag)
        async with connected(flag) as client:
            return await whoami(client)

    tokens = {name: namespace.service_account(name) for name in ("home", "pod", "variable", "flag")}
    assert not cluster_configured(None)
    (tmp_path / ".kube").mkdir()
    namespace.kubeconfig("home").rename(tmp_path / ".kube" / "config")
    assert await user() == "home"
    mount(tokens["pod"])
    assert await user() == "pod"
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent{os.pathsep}{namespace.kubeconfig('variable')}")
    assert await user() == "variable"
    assert await user(str(namespace.kubeconfig("flag"))) == "flag"


async def test_the_first_of_several_files_chooses_the_context(cluster, monkeypatch):
    other = cluster.write_kubeconfig("wrong")
    other.write_text(other.read_text().replace(": test\n", ": other\n"))
    monkeypatch.setenv("KUBECONFIG", f"{cluster.kubeconfig}{os.pathsep}{other}")
    async with connected(None) as client:
        assert await whoami(client) == "admin"


async def test_a_pod_reaches_its_api_server_without_the_proxy(cluster, mount, monkeypatch):
    mount(cluster.token)
    for name in "https_proxy", "HTTPS_PROXY":
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, "127.0.0.0/8")
    async with connected(None) as client:
        assert await whoami(client) == "admin"


async def test_a_pod_does_not_import_the_kubernetes_package(cluster, mount, monkeypatch):
    mount(cluster.token)
    monkeypatch.setitem(sys.modules, "kubernetes.aio", None)
    async with connected(None) as client:
        assert await whoami(client) == "admin"


@pytest.mark.parametrize(
    ("file", "complaint"), [("token", "token is empty"), ("ca.crt", "cannot use the certificates")]
)
async def test_an_empty_file_of_the_service_account_is_named(cluster, mount, tmp_path, file, complaint):
    mount(cluster.token)
    (tmp_path / file).write_text("")
    with pytest.raises(SetupError, match=complaint):
        await connect(None)


async def test_a_kubeconfig_says_how_the_server_is_verified(cluster):
    async def user(setting):
        path = cluster.write_kubeconfig(cluster.token)
        path.write_text(path.read_text().replace("    server:", f"    {setting}\n    server:"))
        async with connected(path) as client:
            return await whoami(client)

    with pytest.raises(ApiError, match="not valid for 'wrong'"):
        await user("tls-server-name: wrong")
    assert await user("tls-server-name: wrong\n    insecure-skip-tls-verify: true") == "admin"
    with pytest.raises(ApiError, match=str(port := free_port())):
        await user(f"proxy-url: http://127.0.0.1:{port}")


async def test_a_kubeconfigs_client_certificate_is_presented(cluster, tmp_path):
    async def peer(request):
        return web.json_response({"certified": bool(request.get_extra_info("peercert"))})

    pair, pem = self_signed(), tmp_path / "both.pem"
    pem.write_bytes(pair.certificate + pair.key)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    context.load_cert_chain(pem)
    context.verify_mode = ssl.CERT_OPTIONAL
    (app := web.Application()).router.add_get("/", peer)
    await (server := TestServer(app)).start_server(ssl=context)
    path = cluster.write_kubeconfig("none", server=f"https://127.0.0.1:{server.port}")
    text = path.read_text().replace("    server:", "    insecure-skip-tls-verify: true\n    server:")
    path.write_text(text.replace("token: none", f"client-certificate: {pem}\n    client-key: {pem}"))
    async with server, connected(path) as client:
        assert await client.request("GET", "/") == {"certified": True}


@pytest.mark.parametrize("where", ["pod", "kubeconfig"])
async def test_a_rotated_token_is_picked_up(cluster, namespace, mount, monkeypatch, tmp_path, where):
    first, second, third = (namespace.service_account(name) for name in ("first", "second", "third"))
    mount("expired")
    token = tmp_path / "token"
    async with connected(None if where == "pod" else cluster.write_kubeconfig(token_file=token)) as client:
        monkeypatch.setattr(kube, "_REFUSED_TOKEN_MAX_AGE_S", 0)
        with pytest.raises(ApiError, match="HTTP 401"):
            await whoami(client)
        token.write_text(f"{first}\n")
        assert await whoami(client) == "first", "a refusal reloads it, and the call is repeated"
        token.write_text(second)
        assert await whoami(client) == "first"
        monkeypatch.setattr(kube, "_TOKEN_MAX_AGE_S", 0)
        assert await whoami(client) == "second", "so does age"
        token.write_text("")
        assert await whoami(client) == "second", "a file caught in mid-write is ignored"
        token.write_text(third)
        assert await whoami(client) == "third"


async def test_no_cluster_names_the_ways_out(monkeypatch, tmp_path):
    with pytest.raises(SetupError, match=r"no Kubernetes cluster.*--kubeconfig.*--endpoints"):
        await connect(None)
    with pytest.raises(SetupError, match="typo does not exist"):
        await connect(str(tmp_path / "typo"))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "typo"))
    assert not cluster_configured(None)
    with pytest.raises(SetupError, match=r"KUBECONFIG is .*typo"):
        await connect(None)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("users:", "users: [", "bad YAML at line"),
        ("current-context: test", "current-context: other", "other"),
        ("current-context: test", "", "current-context"),
        ("  user:\n", "  usr:\n", "Expected key user"),
        ("server:", "servre:", "needs a `server`"),
        ("apiserver.crt", "absent.crt", "absent.crt"),
        ("certs/apiserver.crt", "tokens.csv", "cannot use the certificates"),
        ("clusters:", "clusters: 1\nx:", "not a kubeconfig"),
    ],
)
async def test_a_bad_kubeconfig_is_named_and_its_token_is_not(cluster, old, new, complaint):
    path = cluster.write_kubeconfig("s3cret")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SetupError, match=complaint) as caught:
        await connect(str(path))
    assert str(path) in str(caught.value)
    assert "s3cret" not in str(caught.value)


async def test_a_failed_call_carries_the_status_and_the_servers_words(cluster):
    async with connected(cluster.kubeconfig) as client:
        with pytest.raises(ApiError, match='namespaces "absent" not found') as caught:
            await client.request("GET", "/api/v1/namespaces/absent")
    assert caught.value.status == 404


async def test_access_review(cluster, namespace):
    namespace.service_account("picker", cluster_rules=REVIEW_RULES)
    allowed = namespace.service_account("prometheus", cluster_rules=METRICS_RULES)
    denied = namespace.service_account("other", cluster_rules=[{**METRICS_RULES[0], "verbs": ["post"]}])
    # The administrator is allowed through a group, not by name.
    expected = {
        allowed: 200,
        cluster.token: 200,
        denied: 403,
        "nonsense": 401,
        "caf\xe9 \udcff": 401,
        "": 401,
    }
    async with connected(namespace.kubeconfig("picker")) as client:
        assert {token: await review_access(client, token) for token in expected} == expected


async def test_the_access_review_is_about_the_whole_identity(cluster, namespace, monkeypatch):
    token = namespace.service_account("prometheus", cluster_rules=METRICS_RULES)
    async with connected(cluster.kubeconfig) as client:
        request, replies = client.request, []

        async def recorded(*args):
            replies.append(await request(*args))
            return replies[-1]

        monkeypatch.setattr(client, "request", recorded)
        assert await review_access(client, token) == 200
    user, asked = replies[0]["status"]["user"], replies[1]["spec"]
    assert asked == {
        "user": user["username"],
        "uid": user["uid"],
        "groups": user["groups"],
        "extra": user["extra"],
        "nonResourceAttributes": {"verb": "get", "path": "/metrics"},
    }
    # controller-runtime adds this group if the review lacks it.
    assert "system:authenticated" in asked["groups"]


async def test_a_review_that_cannot_be_made_is_no_verdict(cluster, namespace):
    namespace.service_account("half", cluster_rules=REVIEW_RULES[:1])
    away = cluster.write_kubeconfig(cluster.token, server=f"https://127.0.0.1:{free_port()}")
    for kubeconfig, status in (namespace.kubeconfig("half"), 403), (away, 0):
        async with connected(kubeconfig) as client:
            with pytest.raises(ApiError) as caught:
                await review_access(client, cluster.token)
        assert caught.value.status == status
