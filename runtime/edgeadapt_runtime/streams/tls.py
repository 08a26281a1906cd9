"""Find the trusted certificates for a TLS stream, and explain why a server's was rejected.

The TLS library in PyAV's wheels looks for the system's certificates only at Red Hat's path, and
FFmpeg reports every failed handshake as an I/O error.
"""

from __future__ import annotations

import hashlib
import os
import socket
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from edgeadapt_runtime.errors import InvalidOptionError, format_option

_DEFAULT_PORTS = {"https": 443, "rtmps": 443, "rtsps": 322}
_SYSTEM_CA_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch and Alpine.
    "/etc/pki/tls/certs/ca-bundle.crt",  # Red Hat.
    "/etc/ssl/ca-bundle.pem",  # SUSE.
    "/etc/ssl/cert.pem",  # macOS and BSD.
)


def check_ca_file(ca_file: str | os.PathLike[str]) -> None:
    """Raise InvalidOptionError unless `ca_file` holds at least one PEM certificate."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca_file)
    except OSError:
        raise InvalidOptionError("ca_file", ca_file, "must be a PEM certificate file") from None


def find_system_ca_file() -> str | None:
    """Return the system's certificate bundle, or None if it is not a file, as on Windows."""
    paths = (os.environ.get("SSL_CERT_FILE"), *_SYSTEM_CA_FILES)
    existing_paths = (path for path in paths if path and Path(path).is_file())
    return next(existing_paths, ssl.get_default_verify_paths().cafile)


def create_tls_context(
    ca_file: str | Path | None, *, checks_hostname: bool = True
) -> ssl.SSLContext:
    """Return a client context that trusts `ca_file`, or the platform's store if it is None."""
    # From Python 3.13, `ssl.create_default_context` rejects an authority without a key usage
    # extension, which is what `openssl req -x509` creates.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # `ca_file` may hold the server's own certificate, without its issuer's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = checks_hostname
    if ca_file:
        context.load_verify_locations(ca_file)
    else:
        context.load_default_certs()
    return context


def find_pinned_name(url: str, ca_file: str, timeout: float | None) -> str | None:
    """Return a name in the server's certificate, if `ca_file` holds exactly that certificate.

    A camera's self-signed certificate rarely names the camera's address. The file identifies the
    camera, so the connection can be verified against this name instead.
    """
    try:
        pinned_certificate = ssl.PEM_cert_to_DER_cert(Path(ca_file).read_text().strip())
        context = create_tls_context(ca_file, checks_hostname=False)
        with _connect(url, context, timeout) as connection:
            if connection.getpeercert(binary_form=True) != pinned_certificate:
                return None
            fields = connection.getpeercert() or {}
    except (OSError, ValueError):
        return None
    entries = [*fields.get("subjectAltName", ()), *(entry[0] for entry in fields["subject"])]
    name_types = ("DNS", "IP Address", "commonName")
    return next((entry[1] for entry in entries if entry[0] in name_types), None)


def describe_certificate_error(url: str, ca_file: str | None, timeout: float | None) -> str | None:
    """Return why the server's certificate fails verification, or None if that is not the fault."""
    try:
        try:
            _connect(url, create_tls_context(ca_file), timeout).close()
            return None
        except ssl.SSLCertVerificationError as error:
            reason = error.verify_message.rstrip(".")
        # No request is sent on this connection. It only reads the certificate for the message.
        context = create_tls_context(None, checks_hostname=False)
        context.verify_mode = ssl.CERT_NONE
        with _connect(url, context, timeout) as connection:
            certificate = connection.getpeercert(binary_form=True) or b""
    except (OSError, ValueError):
        return None
    return (
        f"its TLS certificate (SHA-256 {hashlib.sha256(certificate).hexdigest()}) failed "
        f"verification against {ca_file or 'the system store'}: {reason}. To trust a self-signed "
        f"camera, pass its certificate as {format_option('ca_file')}"
    )


def _connect(url: str, context: ssl.SSLContext, timeout: float | None) -> ssl.SSLSocket:
    """Complete a TLS handshake, or raise ValueError if the scheme of `url` does not use TLS."""
    parts = urlsplit(url)
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError("not a TLS URL")
    address = (parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme])
    with socket.create_connection(address, timeout) as tcp_socket:
        return context.wrap_socket(tcp_socket, server_hostname=parts.hostname)
