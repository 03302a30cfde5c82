"""The user's torch module, as the training loop and the exporter need it.

The module is never rebuilt or resized, as nothing is known of its code. Classes beyond its own
outputs get their logits from a linear layer beside it, on its embedding.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from siftline_common.errors import InputError
from siftline_common.learning.course import Synopsis
from siftline_common.learning.model_settings import AUTO, ModelSettings
from siftline_common.learning.preprocessing import Preprocessing, has_pixels, readings
from siftline_common.learning.trainable import PAGE_BYTES, Manner, Trainable
from siftline_common.release.manifest import known_input
from siftline_common.schema import Array, Layout, sample_bytes

# In the state, as they are needed before the module can be made.
OWN_CLASSES, PRETRAINED = "own_classes", "pretrained"
_GENTLE = 0.05
_PROBE_SAMPLES = 3
_NEVER = 1e-30  # a probability
_STARTING_SAMPLES = 1000


class _Linear(NamedTuple):
    given: Tensor
    weights: tuple[Tensor | None, ...]
    result: Tensor


class OwnNetwork(Trainable):
    def __init__(
        self, module: nn.Module, layout: Layout, classes: int, settings: ModelSettings
    ) -> None:
        """`module` has an output for each of `classes`, or one for two. Call `settle` next."""
        super().__init__(layout, classes, Manner())
        self.module = module
        self.added: nn.Linear | None = None
        self.register_buffer(OWN_CLASSES, torch.tensor(classes))
        self._name, self._own_classes = settings.name, classes
        self._is_calibrated = self._keeps_norms = False
        self._probe = torch.tensor(known_input(layout).repeat(_PROBE_SAMPLES, axis=0))
        self._probe[1:] = self._probe[1:].flip(1)
        self._probe[2] //= 2
        self.settings, self.preprocessing, self._width = self._fitting(settings)
        self._gives_probabilities = settings.outputs == "probabilities"

    def settle(self, *, trained: bool) -> None:
        """Learn the module's ways, once it has the weights that it starts from."""
        inputs = self.preprocessing(self._probe)
        with torch.no_grad():
            scores, last = self._run(inputs)
            if not torch.allclose(scores, self._run(inputs)[0], atol=1e-5, equal_nan=True):
                raise InputError(
                    f"{self._name} answers the same samples differently in eval mode; "
                    "does it call dropout without training=self.training?"
                )
            if not has_pixels(self.layout):
                # Some models have their own way with missing values, and must get them as they are.
                self.preprocessing.fills_missing = not self._takes_missing(inputs)
        self._settle_outputs(scores, last)
        parameters = list(self.module.parameters())
        if not parameters:
            raise InputError(f"{self._name} has no parameters to train")
        if not any(weights.requires_grad for weights in parameters):
            # Frozen whole, as for serving. Its last layer is the least that must learn.
            in_last = [each for each in parameters if last and any(each is w for w in last.weights)]
            for weights in in_last or parameters:
                weights.requires_grad_(True)
        self._keeps_norms = trained = trained or _has_trained_norms(self.module)
        self.register_buffer(PRETRAINED, torch.tensor(trained))
        self.manner = Manner(
            rate=_GENTLE if trained else 1,
            warm_rate=_GENTLE if trained else 0.5,
            weight_decay=0 if trained else 0.05,
            muon=False,
            clip=1,
            bfloat16=False,  # unknown code may need its digits
            augment=has_pixels(self.layout),
            refit_norms=not trained,
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        scores, last = self._run(self.preprocessing(inputs))
        embedding = last.given if last else scores
        if embedding.dim() > 2:
            embedding = embedding.flatten(1, -2).mean(dim=1)
        logits = self._logits(scores)
        if self.added is not None:
            logits = torch.cat([logits, self.added(embedding)], dim=1)
        elif self.classes > self._own_classes:
            logits = functional.pad(logits, (0, self.classes - self._own_classes), value=-1e9)
        return logits, embedding

    def train(self, mode: bool = True) -> Self:
        """A few samples would spoil the statistics that batch norm took from many."""
        super().train(mode)
        for layer in self.modules():
            if self._keeps_norms and isinstance(layer, _BatchNorm):
                layer.eval()
        return self

    def calibrate(self, inputs: Array) -> None:
        if not self._is_calibrated:
            self.preprocessing.calibrate(inputs)
        self._is_calibrated = True

    def inherit(self, state: dict[str, Tensor]) -> bool:
        self.added = None
        if (rows := state.get("added.weight")) is not None:
            self.added = nn.Linear(rows.shape[1], len(rows))
        shapes = {name: tensor.shape for name, tensor in state.items()}
        if shapes != {name: tensor.shape for name, tensor in self.state_dict().items()}:
            self.added = None
            return False
        self.load_state_dict(state)
        self._is_calibrated = True
        return True

    def grow(self, classes: int, samples: Synopsis) -> None:
        """Answer with more classes. They are fitted here, as gentle steps would not do it."""
        taught = self._own_classes + (0 if self.added is None else self.added.out_features)
        self.classes = taught
        if classes > taught:
            self.calibrate(samples.inputs)
            samples = samples.take(_even_rows(samples.targets))
            pages = 1 + len(samples) * sample_bytes(self.layout) // PAGE_BYTES
            with torch.no_grad():
                outputs = [
                    self.eval()(torch.tensor(page))
                    for page in np.array_split(samples.inputs, min(pages, len(samples)))
                ]
            logits, embeddings = (torch.cat(parts) for parts in zip(*outputs, strict=True))
            rows, biases = _new_rows(logits, embeddings, samples.targets, classes - taught)
            if self.added is not None:
                rows = torch.cat([self.added.weight, rows])
                biases = torch.cat([self.added.bias, biases])
            self.added = nn.Linear(rows.shape[1], len(rows))
            self.added.load_state_dict({"weight": rows, "bias": biases})
        self.classes = classes

    def _fitting(self, settings: ModelSettings) -> tuple[ModelSettings, Preprocessing, int]:
        """The first reading of "auto" that the module runs on, and the number of its outputs."""
        errors, widths = [], []
        for reading in readings(settings, self.layout):
            try:
                preprocessing = Preprocessing(self.layout, reading)
                with torch.no_grad():
                    tensors, _ = self._outputs(preprocessing(self._probe))
            except InputError as error:
                errors.append(error)
                continue
            widths += [t[0].numel() for t in tensors if t.dim() and len(t) == _PROBE_SAMPLES]
            for width in (self._own_classes, 1) if self._own_classes == 2 else (self._own_classes,):
                if width in widths:
                    return reading, preprocessing, width
        if widths:
            raise InputError(
                f"{self._name} has {widths[0]} outputs, and there are {self._own_classes} classes "
                f"in {settings.classes or 'the data; list all of its classes with --classes'}"
            )
        cause = errors[0] if errors else f"{self._name} gives no row of scores for each sample"
        keys = "size, colour or channels" if has_pixels(self.layout) else "channels"
        raise InputError(f"{cause}. If it takes other inputs, set {keys} under [model]")

    def _outputs(self, inputs: Tensor) -> tuple[list[Tensor], list[_Linear]]:
        try:
            with _Watch() as watch:
                return list(_tensors(self.module(inputs))), watch.linears
        except Exception as error:  # the user's code may raise anything
            shape = "×".join(["N", *map(str, map(int, inputs.shape[1:]))])
            raise InputError(
                f"{self._name} fails on a batch of {shape}: {type(error).__name__}: {error}"
            ) from error

    def _run(self, inputs: Tensor) -> tuple[Tensor, _Linear | None]:
        """N×outputs, and the last linear layer: if any has that many outputs, the last of those."""
        tensors, linears = self._outputs(inputs)
        linears = [each for each in linears if len(each.given) == len(inputs)]
        linears = [each for each in linears if each.result.shape[-1] == self._width] or linears
        for tensor in tensors:
            if tensor.numel() == len(inputs) * self._width:
                return tensor.reshape(-1, self._width), linears[-1] if linears else None
        raise InputError(f"{self._name} gives no {self._width} scores for each of several samples")

    def _takes_missing(self, inputs: Tensor) -> bool:
        try:
            return bool(self._run(inputs * torch.nan)[0].isfinite().all())
        except InputError:
            return False

    def _settle_outputs(self, scores: Tensor, last: _Linear | None) -> None:
        """Logits and log-probabilities need no telling apart, as softmax treats both alike."""
        bounded = bool(((scores >= 0) & (scores <= 1)).all())
        if self.settings.outputs == "probabilities" and not bounded:
            raise InputError(f"model.outputs: {self._name} gives values that are no probabilities")
        if self.settings.outputs == AUTO and bounded:
            if self._width > 1:
                self._gives_probabilities = bool(((scores.sum(dim=1) - 1).abs() < 1e-4).all())
            elif last and last.result.numel() == scores.numel():
                chances = last.result.sigmoid().view_as(scores)
                self._gives_probabilities = torch.allclose(chances, scores)

    def _logits(self, scores: Tensor) -> Tensor:
        if self._width > 1:
            return scores.clamp_min(_NEVER).log() if self._gives_probabilities else scores
        if self.settings.outputs == "log-probabilities":
            scores = scores.exp()
        elif not self._gives_probabilities:
            return torch.cat([torch.zeros_like(scores), scores], dim=1)
        return torch.cat([1 - scores, scores], dim=1).clamp_min(_NEVER).log()


class _Watch(TorchFunctionMode):
    """Notes each linear layer that runs, however the module calls it.

    It also turns views into reshapes: maps are kept channels-last for speed, where the usual
    `view(N, -1)` would fail. And under any such mode, attention leaves its fused kernels, which
    cannot be exported.
    """

    def __init__(self) -> None:
        super().__init__()
        self.linears: list[_Linear] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            func = Tensor.reshape
        result = func(*args, **(kwargs or {}))
        if func is functional.linear and args:
            given = args[0] if args[0].dim() > 1 else args[0][None]  # a squeezed batch of one
            self.linears.append(_Linear(given, args[1:], result))
        return result


def _tensors(output: object) -> Iterator[Tensor]:
    """The float tensors in whatever a module gives, with what it calls logits first."""
    if isinstance(output, Tensor):
        if output.is_floating_point():
            yield output
        return
    if isinstance(output, Mapping):
        parts = [output.get("logits"), *output.values()]
    else:
        parts = [getattr(output, "logits", None)]
        parts += output if isinstance(output, tuple | list) else []
    for part in parts:
        if part is not None:
            yield from _tensors(part)


def _has_trained_norms(module: nn.Module) -> bool:
    """A factory may load weights of its own, and then its normalising layers have moved."""
    moved = [layer.running_mean for layer in module.modules() if isinstance(layer, _BatchNorm)]
    moved += [
        layer.weight.diff()
        for layer in module.modules()
        if isinstance(layer, nn.LayerNorm | nn.GroupNorm) and layer.weight is not None
    ]
    return any(tensor is not None and tensor.any() for tensor in moved)


def _even_rows(targets: Array) -> Array:
    """The newest few of each class."""
    classes = np.unique(targets)
    each = max(1, _STARTING_SAMPLES // len(classes))
    return np.concatenate([np.flatnonzero(targets == target)[-each:] for target in classes])


def _new_rows(
    logits: Tensor, embeddings: Tensor, targets: Array, count: int
) -> tuple[Tensor, Tensor]:
    """Weights and biases for `count` more logits, by logistic regression with the others fixed."""
    centre, spread = embeddings.mean(dim=0), embeddings.std(dim=0).norm().clamp_min(1e-6) / 8
    level = float(logits.logsumexp(dim=1).mean())
    inputs = functional.pad((embeddings - centre) / spread, (0, 1), value=5).double()
    others, classes = logits.double() - level, torch.tensor(targets)

    def loss(flat: Array) -> tuple[float, Array]:
        rows = torch.tensor(flat.reshape(count, -1), requires_grad=True)
        both = torch.cat([others, inputs @ rows.T], dim=1)
        total = functional.cross_entropy(both, classes, reduction="sum") + rows.square().sum() / 2
        return total.item(), torch.autograd.grad(total, rows)[0].numpy().ravel()

    start = np.zeros(count * inputs.shape[1])
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 200})
    rows = torch.tensor(found.x.reshape(count, -1)).float()
    weights = rows[:, :-1] / spread
    return weights, 5 * rows[:, -1] + level - weights @ centre
