"""The embedded broker: amqtt, in a child process, on loopback only.

amqtt has no safe access control and ignores keepalives, so it never faces a network.
"""

import asyncio
import logging
import queue
import random
import socket
import sys

from siftline_common.children import Child, Parent
from siftline_common.errors import SiftlineError

HOST = "127.0.0.1"
_START_S = 60.0
# Invites carry the port, so it must be free at every start. Outgoing connections take higher ones.
_PORTS = range(20_000, 32_000)


def free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
            return port
    raise SiftlineError("found no free port for the embedded broker; set broker.port")


def start_broker(port: int) -> Child:
    """Returns once the broker listens."""
    replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    child = Child("siftline_central.brokers.embedded", [str(port)], str, replies.put)
    try:
        problem = replies.get(timeout=_START_S)
    except queue.Empty:
        problem = "it did not answer"
    if problem != "":
        child.close()
        raise SiftlineError(
            f"the embedded broker did not start on port {port}: {problem or 'it ended'}"
        )
    return child


async def _serve(port: int) -> None:
    parent: Parent[str] = Parent(str)
    from amqtt.broker import Broker
    from amqtt.errors import BrokerError

    logging.disable(logging.CRITICAL)  # it logs every client that leaves as an error
    broker = Broker(
        {
            "listeners": {"default": {"type": "tcp", "bind": f"{HOST}:{port}"}},
            "plugins": {
                "amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}
            },
        }
    )
    try:
        await broker.start()
    except BrokerError as error:
        parent.reply(str(error.__cause__ or error))
        return
    parent.reply("")
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1])))
