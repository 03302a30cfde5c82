"""The sites: who they are, what each should run, and getting them there.

State is reconciled. A site says what it holds, and is answered with what it should hold. A change
is also pushed at once, and a few more times until the site shows that it has heard.
"""

import hashlib
import heapq
import logging
import math

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.decisions.budgets import parts
from siftline_central.store.commands import AddSite
from siftline_central.store.database import Store
from siftline_central.store.sites import Site
from siftline_common.protocol.framing import Topics, publish_bytes
from siftline_common.protocol.messages import (
    Call,
    CheckIn,
    Chunk,
    Desired,
    Downlink,
    Fetch,
    Hello,
    Signed,
    State,
    Uplink,
    tag_of,
)
from siftline_common.protocol.sealing import Channel, coordinator_channel, sign
from siftline_common.site_settings import LOSSLESS, UNLIMITED
from siftline_common.transport import Publish
from siftline_common.units import parse_rate

log = logging.getLogger(__name__)
IN_TOUCH_S = 3 * 3600
_CALL = "call"  # the journal's name for the last one
_PUSH_AGAIN_S = (30.0, 120.0, 480.0)


class Fleet:
    def __init__(self, store: Store, topics: Topics, settings: ProjectSettings) -> None:
        self._store = store
        self._topics = topics
        self._settings = settings
        self._sites: dict[str, Site] = {}  # by uplink topic
        self._numbered: dict[int, Site] = {}
        self._channels: dict[int, Channel[Uplink]] = {}
        self._changed: dict[int, Site] = {}
        self._outgoing: list[Publish] = []
        self._pushes: list[tuple[float, str, int]] = []  # a heap of when, topic, desired number
        saved = store.journal.memory(_CALL)
        self.call = msgspec.msgpack.decode(saved, type=Call) if saved else None
        for site in store.sites.all():
            self._enrol(site)
        self.direct(None)

    @property
    def wake_at(self) -> float:
        return self._pushes[0][0] if self._pushes else math.inf

    @property
    def highest_release(self) -> int:
        """After a restore from backup, sites may serve a number that the store has never seen."""
        return max(self._store.history.numbers()[:1] + [s.highest_release for s in self.sites])

    @property
    def sites(self) -> list[Site]:
        return list(self._sites.values())

    @property
    def seen(self) -> int:
        """Samples that the fleet has answered, as far as it is known."""
        return sum(site.least_seen for site in self._sites.values())

    def site(self, number: int) -> Site:
        return self._numbered[number]

    def touch(self, site: Site) -> None:
        """Its record has changed, and is to be saved."""
        self._changed[site.number] = site

    def add(self, command: AddSite, now: float) -> None:
        if all(site.name != command.name for site in self._sites.values()):
            number = 1 + max(self._channels, default=0)
            self._enrol(Site(number, command.name, command.address, command.key))
            self.direct(now)

    def sender_of(self, topic: str, payload: bytes) -> Site | None:
        site = self._sites.get(topic)
        if site is not None:
            site.uplink_bytes += publish_bytes(topic, len(payload))
            self.touch(site)
        return site

    def open(self, site: Site, payload: bytes) -> Uplink:
        return self._channels[site.number].open(payload)

    def send(self, site: Site, message: Downlink) -> None:
        channel = self._channels[site.number]
        payload = channel.seal(message)
        site.downlink_bytes += publish_bytes(channel.topic, len(payload))
        self.touch(site)
        self._outgoing.append(Publish(channel.topic, payload))

    def greet(self) -> None:
        """Sites may have given up on a silent coordinator for an hour, and need not wait."""
        for site in self._sites.values():
            self.send(site, Hello())

    def announce(self, call: Call, now: float) -> None:
        """It stands in the desired state of every private site, until the next."""
        self.call = call
        self._store.journal.remember(_CALL, msgspec.msgpack.encode(call))
        self.direct(now)

    def direct(self, now: float | None) -> None:
        """Follow the stored rollout and the sites' alarms. With the time, also push changes."""
        history, settings = self._store.history, self._settings
        self._rollout = rollout = history.rollout()
        self.release = history.release(rollout.current)
        self._rivals = tuple(tag_of(history.release(n).offer.digest) for n in rollout.rivals)
        self._candidate = history.release(rollout.candidate).offer if rollout.canary else None
        budgets = [""] * len(self._sites)
        if settings.drift.fleet_budget != UNLIMITED:
            total, most = parse_rate(settings.drift.fleet_budget), settings.site.rate_bytes_per_s
            rates = parts(total, most, [site.drifting for site in self.sites])
            budgets = [f"{int(rate * 86_400)}B/day" for rate in rates]
        for (topic, site), budget in zip(self._sites.items(), budgets, strict=True):
            site.budget = budget
            if self._renumber(site) and now is not None and site.heard_at is not None:
                for wait_s in (0.0, *_PUSH_AGAIN_S):
                    heapq.heappush(self._pushes, (now + wait_s, topic, site.desired_number))

    def check_in(self, site: Site, message: CheckIn) -> None:
        if message.start != site.start:
            self._note_start(site, message.start)
        if message.serial > site.serial:  # or it is a repeat, or was overtaken
            site.serial, site.problem = message.serial, message.problem
            site.release = message.release or None
            site.shadow, site.refused_release = message.shadow, message.refused
            site.highest_release = max(site.highest_release, message.release, message.shadow)
            if site.private != message.private:
                site.private = message.private
                self._renumber(site)
        signed = self._signed(site)
        holds_it = message.desired_tag == tag_of(signed.desired)
        if not holds_it and message.desired_number >= site.desired_number:
            log.warning(
                "%r holds a desired state that is not in the store. If the store was restored "
                "from a backup, what it acknowledged after that backup is lost.",
                site.name,
            )
            site.desired_number = message.desired_number + 1
            signed = self._signed(site)
        site.confirmed = holds_it
        self.send(site, State(message.serial, None if holds_it else signed))

    def fetch(self, site: Site, message: Fetch) -> None:
        wanted = self._desired(site, 0)
        if any(message.package == p.tag for p in (wanted.candidate or wanted.release).packages):
            site.confirmed = True
        for index, data in self._store.history.chunks(message.package, message.chunks).items():
            self.send(site, Chunk(message.package, index, data))

    def flush(self, now: float) -> list[Publish]:
        """Save what changed, and return what is to be sent once that is committed."""
        while self._pushes and self._pushes[0][0] <= now:
            _, topic, number = heapq.heappop(self._pushes)
            site = self._sites[topic]
            if number == site.desired_number and not site.confirmed:
                self.send(site, State(0, self._signed(site)))
        for site in self._changed.values():
            self._store.sites.save(site)
        outgoing, self._outgoing, self._changed = self._outgoing, [], {}
        return outgoing

    def _enrol(self, site: Site) -> None:
        self._sites[self._topics.up(site.address)] = self._numbered[site.number] = site
        self._channels[site.number] = coordinator_channel(self._topics, site.address, site.key)

    def _renumber(self, site: Site) -> bool:
        """Give the site's desired state a new number if its content has changed."""
        content = hashlib.sha256(msgspec.msgpack.encode(self._desired(site, 0))).digest()
        if content == site.desired_content:
            return False
        site.desired_content, site.confirmed = content, False
        site.desired_number += 1
        self.touch(site)
        return True

    def _desired(self, site: Site, number: int) -> Desired:
        settings, canary = self._settings.site, self._rollout.canary
        return Desired(
            self._topics.project,
            site.address,
            number,
            self.release.offer,
            self.release.fidelity if settings.fidelity == "auto" else LOSSLESS,
            msgspec.structs.replace(settings, budget=site.budget) if site.budget else settings,
            self._rivals,
            self._candidate if canary and canary.site == site.number else None,
            self._rollout.withdrawn,
            self.call if site.private else None,
        )

    def _signed(self, site: Site) -> Signed:
        return sign(self._desired(site, site.desired_number), self._store.identity.signing_key)

    def _note_start(self, site: Site, start: int) -> None:
        was_cloned = site.cloned
        site.alternations = site.alternations + 1 if start == site.earlier_start else 0
        site.earlier_start, site.start, site.serial = site.start, start, 0
        if site.cloned and not was_cloned:
            log.warning("two agents run as %r; give each an invite of its own", site.name)
