"""The way to a host. Calls ride out a restart or a fail-over."""

import base64
import itertools
import math
import os
import ssl
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from .v1.access_pb2 import Whereabouts

M = TypeVar("M", bound=Message)
T = TypeVar("T")

START_PATIENCE = 6.0
RETRY_PAUSE = 0.05
OPTIONS = [
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.enable_http_proxy", 0),
    # Each new channel must really dial, and not inherit another's backoff.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 3_000),
    ("grpc.http2.ping_timeout_ms", 3_000),
    ("grpc.http2.max_pings_without_data", 0),
]
HOST_NAME = "heddle-host"


class HeddleError(Exception):
    """The host refused a call, or could not be reached."""


class Link:
    def __init__(self, dial: Callable[[], grpc.Channel], headers: list[tuple[str, str]]) -> None:
        self._dial = dial
        self._channel = dial()
        self._has_connected = False
        self.headers = headers

    @classmethod
    def local(cls, home: Path) -> Self:
        try:
            # A socket's address holds 107 bytes, and a folder's path can be longer.
            folder = os.open(home, os.O_PATH)
        except OSError as error:
            raise HeddleError(f"no host is running in {home}; set HEDDLE_HOME") from error
        options = [*OPTIONS, ("grpc.default_authority", HOST_NAME)]
        target = f"unix:/proc/self/fd/{folder}/host.sock"
        link = cls(lambda: grpc.insecure_channel(target, options), [])
        weakref.finalize(link, os.close, folder)
        return link

    @classmethod
    def remote(cls, token: str, hosts: str | None = None) -> Self:
        """`hosts` has addresses, with commas between, to use in place of the token's own."""
        try:
            prefix, secret, where = "".join(token.split()).split(".")
            cluster = Whereabouts.FromString(base64.urlsafe_b64decode(where + "=="))
        except (ValueError, DecodeError) as error:
            raise HeddleError("that is not a whole token") from error
        given = [host.strip() for host in hosts.split(",")] if hosts else list(cluster.hosts)
        if not given:
            raise HeddleError("the token names no host; set HEDDLE_HOST")
        turns = itertools.cycle(h if h.rpartition(":")[2].isdigit() else f"{h}:7433" for h in given)
        trust = grpc.ssl_channel_credentials(ssl.DER_cert_to_PEM_cert(cluster.authority).encode())
        options = [*OPTIONS, ("grpc.ssl_target_name_override", HOST_NAME)]
        bearer = ("authorization", f"Bearer {prefix}.{secret}")
        return cls(lambda: grpc.secure_channel(next(turns), trust, options), [bearer])

    def retrying(self, action: Callable[[], Iterator[T]], patience: float) -> Iterator[T]:
        """Begins the action again whenever the host goes away, for `patience` seconds at a time."""
        since = math.inf
        while True:
            try:
                for item in action():
                    self._has_connected, since = True, math.inf
                    yield item
                return
            except grpc.RpcError as error:
                since = min(since, time.monotonic())
                is_master = "heddle-master" in dict(self.headers)
                limit = patience if self._has_connected or is_master else START_PATIENCE
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() > since + limit:
                    raise HeddleError(error.details()) from error
            self._channel.close()
            time.sleep(RETRY_PAUSE)
            self._channel = self._dial()

    def stream(self, method: str, request: Message, answer: type[M]) -> Iterator[M]:
        """One try. On the wire, a single answer is a stream of one."""
        call: grpc.UnaryStreamMultiCallable[bytes, bytes]
        call = self._channel.unary_stream(f"/heddle.v1.{method}")
        for data in call(request.SerializeToString(), metadata=tuple(self.headers)):
            yield answer.FromString(data)

    def call(self, method: str, request: Message, answer: type[M], patience: float = 60) -> M:
        """The call must be safe to make twice."""
        return list(self.retrying(lambda: self.stream(method, request, answer), patience))[-1]
