"""The embedded broker: amqtt, in a child process, on loopback only.

amqtt has no safe access control and ignores keepalives, so it never faces a network.
"""

import asyncio
import logging
import random
import socket
import sys

from siftline_central.brokers.settings import HOST
from siftline_common.children import Parent
from siftline_common.errors import SiftlineError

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
