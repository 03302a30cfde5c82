"""Reaching a Dask cluster. Dask is imported only when one is named."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from siftline_common.errors import InputError, SiftlineError

if TYPE_CHECKING:
    from distributed import Client


@contextmanager
def connect(address: str, timeout_s: float = 10) -> Iterator["Client"]:
    """A client of the scheduler at `address`, once that has a worker. It listens on no port."""
    try:
        from distributed import Client
        from distributed.comm.addressing import get_address_host_port
    except ImportError as error:
        raise InputError("a cluster needs Dask: pip install 'siftline[cluster]'") from error
    try:
        # Given no address, Dask would start a cluster of its own; given no host, it would guess.
        host, port = get_address_host_port(address)
        if not (host and 0 < port < 2**16):
            raise ValueError(address)
    except ValueError:
        raise InputError(
            f'{address!r} is not a Dask scheduler; write one such as "tcp://10.0.0.5:8786"'
        ) from None
    try:
        client = Client(address, timeout=timeout_s, set_as_default=False, direct_to_workers=False)
    except (OSError, RuntimeError, TypeError) as error:  # the last for tls:// without certificates
        raise SiftlineError(f"no Dask scheduler answers at {address}: {error}") from error
    try:
        try:
            client.wait_for_workers(1, timeout=timeout_s)
        except TimeoutError as error:
            raise SiftlineError(f"the Dask scheduler at {address} has no workers") from error
        yield client
    finally:
        client.close()
