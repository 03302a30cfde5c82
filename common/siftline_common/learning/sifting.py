"""Synopses of the samples that a network is still unsure of.

After a few epochs most samples are answered with ease, and a step on them teaches next to nothing.
Answering a sample costs a fraction of learning from it, so an epoch can afford to look at several
synopses and keep a part of each. Labels have no say in the choice. Wrong ones are therefore not
favoured, and the kept samples need no weights: at any input, the labels are as they were.
"""

from dataclasses import replace

import numpy as np

from siftline_common.learning.course import Course, Synopsis
from siftline_common.learning.trainable import Trainable, probabilities
from siftline_common.summaries.reservoirs import Arrivals, Weighted

_LEAST_CHANCE = 0.002  # of the surest sample, against that of a tie


def sifted(course: Course, network: Trainable, times: int, seed: int) -> Course:
    """Each later epoch is sifted from `times` synopses, or as many as the store can fill."""
    draw, times = course.draw, min(times, course.stored // len(course.first))
    if draw is None or times < 2:
        return course
    rng = np.random.default_rng([seed, times])

    def unsure(synopsis: Synopsis) -> Synopsis:
        second, first = np.sort(probabilities(network, synopsis.inputs))[:, -2:].T
        network.train()
        chances = np.fmax((1 - first + second) ** 2, _LEAST_CHANCE)
        reservoir = Weighted(max(1, len(synopsis) // times), rng)
        reservoir.offer(Arrivals(np.arange(len(synopsis)), synopsis.targets, chances))
        return synopsis.take(reservoir.kept())

    return replace(course, draw=lambda: Synopsis.joined([unsure(draw()) for _ in range(times)]))
