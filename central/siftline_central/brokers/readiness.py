"""What a broker needs of this machine: a program, a port, or files and a password."""

import dataclasses
import os
import shutil

from msgspec.structs import replace

from siftline_central.brokers.access import existing_broker
from siftline_central.brokers.embedded import free_port
from siftline_central.brokers.settings import PASSWORD, BrokerSettings
from siftline_common.errors import InputError


def settled(broker: BrokerSettings) -> BrokerSettings:
    """With what `init` decides once, after checking what `run` will need."""
    if broker.serve:
        find_mosquitto()
    elif broker.url:
        existing_broker(broker)
        address = broker.address
        if address.username and not address.password and (password := os.environ.get(PASSWORD)):
            return replace(broker, url=dataclasses.replace(address, password=password).url)
    elif not broker.port:
        return replace(broker, port=free_port())
    return broker


def find_mosquitto() -> str:
    # Debian puts it in /usr/sbin, which is not on an ordinary user's PATH.
    path = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin:/usr/local/sbin")
    if path is None:
        raise InputError("broker.serve needs Mosquitto 2; on Debian, apt install mosquitto")
    return path
