"""The fleet simulator: the real cores, on a virtual clock or in real processes."""

import siftline_common  # noqa: F401 (it turns telemetry off, before any library reads that)
