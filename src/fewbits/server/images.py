"""Gets the bytes of a request's images, which come as data unless the operator allows a host."""

import base64
import time
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

from fewbits.errors import InputError

_FETCH_SECONDS = 10


@dataclass(frozen=True)
class ImageSource:
    hosts: Collection[str]  # from which images may be fetched
    most_bytes: int

    def read(self, url: str, what: str) -> bytes:
        head, _, data = url.partition(",")
        if head.lower().startswith("data:") and head.lower().endswith(";base64"):
            try:
                return base64.b64decode("".join(data.split()), validate=True)
            except ValueError:
                raise InputError(f"{what} is not valid base64") from None
        try:
            return self._fetch(url, what)
        except InputError:
            raise
        except (OSError, ValueError, HTTPException) as error:
            raise InputError(f"{what} could not be fetched: {error!s:.200}") from None

    def _fetch(self, url: str, what: str) -> bytes:
        """It follows no redirect, which could lead to a host that is not allowed."""
        parts = urlsplit(url)
        name = parts.hostname
        if parts.scheme not in ("http", "https") or not name or name not in self.hosts:
            raise InputError(
                f"{what} must be a data: URL in base64; the server fetches an address only if "
                "--allow-image-host names its host"
            )
        end, data = time.monotonic() + _FETCH_SECONDS, bytearray()
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(kind(name, parts.port or kind.default_port, timeout=_FETCH_SECONDS)) as host:
            host.request("GET", f"{parts.path or '/'}{'?' * bool(parts.query)}{parts.query}")
            with host.getresponse() as response:
                if (status := response.status) != 200:
                    raise InputError(f"{what} could not be fetched: its status is {status}")
                while piece := response.read1(1 << 16):
                    data += piece
                    if len(data) > self.most_bytes or time.monotonic() > end:
                        raise InputError(
                            f"{what} has over {self.most_bytes:,} bytes, which is --max-body, or "
                            f"took over {_FETCH_SECONDS} seconds to fetch"
                        )
        return bytes(data)
