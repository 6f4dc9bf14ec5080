"""A pool of connections to one Redis process, and what its failures mean.

The pool and the connections are redis-py's. Our subclasses change how a call times out, and how
TLS names its peer and closes.
"""

import asyncio
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio import connection as redis_py

from denoised.store.errors import StoreError, StoreUnavailable
from denoised.store.types import parse_map
from denoised.store.url import Options, RedisUrl, address

Command = tuple[str | bytes | int, ...]

_NAME_MISMATCH = (62, 64)  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and _IP_ADDRESS_MISMATCH
_PIECE_BYTES = 2**18
# The network's buffers take this much of a request at once, and hide its progress. So they are
# given time to empty at the slowest rate.
_BUFFERED_BYTES, _SLOWEST_BYTES_PER_S = 2**22, 2**17


class NodePool:
    """Sends commands to one Redis process. It never retries: only callers know what is safe.

    With `primary_only`, a connection to a replica is refused.
    """

    def __init__(self, options: Options, connections: int, *, primary_only: bool = False) -> None:
        self.address = address(options)
        self.host = str(options.get("host", ""))
        self.primary_only = primary_only
        self.is_closed = False
        limit = options.get("max_connections") or connections
        subclass = _SUBCLASSES[options.get("connection_class")]
        options = options | {"connection_class": subclass, "max_connections": limit}
        self._pool = redis_py.ConnectionPool(**options, node=self)
        # BlockingConnectionPool would do this too, but it makes a small call a third slower.
        self._free = asyncio.Semaphore(limit)

    async def call(self, command: Command) -> Any:
        """Raises what redis-py does, or OSError."""
        async with self._free:
            connection = self._pool.get_available_connection()  # type: ignore[no-untyped-call]
            try:
                await self._pool.ensure_connection(connection)
                return await connection.exchange(command)
            except BaseException as error:
                # If the node has been demoted, its host name may lead to the new primary by now.
                demoted = isinstance(error, exceptions.ReadOnlyError)
                if demoted or not isinstance(error, exceptions.ResponseError):
                    await connection.disconnect()
                raise
            finally:
                await self._pool.release(connection)

    async def close(self) -> None:
        """Close every connection. Calls that are under way fail."""
        self.is_closed = True
        await self._pool.disconnect()


def _pieces(command: Command) -> Iterator[bytes]:
    """An encoded command. A large last argument is never copied whole: that would hold the loop."""
    last, parts = command[-1], list[bytes]()
    if isinstance(last, bytes) and len(last) > _PIECE_BYTES:
        emptied = hiredis.pack_command((*command[:-1], b""))  # type: ignore[arg-type]
        head = emptied.removesuffix(b"$0\r\n\r\n")
        parts += b"%b$%d\r\n" % (head, len(last)), last, b"\r\n"
    else:
        parts.append(hiredis.pack_command(command))  # type: ignore[arg-type]
    for part in parts:
        for start in range(0, len(part), _PIECE_BYTES):
            yield part[start : start + _PIECE_BYTES]


class _Parser(redis_py.DefaultParser):  # type: ignore[misc, valid-type]
    """Tells its connection before each wait for more of a reply."""

    def on_connect(self, connection: "_Connection") -> None:
        super().on_connect(connection)
        self._before_read = connection.before_read

    def read_from_socket(self) -> Any:
        self._before_read()
        return super().read_from_socket()


