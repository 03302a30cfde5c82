"""Clips in the parts that both ends share. All clips here are synthetic."""

import io
import time

import numpy as np
import pytest
import torch
from PIL import Image

from siftline_common.errors import InputError
from siftline_common.learning.augment import augment
from siftline_common.samples import codec
from siftline_common.samples.clip_codecs import Film, Stills
from siftline_common.samples.image_codecs import Sheet
from siftline_common.samples.prepare import prepare, prepare_batch
from siftline_common.samples.readers import read_data
from siftline_common.schema import Clips, Images
from siftline_common.summaries.views import count_inputs, fit_views, view_names
from tests.rigs import moving_squares, wait_until

LAYOUT = Clips((3, 8, 8, 1))


def shades(*values, side=20):
    return [np.full((side, side, 3), value, np.uint8) for value in values]


def png(frame):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    "clip",
    [
        np.stack(shades(10, 20, 30)),
        np.stack(shades(10, 20, 30))[..., 0],
        np.stack(shades(10, 20, 30)) / 255,
        [shades(10, side=5)[0], Image.fromarray(shades(20)[0]), png(shades(30)[0])],
        shades(0, 10, 0, 0, 20, 0, 0, 30, 0),
    ],
    ids=["colour", "grey", "fractions", "mixed", "longer"],
)
def test_frames_of_any_kind_size_and_number_become_the_layouts_clip(clip):
    prepared = prepare(LAYOUT, clip)
    assert (prepared.shape, prepared.dtype) == ((1, 3, 8, 8, 1), np.uint8)
    assert prepared[0, :, 4, 4, 0].tolist() == [10, 20, 30]


def test_a_short_clip_repeats_its_frames():
    assert prepare(Clips((4, 2, 2, 1)), shades(1, 2))[0, :, 0, 0, 0].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        ([], "no frames"),
        (shades(1)[0], r"has the shape \(20, 20, 3\)"),
        (np.zeros((8, 8), np.uint8), r"has the shape \(8, 8\)"),
        (png(shades(1)[0]), "list of frames, not this bytes"),
        (None, "not this NoneType"),
        ([*shades(1, 2), b"junk"], "frame 2: not an image"),
    ],
    ids=["empty", "colour image", "grey image", "file", "none", "junk"],
)
def test_what_is_no_clip_is_refused_with_the_cause(clip, cause):
    with pytest.raises(InputError, match=cause):
        prepare(LAYOUT, clip)


@pytest.mark.parametrize("shape", [LAYOUT.shape, (5, 20, 20, 3)])
def test_one_clip_does_not_pass_for_a_batch(shape):
    with pytest.raises(InputError, match="shape"):
        prepare_batch(LAYOUT, np.zeros(shape, np.uint8))


def test_an_archive_of_clips_fixes_the_layout_or_is_brought_to_it(tmp_path):
    data, path = moving_squares(8), tmp_path / "clips.npz"
    np.savez(path, x_train=data.inputs, y_train=data.labels.astype(str))
    read = read_data(path).train
    assert read.layout == Clips((4, 12, 12, 1))
    assert np.array_equal(read.inputs, data.inputs)
    assert read_data(path, layout=LAYOUT).train.inputs.shape == (8, 3, 8, 8, 1)
    with pytest.raises(InputError, match="it holds clips, and the model takes images"):
        read_data(path, layout=Images((12, 12)))


@pytest.mark.parametrize(
    "inputs", [np.zeros((2, 3, 8, 8, 1), np.float32), np.zeros((2, 3, 8, 8), np.uint8)]
)
def test_clips_of_floats_or_without_channels_are_told_how_to_be_saved(tmp_path, inputs):
    np.savez(tmp_path / "clips.npz", x_train=inputs, y_train=[0, 1])
    with pytest.raises(InputError, match="clips as uint8 N×T×H×W×C"):
        read_data(tmp_path / "clips.npz")


@pytest.mark.parametrize("fidelity", ["lossless", "AVIF 55"])
def test_eight_like_frames_cost_less_than_four_unlike_ones(fidelity):
    data = moving_squares(9, (8, 32, 32, 1))
    unlike = moving_squares(36, (1, 32, 32, 1)).inputs[:, 0]
    _, film = codec.encode(data.inputs, data.layout, fidelity)
    assert len(film) < len(codec.encode(unlike, data.layout.frame, fidelity)[1])


def test_changes_wrap_around_and_lose_nothing():
    clips = np.array([255, 0, 200], np.uint8).reshape(1, 3, 1, 1, 1)
    changes, layout = Stills(Sheet(), changes=True), Clips((3, 1, 1, 1))
    assert np.array_equal(changes.decode(changes.encode(clips, layout), layout, 1), clips)


def test_a_film_does_not_tell_when_it_was_coded():
    data = moving_squares(2)
    first, second = Film(55).encode(data.inputs, data.layout), int(time.time())
    wait_until(lambda: time.time() > second + 1.1)  # libavif reads the real clock, in seconds
    assert Film(55).encode(data.inputs, data.layout) == first


def test_every_frame_of_a_clip_gets_the_same_warp():
    still = torch.from_numpy(moving_squares(6, (1, 12, 14, 3)).inputs).repeat(1, 3, 1, 1, 1)
    warped = augment(still, Clips((3, 12, 14, 3)), torch.Generator().manual_seed(0), flips=True)
    assert not torch.equal(warped, still.float())
    assert torch.equal(warped, warped[:, :1].expand_as(still))


def test_a_frozen_camera_shows_in_the_view_of_movement_alone():
    data = moving_squares(300, (4, 12, 12, 3))
    views = fit_views(data.layout, data.inputs)
    frozen = data.inputs[:, 2:3].repeat(4, axis=1)
    before, after = (count_inputs(views, data.layout, each) for each in (data.inputs, frozen))
    names = zip(view_names(views, data.layout), (before != after).any(axis=1), strict=True)
    assert [name for name, moved in names if moved] == ["movement"]
    assert after[-1].tolist() == [300, 0, 0, 0]
