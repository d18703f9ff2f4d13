"""The checkpoint file: an uncompressed zip of a JSON manifest and raw arrays."""

import json
import math
import os
import uuid
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hvd_dgc.courier import Bytes

FORMAT = "hvd-dgc checkpoint"
VERSION = 2
_MANIFEST = "manifest.json"


def member(index: int, rank: int) -> str:
    return f"arrays/{index}/{rank}"


def byte_count(entry: dict[str, Any]) -> int:
    return int(math.prod(entry["shape"]) * np.dtype(entry["dtype"]).itemsize)


class Writer:
    """Writes beside `path`, and puts the result there only when all of it is on the disk."""

    def __init__(self, path: Path, manifest: dict[str, Any]) -> None:
        self._path = path
        self._unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
        self._manifest = json.dumps({"format": FORMAT, "version": VERSION, **manifest})
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._unfinished.open("wb")
        self._archive = zipfile.ZipFile(self._file, "w")

    def write(self, name: str, data: Bytes) -> None:
        with self._archive.open(name, "w", force_zip64=True) as target:
            target.write(data.data)

    def finish(self) -> None:
        self._archive.writestr(_MANIFEST, self._manifest)
        self._archive.close()
        self._file.flush()
        os.fsync(self._file.fileno())
        self._unfinished.replace(self._path)

    def close(self) -> None:
        self._unfinished.unlink(missing_ok=True)
        self._archive.fp = None  # an abandoned archive must not try to complete itself
        with suppress(OSError):  # on a full disk, which has been reported already
            self._file.close()


class Reader:
    """Checks the manifest against the archive. Zip checks each array's CRC as it is read."""

    def __init__(self, path: Path, framework: str) -> None:
        try:
            self._archive = zipfile.ZipFile(path)
            self.manifest: dict[str, Any] = json.loads(self._archive.read(_MANIFEST))
            if self.manifest["format"] != FORMAT:
                raise KeyError
        except (zipfile.BadZipFile, KeyError):
            raise ValueError("it is truncated, or was not written by save_checkpoint") from None
        if (version := self.manifest["version"]) > VERSION:
            raise ValueError(
                f"it has format version {version}, and this hvd-dgc reads up to {VERSION}"
            )
        if self.manifest["framework"] != framework:
            raise ValueError(f"it was saved from {self.manifest['framework']}, not {framework}")
        self.manifest.setdefault("servers", [])  # version 1 knew of none
        for index, entry in enumerate(self.manifest["arrays"]):
            entry.setdefault("server", None)
            sizes = {
                self._archive.getinfo(member(index, rank)).file_size for rank in entry["ranks"]
            }
            fits = sizes == {byte_count(entry)} and max(sizes) < path.stat().st_size
            if np.dtype(entry["dtype"]).kind not in "biufc" or not fits:
                raise ValueError(f"its array {entry['name']} is malformed")

    def read(self, index: int, rank: int) -> Bytes:
        return np.frombuffer(self._archive.read(member(index, rank)), np.uint8)

    def close(self) -> None:
        self._archive.close()
