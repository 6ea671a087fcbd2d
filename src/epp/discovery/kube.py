"""The connection to the Kubernetes API server. It speaks raw JSON, as the client's typed models are slow."""

import asyncio
import json
import logging
import os
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from epp import __version__
from epp.core.addresses import join_address
from epp.core.errors import SetupError

log = logging.getLogger(__name__)

Json = dict[str, Any]

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_IN_CLUSTER = "the pod's service account"
_TOKEN_MAX_AGE_S = 60.0
_REFUSED_TOKEN_MAX_AGE_S = 1.0


class ApiError(Exception):
    """`status` is the HTTP status, or 0 if no usable answer came."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{message} (HTTP {status})" if status else message)
        self.status = status


@dataclass(frozen=True, slots=True)
class _Access:
    """Where the API server is, and how each side proves who it is."""

    url: str
    authorization: str = field(repr=False)
    ca_file: str | None
    cert_file: str | None = None
    key_file: str | None = None
    verify: bool = True
    server_name: str | None = None
    proxy: str | None = None

    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca_file)
        # From 3.13 Python refuses the authorities of older clusters, which kubectl accepts.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file)
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


class Cluster:
    """A client of the API server, made by `connect`. Every failure of a call is an `ApiError`."""

    def __init__(self, origin: str, access: _Access) -> None:
        import aiohttp

        self.url = access.url
        self._origin = origin
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=access.tls()),
            proxy=access.proxy,
            # Clusters exempt their API server from HTTPS_PROXY by a CIDR range, which aiohttp cannot read.
            trust_env=origin != _IN_CLUSTER,
            # Each call has its own.
            timeout=aiohttp.ClientTimeout(),
            # A watch sends each object as one line, which must fit.
            read_bufsize=2 << 20,
        )
        self._server_name = access.server_name
        self._authorization = access.authorization
        self._loaded_at = time.monotonic()
        self._loading = asyncio.Lock()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, object] | None = None,
        content_type: str = "application/json",
        timeout: float = 10.0,
    ) -> Json:
        """The reply, if its status is 2xx."""
        async with self._call(method, path, body, params, content_type, timeout) as response:
            return _decode(await response.read())

    @asynccontextmanager
    async def stream(
        self, path: str, params: Mapping[str, object], timeout: float
    ) -> AsyncIterator[AsyncIterator[Json]]:
        """Enters when the server accepts a watch, and gives its events. `timeout` is for the whole of it."""
        async with self._call("GET", path, None, params, "application/json", timeout) as response:
            yield (_decode(line) async for line in response.content)

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _call(
        self,
        method: str,
        path: str,
        body: object,
        params: Mapping[str, object] | None,
        content_type: str,
        timeout: float,
    ) -> AsyncIterator[Any]:
        from aiohttp import ClientError
        from aiohttp.http import HttpProcessingError

        url = self.url + path + (f"?{urlencode(params)}" if params else "")
        headers = {"Accept": "application/json", "Content-Type": content_type}
        headers["User-Agent"] = f"epp/{__version__}"
        data = None if body is None else json.dumps(body)

        async def send(authorization: str) -> Any:
            sent = headers | ({"Authorization": authorization} if authorization else {})
            return await self._session.request(
                method, url, headers=sent, data=data, server_hostname=self._server_name
            )

        try:
            async with asyncio.timeout(timeout):
                used = await self._credentials(_TOKEN_MAX_AGE_S)
                response = await send(used)
                if (
                    response.status == 401
                    and (newer := await self._credentials(_REFUSED_TOKEN_MAX_AGE_S)) != used
                ):
                    response.release()
                    response = await send(newer)
                async with response:
                    if response.status >= 300:
                        raise ApiError(
                            response.status, _error_message(await response.read()) or response.reason
                        )
                    yield response
        except TimeoutError:
            raise ApiError(0, f"no answer from the API server at {self.url} in {timeout:.0f} s") from None
        except (ClientError, HttpProcessingError, OSError, ValueError) as error:
            raise ApiError(0, f"cannot reach the API server at {self.url}: {error}") from error

    async def _credentials(self, max_age_s: float) -> str:
        """The Authorization header, loaded again once it is `max_age_s` old, because tokens rotate."""
        async with self._loading:
            if time.monotonic() - self._loaded_at >= max_age_s:
                self._loaded_at = time.monotonic()
                try:
                    self._authorization = (await _load(self._origin)).authorization or self._authorization
                except SetupError as error:
                    log.warning("Keeping the old Kubernetes credentials: %s", error)
        return self._authorization


def cluster_configured(kubeconfig: str | None) -> bool:
    return _find_credentials(kubeconfig) is not None


async def connect(kubeconfig: str | None) -> Cluster:
    """Loads the credentials. It makes no call, so a picker can start while the API server is away."""
    origin = _find_credentials(kubeconfig)
    if origin is None:
        listed = os.environ.get("KUBECONFIG")
        why = (
            f"KUBECONFIG is {listed}, and there is no such file"
            if listed
            else "KUBECONFIG is not set, no service account is mounted, and ~/.kube/config does not exist"
        )
        raise SetupError(
            f"found no Kubernetes cluster: {why}. "
            "Pass --kubeconfig FILE, or run without a cluster with --endpoints HOST:PORT,..."
        )
    access = await _load(origin)
    try:
        return Cluster(origin, access)
    except OSError as error:
        raise SetupError(f"cannot use the certificates of {origin}: {error}") from error


async def review_access(cluster: Cluster, token: str) -> int:
    """May the token's owner get /metrics? 200, 401 or 403; `ApiError` if the API server cannot say."""
    if not token:
        return 401
    path = "/apis/authentication.k8s.io/v1/tokenreviews"
    identity = (await cluster.request("POST", path, {"spec": {"token": token}})).get("status", {})
    if not identity.get("authenticated"):
        return 401
    user = identity["user"]
    spec = {
        "user": user.get("username"),
        **{name: user.get(name) for name in ("uid", "groups", "extra")},
        "nonResourceAttributes": {"verb": "get", "path": "/metrics"},
    }
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    review = (await cluster.request("POST", path, {"spec": spec})).get("status", {})
    return 200 if review.get("allowed") else 403


