"""Who may use the server. A page in the user's browser may not, unless it is ours or allowed."""

from dataclasses import dataclass
from hmac import compare_digest
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import ApiError
from .listening import host_name
from .responding import LEFT_OUT_HEADER

_OPEN_PATHS = ("/", "/health", "/openapi.json")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: tuple[str, ...] = ()  # in lower case, as are the hosts; "*" is any
    hosts: tuple[str, ...] = ()
    on_loopback: bool = True

    def check_host(self, host: str) -> None:
        """Refuses a request for a host name that is not ours.

        A page can point its own name at this machine, but its requests still carry that name.
        """
        if not self.allows_host(host):
            message = f"The host {host!r:.100} is not allowed. Name it with --allowed-hosts."
            raise ApiError(403, "host_not_allowed", message)

    def check_origin(self, origin: str, host: str) -> None:
        """Refuses a request from a web page that is not allowed.

        Withholding CORS is not enough: a browser sends a simple POST without asking.
        """
        if self.grants(origin):
            return
        if origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            message = f"The origin {origin!r:.100} is not allowed. Name it with --allowed-origins."
            raise ApiError(403, "origin_not_allowed", message)
        if not self._is_ours(host):
            message = f"A browser cannot use the host {host!r:.100}. Name it with --allowed-hosts."
            raise ApiError(403, "host_not_allowed", message)

    def check_key(self, headers: Headers) -> None:
        if self.api_key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(compare_digest(key.strip().encode(), self.api_key.encode()) for key in keys):
            raise ApiError(
                401,
                "invalid_api_key",
                "The API key is missing or wrong. "
                "Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`.",
            )

    def allows_host(self, host: str) -> bool:
        return not self.on_loopback or self._is_ours(host)

    def grants(self, origin: str) -> bool:
        return "*" in self.origins or origin.lower() in self.origins

    def _is_ours(self, host: str) -> bool:
        name = host_name(host)
        if name == "localhost" or name in self.hosts or "*" in self.hosts:
            return True
        address = _address(name)
        return address is not None and (address.is_loopback or not self.on_loopback)


class Guarded:
    """Raises `ApiError` for a request that `access` refuses."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        self._access.check_host(host)
        if origin is not None:
            self._access.check_origin(origin, host)
        if scope["path"] not in _OPEN_PATHS:
            self._access.check_key(headers)
        return await self._app(scope, receive, send)


class Granting:
    """Answers an allowed origin's preflight, and lets it read every reply, errors included."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",  # only allowed origins get this far
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", LEFT_OUT_HEADER],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_granted = "origin" in headers and self._access.grants(headers["origin"])
        if is_granted and scope["method"] == "OPTIONS":  # a preflight never reaches the guards
            is_granted = self._access.allows_host(headers.get("host", "localhost"))
        await (self._cors if is_granted else self._app)(scope, receive, send)


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None
