"""Decide whether to accept an HTTP request: authentication, and the rate limit."""

from __future__ import annotations

import re
import secrets
import threading
import time

from flask import Request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, TooManyRequests, Unauthorized

from edgeadapt_runtime.server.config import is_loopback_host


def check_access(request: Request, token: str | None) -> None:
    """Raise an `HTTPException` unless `request` has `token`, or is local if `token` is None."""
    # A browser sends Origin with a POST, and would attach the status page's stored password.
    is_from_web_page = request.method == "POST" and "Origin" in request.headers
    if token is None:
        # Another host name means a proxy, or a web page that resolves its name to loopback.
        host = re.sub(r":\d+$", "", request.headers.get("Host", "localhost")).strip("[]")
        if is_from_web_page or not is_loopback_host(host):
            raise Forbidden("A request through another host name or a web page needs http.token.")
        return
    authorization = request.authorization
    credential = None
    if authorization:
        credential = authorization.token or (None if is_from_web_page else authorization.password)
    if not secrets.compare_digest((credential or "").encode(), token.encode()):
        raise Unauthorized(
            "Send http.token as `Authorization: Bearer TOKEN`, or as the password.",
            www_authenticate=WWWAuthenticate("basic", {"realm": "edgeadapt"}),
        )


class RateLimiter:
    """A thread-safe token bucket that holds one second of requests."""

    def __init__(self, requests_per_second: float) -> None:
        self._rate = requests_per_second
        self._allowance = requests_per_second
        self._update_time = time.monotonic()
        self._lock = threading.Lock()

    def admit_request(self) -> None:
        """Count a request, or raise `TooManyRequests` if it exceeds the rate."""
        with self._lock:
            now = time.monotonic()
            refill = (now - self._update_time) * self._rate
            self._allowance = min(self._allowance + refill, self._rate)
            self._update_time = now
            if self._allowance < 1:
                raise TooManyRequests(
                    f"http.max_requests_per_second is {self._rate:g}.", retry_after=1
                )
            self._allowance -= 1
