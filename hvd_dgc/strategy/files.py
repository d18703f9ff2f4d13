"""Versioned JSON files."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

VERSION = 1

File = str | PathLike[str]


def write(path: File, kind: str, content: dict[str, Any]) -> None:
    text = json.dumps({"format": kind, "version": VERSION, **content}, indent=2)
    Path(path).write_text(text + "\n", encoding="utf-8")


def read(path: File, kind: str) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict) or content.pop("format", None) != kind:
        raise ValueError(f'{path} lacks the entry "format": "{kind}".')
    if (version := content.pop("version", None)) not in range(1, VERSION + 1):
        raise ValueError(
            f'{path} has "version": {version}, and this hvd-dgc reads up to {VERSION}.'
        )
    return content
