"""The simulated transport: a broker, and links with rate, delay, loss, duplication and outages.

Real TCP would mend a lost packet. Here a loss stands for a message that a broker or a broken
connection drops, which only the protocol can mend.
"""

import math
import random
from collections.abc import Callable

from siftline_common.protocol import framing
from siftline_common.protocol.framing import Endpoint
from siftline_common.transport import (
    Connect,
    Connected,
    Disconnected,
    LinkAction,
    Listener,
    Overhead,
    Publish,
    Received,
)
from siftline_common.units import parse_duration
from siftline_sim.clock import Clock
from siftline_sim.scenario import Link

_NOTICE_S = 60.0  # an outage swallows packets for this long before the connection is given up
_UP, _DOWN = 0, 1


class SimulatedBroker:
    """Filters are whole topics, or end in `+`."""

    def __init__(self) -> None:
        self.subscribers: dict[str, SimulatedLink] = {}

    def route(self, message: Publish) -> None:
        for subscription in (message.topic, message.topic.rpartition("/")[0] + "/+"):
            if link := self.subscribers.get(subscription):
                link.deliver(message)


class SimulatedLink:
    """One client's transport. `meter` hears the size of every packet that the client sends."""

    def __init__(
        self,
        endpoint: Endpoint,
        listener: Listener,
        broker: SimulatedBroker,
        clock: Clock,
        link: Link,
        rng: random.Random,
        meter: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._endpoint = endpoint
        self._listener = listener
        self._broker = broker
        self._clock = clock
        self._link = link
        self._rate_bytes_per_s = link.rate_bytes_per_s
        self._delay_s, self._jitter_s = parse_duration(link.delay), parse_duration(link.jitter)
        self._rng = rng
        self._meter = meter
        self._connection = 0  # what was under way on an earlier connection is lost
        self._connected = False
        self._out_until = -math.inf
        self._free_at = [0.0, 0.0]
        self._active_at = [0.0, 0.0]

    def send(self, action: LinkAction) -> None:
        if not isinstance(action, Publish):
            self.close()
            if isinstance(action, Connect):
                self._later(self._clock.now + 2 * self._delay_s, self._shake_hands)
            return
        size = framing.publish_bytes(action.topic, len(action.payload))
        self._meter(size)
        if self._connected:
            self._carry(_UP, size, lambda: self._broker.route(action))

    def deliver(self, message: Publish) -> None:
        size = framing.publish_bytes(message.topic, len(message.payload))
        self._carry(_DOWN, size, lambda: self._listener(Received(message.topic, message.payload)))

    def close(self) -> None:
        if self._broker.subscribers.get(self._endpoint.subscription) is self:
            del self._broker.subscribers[self._endpoint.subscription]
        self._connection += 1
        self._connected = False
        self._free_at = [0.0, 0.0]

    def cut(self, until: float) -> None:
        """Begin an outage."""
        self._out_until = max(self._out_until, until)
        if until - self._clock.now > _NOTICE_S:
            self._later(self._clock.now + _NOTICE_S, self._lose_connection)

    @property
    def _out(self) -> bool:
        return self._clock.now < self._out_until

    def _shake_hands(self) -> None:
        if self._out:
            self._listener(Disconnected("the link is down"))
            return
        self._connected = True
        self._broker.subscribers[self._endpoint.subscription] = self
        self._active_at = [self._clock.now] * 2
        self._overhead(
            self._endpoint.connect_bytes + self._endpoint.subscribe_bytes,
            framing.CONNACK_BYTES + framing.SUBACK_BYTES,
        )
        self._listener(Connected())
        self._keep_alive()

    def _lose_connection(self) -> None:
        if self._connected:
            self.close()
            self._listener(Disconnected("the link is down"))

    def _keep_alive(self) -> None:
        """As paho does: ping when either direction has been quiet for the keepalive."""
        if self._clock.now >= min(self._active_at) + framing.KEEPALIVE_S:
            self._active_at = [self._clock.now] * 2
            self._overhead(framing.PING_BYTES, 0 if self._out else framing.PING_BYTES)
        if self._connected:  # or the client has just hung up
            self._later(min(self._active_at) + framing.KEEPALIVE_S, self._keep_alive)

    def _overhead(self, uplink_bytes: int, downlink_bytes: int) -> None:
        self._meter(uplink_bytes)
        self._listener(Overhead(uplink_bytes, downlink_bytes))

    def _carry(self, direction: int, size_bytes: int, arrive: Callable[[], None]) -> None:
        def land() -> None:
            if not self._out:
                self._active_at[direction] = self._clock.now
                arrive()

        begin = max(self._clock.now, self._free_at[direction])
        self._free_at[direction] = sent_at = begin + size_bytes / self._rate_bytes_per_s
        if self._out or self._rng.random() < self._link.loss:
            return
        for _ in range(1 + (self._rng.random() < self._link.duplication)):
            self._later(sent_at + self._delay_s + self._rng.random() * self._jitter_s, land)

    def _later(self, moment: float, call: Callable[[], None]) -> None:
        connection = self._connection
        self._clock.at(moment, lambda: call() if connection == self._connection else None)
