"""Download files from a camera over HTTP or verified HTTPS, with the login in the URL."""

from __future__ import annotations

import http.client
import ssl
import urllib.request
from urllib.parse import unquote, urlsplit

_MAX_RESPONSE_BYTES = 256 << 20


class DownloadError(Exception):
    """A request failed. The message is the cause, without the URL."""


class HttpClient:
    """Keeps the cookies and the logins, for basic and digest authentication, of one source.

    Args:
        context: Verifies every HTTPS connection.
        timeout: The connection and read timeout in seconds.
    """

    def __init__(self, context: ssl.SSLContext, timeout: float | None) -> None:
        self._timeout = timeout
        self._passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        self._opener = urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=context),
            urllib.request.HTTPCookieProcessor(),
            urllib.request.HTTPBasicAuthHandler(self._passwords),
            urllib.request.HTTPDigestAuthHandler(self._passwords),
        )

    def download(self, url: str, headers: dict[str, str]) -> bytes:
        """Return the content of `url`, or raise DownloadError."""
        try:
            parts = urlsplit(url)
            url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
            if parts.username:
                password = unquote(parts.password or "")
                self._passwords.add_password(None, url, unquote(parts.username), password)
            request = urllib.request.Request(url, headers=headers)
            with self._opener.open(request, timeout=self._timeout) as response:
                content: bytes = response.read(_MAX_RESPONSE_BYTES + 1)
                missing_byte_count = response.length
        except OSError as error:
            raise DownloadError(str(getattr(error, "reason", error))) from None
        except (ValueError, http.client.HTTPException) as error:  # Its message quotes the URL.
            raise DownloadError(f"the request failed with {type(error).__name__}") from None
        if len(content) > _MAX_RESPONSE_BYTES:
            raise DownloadError(f"the response exceeds {_MAX_RESPONSE_BYTES >> 20} MB")
        if missing_byte_count:
            raise DownloadError("the response is truncated")
        return content
