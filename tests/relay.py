"""A TCP relay in front of a broker on loopback, which counts the bytes of each connection."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, broker_port):
        self._broker_port = broker_port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self._sockets = [self._server]
        self._flows = []
        threading.Thread(target=self._accept, daemon=True).start()

    def site_bytes(self):
        """Up and down, over all connections but the coordinator's."""
        flows = [(up, down) for up, down in self._flows if b"-central" not in up[:60]]
        return sum(len(up) for up, _ in flows), sum(len(down) for _, down in flows)

    def close(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._server.accept()
                broker = socket.create_connection(("127.0.0.1", self._broker_port))
                self._sockets += [client, broker]
                up, down = bytearray(), bytearray()
                self._flows.append((up, down))
                for arguments in ((client, broker, up), (broker, client, down)):
                    threading.Thread(target=_pump, args=arguments, daemon=True).start()


def _pump(source, sink, record):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            record += data
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
