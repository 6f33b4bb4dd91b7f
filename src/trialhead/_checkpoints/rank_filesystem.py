"""Gives a rank its own files when it reads a remote checkpoint through `path` and `filesystem`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyarrow import fs

from trialhead._storage import Storage


def filesystem_with(checkpoint: Storage, own: Mapping[str, str]) -> Any:
    paths = {f"{checkpoint.path}/{name}": f"{checkpoint.path}/{path}" for name, path in own.items()}
    return fs.PyFileSystem(_Redirecting(checkpoint.filesystem, paths))


@fs.FileSystemHandler.register
class _Redirecting:
    """Reads some paths from other ones, and passes everything else on."""

    def __init__(self, inner: Any, paths: dict[str, str]) -> None:
        self._inner, self._paths = inner, paths

    def __reduce__(self) -> tuple[Any, ...]:
        return _Redirecting, (self._inner, self._paths)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def get_type_name(self) -> str:
        return str(self._inner.type_name)

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return [self._own(info) for info in self._inner.get_file_info(paths)]

    get_file_info_selector = get_file_info

    def open_input_file(self, path: str) -> Any:
        return self._inner.open_input_file(self._paths.get(path, path))

    def open_input_stream(self, path: str) -> Any:
        return self._inner.open_input_stream(self._paths.get(path, path), compression=None)

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return self._inner.open_output_stream(self._paths.get(path, path), None, metadata=metadata)

    def open_append_stream(self, path: str, metadata: Any) -> Any:
        return self._inner.open_append_stream(self._paths.get(path, path), None, metadata=metadata)

    def create_dir(self, path: str, recursive: bool) -> None:
        self._inner.create_dir(path, recursive=recursive)

    def _own(self, info: Any) -> Any:
        if info.path not in self._paths:
            return info
        own = self._inner.get_file_info(self._paths[info.path])
        return fs.FileInfo(info.path, own.type, size=own.size, mtime_ns=own.mtime_ns)
