"""The socket, and the server's life on it."""

import asyncio
import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading
from types import FrameType

import uvicorn

from keras_xformer.inputs import coverage
from keras_xformer.runtime.interrupting import exit_at_once
from keras_xformer.runtime.memory import keep_little_free_memory
from keras_xformer.serving.app import create_app
from keras_xformer.serving.service import Service
from keras_xformer.serving.settings import PATIENCE_SECONDS

# Longer than OpenAI's client keeps an idle connection, which it could otherwise find closed.
_KEEP_ALIVE_SECONDS = 75

# Once the last client has left, a call that cannot be stopped, as on JAX, has so long to end.
_WIND_DOWN_SECONDS = 3

# A short request needs the GIL many times, and each time waits so long for a thread that is busy.
_SWITCH_SECONDS = 0.001


class _Server(uvicorn.Server):
    """One whose end no call of a model can hold up."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.deadline = threading.Timer(_WIND_DOWN_SECONDS, exit_at_once, [0])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own raises the signal again at the end, which ends the process as killed."""
        if self.should_exit and sig == signal.SIGINT:
            exit_at_once(0)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        finishing = asyncio.create_task(super().shutdown(sockets))
        while self.server_state.connections:
            await asyncio.sleep(0.1)
        self.deadline.start()
        await finishing


def listen(host: str, port: int) -> socket.socket:
    """Take the port. Clients that come before `run` wait."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise ValueError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    # Connections inherit both. The first sends each token at once, and with the second Linux
    # drops a client that stops reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, PATIENCE_SECONDS * 1000)
    return listener


def is_local(listener: socket.socket) -> bool:
    """Whether only this machine can reach it."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    """With the port that it was given, if it asked for 0."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(service: Service, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that have come."""
    logging.getLogger(coverage.__name__).setLevel(logging.ERROR)  # Its notices quote users' texts.
    config = uvicorn.Config(
        create_app(service, is_local(listener)),
        http="h11",  # Unlike httptools, it limits the size of headers.
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    for number in (signal.SIGINT, signal.SIGTERM):  # They hold after uvicorn has finished, too.
        signal.signal(number, server.handle_exit)
    sys.setswitchinterval(_SWITCH_SECONDS)
    keep_little_free_memory()
    gc.freeze()  # A collection stops all threads, and need not look at the libraries and models.
    try:
        server.run([listener])
    finally:
        service.close()
        server.deadline.cancel()
