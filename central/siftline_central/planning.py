"""The job of a retrain, as the fleet and the serving release stand now."""

from msgspec.structs import replace

from siftline_central.config import ProjectSettings
from siftline_central.fleet import Fleet
from siftline_central.jobs import TrainJob, plan_job
from siftline_central.store.database import Store
from siftline_central.store.records import Rollout, Tuned

_RECENT_PERIODS = 672  # a week, at one every 15 minutes


def plan_retrain(
    store: Store, settings: ProjectSettings, fleet: Fleet, rollout: Rollout, tuned: Tuned | None
) -> TrainJob:
    """By `tuned`, or else by the recipe of the serving release."""
    if tuned is None and (inherited := store.history.release(rollout.current).tuned):
        tuned = replace(inherited, most_loss=None)  # that bound was for its first release
    sites, weights = fleet.sites, settings.synopsis.named_weights
    number, bytes_per_seen = fleet.highest_release + 1, _bytes_per_seen(store, fleet)
    return replace(
        plan_job(settings, number, rollout.current, bytes_per_seen, tuned),
        left_out=tuple(s.suspect_span for s in sites if s.suspect_span and rollout.wary_for),
        lopsided=tuple(site.number for site in sites if site.lopsided),
        sites=sum(site.least_seen > 0 for site in fleet.joined),
        site_weights=tuple((s.number, weights[s.name]) for s in sites if s.name in weights),
    )


def remarks(store: Store, fleet: Fleet, job: TrainJob) -> list[str]:
    """What the decision log says of `job`, after its reason."""
    said = []
    if names := ", ".join(fleet.site(span.site).name for span in job.left_out):
        said.append(
            f"after a harmful release, it leaves out what {names} sent while finding far more "
            "mistakes than others"
        )
    # Not an error, as a class or a site may come later.
    known = {*store.history.newest().classes, *(site.name for site in fleet.sites)}
    if unknown := [repr(name) for name in job.recipe.synopsis.named_weights if name not in known]:
        said.append(f"in synopsis.weights, no class or site is named {' or '.join(unknown)}")
    return said


def _bytes_per_seen(store: Store, fleet: Fleet) -> float:
    """The fleet's uplink over its traffic. Of late, as budgets and traffic change."""
    periods = store.journal.periods(_RECENT_PERIODS)
    if len(periods) == _RECENT_PERIODS and (seen := sum(each.seen for each in periods[1:])):
        return (periods[-1].uplink_bytes - periods[0].uplink_bytes) / seen
    return sum(site.uplink_bytes for site in fleet.sites) / fleet.seen if fleet.seen else 0
