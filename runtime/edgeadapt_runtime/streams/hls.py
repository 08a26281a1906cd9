"""Download the playlists and segments of an HLS stream over verified TLS connections.

FFmpeg passes its TLS options only to the first playlist's connection. Depending on its version, it
then leaves the others unverified or finds no trusted certificates for them.
"""

from __future__ import annotations

import io
import ssl

from edgeadapt_runtime.streams.http_client import DownloadError, HttpClient
from edgeadapt_runtime.utils.imports import import_av


class HlsDownloader:
    """PyAV's `io_open` callback for one stream.

    Args:
        context: Verifies every connection.
        timeout: The connection and read timeout in seconds.
    """

    def __init__(self, context: ssl.SSLContext, timeout: float | None) -> None:
        self._client = HttpClient(context, timeout)

    def __call__(self, url: str, flags: int, options: dict[str, str]) -> io.BytesIO:
        """Return the content of `url`. `options` has FFmpeg's byte range, if any."""
        # Callers handle only FFmpeg's errors.
        error_type = import_av().FFmpegError
        if not url.lower().startswith(("http://", "https://")):
            raise error_type(0, "its HLS segments are encrypted or are not served over HTTP")
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options.get('offset', 0)}-{int(options['end_offset']) - 1}"
        try:
            return io.BytesIO(self._client.download(url, headers))
        except DownloadError as error:
            raise error_type(0, str(error)) from None
