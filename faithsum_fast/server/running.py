"""The process: its socket, its signals and its messages."""

import ipaddress
import signal
import socket
import sys

import uvicorn

from faithsum_fast.errors import FaithsumError
from faithsum_fast.server.app import application
from faithsum_fast.server.config import STALL_SECONDS, Access, Limits, ModelChoice
from faithsum_fast.server.metrics import Metrics
from faithsum_fast.server.service import Service

IDLE_SECONDS = 75  # longer than a load balancer keeps a connection, or it would reuse one that we are closing


def listen(host: str, port: int, beyond_loopback: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])
        if not (beyond_loopback or ipaddress.ip_address(address[0]).is_loopback):
            raise FaithsumError(f"other machines can reach {address[0]}: give --api-key, or else --allow-no-key")
        # asyncio sends small pieces at once only on a socket that names its protocol.
        listener = socket.socket(family, kind, protocol, socket.create_server(address, family=family).detach())
    except OSError as error:
        raise FaithsumError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    if sys.platform == "linux":  # or a client that takes nothing would keep its connection, and the process, for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    return listener


def server_for(service: Service, access: Access) -> uvicorn.Server:
    """It logs no requests, since a query could hold a user's text."""
    config = uvicorn.Config(
        application(service, access),
        lifespan="off",
        ws="none",
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        timeout_keep_alive=IDLE_SECONDS,
    )
    return uvicorn.Server(config)


def run(listener: socket.socket, choice: ModelChoice, access: Access, limits: Limits) -> None:
    """Answers at once, while the model loads. After SIGTERM or Ctrl-C it returns when all requests have ended."""
    service = Service(choice, limits, Metrics())
    server, (host, port, *_) = server_for(service, access), listener.getsockname()
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def loaded() -> None:
        if service.failure is None:
            print(f"Ready at {url}", file=sys.stderr, flush=True)
        else:
            server.should_exit = True

    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises each again when it has finished
        signal.signal(number, server.handle_exit)
    print(f"Listening at {url}, and loading {choice.model}", file=sys.stderr, flush=True)
    service.start(loaded)
    server.run([listener])
    service.stop()
    if service.failure is not None:
        raise service.failure
