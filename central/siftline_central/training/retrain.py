"""One retrain: stored samples and the last weights in, a release and new weights out."""

import json
from collections.abc import Callable

import safetensors.torch
from msgspec.structs import replace
from torch import Tensor

from siftline_central.training.export import export
from siftline_common.errors import InputError, SiftlineError
from siftline_common.learning.fit import fit, practice_batch, repeatable
from siftline_common.learning.lattice import rounded
from siftline_common.learning.networks import Network
from siftline_common.learning.settings import TrainingSettings
from siftline_common.release.manifest import PLAIN, Conduct
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Schema

WEIGHTS_FORMAT = "2"
_FORMAT_KEY = "siftline_format"
_SERVED = "served."  # before the names of the rounded tensors, which the release holds


def train_release(
    inputs: Array,
    targets: Array,
    schema: Schema,
    settings: TrainingSettings,
    *,
    number: int,
    seed: int,
    weights: bytes | None,
    conduct: Conduct = PLAIN,
    find_offsets: Callable[[Model], tuple[float, ...]] | None = None,
) -> tuple[bytes, bytes]:
    """Release `number` as ONNX, and its master weights as safetensors.

    `inputs` are prepared samples in order of arrival, and `targets` their int64 positions in
    `schema.classes`. Training goes on from `weights`, the last release's master copy, unless the
    settings now ask for another network. The same arguments give the same bytes on one machine.
    `find_offsets` is shown the model without any.
    """
    if len(inputs) == 0:
        raise InputError("there are no labelled samples to train on")
    seed %= 2**63
    with repeatable(seed, settings.threads):
        network = Network(schema, settings.width)
        trained, base = ({}, {}) if weights is None else _load(weights)
        # Training goes on from the unrounded weights, so the errors of rounding do not add up.
        warm = network.inherit(trained)
        fit(network, inputs, targets, settings, seed=seed, warm=warm)
        samples = practice_batch(schema.layout, inputs, settings, seed=seed)
        served = rounded(network, base if warm else {}, samples, settings.patch_bits)
        if find_offsets:
            plain = Model(export(served, schema, inputs, number=number))
            conduct = replace(conduct, offsets=find_offsets(plain))
        onnx = export(served, schema, inputs, number=number, conduct=conduct)
        return onnx, _save(network, served)


def _save(trained: Network, served: Network) -> bytes:
    both = trained.state_dict() | served.state_dict(prefix=_SERVED)
    state = {name: tensor.contiguous() for name, tensor in both.items()}
    # One key only: safetensors writes several in an order that changes from run to run.
    return safetensors.torch.save(state, metadata={_FORMAT_KEY: WEIGHTS_FORMAT})


def _load(weights: bytes) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The state of the trained network, and of the served one."""
    try:
        state = safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise SiftlineError(f"the stored weights are damaged: {error}") from error
    # The library reads metadata only from files. It is in the JSON that follows an 8-byte length.
    header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
    found = (header.get("__metadata__") or {}).get(_FORMAT_KEY)
    if found != WEIGHTS_FORMAT:
        raise SiftlineError(
            f"the stored weights have format {found}, and this Siftline reads {WEIGHTS_FORMAT}"
        )
    served = {n.removeprefix(_SERVED): state.pop(n) for n in list(state) if n.startswith(_SERVED)}
    return state, served
