"""The sites: who they are, what each should run, and getting them there.

State is reconciled. A site says what it holds, and is answered with what it should hold. A change
is also pushed at once, and a few more times until the site shows that it has heard.
"""

import difflib
import hashlib
import heapq
import logging
import math
from collections.abc import Mapping

import msgspec

from siftline_central.admission import Admission
from siftline_central.clones import CloneWatch
from siftline_central.config import ProjectSettings
from siftline_central.decisions.budgets import parts
from siftline_central.store.commands import AddSite, SetSite
from siftline_central.store.database import Store
from siftline_central.store.sites import Site, keys_by_address
from siftline_common.config import changed_settings
from siftline_common.errors import InputError, ProtocolError
from siftline_common.protocol.framing import Topics, publish_bytes
from siftline_common.protocol.messages import (
    Ack,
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
from siftline_common.schema import sample_bytes
from siftline_common.site_settings import LOSSLESS, UNLIMITED
from siftline_common.transport import Publish, Received
from siftline_common.units import parse_rate

log = logging.getLogger(__name__)
IN_TOUCH_S = 3 * 3600
_CALL = "call"  # the journal's name for the last one
SITE_SETTINGS = "site settings"  # and for those in force, which siftline.toml may be ahead of
_CREDIBLE_RELEASE = 2**30  # or one site's claim could use up the numbers that a check-in can hold
_PUSH_AGAIN_S = (30.0, 120.0, 480.0)


class Fleet:
    def __init__(self, store: Store, topics: Topics, settings: ProjectSettings) -> None:
        self._store = store
        self._topics = topics
        self._settings = settings
        self._sites: dict[str, Site] = {}  # by uplink topic
        self._numbered: dict[int, Site] = {}
        self._named: dict[str, Site] = {}
        self._admissions: dict[int, Admission] = {}
        self.admitted: Mapping[str, bytes] = {}  # keys by address; replaced whenever it changes
        self._channels: dict[int, Channel[Uplink]] = {}
        self._clones = CloneWatch()
        self._changed: dict[int, Site] = {}
        self._outgoing: list[Publish] = []
        self._pushes: list[tuple[float, str, int]] = []  # a heap of when, topic, desired number
        saved = store.journal.memory(_CALL)
        self.call = msgspec.msgpack.decode(saved, type=Call) if saved else None
        for site in store.sites.all():
            self._enrol(site)
        self._roster_changed = True
        self._follow_roster(None)

    @property
    def wake_at(self) -> float:
        return self._pushes[0][0] if self._pushes else math.inf

    @property
    def highest_release(self) -> int:
        """After a restore from backup, sites may serve a number that the store has never seen."""
        claimed = [s.highest_release for s in self.sites if s.highest_release < _CREDIBLE_RELEASE]
        return max(self._store.history.numbers()[:1] + claimed)

    @property
    def sites(self) -> list[Site]:
        return list(self._sites.values())

    @property
    def joined(self) -> list[Site]:
        """Those that have been heard, and are not revoked."""
        return [site for site in self._sites.values() if site.heard_at is not None]

    @property
    def seen(self) -> int:
        """Samples that the fleet has answered, as far as it is known."""
        return sum(site.least_seen for site in self._sites.values())

    def site(self, number: int) -> Site:
        return self._numbered[number]

    def touch(self, site: Site) -> None:
        """Its record has changed, and is to be saved."""
        self._changed[site.number] = site

    def add(self, command: AddSite) -> None:
        site = self._named.get(command.name)
        if site is None:
            site = Site(1 + len(self._numbered), command.name, command.address, command.key)
        elif site.revoked:
            site.key, site.revoked = command.key, False
        site.login, site.client_id = command.login, command.client_id
        self._enrol(site)
        self.touch(site)
        self._roster_changed = True

    def revoke(self, name: str) -> None:
        site = self._find(name)
        site.revoke()
        self.touch(site)
        self._roster_changed = True

    def adjust(self, command: SetSite, now: float) -> None:
        site = self._find(command.name)
        budget = site.own_budget if command.budget is None else command.budget.strip()
        selector = site.own_selector if command.selector is None else command.selector.strip()
        given = {"budget": budget, "selector": selector}
        changed_settings(self._settings.site, {key: text for key, text in given.items() if text})
        site.own_budget, site.own_selector = budget, selector
        self.touch(site)
        self.direct(now)

    def receive(self, event: Received, now: float, wall: float) -> tuple[Site, Uplink] | None:
        """The sender and its message, unless that is not to be acted on."""
        site = self._sites.get(event.topic)
        if site is None or site.revoked:
            return None
        size_bytes = publish_bytes(event.topic, len(event.payload))
        site.count_uplink(size_bytes, wall)
        self.touch(site)
        try:
            message = self._channels[site.number].open(event.payload)
        except ProtocolError as error:
            site.bad_messages += 1
            _warn_rarely(site, site.bad_messages, str(error))
            return None
        if site.heard_at is None:
            log.info("%r has joined", site.name)
        site.heard_at = wall
        settings, admission = site.settings(self._settings.site), self._admissions[site.number]
        model_bytes = max(
            o.packages[0].size_bytes for o in (self.release.offer, self._candidate) if o
        )
        if not admission.admits(message, size_bytes, settings, model_bytes, now):
            site.over_budget += 1
            _warn_rarely(site, site.over_budget, "it sends more than its budget")
            return None
        return site, message

    def send(self, site: Site, message: Downlink) -> None:
        channel = self._channels[site.number]
        payload = channel.seal(message)
        site.downlink_bytes += publish_bytes(channel.topic, len(payload))
        self.touch(site)
        self._outgoing.append(Publish(channel.topic, payload))

    def greet(self) -> None:
        """Sites may have given up on a silent coordinator for an hour, and need not wait."""
        for site in self._sites.values():
            if not site.revoked:
                self.send(site, Hello())

    def announce(self, call: Call, now: float) -> None:
        """It stands in the desired state of every private site, until the next."""
        self.call = call
        self._store.journal.remember(_CALL, msgspec.msgpack.encode(call))
        self.direct(now)

    def direct(self, now: float | None) -> None:
        """Follow the stored rollout and the sites' alarms. With the time, also push changes."""
        history = self._store.history
        self._rollout = rollout = history.rollout()
        self.release = history.release(rollout.current)
        self._rivals = tuple(tag_of(history.release(n).offer.digest) for n in rollout.rivals)
        self._candidate = history.release(rollout.candidate).offer if rollout.canary else None
        budgets = self._fleet_parts()
        for topic, site in self._sites.items():
            site.budget = budgets.get(site.number, "")
            if self._renumber(site) and now is not None and site.heard_at is not None:
                for wait_s in (0.0, *_PUSH_AGAIN_S):
                    heapq.heappush(self._pushes, (now + wait_s, topic, site.desired_number))

    def check_in(self, site: Site, message: CheckIn) -> None:
        if self._clones.suspects(site, message.start):
            self.send(site, Hello())
        if message.serial > site.serial:  # or it is a repeat, or was overtaken
            site.serial, site.problem = message.serial, message.problem
            site.backlog = message.backlog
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
            self._admissions[site.number].note_download(len(data))

    def acknowledge(self, site: Site, ack: Ack, new_samples: int) -> None:
        if new_samples:
            size_bytes = new_samples * sample_bytes(self._store.identity.layout)
            self._admissions[site.number].note_stored(size_bytes)
        self.send(site, ack)

    def flush(self, now: float) -> list[Publish]:
        """Save what changed, and return what is to be sent once that is committed."""
        self._follow_roster(now)
        while self._pushes and self._pushes[0][0] <= now:
            _, topic, number = heapq.heappop(self._pushes)
            site = self._sites[topic]
            if number == site.desired_number and not (site.confirmed or site.revoked):
                self.send(site, State(0, self._signed(site)))
        for site in self._changed.values():
            self._store.sites.save(site)
        outgoing, self._outgoing, self._changed = self._outgoing, [], {}
        return outgoing

    def _follow_roster(self, now: float | None) -> None:
        """Once for all the sites that a step has added or revoked."""
        if self._roster_changed:
            self._roster_changed = False
            self.admitted = keys_by_address(self.sites)
            self.direct(now)

    def _fleet_parts(self) -> dict[int, str]:
        """By site number. A site's own budget can lower its part, and never raises it."""
        settings, sites = self._settings, [site for site in self.sites if not site.revoked]
        if settings.drift.fleet_budget == UNLIMITED:
            return {}
        total, most = parse_rate(settings.drift.fleet_budget), settings.site.rate_bytes_per_s
        rates = parts(total, most, [site.drifting for site in sites])
        return {
            site.number: f"{int(rate * 86_400)}B/day"
            for site, rate in zip(sites, rates, strict=True)
            if site.own_budget in ("", UNLIMITED) or rate < parse_rate(site.own_budget)
        }

    def _find(self, name: str) -> Site:
        if name not in self._named:
            close = difflib.get_close_matches(name, self._named, n=1)
            raise InputError(
                f"no site is named {name!r}" + "".join(f"; did you mean {n!r}?" for n in close)
            )
        return self._named[name]

    def _enrol(self, site: Site) -> None:
        self._named[site.name] = site
        self._admissions.setdefault(site.number, Admission(self._settings.broker.leeway_s))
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
            site.settings(settings),
            self._rivals,
            self._candidate if canary and canary.site == site.number else None,
            self._rollout.withdrawn,
            self.call if site.private else None,
        )

    def _signed(self, site: Site) -> Signed:
        return sign(self._desired(site, site.desired_number), self._store.identity.signing_key)


def _warn_rarely(site: Site, count: int, cause: str) -> None:
    if count.bit_count() == 1:  # the 1st, 2nd, 4th…, so that a flood fills no log
        log.warning("ignored on the topic of %r: %s", site.name, cause)
