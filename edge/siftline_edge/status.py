"""A site's status, read from its folder whether or not its agent runs."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from siftline_common.database import ROOM_BYTES, is_owned
from siftline_common.errors import SiftlineError
from siftline_edge.local_head.storage import Storage
from siftline_edge.sources.counts import read_counts
from siftline_edge.spares import known_state
from siftline_edge.state import open_site


def read_status(folder: Path) -> dict[str, Any]:
    state, head = known_state(folder), None
    with (
        suppress(SiftlineError, sqlite3.DatabaseError, msgspec.DecodeError),  # the agent's to mend
        closing(open_site(folder, None)) as database,
    ):
        head = Storage(database).status()
    running = is_owned(folder)
    inputs = read_counts(folder)
    for counts in inputs.values():
        if not running and counts.state == "running":  # it was killed
            counts.state = "stopped"
        if counts.state == "stopped":
            counts.problem = ""
    troubles = [f"{name}: {counts.problem}" for name, counts in inputs.items() if counts.problem]
    if shutil.disk_usage(folder).free < ROOM_BYTES:  # the agent could not write that down
        troubles.append("the disk is full, so samples are not saved and these counts may be old")
    return {
        "site": state.invite.site,
        "running": running,
        "connected": running and state.connected,
        "release": state.release,
        "desired_release": state.desired and state.desired.release.number,
        "shadow": state.shadow,
        "private": state.private,
        "private_samples": state.private_samples,
        "private_trained": state.private_trained or None,
        "local_head": head,
        "budget": state.settings.describe_budget(),
        "short_of_bytes": state.short_of_bytes,
        "waiting": state.waiting,
        **msgspec.structs.asdict(state.counters),
        "uplink_bytes": state.counters.uplink_bytes,
        "downlink_bytes": state.counters.downlink_bytes,
        "inputs": msgspec.to_builtins(inputs),
        "problems": [*state.problems.values(), *troubles],
    }
