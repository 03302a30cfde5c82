"""What a user's model or a backbone asks of the data. This module does not import torch."""

from siftline_central.config import ProjectSettings

_BUILT_IN_SIDE = 64
USUAL_SIDE = 224  # of models that do not say


def image_size(settings: ProjectSettings) -> int:
    """The side to which larger or mixed images are scaled."""
    if isinstance(settings.images.size, int):
        return settings.images.size
    if settings.model.built_in:
        return _BUILT_IN_SIDE
    return max(settings.model.sides or (USUAL_SIDE,))
