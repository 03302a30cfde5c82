"""`kill -9` of agents, coordinator, training worker and Mosquitto, while samples flow."""

import random
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click
import psutil
from chaos_rig import Field, bars_project, field_of
from speed_rig import wait_until

from siftline_central.brokers.embedded import HOST, free_port
from siftline_central.store.commands import Retrain

_ROUND = ("agent", "agent", "coordinator", "worker", "broker")
_WORKER, _KEEPER, _MOSQUITTO = "training.worker", "brokers.mosquitto", "mosquitto.conf"


def victim_of(seed: int) -> str:
    """Every five seeds kill one of each, in an order of their own."""
    order = random.Random(f"round {seed // len(_ROUND)}").sample(_ROUND, len(_ROUND))
    return order[seed % len(_ROUND)]


def _kill(field: Field, victim: str, rng: random.Random) -> None:
    """Returns when samples flow again."""
    coordinator, site = field.coordinator, rng.choice(field.sites)
    # A worker that has done a job is past its imports, and dies in the thick of the next.
    if victim == "worker" or coordinator.children(_WORKER):
        if not coordinator.children(_WORKER):
            coordinator.release()
        job = coordinator.submit(Retrain())
    time.sleep(rng.uniform(0.05, 0.3 if victim == "worker" else 1))
    if victim == "agent":
        site.kill()
        site.start()
        field.await_samples(site)
    elif victim == "coordinator":
        coordinator.kill()
        coordinator.start()
    else:
        word = _WORKER if victim == "worker" else rng.choice([_KEEPER, _MOSQUITTO])
        connections = coordinator.said("connected to the broker")
        with suppress(psutil.NoSuchProcess):
            wait_until(lambda: coordinator.children(word))[0].kill()
        if victim == "worker":
            coordinator.outcome(job)  # whoever asked is told, one way or the other
        else:
            wait_until(lambda: coordinator.said("connected to the broker") > connections)
    field.await_samples()
    for each in field.sites:
        field.note_acknowledged(each)


def kill_figures(seeds: range, scratch: Path, made: Path | None = None) -> dict[str, float]:
    """`spooled_lost` are samples that a site had on disk, and that are nowhere in the end."""
    served = {"broker.serve": f"{HOST}:{free_port()}"}
    with field_of(scratch, made or bars_project(scratch), 2, served) as field:
        field.start()
        for done, seed in enumerate(seeds, 1):
            _kill(field, victim_of(seed), random.Random(seed))
            if done % 10 == 0:
                click.echo(f"{done} kills", err=True)
        release = field.coordinator.release()
        wait_until(lambda: all(site.release == release for site in field.sites))
        field.drain()
        kept = [site.status() for site in field.sites]
        kept = sum(site["spooled"] - site["evicted"] - site["waiting"] for site in kept)
        victims = Counter(map(victim_of, seeds))
        return {
            "kills": len(seeds),
            **{f"{victim}_kills": victims[victim] for victim in _ROUND},
            "retrains_cut_short": field.coordinator.said("the training worker ended"),
            **field.ledger(),
            "spooled_lost": kept - field.stored(),
        }
