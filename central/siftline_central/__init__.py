"""The coordinator: it stores samples, retrains, and sends releases back."""

import siftline_common  # noqa: F401 (it turns telemetry off, before any library reads that)
