"""What a user's model or a backbone asks of the data. This module does not import torch."""

import logging
from pathlib import Path

from siftline_central.config import ProjectSettings
from siftline_central.training.class_files import read_classes
from siftline_central.training.hub import USUAL_SIDE, declared
from siftline_common.errors import InputError
from siftline_common.samples.cells import list_names
from siftline_common.samples.dataset import Dataset
from siftline_common.samples.labels import class_names, respelled
from siftline_common.schema import Images

logger = logging.getLogger(__name__)

_BUILT_IN_SIDE = 64


def image_size(settings: ProjectSettings) -> Images:
    """What larger or mixed images are brought to, so that the model need not scale them again."""
    model, side = settings.model.anchored(Path()), settings.images.size
    if isinstance(side, int):
        return Images((side, side), cropped=bool(model.crop))
    if model.built_in or model.is_linear:
        return Images((_BUILT_IN_SIDE, _BUILT_IN_SIDE))
    sides = model.sides
    if model.is_onnx and not sides:
        from siftline_central.training.onnx_files import input_of, input_sides, read_onnx, shape_of

        graph = read_onnx(Path(model.name), tensors=False)
        sides = input_sides(shape_of(input_of(graph, model.name)))
    elif not (model.is_own or sides):
        sides = declared(model).sides
    return Images(model.before_crop(sides or (USUAL_SIDE, USUAL_SIDE)), cropped=bool(model.crop))


def first_classes(
    settings: ProjectSettings, data: Dataset, classes: tuple[str, ...] = ()
) -> tuple[str, ...]:
    """These, or those that `model.classes` lists. The user hears of what does not fit the data."""
    model = settings.model
    is_guess = isinstance(data.layout, Images) and data.layout.shape[:2] == (USUAL_SIDE,) * 2
    if model.weights and is_guess and not model.sides:
        logger.warning(
            "Note: the model gets whole frames of %d×%d. If it was trained on another size or on "
            "crops, set model.size and model.crop.",
            *data.layout.shape[:2],
        )
    classes = read_classes(Path(model.classes)) if model.classes else classes
    source, labels = model.classes or "--classes", class_names(data.labels)
    if not (classes and labels):
        return classes
    spelled = list(respelled(labels, classes))
    others = [str(label) for label in spelled if label not in classes]
    if len(others) == len(labels):
        raise InputError(
            f"{source} has none of the data's labels: it lists {list_names(classes)}, and "
            f"the data has {list_names(labels)}"
        )
    if others:
        fate = "The first release never answers with them. " if model.weights else ""
        logger.warning(
            "Note: %s lacks these labels: %s. %sTraining adds each as a class once it has a few "
            "samples.",
            source,
            list_names(others),
            fate,
        )
    if unseen := [name for name in classes if name not in spelled]:
        logger.warning("Note: the data has no samples of these classes: %s.", list_names(unseen))
    return classes
