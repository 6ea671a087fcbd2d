"""Server certificates: made at start-up, or read from a directory and followed as they rotate."""

import contextlib
import datetime
import logging
import os
import re
import ssl
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from epp.core.errors import SetupError
from epp.extproc.transport.interface import KeyPair, Tls

log = logging.getLogger(__name__)


def self_signed() -> KeyPair:
    # Imported here and below, so that a picker without TLS starts sooner.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    name = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "Inference Ext")])
    since = datetime.datetime.now(datetime.UTC) - datetime.timedelta(hours=1)
    until = since + datetime.timedelta(days=3650)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), since, until)
    pem = serialization.Encoding.PEM
    return KeyPair(
        builder.sign(key, hashes.SHA256()).public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


class CertificateFiles:
    """`tls.crt` and `tls.key` in a directory. While a new pair is invalid, the old one stays in use."""

    def __init__(self, directory: Path, flag: str, *, reload: bool = True) -> None:
        self.certificate_path = directory / "tls.crt"
        self._key_path = directory / "tls.key"
        self._reload = reload
        self._fault = ""
        try:
            self._pair = _validated(self._read())
        except (OSError, ValueError) as error:
            fix = "it must be a directory with a matching tls.crt and tls.key, in PEM"
            raise SetupError(f"{flag} {directory}: {error}; {fix}") from error

    def current(self) -> KeyPair:
        """The newest valid pair. Each call reads both files, which is cheap beside a handshake."""
        try:
            if self._reload and (pair := self._read()) != self._pair:
                self._pair = _validated(pair)
                log.info("loaded a new certificate from %s", self.certificate_path)
            self._fault = ""
        except (OSError, ValueError) as error:
            if str(error) != self._fault:
                self._fault = str(error)
                log.warning(
                    "keeping the old certificate, since %s is unusable: %s", self.certificate_path, error
                )
        return self._pair

    def _read(self) -> KeyPair:
        return KeyPair(self.certificate_path.read_bytes(), self._key_path.read_bytes())


def _validated(pair: KeyPair) -> KeyPair:
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    try:
        leaf = x509.load_pem_x509_certificates(pair.certificate)[0]
    except ValueError:
        raise ValueError("tls.crt holds no certificate") from None
    try:
        key = serialization.load_pem_private_key(pair.key, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError("tls.key holds no unencrypted private key") from None
    if leaf.public_key() != key.public_key():
        raise ValueError("tls.key is not the key of tls.crt")
    return pair


def server_context(tls: Tls, *, alpn: Sequence[str] = (), client_ca: Path | None = None) -> ssl.SSLContext:
    """A context that gives each new connection the current certificate.

    With `client_ca`, clients need a certificate that it signed.
    """

    def build(pair: KeyPair) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = (
            ssl.TLSVersion.TLSv1_3 if tls.min_version == "1.3" else ssl.TLSVersion.TLSv1_2
        )
        # A resumed session would outlive the certificate that began it. HTTP/2 forbids renegotiation.
        context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 0
        if alpn:
            context.set_alpn_protocols(alpn)
        if tls.ciphers:
            try:
                context.set_ciphers(tls.ciphers)
            except ssl.SSLError:
                raise SetupError(f"OpenSSL offers none of the cipher suites {tls.ciphers!r}") from None
        with _as_file(pair.key + b"\n" + pair.certificate) as path:
            context.load_cert_chain(path)
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    in_use = tls.current()
    listening, latest = build(in_use), build(in_use)

    def switch_to_latest(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal in_use, latest
        if (current := tls.current()) is not in_use:
            latest, in_use = build(current), current
        connection.context = latest

    # OpenSSL runs the SNI callback in every handshake, whether or not the client names a host.
    listening.sni_callback = switch_to_latest
    return listening


def https_context(
    files: CertificateFiles, client_ca: Path | None, min_version: str, ciphers: str
) -> ssl.SSLContext:
    """The context of the metrics port. Raises `SetupError`, naming the file, if OpenSSL refuses one."""
    try:
        return server_context(Tls(files.current, min_version, ciphers), client_ca=client_ca)
    except OSError as error:
        raise SetupError(f"cannot load {client_ca or files.certificate_path}: {error}") from error


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """Yields the path of an in-memory file, since the ssl module reads keys from files only."""
    # A container may have no disk that it can write to.
    # Portable builds of Python, such as conda's, lack memfd_create even on Linux.
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("key"), "wb", buffering=0) as memory:
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.NamedTemporaryFile(buffering=0, dir=in_memory) as file:
            file.write(content)
            yield file.name


def openssl_ciphers(go_names: list[str]) -> str:
    """An OpenSSL cipher list from Go's names. TLS 1.3's suites are not configurable, in Go or here."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_ciphers("ALL")
    known = {cipher["name"] for cipher in context.get_ciphers()}
    names = []
    for go_name in go_names:
        name = re.sub(r"^TLS_(RSA_)?|WITH_|CBC_|(?<=POLY1305)_SHA256|(?<=AES)_", "", go_name).replace(
            "_", "-"
        )
        if go_name in known and go_name.startswith("TLS_"):
            continue
        if name not in known or not go_name.startswith("TLS_"):
            example = "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
            raise ValueError(f"{go_name!r} is not a cipher suite that is available; use names like {example}")
        names.append(name)
    return ":".join(names)
