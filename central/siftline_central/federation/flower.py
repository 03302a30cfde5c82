"""Flower's strategies, as one function on arrays. No other module imports Flower.

A strategy is used for its two halves of a round: it addresses a message to each node, and joins the
replies. The replies have already come over Siftline's own link, so no Flower server, client or
socket is involved.
"""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from siftline_central.federation.settings import NO_FLOWER, FederationSettings, has_flower
from siftline_common.errors import InputError
from siftline_common.federated.changes import Tensors

_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
# Rounds are few and far apart, and data may have drifted between them. The caller gives
# FedAdam changes of about 1, whatever a tensor's own scale.
_ADAM_BETAS, _ADAM_TAU = (0.5, 0.9), 1.0


@dataclass
class Moments:
    """What FedAdam carries from round to round."""

    rounds: int = 0
    means: Tensors = field(default_factory=dict)
    squares: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class _Grid:
    nodes: int

    def get_node_ids(self) -> list[int]:
        return list(range(self.nodes))


def aggregate(
    settings: FederationSettings,
    start: Tensors,
    results: Sequence[Tensors],
    weights: Sequence[float],
    moments: Moments | None = None,
) -> Tensors:
    """One round. Each of `results` began as `start`. FedAdam moves its `moments` on."""
    if not has_flower():
        raise InputError(NO_FLOWER)
    for name, value in _SWITCHES.items():
        os.environ.setdefault(name, value)
    from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
    from flwr.supercore.task_identity import TaskIdentity

    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1  # a Message needs them

    def record(tensors: Tensors) -> Any:
        return ArrayRecord({name: Array(np.asarray(tensors[name])) for name in start})

    def reply(message: Any) -> Any:
        node = message.metadata.dst_node_id
        metrics = MetricRecord(
            {"num-examples": float(weights[node]) if settings.is_weighted else 1.0}
        )
        content = RecordDict({"arrays": record(results[node]), "metrics": metrics})
        return Message(content, reply_to=message)

    strategy, moments = _strategy(settings, len(results)), moments or Moments()
    moments.rounds += 1
    if settings.strategy == "fedadam":
        strategy.m_t, strategy.v_t = moments.means, moments.squares
    grid = _Grid(len(results))
    messages = strategy.configure_train(moments.rounds, record(start), ConfigRecord(), grid)
    # Flower shuffles the nodes, and the order of a sum shows in its last bits.
    messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
    joined, _ = strategy.aggregate_train(moments.rounds, [reply(each) for each in messages])
    if settings.strategy == "fedadam":
        moments.means, moments.squares = strategy.m_t, strategy.v_t
    return {name: joined[name].numpy().astype(start[name].dtype) for name in start}


def _strategy(settings: FederationSettings, nodes: int) -> Any:
    from flwr.serverapp import strategy as flower

    everyone = {"min_train_nodes": nodes, "min_available_nodes": nodes}
    match settings.strategy:
        case "fedavg":
            strategy = flower.FedAvg(**everyone)
        case "fedprox":
            strategy = flower.FedProx(**everyone, proximal_mu=settings.proximal)
        case "median":
            strategy = flower.FedMedian(**everyone)
        case "fedadam":
            first, second = _ADAM_BETAS
            strategy = flower.FedAdam(
                **everyone, eta=settings.server_rate, beta_1=first, beta_2=second, tau=_ADAM_TAU
            )
    if not settings.clip:
        return strategy
    return flower.DifferentialPrivacyServerSideFixedClipping(
        strategy, settings.noise, settings.clip, nodes
    )
