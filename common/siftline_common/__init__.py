"""What both ends of a Siftline link need."""

import os

# Libraries read these when they are imported, and every other Siftline package imports this first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
