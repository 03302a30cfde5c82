"""A thousand agents, each with its own folder, model and connection, in a few processes.

The broker is restarted, so that all reconnect at once. When the coordinator has heard from every
one of them again, it sends a new release. A site has converged once it answers with that release,
and the coordinator knows that it does.
"""

import logging
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import psutil
from speed_rig import Bench, Centre, command, cpu_s, timed, wait_until

from siftline_central.project import open_store, run_command
from siftline_central.store.commands import Pin
from siftline_central.store.sites import Site
from siftline_edge import Agent

# paho's `select` takes file numbers below 1,024, and an agent holds seven files.
_SITES_A_PROCESS = 100
_PATIENCE_S = 180  # longer than a site waits to connect again


def fleet_figures(bench: Bench) -> dict:
    count = 200 if bench.quick else 1000
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for the broker
    with Centre(bench.mnist_project(), {}) as live:
        names = [f"site-{number}" for number in range(count)]
        timed(command("central", "invite", live.folder, *names, "--out", live.scratch))

        began = time.time()
        groups = [names[i : i + _SITES_A_PROCESS] for i in range(0, count, _SITES_A_PROCESS)]
        hosts = [_start_host(live, group) for group in groups]
        joined = _await_sites(live, lambda site: site.release == 1)
        assert joined == count, f"only {joined} sites joined"
        join_s = time.time() - began

        processes = [live.coordinator, *(process for process, _ in hosts)]
        before = [cpu_s(process) for process in processes]
        began = time.time()
        live.restart_broker()
        restarted = time.time()
        _await_sites(live, lambda site: site.heard_at > restarted)
        reconnect_s = time.time() - began
        run_command(live.folder, Pin(2))
        known = _await_sites(live, lambda site: site.release == 2)
        converge_s = time.time() - began
        spent_s = np.subtract([cpu_s(process) for process in processes], before)

        image = bench.mnist()[0][0]
        for _, pipe in hosts:
            pipe.send(image)
        answering = sum(pipe.recv().count(2) for _, pipe in hosts)
        return {
            "sites": count,
            "sites_converged": min(known, answering),
            "converge_s": converge_s,
            "reconnect_s": reconnect_s,
            "converge_agents_cpu_s": spent_s[1:].sum(),
            "converge_coordinator_cpu_s": spent_s[0],
            "converge_broker_cpu_s": cpu_s(live.broker),
            "first_join_s": join_s,
        }


def _await_sites(live: Centre, condition: Callable[[Site], bool]) -> int:
    """How many meet the condition, once all do or no more have for a long while."""
    with open_store(live.folder) as store, suppress(TimeoutError):
        met = 0

        def more() -> int:
            count = sum(map(condition, store.sites.all()))
            return count if count > met else 0

        while met < len(store.sites.all()):
            met = wait_until(more, _PATIENCE_S, poll_s=0.25)
            time.sleep(0.1)
    return met


def _start_host(live: Centre, names: list[str]) -> tuple[psutil.Process, Connection]:
    ours, theirs = multiprocessing.Pipe()
    arguments = live.scratch, names, theirs
    process = multiprocessing.get_context("spawn").Process(target=_host, args=arguments)
    process.start()
    theirs.close()
    live.callback(process.join)
    live.callback(process.kill)
    return psutil.Process(process.pid), ours


def _host(scratch: Path, names: list[str], pipe: Connection) -> None:
    logging.disable(logging.WARNING)  # each would tell of the lost connection
    # At this interval every thread that waits for Python's lock wakes, and here hundreds may wait.
    sys.setswitchinterval(0.5)
    with ExitStack() as stack:
        agents = [
            stack.enter_context(Agent.open(scratch / name, scratch / f"{name}.invite"))
            for name in names
        ]
        while True:
            image = pipe.recv()
            pipe.send([agent.predict(image).release for agent in agents])
