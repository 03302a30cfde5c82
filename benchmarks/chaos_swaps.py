"""Memory over many swaps. Each is a new release: trained, downloaded, verified and asked."""

from pathlib import Path

import click
import numpy as np
from chaos_rig import bars_project, field_of
from speed_rig import MB, wait_until

from siftline_sim.invariants import require

_WARM_UP = 0.2  # caches and allocators fill in this part of the swaps
# Both ends begin as they are after long use: with a full spool, which every swap scores again, and
# with reports to watch. Each of those takes its memory once, and would otherwise pass for a leak.
_FIRST_SAMPLES = 4000
_SETTINGS = {"site.share": 0.25, "site.report_every": "5s"}


def swap_figures(seeds: range, scratch: Path) -> dict[str, float]:
    """Growth is that of a straight line through the resident memory after each later swap."""
    with field_of(scratch, bars_project(scratch), settings=_SETTINGS) as field:
        coordinator, (site,), sizes_mb = field.coordinator, field.sites, []
        coordinator.start()
        site.start(traffic=False)
        require(site.ask(_FIRST_SAMPLES), "the first samples were not answered")
        for done in range(1, len(seeds) + 1):
            release = coordinator.release()
            wait_until(lambda n=release: site.status()["release"] == n)
            wait_until(lambda n=release: site.ask() and site.release == n)
            processes = site.process, coordinator.process, *coordinator.children("training.worker")
            sizes_mb.append([process.memory_info().rss / MB for process in processes])
            if done % 50 == 0:
                click.echo(f"{done} swaps, MB: {np.round(sizes_mb[-1]).tolist()}", err=True)
    later = np.array(sizes_mb[int(_WARM_UP * len(seeds)) :])
    slopes = np.polyfit(np.linspace(0, 1, len(later)), later, 1)[0] if len(later) > 1 else [0] * 3
    figures: dict[str, float] = {"swaps": len(seeds)}
    for name, size, slope in zip(
        ("agent", "coordinator", "worker"), later[-1], slopes, strict=True
    ):
        figures |= {f"{name}_rss_mb": float(size), f"{name}_growth_mb": float(slope)}
    return figures
