"""Server certificates: made at start-up, or read from a directory and followed as they rotate."""

import datetime
import logging
import re
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from epp.core.errors import SetupError
from epp.extproc.transport.interface import KeyPair

log = logging.getLogger(__name__)


def self_signed() -> KeyPair:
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
        self.key_path = directory / "tls.key"
        self._reload = reload
        self._fault = ""
        try:
            self._pair = _validated(self._read())
        except (OSError, ValueError) as error:
            fix = "it must be a directory with a matching tls.crt and tls.key, in PEM"
            raise SetupError(f"{flag} {directory}: {error}; {fix}") from error

    def current(self) -> KeyPair:
        """Reads both files, which is cheap beside the handshake that asks."""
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
        return KeyPair(self.certificate_path.read_bytes(), self.key_path.read_bytes())


def _validated(pair: KeyPair) -> KeyPair:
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


def https_context(
    files: CertificateFiles, client_ca: Path | None, min_version: str, ciphers: str
) -> ssl.SSLContext:
    """A context that follows `files`. With `client_ca`, clients need a certificate that it signed."""

    def build() -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3 if min_version == "1.3" else ssl.TLSVersion.TLSv1_2
        context.load_cert_chain(files.certificate_path, files.key_path)
        if ciphers:
            context.set_ciphers(ciphers)
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    pair = files.current()
    try:
        first = newest = build()
    except OSError as error:
        raise SetupError(f"cannot load {client_ca or files.certificate_path}: {error}") from error

    def follow(connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        nonlocal pair, newest
        if (current := files.current()) is not pair:
            newest, pair = build(), current
        connection.context = newest

    first.sni_callback = follow
    return first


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
