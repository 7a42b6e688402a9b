"""A folder on a disk or in an object store, whose every failure is an ``OSError``."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

_DELETES_AT_ONCE = 16


@contextmanager
def as_os_error(action: str) -> Iterator[None]:
    """Libraries raise classes of their own, as botocore does when a connection drops."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"cannot {action}: {type(error).__name__}: {error}") from error


class Storage:
    """Names are relative to ``location``. Nothing outside it is asked for, nor a bucket made."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise TypeError(f"directory={location!r} must be a path or an fsspec URL")
        self._fs, root = url_to_fs(os.fspath(location))
        self._root, self._is_local = root.rstrip("/"), isinstance(self._fs, LocalFileSystem)
        # fsspec's object stores are asynchronous. They have no folders, and cannot rename.
        self._is_object_store = self._fs.async_impl
        if not self._is_local and re.search(r"[*?[]", self._root):
            raise ValueError(f"fsspec would take {location} for a pattern; leave out *, ? and [")

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def names(self, folder: str = "") -> list[str]:
        """Returns what a folder holds now."""
        self._fs.invalidate_cache()
        with as_os_error(f"list {self.path(folder)}"), suppress(FileNotFoundError):
            paths = self._fs.ls(self.path(folder), detail=False)
            return [path.rstrip("/").rpartition("/")[2] for path in paths]
        return []

    def has(self, name: str) -> bool:
        self._fs.invalidate_cache()
        with as_os_error(f"read {self.path(name)}"), suppress(FileNotFoundError):
            return bool(self._fs.info(self.path(name)))  # ``exists`` may hide a failure
        return False

    @contextmanager
    def reading(self, name: str) -> Iterator[tuple[IO[bytes], int]]:
        """Gives the open file and its size."""
        with as_os_error(f"read {self.path(name)}"), self._fs.open(self.path(name), "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            yield file, size

    @contextmanager
    def writing(self, name: str) -> Iterator[Callable[[Any], None]]:
        """Gives a function that appends bytes to a new file."""
        path = self.path(name)

        def write(data: Any) -> None:
            with as_os_error(f"write {path}"):
                file.write(data)

        with as_os_error(f"write {path}"):
            try:
                file = self._fs.open(path, "wb")
            except FileNotFoundError:  # never in an object store, where this would make a bucket
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                file = self._fs.open(path, "wb")
        try:
            yield write
        finally:
            with as_os_error(f"write {path}"):
                file.close()

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as write:
            write(data)

    def rename(self, name: str, new_name: str) -> None:
        path, new_path = self.path(name), self.path(new_name)
        with as_os_error(f"write {new_path}"):
            if self._is_local:  # fsspec's would copy if this failed, and show half a file
                os.replace(path, new_path)
            elif not self._is_object_store:
                self._fs.mv(path, new_path)
            else:
                self._fs.cp_file(path, new_path)
                with suppress(OSError):  # the new name is there, which is what matters
                    self.remove([name])

    def remove(self, names: Sequence[str]) -> None:
        """Removes files. S3 takes a thousand in one request."""
        paths = [self.path(name) for name in names]
        with as_os_error(f"remove files of {self._root}"):
            if not self._is_object_store or len(paths) < 2:
                for path in paths:
                    self._fs.rm_file(path)
                return
            with suppress(PermissionError):
                self._fs.rm(paths)
            # Some servers refuse a batch to a key for one prefix, and s3fs may not report that.
            folder, _, first = names[0].rpartition("/")
            if first in self.names(folder):
                with ThreadPoolExecutor(_DELETES_AT_ONCE) as pool:
                    list(pool.map(self._fs.rm_file, paths))

    def remove_folders(self, folders: Collection[str], pattern: re.Pattern[str]) -> None:
        """Removes the folders' files that match, and then each folder that is left empty."""
        if not folders:
            return
        with as_os_error(f"list {self._root}"):
            trees = [self._root] if self._is_object_store else map(self.path, folders)
            paths = [path for tree in trees for path in self._fs.find(tree)]
        names = filter(pattern.fullmatch, (path.removeprefix(self.path("")) for path in paths))
        self.remove([name for name in names if name.partition("/")[0] in folders])
        for folder in () if self._is_object_store else folders:
            with suppress(OSError), as_os_error(f"remove {self.path(folder)}"):
                self._fs.rmdir(self.path(folder))
