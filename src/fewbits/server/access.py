"""Who may use the server: the checks of a request's origin, host and key."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers

from fewbits.errors import InputError
from fewbits.server.errors import ApiError

_HOST = r"(?P<name>[\w.-]+|\[[0-9a-f:.]+\])(?P<port>:\d{1,5})?"
# No one can register these names. Containers reach the machine that runs them by the last two.
_LOCAL_NAMES = "localhost", "host.docker.internal", "host.containers.internal"


def as_origin(text: str) -> str:
    """Returns an origin as a browser would send it."""
    origin = text.strip().lower().removesuffix("/")
    if origin in ("*", "null"):
        return origin
    if not (found := re.fullmatch(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_HOST}", origin, re.ASCII)):
        raise InputError(
            f"{text!r} is not an origin; give a scheme and a host with no path, such as "
            "http://localhost:3000, or * for any"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(found["scheme"], ""))


def as_host(text: str) -> str:
    """Returns a host's name without its port."""
    if name := _host_name(text):
        return name
    raise InputError(f"{text!r} is not a host; give a name with no scheme, such as llm.example.com")


def _host_name(text: str) -> str:
    found = re.fullmatch(_HOST, text.strip().lower(), re.ASCII)
    return found["name"].removesuffix(".") if found else ""


def _is_local(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return name in _LOCAL_NAMES or name.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


@dataclass(frozen=True)
class Access:
    api_key: str | None
    max_body: int
    origins: Collection[str] = ()  # of the web pages that may call the server
    hosts: Collection[str] = ()  # the server's own names, besides the local ones
    is_loopback: bool = True
    image_hosts: Collection[str] = ()  # from which the server may fetch an image

    def check_sender(self, headers: Headers) -> None:
        """Refuses what a stranger's web page can make a browser send.

        A page may also point its own name at this machine (DNS rebinding), and so look like the
        server's own origin. That gains it nothing where there is a key.
        """
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _host_name(host)
        is_ours = self.api_key is not None or name in self.hosts or _is_local(name)
        if self.is_loopback and not is_ours:
            message = (
                f"the Host {host!r:.200} is not this server's; to serve under that name, start it "
                "with --allow-host or --api-key"
            )
            raise ApiError(403, message, code="host_not_allowed")
        own = (f"http://{host}", f"https://{host}") if is_ours else ()
        if origin not in (None, *own, *self.origins) and "*" not in self.origins:
            message = (
                f"pages from the Origin {origin!r:.200} may not call this server; to let them, "
                "start it with --allow-origin"
            )
            raise ApiError(403, message, code="origin_not_allowed")

    def key_in(self, headers: Headers) -> str:
        """Returns the key as OpenAI's clients send it, or else as Anthropic's do."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [key.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "").strip()]
        return max(keys, key=lambda each: (self._is_right(each), bool(each)))

    def _is_right(self, key: str) -> bool:
        return self.api_key is None or hmac.compare_digest(key.encode(), self.api_key.encode())

    def check_key(self, headers: Headers) -> None:
        if not self._is_right(self.key_in(headers)):
            message = (
                "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as "
                "x-api-key: KEY"
            )
            raise ApiError(401, message, code="invalid_api_key")

    def check_content_type(self, headers: Headers) -> None:
        """A browser asks before it sends JSON or a key to another origin, but not for a form."""
        given = headers.get("content-type", "application/json" if self.api_key else "missing")
        if given.partition(";")[0].strip().lower() != "application/json":
            message = f"the Content-Type is {given:.200}; send Content-Type: application/json"
            raise ApiError(415, message, code="unsupported_media_type")
