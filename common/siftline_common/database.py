"""State folders and their SQLite databases."""

import os
import sqlite3
from pathlib import Path

from filelock import FileLock, Timeout

from siftline_common.errors import InputError


class FolderInUseError(InputError):
    """Another process owns the state folder."""


def own_folder(folder: Path, wait_s: float = 1.0) -> FileLock:
    """Become the one owner of `folder`, until the lock is released or the process ends."""
    lock = FileLock(folder / "owner.lock", thread_local=False)
    try:
        lock.acquire(timeout=wait_s)  # the wait outlasts a glance by `is_owned`
    except Timeout:
        raise FolderInUseError(
            f"{folder} is in use by another running Siftline; stop that one, or use another folder"
        ) from None
    return lock


def is_owned(folder: Path) -> bool:
    try:
        own_folder(folder, wait_s=0).release()
    except FolderInUseError:
        return True
    return False


def write_private(path: Path, content: bytes) -> None:
    """Write a file that holds a secret, so that nobody else can read it at any moment."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        if path.is_file():
            path.chmod(0o600)  # the mode above applies to a new file only
        file.write(content)


def open_database(
    path: Path, tables: str, format_version: int, *, durable: bool = True, page_bytes: int = 4096
) -> sqlite3.Connection:
    """Open the database at `path`, creating it from the SQL in `tables` if it is new.

    `with connection:` is a transaction. If `durable`, a commit also survives a power cut.
    """
    path.touch(mode=0o600)  # it holds keys and samples; SQLite gives its side files the same mode
    database = sqlite3.connect(
        path, timeout=30, isolation_level="IMMEDIATE", check_same_thread=False
    )
    try:
        found = database.execute("PRAGMA user_version").fetchone()[0]
        database.execute(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        database.execute("PRAGMA journal_size_limit = 16000000")
        if found == 0:
            database.execute(f"PRAGMA page_size = {page_bytes}")
            database.execute("PRAGMA journal_mode = WAL")
            database.executescript(
                f"BEGIN IMMEDIATE; {tables}; PRAGMA user_version = {format_version}; COMMIT"
            )
        elif found != format_version:
            raise InputError(
                f"{path} has format {found}, from a newer Siftline; upgrade to open it"
            )
    except (sqlite3.DatabaseError, InputError) as error:
        database.close()
        if isinstance(error, InputError):
            raise
        raise InputError(f"{path} cannot be opened: {error}") from error
    return database
