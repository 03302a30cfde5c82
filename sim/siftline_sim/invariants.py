"""The design's invariants, which every run asserts. docs/architecture.md lists them."""

from collections import Counter
from contextlib import closing

from siftline_central.store.database import Store
from siftline_central.store.records import Standing
from siftline_central.store.samples import INITIAL
from siftline_common.errors import InputError, SiftlineError
from siftline_common.release.manifest import digest_of
from siftline_common.release.runtime import Model
from siftline_common.site_settings import LOSSLESS, SiteSettings
from siftline_edge.allowance import LIMIT_REACHED
from siftline_edge.state import load_state, open_site
from siftline_sim.fleet import Deployment, SiteView
from siftline_sim.plan import Plan

_ONCE_ISSUED = Standing.ISSUED, Standing.WITHDRAWN


class InvariantError(SiftlineError):
    """Siftline broke a promise of its own."""

    def __init__(self, breach: str) -> None:
        super().__init__(f"an invariant was broken, which is a bug in Siftline: {breach}")


def require(holds: bool, breach: str) -> None:
    if not holds:
        raise InvariantError(breach)


class BudgetMeter:
    """No site exceeds rate × length + burst over any interval.

    `_excess` is the most by which any interval that ends now exceeds its rate × length, so one
    comparison covers them all.
    """

    def __init__(self, site: str, settings: SiteSettings) -> None:
        self.total_bytes = 0
        self._site = site
        self._settings = settings
        self._rate_bytes_per_s = settings.rate_bytes_per_s
        self._burst_bytes = settings.burst_bytes
        self._excess = self._at = 0.0

    def follow(self, settings: SiteSettings, now: float) -> None:
        """A new budget binds once the site has heard of it, and grants no fresh burst."""
        if settings != self._settings:
            self.add(0, now, now)
            self._excess = max(0.0, self._excess + settings.burst_bytes - self._burst_bytes)
            self._settings = settings
            self._rate_bytes_per_s = settings.rate_bytes_per_s
            self._burst_bytes = settings.burst_bytes

    def add(self, size_bytes: int, since: float, until: float) -> None:
        """These bytes left at some time from `since` to `until`."""
        before = max(0.0, self._excess - (since - self._at) * self._rate_bytes_per_s)
        self._excess = max(0.0, before + size_bytes - (until - since) * self._rate_bytes_per_s)
        self._at = until
        self.total_bytes += size_bytes
        over = self._excess - self._burst_bytes
        require(
            over <= 0.01, f"{self._site} went {over:.0f} bytes over its budget at {until:.0f} s"
        )


def check_issued(store: Store, site: str, model: Model) -> None:
    """At each swap."""
    _check_release(store, site, model.number, model.digest)


def _check_release(store: Store, site: str, number: int, digest: bytes) -> None:
    """A site that is slow, or out of bytes, may serve a release that the store has let go."""
    if number in store.history.numbers():
        release = store.history.release(number)
        require(
            release.standing in _ONCE_ISSUED and digest == release.offer.digest,
            f"{site} serves a model that was never issued",
        )


def unconverged(views: list[SiteView], waited: str) -> SiftlineError:
    """When faults stop, every site reaches its desired release, if it may still speak."""
    problems = sorted({problem for view in views for problem in view.problems})
    if LIMIT_REACHED in problems:
        return InputError("a site's uplink ran out before it had its first release; allow more")
    causes = "; ".join(problems) or "no site reports a problem"
    return InvariantError(f"not every site had the latest release after {waited}: {causes}")


def check_stores(
    deployment: Deployment, store: Store, plan: Plan, row_of: dict[tuple[int, int], int]
) -> None:
    """Read what a stopped fleet left on disk. `row_of` maps (site, id) to a row of the stream.

    An acknowledged sample is stored exactly once. Each stored sample's id names an initial or
    stream sample, and a lossless one equals it, so no test data reached training. What a site
    serves is, byte for byte, a release that the coordinator issued.
    """
    stored: Counter[tuple[int, int]] = Counter()
    for item in store.samples.after():
        key = item.site - 1, item.sample.id
        if item.site == INITIAL:
            source = plan.initial.inputs[item.sample.id]
        else:
            require(key in row_of, "the store holds a sample that no site saw")
            source = plan.stream.inputs[row_of[key]]
            stored[key] += 1
        if item.sample.fidelity == LOSSLESS:
            require(
                item.sample.raw == source.tobytes(), "a stored sample is not the one that was seen"
            )
        else:
            require(item.sample.audit_level is None, "an audit sample is not lossless")
    require(max(stored.values(), default=1) == 1, "a sample is stored twice")

    counts = Counter(site for site, _ in stored)
    settings = deployment.settings.site
    for site, (name, folder) in enumerate(deployment.site_folders.items()):
        with closing(open_site(folder, None, durable=False)) as database:
            state = load_state(database)
            acknowledged = database.execute("SELECT id FROM sent WHERE parcel IS NULL").fetchall()
        counters = state.counters
        require(
            all((site, id_) in stored for (id_,) in acknowledged)
            and counters.acknowledged <= counts[site] <= counters.sent,
            f"the store lacks a sample that was acknowledged to {name}, or has one too many",
        )
        require(not (state.private and counts[site]), f"a sample left the private site {name}")
        require(counters.sent <= settings.share * counters.seen + 1e-3, f"{name} overran its share")
        limit_bytes = deployment.agent_settings.uplink_limit_bytes
        require(counters.uplink_bytes <= limit_bytes, f"{name} overran its uplink limit")
        _check_release(store, name, state.release or 0, digest_of(deployment.served(site)))