class _Connection(redis_py.AbstractConnection):
    """Times out when no bytes move, and never because a large call is slow.

    redis-py's `socket_timeout` limits a whole write and a whole read. With it, a command that takes
    longer than that to cross a slow link fails on every retry, so its job never starts
    (`test_a_client_sends_a_large_command_over_a_slow_link`).
    """

    def __init__(self, *, node: NodePool, socket_timeout: float, **options: Any) -> None:
        super().__init__(**options, socket_timeout=None, parser_class=_Parser)
        self._node = node
        self._silence_s = socket_timeout
        self._connect_s = socket_timeout + options["socket_connect_timeout"]
        self._timer: asyncio.Timeout | None = None  # while a reply is awaited
        self._has_read = False

    async def connect(self) -> None:
        if self.is_connected:
            return
        try:
            self._check_open()
            async with asyncio.timeout(self._connect_s):
                await self._open()
                # A demoted primary would answer reads from old data. HELLO passes any ACL.
                if self._node.primary_only:
                    hello = parse_map(await self.exchange(("HELLO", 2)))
                    if hello[b"role"] != b"master":
                        raise exceptions.ReadOnlyError("it has become a replica")
            self._check_open()
        except BaseException:
            await self.disconnect()
            raise

    async def disconnect(self, nowait: bool = True, *args: Any, **details: Any) -> None:
        """Close without waiting, since the other end may be frozen.

        redis-py has no public way to abort a socket. So one that is stuck in a large write stays
        open, with about one piece unsent, until Redis reads again or TCP gives up.
        """
        await super().disconnect(True, *args, **details)

    async def exchange(self, command: Command) -> Any:
        """Send a command and read its reply."""
        sent = 0
        async with asyncio.timeout(None) as timer:
            for piece in _pieces(command):
                timer.reschedule(self._deadline(sent + len(piece)))
                # redis-py would reconnect or send a PING before a piece. Redis would then read the
                # rest of the request, which may be a user's text, as commands.
                if not self.is_connected:
                    raise exceptions.ConnectionError("the connection was closed")
                await self.send_packed_command(piece, check_health=not sent)
                sent += len(piece)
            self._timer, self._has_read = timer, False
            try:
                return await self.read_response()
            finally:
                self._timer = None

    def before_read(self) -> None:
        """Restart the timeout if part of the reply has arrived. Most replies come in one read."""
        if self._timer and self._has_read:
            self._timer.reschedule(self._deadline(0))
        self._has_read = True

    def _deadline(self, sent_bytes: int) -> float:
        buffered_s = min(sent_bytes, _BUFFERED_BYTES) / _SLOWEST_BYTES_PER_S
        return asyncio.get_running_loop().time() + self._silence_s + buffered_s

    async def _open(self) -> None:
        await super().connect()  # type: ignore[no-untyped-call]

    def _check_open(self) -> None:
        if self._node.is_closed:
            raise exceptions.ConnectionError("the connection was closed")


class _TcpConnection(_Connection, redis_py.Connection):
    pass


class _UnixConnection(_Connection, redis_py.UnixDomainSocketConnection):
    pass


class _TlsConnection(_Connection, redis_py.SSLConnection):
    """The certificate must be valid for one of `tls_names`, or for the host if there are none.

    Sentinels and Cluster nodes give out IP addresses, which certificates seldom name, and redis-py
    checks only the address that it dials. OpenSSL checks one name in a handshake, so the names are
    tried in turn. The login is sent only after one has passed.
    """

    def __init__(self, *, tls_names: Sequence[str] = (), **options: Any) -> None:
        super().__init__(**options)
        self._names = tls_names or [self.host]
        self._last_valid_name = self._names[0]
        self._context: ssl.SSLContext | None = None

    async def _open(self) -> None:
        self._context = self._context or self.ssl_context.get()
        mismatches = []
        for name in dict.fromkeys([self._last_valid_name, *self._names]):
            self.ssl_context.context = _NamedContext.of(self._context, name)
            try:
                await super()._open()
            except exceptions.ConnectionError as error:
                cause = error.__context__
                if not isinstance(cause, ssl.SSLCertVerificationError):
                    raise
                if cause.verify_code not in _NAME_MISMATCH:
                    raise
                mismatches.append(error)
            else:
                self._last_valid_name = name
                return
        self._last_valid_name = self._names[0]
        raise mismatches[0]


class _NamedContext(ssl.SSLContext):
    """Stands in for redis-py's context, which other clients in this process may share."""

    _wrap: Callable[..., ssl.SSLObject]
    _name: str

    @classmethod
    def of(cls, context: ssl.SSLContext, name: str) -> "_NamedContext":
        named = cls(ssl.PROTOCOL_TLS_CLIENT)
        named._wrap, named._name = context.wrap_bio, name
        return named

    def wrap_bio(
        self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *_: Any, **__: Any
    ) -> ssl.SSLObject:
        session = self._wrap(incoming, outgoing, server_hostname=self._name)
        session.__class__ = _QuickClosingTls
        return session


class _QuickClosingTls(ssl.SSLObject):
    """Does not wait for the peer's close_notify.

    Otherwise a client that closes while Redis is frozen leaves its sockets open.
    """

    def unwrap(self) -> None:
        with suppress(ssl.SSLWantReadError):
            super().unwrap()


