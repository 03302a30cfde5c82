"""What became of a command."""

import asyncio
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi import Path as InPath
from starlette.concurrency import run_in_threadpool

from siftline_central.store import database
from siftline_central.store.database import Store
from siftline_central.web.routing import Folder, Ticket

router = APIRouter(tags=["Commands"])
_POLL_S = 0.1


@router.get("/commands/{number}")
async def read_command(
    folder: Folder,
    number: Annotated[int, InPath(ge=1, lt=2**63)],
    wait_s: Annotated[float, Query(ge=0, le=60, description="Wait this long for its end.")] = 0,
) -> Ticket:
    """The state of a command. The latest 1,000 are kept."""
    deadline = time.monotonic() + wait_s
    while (ticket := await run_in_threadpool(_ticket, folder, number)).state == "open":
        if time.monotonic() >= deadline:
            break
        await asyncio.sleep(_POLL_S)
    return ticket


def _ticket(folder: Path, number: int) -> Ticket:
    with closing(Store(folder / database.FILE)) as store:
        if number in dict(store.commands.open_after(number - 1)):
            return Ticket(command=number)
        if outcome := store.commands.outcome(number):
            return Ticket.ended(number, outcome)
    raise HTTPException(404, f"there is no command {number}")
