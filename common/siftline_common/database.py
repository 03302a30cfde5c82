"""State folders and their SQLite databases."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from siftline_common.errors import InputError, SiftlineError

_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_NO_ROOM = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR
_NO_ACCESS = sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM
_BUSY = sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL
ROOM_BYTES = 1_000_000


class FolderInUseError(InputError):
    """Another process owns the state folder."""


class DamagedError(InputError):
    """A database is not as it was written."""


class DiskError(SiftlineError):
    """A database cannot be used for now, as on a full disk."""


def is_damage(error: Exception) -> bool:
    return isinstance(error, DamagedError) or _code(error) in _DAMAGE


def is_disk_failure(error: Exception) -> bool:
    """Whether the machine is at fault and not the data, so that waiting may help."""
    of_sqlite = _code(error) in (*_NO_ROOM, *_NO_ACCESS, *_BUSY)
    return of_sqlite or isinstance(error, DiskError | OSError | MemoryError)


def explain(error: Exception, database: Path | str = "the database") -> str:
    """SQLite's words name neither the file nor what to do."""
    if _code(error) in _DAMAGE:
        return _damage(database, error)
    if _code(error) in _NO_ROOM:
        return f"{database} cannot be written ({error}); the disk is full, or failing"
    return f"{database} cannot be used: {error}" if isinstance(error, sqlite3.Error) else str(error)


def failure_of(error: sqlite3.DatabaseError, database: Path) -> SiftlineError:
    return (DiskError if is_disk_failure(error) else DamagedError)(explain(error, database))


@contextmanager
def naming_failures(database: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise failure_of(error, database) from error
    except msgspec.DecodeError as error:  # SQLite does not notice damage within a row
        raise DamagedError(_damage(database, error)) from error


def check_sound(connection: sqlite3.Connection, database: Path) -> None:
    """It reads every page."""
    (finding,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    if finding != "ok":
        raise DamagedError(_damage(database, finding.splitlines()[-1]))


def _damage(database: Path | str, sign: object) -> str:
    return (
        f"{database} is damaged ({sign}); an agent mends its own when it starts, and a "
        "coordinator's must be restored from a backup"
    )


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def has_room(folder: Path) -> bool:
    """By trying, as free space knows nothing of quotas, or of a disk that has become read-only."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(ROOM_BYTES))  # zeros would take no room where files compress
    except OSError:
        return False
    return True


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


def replace_private(path: Path, *parts: bytes) -> None:
    """As `write_private`, but the file is the old one or the new one, whatever happens."""
    draft = path.with_name(f"{path.name}.draft")
    try:
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_database(path: Path, *, keep_file: bool = False) -> None:
    """With its side files, which SQLite would apply to the next database of that name."""
    for suffix in ("-wal", "-shm") if keep_file else ("-wal", "-shm", ""):
        path.with_name(path.name + suffix).unlink(missing_ok=True)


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
    except UnicodeDecodeError as error:  # SQLite's complaint quotes a garbled schema
        database.close()
        raise DamagedError(f"{path} is damaged: its schema cannot be read") from error
    except (sqlite3.DatabaseError, InputError) as error:
        database.close()
        if isinstance(error, InputError):
            raise
        raise failure_of(error, path) from error
    return database