_SUBCLASSES: dict[type | None, type[_Connection]] = {
    None: _TcpConnection,
    redis_py.UnixDomainSocketConnection: _UnixConnection,
    redis_py.SSLConnection: _TlsConnection,
}


# Error wording differs between servers, so where there is a code word, only that is matched.
_NOT_READY_CODES = ("UNBLOCKED", "BUSY", "MISCONF", "NOREPLICAS")
_NOT_READY = (exceptions.BusyLoadingError, exceptions.ReadOnlyError, exceptions.ClusterDownError)
_UNREACHABLE = (OSError, exceptions.ConnectionError, exceptions.TimeoutError)
_CHECK_URL = "check the URL (--redis-url, DENOISED_REDIS_URL)"
_WRONG_SERVER = {
    "cluster support disabled": "is not in a cluster. Use a redis:// URL.",
    "unknown command 'SENTINEL'": "is no Sentinel. Give the Sentinels' ports, or a redis:// URL.",
    "unknown command 'EVALSHA'": "runs no scripts. If it is a Sentinel, use redis+sentinel://.",
    "unexpected symbol near '#'": "is too old. Denoised needs Redis 7 or Valkey 8, or later.",
}


def translate(
    error: Exception, url: RedisUrl, address: str, *, is_sentinel: bool = False
) -> StoreError:
    """Turn one of redis-py's errors into ours, with advice and without any password."""
    name = "the Sentinel" if is_sentinel else "Redis"
    server, code = f"{name[0].upper()}{name[1:]} at {address}", str(error).partition(" ")[0]
    # A Redis that does not know a command echoes its arguments, which may be a password.
    said = answer = str(error).partition(", with args")[0].rstrip(".")
    for secret in url.secrets:
        answer = answer.replace(secret, "***")
    if isinstance(error, exceptions.AuthenticationError) or "AUTH" in said.split():
        check = "sentinel_password" if is_sentinel else "the user and password"
        return StoreError(f"{server} refused the login. Check {check}.")
    if isinstance(error, exceptions.NoScriptError):
        return StoreError(answer, "NOSCRIPT")
    if isinstance(error, exceptions.OutOfMemoryError):
        return StoreError(f"{server} is out of memory (maxmemory).", "OOM")
    if isinstance(error, exceptions.MovedError) and url.topology != "cluster":
        return StoreError(f"{server} is part of a cluster. Use a redis+cluster:// URL.", "MOVED")
    if isinstance(error, exceptions.AskError | exceptions.TryAgainError):
        return StoreUnavailable(
            f"{server} is moving the queue's slot. The queue waits until it has."
        )
    if isinstance(error, _NOT_READY) or code in _NOT_READY_CODES:
        return StoreUnavailable(f"{server} is not taking calls: {answer}.")
    if isinstance(error, _UNREACHABLE):
        cause, advice = _cause(error, answer, url)
        return StoreUnavailable(f"Cannot reach {name} at {address} ({cause}). {advice}.")
    if isinstance(error, exceptions.InvalidResponse):
        return StoreError(f"{server} does not answer like Redis or Valkey.")
    for symptom, meaning in _WRONG_SERVER.items():
        if symptom in said:
            return StoreError(f"{server} {meaning}", code)
    if isinstance(error, exceptions.NoPermissionError) or "can't run this command" in said:
        advice = "docs/servers.md has the ACL that it needs"
        return StoreError(f"{server} refused a call: {answer}. {advice}.", "NOPERM")
    return StoreError(f"{server} refused a call: {answer}", code)


def _cause(error: Exception, answer: str, url: RedisUrl) -> tuple[str, str]:
    """What went wrong, and what to do about it."""
    origin = error.__context__
    start = f"Start it, or `denoised serve`, or {_CHECK_URL}"
    if isinstance(origin, ssl.SSLCertVerificationError):
        advice = "Check the host's name, and give its authority as --redis-tls-ca"
        return f"its certificate is not trusted: {origin.verify_message.rstrip('.')}", advice
    if isinstance(origin, ConnectionRefusedError):
        return "connection refused", start
    if isinstance(origin, FileNotFoundError):
        return "no such file", start
    cause = answer
    if isinstance(error, exceptions.TimeoutError | TimeoutError):
        cause = "it did not answer in time"
    if url.tls:
        advice = "Check that it is up, that it speaks TLS, and --redis-tls-cert and --redis-tls-key"
        return cause, advice
    return cause, start if "path" in url.options else f"{start}. For TLS, use rediss://"
