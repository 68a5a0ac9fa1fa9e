"""Who may connect: the token, browsers' origins, and TLS."""

import hmac
import ipaddress
import ssl
from collections.abc import Sequence
from urllib.parse import parse_qs, urlsplit

from websockets.http11 import Request
from websockets.typing import Subprotocol

from backchat.config.settings import ServerSettings
from backchat.errors import BackchatError, InputError

# OpenAI's clients pass their key as a subprotocol, since a browser cannot set a header on a websocket.
_KEY_SUBPROTOCOL = "openai-insecure-api-key."


def check_exposure(settings: ServerSettings) -> None:
    if not (is_loopback(settings.host) or _token(settings) or settings.allow_anyone):
        raise InputError(
            f"other machines can reach {settings.host!r}: set a token in BACKCHAT_SERVER_TOKEN, "
            "or let anyone in with --set server.allow_anyone=true"
        )


def cannot_listen(settings: ServerSettings, error: OSError) -> BackchatError:
    return BackchatError(
        f"cannot listen on {settings.host} port {settings.port}: {error.strerror}. "
        "Choose another with --host or --port; --port 0 takes any that is free."
    )


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.certificate is None:
        if settings.private_key:
            raise InputError("server.private_key needs server.certificate")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.certificate, settings.private_key, password="")
    except OSError as error:
        raise InputError(
            f"cannot use server.certificate ({settings.certificate}) with server.private_key "
            f"({settings.private_key or 'unset'}): {error.strerror}. Use PEM files with no password."
        ) from None
    return context


def has_token(request: Request, settings: ServerSettings) -> bool:
    if not (token := _token(settings)):
        return True
    headers = request.headers
    offered = parse_qs(request.path.partition("?")[2]).get("token", [])
    offered += [
        value[7:].strip() for value in headers.get_all("Authorization") if value[:7].lower() == "bearer "
    ]
    protocols = [
        name.strip() for value in headers.get_all("Sec-WebSocket-Protocol") for name in value.split(",")
    ]
    offered += [
        name.removeprefix(_KEY_SUBPROTOCOL) for name in protocols if name.startswith(_KEY_SUBPROTOCOL)
    ]
    return any(
        hmac.compare_digest(candidate.encode(errors="surrogateescape"), token.encode())
        for candidate in offered
    )


def origin_is_allowed(request: Request, settings: ServerSettings) -> bool:
    """Allow a request with no origin (not a browser), the server's own origin, or a listed one."""
    allowed = {origin.rstrip("/").lower() for origin in settings.origins}
    own = [host.lower() for host in request.headers.get_all("Host")]
    if is_loopback(settings.host) and not _token(settings):
        # Trust only loopback host names. With DNS rebinding, any site could pass as the server's own page.
        own = [host for host in own if is_loopback(_hostname(host))]
    allowed |= {f"{scheme}://{host}" for host in own for scheme in ("http", "https")}
    return "*" in allowed or all(origin.lower() in allowed for origin in request.headers.get_all("Origin"))


def choose_subprotocol(offered: Sequence[str]) -> Subprotocol | None:
    return Subprotocol("realtime") if "realtime" in offered else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _token(settings: ServerSettings) -> str:
    return settings.token.get_secret_value() if settings.token else ""
