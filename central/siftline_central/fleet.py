"""The sites: who they are, what each should run, and getting them there.

State is reconciled. A site says what it holds, and is answered with what it should hold. A change
is also pushed at once, and a few more times until the site shows that it has heard.
"""

import hashlib
import heapq
import logging
import math

import msgspec

from siftline_central.store.commands import AddSite
from siftline_central.store.database import Store
from siftline_central.store.history import Release
from siftline_central.store.sites import Site
from siftline_common.protocol.framing import Topics, publish_bytes
from siftline_common.protocol.messages import (
    CheckIn,
    Chunk,
    Desired,
    Downlink,
    Fetch,
    Hello,
    Offer,
    Signed,
    State,
    Uplink,
    tag_of,
)
from siftline_common.protocol.sealing import Channel, coordinator_channel, sign
from siftline_common.site_settings import LOSSLESS, SiteSettings
from siftline_common.transport import Publish

log = logging.getLogger(__name__)
_PUSH_AGAIN_S = (30.0, 120.0, 480.0)


class Fleet:
    def __init__(self, store: Store, topics: Topics, settings: SiteSettings) -> None:
        self._store = store
        self._topics = topics
        self._settings = settings
        self._release = store.history.latest()
        self._sites: dict[str, Site] = {}  # by uplink topic
        self._channels: dict[int, Channel[Uplink]] = {}
        self._changed: dict[int, Site] = {}
        self._outgoing: list[Publish] = []
        self._pushes: list[tuple[float, str, int]] = []  # a heap of when, topic, desired number
        for site in store.sites.all():
            self._enrol(site)

    @property
    def wake_at(self) -> float:
        return self._pushes[0][0] if self._pushes else math.inf

    @property
    def highest_release(self) -> int:
        """After a restore from backup, sites may serve a number that the store has never seen."""
        return max([self._release.number, *(site.highest_release for site in self._sites.values())])

    @property
    def sites(self) -> list[Site]:
        return list(self._sites.values())

    @property
    def seen(self) -> int:
        """Samples that the fleet has answered, as far as it is known."""
        return sum(site.least_seen for site in self._sites.values())

    @property
    def _wanted(self) -> tuple[Offer, str, SiteSettings]:
        fidelity = self._release.fidelity if self._settings.fidelity == "auto" else LOSSLESS
        return self._release.offer, fidelity, self._settings

    def add(self, command: AddSite) -> None:
        if all(site.name != command.name for site in self._sites.values()):
            number = 1 + max(self._channels, default=0)
            self._enrol(Site(number, command.name, command.address, command.key))

    def sender_of(self, topic: str, payload: bytes) -> Site | None:
        site = self._sites.get(topic)
        if site is not None:
            site.uplink_bytes += publish_bytes(topic, len(payload))
            self._changed[site.number] = site
        return site

    def open(self, site: Site, payload: bytes) -> Uplink:
        return self._channels[site.number].open(payload)

    def send(self, site: Site, message: Downlink) -> None:
        channel = self._channels[site.number]
        payload = channel.seal(message)
        site.downlink_bytes += publish_bytes(channel.topic, len(payload))
        self._changed[site.number] = site
        self._outgoing.append(Publish(channel.topic, payload))

    def greet(self) -> None:
        """Sites may have given up on a silent coordinator for an hour, and need not wait."""
        for site in self._sites.values():
            self.send(site, Hello())

    def roll_out(self, release: Release, now: float) -> None:
        self._release = release
        for topic, site in self._sites.items():
            self._renumber(site)
            if site.heard_at is not None:
                for wait_s in (0.0, *_PUSH_AGAIN_S):
                    heapq.heappush(self._pushes, (now + wait_s, topic, site.desired_number))

    def check_in(self, site: Site, message: CheckIn) -> None:
        if message.start != site.start:
            self._note_start(site, message.start)
        if message.serial > site.serial:  # or it is a repeat, or was overtaken
            site.serial, site.problem = message.serial, message.problem
            site.release = message.release or None
            site.highest_release = max(site.highest_release, message.release)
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
        if any(message.package == package.tag for package in self._release.offer.packages):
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
        self._sites[self._topics.up(site.address)] = site
        self._channels[site.number] = coordinator_channel(self._topics, site.address, site.key)
        self._renumber(site)

    def _renumber(self, site: Site) -> None:
        """Give the site's desired state a new number if its content has changed."""
        content = hashlib.sha256(msgspec.msgpack.encode(self._wanted)).digest()
        if content != site.desired_content:
            site.desired_content, site.confirmed = content, False
            site.desired_number += 1
            self._changed[site.number] = site

    def _signed(self, site: Site) -> Signed:
        desired = Desired(self._topics.project, site.address, site.desired_number, *self._wanted)
        return sign(desired, self._store.identity.signing_key)

    def _note_start(self, site: Site, start: int) -> None:
        was_cloned = site.cloned
        site.alternations = site.alternations + 1 if start == site.earlier_start else 0
        site.earlier_start, site.start, site.serial = site.start, start, 0
        if site.cloned and not was_cloned:
            log.warning("two agents run as %r; give each an invite of its own", site.name)
