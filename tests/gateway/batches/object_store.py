"""The command line, with a file system `whole://` that allows no more than an object store does."""

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from denoised.cli import main

OBJECTS = {}


class Upload(AbstractBufferedFile):
    """An object appears, whole, when its upload is closed."""

    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final:
            assert self.path not in OBJECTS, "A name is written once."
            OBJECTS[self.path] = b"".join(self.parts)

    def _fetch_range(self, start, end):
        return OBJECTS[self.path][start:end]


class WholeObjects(AbstractFileSystem):
    """It has no append, rename or copy, and a folder is only a prefix."""

    protocol = "whole"

    def ls(self, path, detail=True, **_):
        path, entries = self._strip_protocol(path), {}
        for name, data in list(OBJECTS.items()):
            if name == path or name.startswith(f"{path}/"):
                child = "/".join(name.split("/")[: path.count("/") + 2])
                kind = "file" if child == name else "directory"
                entries[child] = {"name": child, "size": len(data), "type": kind}
        if not entries:
            raise FileNotFoundError(path)
        return list(entries.values() if detail else entries)

    def _open(self, path, mode="rb", block_size=None, **_):
        assert mode in ("rb", "wb")
        return Upload(self, path, mode, block_size or "default")

    def _rm(self, path):
        OBJECTS.pop(path, None)


if __name__ == "__main__":
    fsspec.register_implementation("whole", WholeObjects)
    main()