def _find_credentials(kubeconfig: str | None) -> str | None:
    """Kubeconfig paths or `_IN_CLUSTER`, in the order that the Go picker looks."""
    if kubeconfig:
        return kubeconfig
    if listed := os.environ.get("KUBECONFIG"):
        return listed if _any_file(listed) else None
    if os.environ.get("KUBERNETES_SERVICE_HOST") and (SERVICE_ACCOUNT / "token").exists():
        return _IN_CLUSTER
    return "~/.kube/config" if _any_file("~/.kube/config") else None


def _any_file(paths: str) -> bool:
    # Unlike pathlib's, these do not raise for a user with no home, or with one that it cannot enter.
    return any(os.path.isfile(os.path.expanduser(p)) for p in paths.split(os.pathsep))  # noqa: PTH111, PTH113


async def _load(origin: str) -> _Access:
    return _service_account() if origin == _IN_CLUSTER else await _kubeconfig(origin)


def _service_account() -> _Access:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "")
    if not port.isdecimal():
        raise SetupError(f"cannot load {_IN_CLUSTER}: KUBERNETES_SERVICE_PORT is not set to a port")
    try:
        token = (SERVICE_ACCOUNT / "token").read_text(errors="replace").strip()
    except OSError as error:
        raise SetupError(f"cannot load {_IN_CLUSTER}: {error}") from error
    if not token:
        raise SetupError(f"cannot load {_IN_CLUSTER}: {SERVICE_ACCOUNT / 'token'} is empty")
    url = f"https://{join_address(host, int(port))}"
    return _Access(url, f"Bearer {token}", str(SERVICE_ACCOUNT / "ca.crt"))


async def _kubeconfig(origin: str) -> _Access:
    if not _any_file(origin):
        raise SetupError(f"the kubeconfig {origin} does not exist; check the path")
    # This import would add a third to the start-up of a picker in a pod, which has no use for it.
    from kubernetes.aio import client, config
    from kubernetes.aio.config.kube_config import KubeConfigMerger

    found = client.Configuration(host="")
    try:
        # Of several files, the loader would take the last one's context. kubectl takes the first's.
        contexts = (file.get("current-context") for file in KubeConfigMerger(origin).config_files.values())
        await config.load_kube_config(origin, next(filter(None, contexts), None), found, persist_config=False)
    except config.ConfigException as error:
        raise SetupError(f"cannot load {origin}: {_without_values(error)}") from error
    except Exception as error:
        # The loader has no schema, so a bad file raises anything. A YAML error's text may quote a token.
        mark = getattr(error, "problem_mark", None)
        why = f"bad YAML at line {mark.line + 1}" if mark else "it is not a kubeconfig"
        why = str(error) if isinstance(error, OSError) else why
        raise SetupError(f"cannot load {origin}: {why}; check it with `kubectl config view`") from None
    if not found.host.startswith(("https://", "http://")):
        raise SetupError(f"cannot load {origin}: its cluster needs a `server`, as in https://HOST:PORT")
    return _Access(
        found.host,
        str(found.api_key.get("BearerToken", "")).strip(),
        found.ssl_ca_cert,
        found.cert_file,
        found.key_file,
        found.verify_ssl,
        found.tls_server_name,
        found.proxy,
    )


def _without_values(error: Exception) -> str:
    """The error's text without the kubeconfig entry that it quotes, which may hold keys and tokens."""
    return str(error).partition("/{")[0]


def _decode(data: bytes) -> Json:
    try:
        return msgspec.json.decode(data, type=Json)
    except ValueError as error:
        raise ApiError(0, f"the API server's answer is not a JSON object: {error}") from error


def _error_message(data: bytes) -> str:
    try:
        return str(_decode(data).get("message", ""))[:500]
    except ApiError:
        return ""
