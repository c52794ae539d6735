"""Who this daemon is: its token, its ports and their certificate, which is the operator's or one that it makes."""

import contextlib
import datetime
import ipaddress
import secrets
import socket
import ssl
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import psutil

from simd.config.models import Server
from simd.errors import SetupError
from simd_client import job_folder
from simd_client.daemons.address import Address, is_loopback
from simd_client.daemons.challenge import CERTIFICATE_NAME


@dataclass
class Tls:
    context: ssl.SSLContext
    chain: bytes = field(repr=False)
    key: bytes = field(repr=False)
    own_certificate: bytes | None
    """In DER form, if the daemon made it."""


def set_up_tls(settings: Server, bound_to: str) -> Tls | None:
    if settings.tls_key and not settings.tls_certificate:
        raise SetupError("server.tls_key is set, but server.tls_certificate is not")
    if settings.tls_certificate:
        if settings.tls is False:
            raise SetupError("server.tls_certificate is set, but `tls = false` or --no-tls turns TLS off")
        return _load(settings.tls_certificate, settings.tls_key, None)
    if settings.tls is False or (settings.tls is None and is_loopback(bound_to)):
        return None
    path = own_certificate_file(settings)
    try:
        if not path.exists():
            path.parent.mkdir(0o700, exist_ok=True)
            job_folder.write(path.parent, path, _self_signed(settings.host), mode=0o600)
        return _load(path, None, first_certificate(path))
    except OSError as error:
        raise SetupError(f"cannot keep the daemon's certificate in {path}: {error.strerror}") from None
    except SetupError:
        raise SetupError(f"{path} is damaged. Delete it, and the daemon makes another certificate") from None


def own_certificate_file(settings: Server) -> Path:
    """It holds the key too. Each host has its own, since a cluster's nodes share a state folder."""
    return settings.state_dir / "tls" / f"{socket.gethostname()}.pem"


def first_certificate(path: Path) -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        return x509.load_pem_x509_certificate(path.read_bytes()).public_bytes(Encoding.DER)
    except ValueError:
        raise SetupError(f"{path} holds no certificate in PEM form") from None


def _load(certificate: Path, key: Path | None, own_certificate: bytes | None) -> Tls:
    def no_passphrase() -> NoReturn:
        raise SetupError(f"the TLS key in {key or certificate} has a passphrase; remove it with `openssl pkey`")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        tls = Tls(context, certificate.read_bytes(), (key or certificate).read_bytes(), own_certificate)
        context.load_cert_chain(certificate, key, no_passphrase)
    except ssl.SSLError as error:
        cause = "the key is another certificate's" if "MISMATCH" in (error.reason or "") else "both must be in PEM form"
        where = f"server.tls_key {key}" if key else "the key in that file (server.tls_key is not set)"
        raise SetupError(f"cannot use server.tls_certificate {certificate} with {where}: {cause}") from None
    except OSError as error:
        raise SetupError(f"cannot read the TLS file {error.filename}: {error.strerror}") from None
    return tls


def _self_signed(host: str) -> bytes:
    """It never expires, since it is pinned. Its names are for curl and other clients that check one."""
    from cryptography import x509  # Here, to shorten the start of a daemon on loopback.
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    interfaces = (one for found in psutil.net_if_addrs().values() for one in found)
    addresses = [one.address.partition("%")[0] for one in interfaces if one.family in (socket.AF_INET, socket.AF_INET6)]
    names: list[x509.GeneralName] = []
    for name in dict.fromkeys([CERTIFICATE_NAME, "localhost", socket.gethostname(), host, *addresses]):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(name)))
        except ValueError:
            with contextlib.suppress(ValueError):  # It is not ASCII.
                names.append(x509.DNSName(name))
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, CERTIFICATE_NAME)])
    since, until = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31, 23, 59, 59)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), since, until)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(pem) + private


@dataclass
class Identity:
    token: str = field(repr=False)
    token_file: Path | None
    """None if the token was given rather than made."""
    socket: Path
    host: str
    tls: Tls | None
    port: int
    grpc_port: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    """New at each start, so that clients can tell a restart."""
    connections: set[tuple[str, str]] = field(default_factory=set)
    """The two ends of each open REST connection, the client's first."""
    started: float = field(default_factory=time.time)

    @property
    def address(self) -> Address:
        return Address(self.host, self.port, self.tls is not None)
