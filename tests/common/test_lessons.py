from itertools import islice

import numpy as np
import pytest
import torch

from siftline_common.learning.course import Course
from siftline_common.learning.lessons import Lessons
from siftline_common.learning.settings import TrainingSettings
from siftline_common.schema import Column, Images, Table

IMAGES, TABLE = Images((4, 4)), Table((Column("x"),))
CLASSES = 5
TRUTH = np.arange(400) % 4  # the network never predicts the last class


def lessons_for(targets, layout=IMAGES):
    lessons = Lessons(layout, CLASSES, TrainingSettings(), seed=0)
    inputs = np.zeros((len(targets), *layout.shape), layout.dtype)
    return lessons, lessons.batches(Course.whole(inputs, targets), 50)


def shown(targets, layout=IMAGES):
    batches = islice(lessons_for(targets, layout)[1], 400)
    return np.bincount(np.concatenate([batch.keys for batch in batches]))


def test_even_classes_are_shown_in_whole_passes():
    assert (shown(TRUTH) == 400 * 50 / len(TRUTH)).all()


def test_a_rare_class_is_repeated_by_the_root_of_its_shortfall():
    times = shown(np.repeat([0, 2], [390, 10]))  # half an even share is 100, and there are 10
    assert times[390:].mean() / times[:390].mean() == pytest.approx(10**0.5, rel=0.05)


def taught(labels, layout=IMAGES, logit=5):
    """The class that each sample is pulled towards, by a network that predicts `TRUTH`."""
    (lessons, batches), random = lessons_for(labels, layout), np.random.default_rng(0)
    pulled = np.empty(len(labels), np.int64)
    for batch in islice(batches, 200):
        chosen = batch.keys
        sureness = random.uniform(logit, logit + 0.1, (50, 1))
        logits = torch.tensor(sureness * np.eye(CLASSES)[TRUTH[chosen]], dtype=torch.float32)
        lessons.loss(logits.requires_grad_(), batch).backward()
        # The gradient of the mean cross-entropy is (p - target) / N.
        pulled[chosen] = (logits.softmax(dim=1) - 50 * logits.grad).argmax(dim=1).numpy()
    return pulled


def scattered():
    labels = TRUTH.copy()
    labels[:48] = (TRUTH[:48] + 1 + np.arange(48) % 3) % 4
    return labels


def test_scattered_wrong_labels_are_overruled():
    assert (taught(scattered()) == TRUTH).all()


def test_a_network_that_is_still_unsure_overrules_nothing():
    assert (taught(scattered(), logit=1.5) == scattered()).all()  # e^1.5 / (e^1.5 + 4) = 0.53


def test_a_surprising_label_is_learnt_where_others_are_never_wrong():
    labels = TRUTH.copy()
    labels[0] = 1
    assert (taught(labels) == labels).all()


def test_a_new_class_is_learnt_among_wrong_labels():
    labels = scattered()
    labels[-3:] = 4
    assert (taught(labels)[-3:] == 4).all()


def test_a_class_that_has_moved_is_learnt_among_wrong_labels():
    labels = scattered()
    labels[100::4] = 1
    assert (taught(labels)[100::4] == 1).all()


def test_rows_of_a_table_are_taken_as_labelled():
    assert (taught(scattered(), TABLE) == scattered()).all()
