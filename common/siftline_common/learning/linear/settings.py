"""What decides how an online classifier learns."""

from typing import Annotated, Literal

from msgspec import Struct

from siftline_common.config import about
from siftline_common.errors import InputError

RULES = ("pac", "fsol")
Rule = Literal["pac", "fsol"]


class LinearSettings(Struct, frozen=True, forbid_unknown_fields=True):
    C: Annotated[
        float, about("For pac: more corrects each mistake more fully.", ge=1e-12, le=1e12)
    ] = 1.0
    eta: Annotated[
        float, about("For fsol: the step. More learns faster and less steadily.", gt=0, le=1e6)
    ] = 1.0
    l1: Annotated[float, about("For fsol: λ. More leaves more weights at zero.", ge=0, le=1e12)] = (
        0.1
    )
    average: Annotated[
        Literal["reservoir", "moving", "exponential", "none"],
        about(
            'What answers: the mean of a "reservoir" of weights that lasted long, a "moving" or '
            '"exponential" average of the latest, or with "none" the latest alone.'
        ),
    ] = "reservoir"
    size: Annotated[
        int, about("Weight vectors in the average. More are steadier and lag more.", ge=1, le=1024)
    ] = 64
    weighting: Annotated[
        Literal["linear", "exponential"],
        about('A vector that lasted s rows weighs s ("linear") or e^s ("exponential").'),
    ] = "linear"
    mean: Annotated[
        Literal["plain", "weighted"],
        about('Whether the reservoir\'s mean is "plain", or "weighted" by those weights.'),
    ] = "plain"
    voting: Annotated[
        bool, about("Whether a weight that is zero in over half of the vectors is served as zero.")
    ] = False
    ageing: Annotated[
        float,
        about(
            "A vector's weight grows with this power of the rows before it. More forgets the "
            "start sooner; 0 is the published reservoir.",
            ge=0,
            le=1000,
        ),
    ] = 4.0
    half_life: Annotated[
        int,
        about("Rows in which a vector's weight halves. Fewer follow drift; 0 is never.", ge=0),
    ] = 0

    def __post_init__(self) -> None:
        usual = self.weighting == "linear" and self.mean == "plain" and not self.half_life
        if self.average != "reservoir" and not usual:
            raise InputError('weighting, mean and half_life go with average = "reservoir"')
