"""What both ends of a Siftline link need."""

import os

# onnxruntime reads this when it is imported, and every other Siftline package imports this first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
