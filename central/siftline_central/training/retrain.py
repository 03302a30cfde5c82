"""One retrain: stored samples and the last weights in, a release and new weights out."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import safetensors.torch
import torch
from torch import Tensor

from siftline_central.training.export import export
from siftline_common.errors import InputError, SiftlineError
from siftline_common.learning.fit import fit
from siftline_common.learning.networks import Network
from siftline_common.learning.settings import TrainingSettings
from siftline_common.schema import Array, Schema

WEIGHTS_FORMAT = "1"
_FORMAT_KEY = "siftline_format"


def train_release(
    inputs: Array,
    targets: Array,
    schema: Schema,
    settings: TrainingSettings,
    *,
    number: int,
    seed: int,
    weights: bytes | None,
) -> tuple[bytes, bytes]:
    """Release `number` as ONNX, and its master weights as safetensors.

    `inputs` are prepared samples in order of arrival, and `targets` their int64 positions in
    `schema.classes`. Training goes on from `weights`, the last release's master copy, unless the
    settings now ask for another network. The same arguments give the same bytes on one machine.
    """
    if len(inputs) == 0:
        raise InputError("there are no labelled samples to train on")
    seed %= 2**63
    with _threads(settings.threads), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # layers draw their first weights from it
        network = Network(schema, settings.width)
        warm = weights is not None and network.inherit(_load(weights))
        fit(network, inputs, targets, settings, seed=seed, warm=warm)
        return export(network, schema, inputs, number=number), _save(network)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _save(network: Network) -> bytes:
    state = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    # One key only: safetensors writes several in an order that changes from run to run.
    return safetensors.torch.save(state, metadata={_FORMAT_KEY: WEIGHTS_FORMAT})


def _load(weights: bytes) -> dict[str, Tensor]:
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
    return state
