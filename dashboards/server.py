"""Serves a WSGI application on this machine."""

import ipaddress
import socket
import socketserver
from collections.abc import Callable, Iterable
from http import HTTPStatus
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from tilefarm.errors import InputError, TilefarmError


def respond(start: StartResponse, code: int, text: str, kind: str = "text/plain") -> list[bytes]:
    """Answer a request with text that a browser must neither cache nor take for another type."""
    headers = {"Content-Type": f"{kind}; charset=utf-8", "X-Content-Type-Options": "nosniff"}
    start(f"{code} {HTTPStatus(code).phrase}", [*headers.items(), ("Cache-Control", "no-store")])
    return [text.encode(errors="replace")]


class _Handler(WSGIRequestHandler):
    """Handles a request without logging it."""

    def log_message(self, *_: object) -> None:
        pass


class Server(socketserver.ThreadingMixIn, WSGIServer):
    """A threaded WSGI server. On loopback, it answers only requests that name this machine."""

    daemon_threads = True

    def __init__(self, application: WSGIApplication, host: str, port: int) -> None:
        if not 0 <= port <= 65535:
            raise InputError(f"the port should be from 0 to 65535, not {port}")
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            reason = f"cannot listen on {host}, port {port}: {error.strerror}"
            raise TilefarmError(f"{reason}; see --host and --port") from None
        self.private = ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback
        name = f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self.server_address[1]}/"
        self.set_app(_only_for(application, name) if self.private else application)


def _only_for(application: WSGIApplication, host: str) -> WSGIApplication:
    """Refuse the requests whose `Host` is not this machine.

    Any web site can point its own name at loopback, and would then be let to read the run.
    """
    names = {host.lower(), "localhost", "127.0.0.1", "[::1]"}

    def answer(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        asked = request.get("HTTP_HOST", host).lower()
        if names.isdisjoint([asked, asked.rpartition(":")[0]]):
            return respond(start, 403, f"ask for this page as {host} or as localhost")
        return application(request, start)

    return answer


def serve(application: WSGIApplication, host: str, port: int, say: Callable[[str], None]) -> None:
    """Say where the application is, and serve it until the process is interrupted."""
    with Server(application, host, port) as server:
        say(f"Serving on {server.url} (Ctrl-C stops it)")
        if not server.private:
            say("There is no login: whoever can reach this address can read the run.")
        server.serve_forever()
