"""Compiled code on disk. Whatever goes wrong here costs a recompile and nothing else.

An entry is a file named by its key: a checksum, a line of JSON, then the code. The checksum covers
the key too, so an entry is good only under its own name.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import sys
import threading
import time
from pathlib import Path

import numpy as np

from unspool.backends.protocol import Artifact

LIMIT = 512 * 2**20  # Bytes. Beyond it the entries used longest ago go.
_SCANS_PER_LIMIT = 64  # A scan of a full cache takes longer than a small compilation.

_OWN_FILE = re.compile(r"[0-9a-f]{64}\.unspool(\.[-0-9]+)?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BINARY = getattr(os, "O_BINARY", 0)
_NO_SURPRISES = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


def directory() -> Path:
    if chosen := os.environ.get("UNSPOOL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or usual
    return Path(os.path.expanduser(base), "unspool")


def key(*parts: str) -> str:
    """The name of whatever this very compiler makes from `parts`."""
    return hashlib.sha256(ascii((compiler_fingerprint(), *parts)).encode()).hexdigest()


@functools.cache
def compiler_fingerprint() -> str:
    """The source stands for the version, so an edited checkout never meets old code."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    for folder, folders, files in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(files):
            with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                digest.update(os.fsencode(name) + file.read())
    return digest.hexdigest()


def load(key: str) -> Artifact | None:
    path = _path(key)
    try:
        with open(os.open(path, os.O_RDONLY | _BINARY | _NO_SURPRISES), "rb") as file:
            content = file.read() if _trusted(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    manifest, _, code = payload.partition(b"\n")
    return Artifact(code, json.loads(manifest))


def store(key: str, artifact: Artifact) -> None:
    payload = json.dumps(artifact.manifest).encode() + b"\n" + artifact.code
    path, checksum = _path(key), _checksum(key, payload)
    draft = Path(f"{path}.{os.getpid()}-{threading.get_ident()}-{time.monotonic_ns()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
        with open(os.open(draft, flags, 0o600), "wb") as file:
            file.write(checksum + payload)
        os.replace(draft, path)
    except OSError:
        _remove(draft)
    else:
        # By lot, so that processes need not share a count of the bytes stored since the last scan.
        if int.from_bytes(checksum) % LIMIT < _SCANS_PER_LIMIT * len(payload):
            _trim()


def entries() -> list[tuple[Path, os.stat_result]]:
    """The cache's files, the one used longest ago first. The folder may hold others' files too."""
    found = []
    with contextlib.suppress(OSError), os.scandir(directory()) as listing:
        for entry in listing:
            if _OWN_FILE.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    found.append((Path(entry.path), entry.stat(follow_symlinks=False)))
    return sorted(found, key=lambda pair: pair[1].st_mtime_ns)


def clear() -> None:
    for path, _ in entries():
        _remove(path)


def _trim() -> None:
    files = entries()
    size = sum(status.st_size for _, status in files)
    for path, status in files:
        if size <= LIMIT:
            break
        _remove(path)
        size -= status.st_size


def _path(key: str) -> Path:
    return directory() / f"{key}.unspool"


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _trusted(status: os.stat_result) -> bool:
    """An entry is machine code, so nobody else may have been able to write it."""
    if not stat.S_ISREG(status.st_mode):
        return False
    return sys.platform == "win32" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
