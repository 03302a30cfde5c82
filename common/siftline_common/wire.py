"""What a metered plan counts: MQTT packets with their IP, TCP and TLS, in both directions.

These are estimates, and lean high: IPv6 headers, a small segment, an acknowledgement for every
segment, and a long certificate chain. Retransmissions are not in them.
"""

import math

from siftline_common.protocol.framing import KEEPALIVE_S, PING_BYTES

_HEADER_BYTES = 72  # IPv6, and TCP with timestamps
_SEGMENT_BYTES = 1300
_RECORD_BYTES, _RECORD_OVERHEAD_BYTES = 16_384, 29
_TLS_HANDSHAKE_BYTES = 7000
_LOOKUP_BYTES = 400  # DNS

FAILED_ATTEMPT_BYTES = _LOOKUP_BYTES + 6 * (_HEADER_BYTES + 8)  # SYNs that nobody answers
CAP_RESERVE_BYTES = 50_000  # samples leave room for a connection and a chunk
_LEAST_BURST_BYTES = 120_000  # that reserve, and the largest packet
_LEAST_RATE_BYTES_PER_S = 20_000 / 86_400


def packet_bytes(size_bytes: float, tls: bool) -> float:
    if tls:
        size_bytes += math.ceil(size_bytes / _RECORD_BYTES) * _RECORD_OVERHEAD_BYTES
    return size_bytes + max(1, math.ceil(size_bytes / _SEGMENT_BYTES)) * 2 * _HEADER_BYTES


def connection_bytes(handshake_bytes: float, tls: bool) -> float:
    """Opening and closing one connection: TCP's seven segments, TLS, and five MQTT packets."""
    secured = packet_bytes(_TLS_HANDSHAKE_BYTES, False) + 4 * packet_bytes(0, False) if tls else 0
    mqtt = handshake_bytes + 5 * packet_bytes(2, tls)
    return _LOOKUP_BYTES + 7 * (_HEADER_BYTES + 8) + secured + mqtt


def ping_bytes_per_s() -> float:
    return 2 * packet_bytes(PING_BYTES, tls=True) / KEEPALIVE_S


def cap_bucket(cap_bytes: float, period_s: float) -> tuple[float, float]:
    """A rate and a burst that keep every span of `period_s` under the cap, whenever it begins."""
    burst_bytes = max(_LEAST_BURST_BYTES, cap_bytes / 30)
    return (cap_bytes - burst_bytes) / period_s - ping_bytes_per_s(), burst_bytes


def least_cap_bytes(period_s: float) -> float:
    needed_bytes = (ping_bytes_per_s() + _LEAST_RATE_BYTES_PER_S) * period_s
    return max(needed_bytes + _LEAST_BURST_BYTES, needed_bytes * 30 / 29)
