"""The bytes of files, at an fsspec URL.

It may be an object store. So each name is written once, from start to end, and nothing is appended
to, renamed or locked.
"""

import asyncio
import io
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import structlog
from fsspec.implementations.local import LocalFileSystem

from denoised.gateway.errors import CannotStart, GatewayError

PIECE_BYTES = 2**20
_BLOCK_BYTES = 2**23  # what an object store's client may buffer. S3's least part is 5 MiB
_HANG_S = 60.0  # for one call, which moves a block at most

# Its own, so that a storage that hangs holds up nothing else.
_THREADS = ThreadPoolExecutor(16, "denoised-storage")

log = structlog.get_logger()
_T = TypeVar("_T")


class StorageError(GatewayError):
    """This gateway cannot use the storage, or finds no such file there. Another gateway may."""

    def __init__(self) -> None:
        super().__init__("unavailable", "This gateway cannot reach the stored files. Try again.")


class Storage:
    """Every method raises StorageError. Names are made by the gateway, and never by a caller."""

    def __init__(self, url: str) -> None:
        try:
            self._fs, root = fsspec.url_to_fs(url)
        except Exception as error:  # each file system has errors of its own
            raise CannotStart(f"Cannot use --files-url: {error}") from None
        self._root = root.rstrip("/")
        self._is_local = isinstance(self._fs, LocalFileSystem)

    async def exists(self, name: str) -> bool:
        return await _call(lambda: self._exists(name))

    async def write(self, name: str, pieces: AsyncIterable[bytes]) -> int:
        """Write a file, and return its size. If it fails, a part of the file may be left."""
        file, size = await _call(lambda: self._create(name)), 0
        try:
            async for piece in pieces:
                await _call(partial(file.write, piece))
                size += len(piece)
        except BaseException:
            with suppress(StorageError):
                await _call(file.close)
            raise
        await _call(lambda: self._close(file))
        return size

    async def put(self, name: str, data: bytes) -> None:
        async def whole() -> AsyncIterator[bytes]:
            yield data

        await self.write(name, whole())

    async def get(self, name: str) -> bytes:
        """A small file, whole."""
        return bytes(await _call(lambda: self._fs.cat_file(self._path(name))))

    async def read(self, name: str, size: int) -> AsyncIterator[bytes]:
        """The pieces of a file that has this size."""
        for start in range(0, size, PIECE_BYTES):
            yield await _call(partial(self._range, name, start, min(start + PIECE_BYTES, size)))

    def open(self, name: str, size: int) -> io.BufferedReader:
        """A file that has this size, for a thread to read."""

        def read(start: int, end: int) -> bytes:
            with _translated():
                return _THREADS.submit(self._range, name, start, end).result(_HANG_S)

        return io.BufferedReader(_RangeReader(read, size), PIECE_BYTES)

    async def remove(self, name: str) -> bool:
        """Remove a file or a folder. False if there is none."""

        def remove() -> bool:
            with suppress(FileNotFoundError):  # another gateway may be at it too
                if self._exists(name):
                    self._fs.rm(self._path(name), recursive=True)
                    return True
            return False

        return await _call(remove)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _exists(self, name: str) -> bool:
        # Clients of object stores keep listings, which do not show other gateways' writes.
        self._fs.invalidate_cache()
        return bool(self._fs.exists(self._path(name)))

    def _create(self, name: str) -> Any:
        path = self._path(name)
        if self._is_local:  # files hold prompts. A folder that exists keeps its mode
            Path(self._root).mkdir(mode=0o700, parents=True, exist_ok=True)
        self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return self._fs.open(path, "wb", block_size=_BLOCK_BYTES)

    def _close(self, file: Any) -> None:
        with file:
            if self._is_local:  # Redis is about to be told that the file is there
                file.flush()
                os.fsync(file.fileno())

    def _range(self, name: str, start: int, end: int) -> bytes:
        data: bytes = self._fs.cat_file(self._path(name), start=start, end=end)
        if len(data) != end - start:
            raise OSError(f"{name} is shorter than when it was written")
        return data


class _RangeReader(io.RawIOBase):
    """Reads by ranges, so that no connection or handle has to last as long as a batch."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._position = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            buffer[:count] = self._read(self._position, self._position + count)
        self._position += count
        return count


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each file system has errors of its own, and they name paths
        log.warning("cannot use the stored files", cause=f"{type(error).__name__}: {error}")
        raise StorageError from None


async def _call(work: Callable[[], _T]) -> _T:
    with _translated():
        async with asyncio.timeout(_HANG_S):
            return await asyncio.wrap_future(_THREADS.submit(work))
