"""Stable online linear learners, in numpy alone. docs/online.md is their manual."""

from siftline_common.learning.linear.classifier import OnlineClassifier
from siftline_common.learning.linear.settings import LinearSettings

__all__ = ["LinearSettings", "OnlineClassifier"]
