import io
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from siftline_common.errors import InputError
from siftline_common.samples import images
from siftline_common.samples.prepare import prepare, prepare_batch
from siftline_common.samples.readers import read_data
from siftline_common.schema import Images

COLOUR = Images((4, 4, 3))


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (4, 4))).save(path, **options)
    return path


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def test_class_folders_are_read_in_natural_order_past_stray_files(tmp_path):
    for name, grey in [("10/a.png", 3), ("2/10.PNG", 2), ("2/9.bmp", 1), ("10/day/b.png", 4)]:
        save(tmp_path / name, Image.new("L", (5, 3), grey))
    for hidden in ("2/._9.png", ".cache/a.png", "__MACOSX/2/a.png", "overview.png"):
        save(tmp_path / hidden)
    (tmp_path / "2" / "notes.txt").write_text("x")
    (tmp_path / "2" / "loop").symlink_to(tmp_path)
    data = read_data(tmp_path)
    assert data.train.layout == Images((3, 5))
    assert data.train.inputs[:, 0, 0].tolist() == [1, 2, 3, 4]
    assert data.train.labels.tolist() == ["2", "2", "10", "10"]
    assert (data.skipped, data.test, len(data.notes)) == ([], None, 2)


def test_the_test_folder_has_no_say_in_the_layout(tmp_path):
    save(tmp_path / "Train/a/1.png")
    save(tmp_path / "test/a/1.png", Image.new("RGB", (9, 9), (255, 0, 0)))
    data = read_data(tmp_path)
    assert data.test.layout == data.train.layout == Images((4, 4))
    assert (data.test.inputs == 76).all()  # 0.299 × 255


def test_a_class_may_be_called_train(tmp_path):
    save(tmp_path / "bus/1.png")
    save(tmp_path / "train/1.png")
    assert read_data(tmp_path).train.labels.tolist() == ["bus", "train"]


@pytest.mark.parametrize(
    ("second", "shape"),
    [
        (Image.new("RGB", (4, 4), (9, 9, 9)), (4, 4)),
        (Image.new("RGB", (4, 4), "red"), (4, 4, 3)),
        (Image.new("L", (4, 5)), (8, 8)),
        (Image.new("L", (20, 20)), (8, 8)),
    ],
)
def test_size_and_greyness_are_kept_only_if_all_images_share_them(tmp_path, second, shape):
    save(tmp_path / "a/1.png")
    save(tmp_path / "a/2.png", second)
    assert read_data(tmp_path, image_size=8).train.layout == Images(shape)


def test_corrupt_images_are_named_and_leave_no_trace(tmp_path):
    save(tmp_path / "a/good.png")
    cut = save(tmp_path / "a/cut.jpg", Image.fromarray(noise(90, 90, 3)))
    cut.write_bytes(cut.read_bytes()[:2000])
    (tmp_path / "a/empty.png").touch()
    data = read_data(tmp_path)
    assert data.train.inputs.shape == (1, 4, 4)
    assert [line.split(": ")[0] for line in data.skipped] == [str(cut), f"{tmp_path}/a/empty.png"]


def test_a_flat_folder_is_unlabelled_and_needs_a_layout(tmp_path):
    save(tmp_path / "1.png")
    assert read_data(tmp_path, layout=COLOUR).train.labels.tolist() == [None]
    with pytest.raises(InputError, match="one folder for each class"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("name", "image", "pixel"),
    [
        ("clear.png", Image.new("RGBA", (4, 4), (0, 0, 0, 0)), (255, 255, 255)),
        ("veiled.png", Image.new("LA", (4, 4), (0, 51)), (204, 204, 204)),
        ("palette.gif", Image.new("RGB", (4, 4), "red").quantize(), (255, 0, 0)),
        ("deep.png", Image.new("I;16", (4, 4), 0x8000), (128, 128, 128)),
        ("deep.pgm", Image.new("I;16", (4, 4), 0x8000), (128, 128, 128)),
        ("cyan.jpg", Image.new("CMYK", (4, 4), (255, 0, 0, 0)), (0, 255, 255)),
        ("bits.png", Image.new("1", (4, 4), 1), (255, 255, 255)),
    ],
)
def test_every_mode_gives_what_a_viewer_shows(tmp_path, name, image, pixel):
    assert prepare(COLOUR, save(tmp_path / name, image))[0, 0, 0].tolist() == list(pixel)


def test_a_dark_frame_of_16_bits_stays_dark(tmp_path):
    assert not prepare(COLOUR, save(tmp_path / "1.pgm", Image.new("I;16", (4, 4), 200))).any()


@pytest.mark.parametrize(("peak", "step"), [(255, 1), (4095, 16), (65535, 256)])
def test_the_bits_that_a_camera_fills_of_16_are_kept_also_for_live_frames(tmp_path, peak, step):
    save(tmp_path / "a/1.png", Image.fromarray(np.uint16([[0, 3 * step]])))
    save(tmp_path / "b/1.tif", Image.fromarray(np.uint16([[100 * step, peak]])))
    (tmp_path / "b/empty.png").touch()
    data = read_data(tmp_path)
    assert data.train.inputs.tolist() == [[[0, 3]], [[100, 255]]]
    assert (len(data.skipped), len(data.notes)) == (1, peak < 65535)
    assert prepare(data.train.layout, np.uint16([[7 * step, 65535]])).tolist() == [[[7, 255]]]


def test_a_skipped_files_name_is_valid_text_whatever_its_bytes(tmp_path):
    save(tmp_path / "a/1.png")
    (tmp_path / os.fsdecode(b"a/caf\xe9.png")).touch()
    assert read_data(tmp_path).skipped[0].startswith(rf"{tmp_path}/a/caf\xe9.png: ")


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Shown after a quarter turn clockwise.
    save(tmp_path / "a/1.png", Image.fromarray(np.uint8([[1, 2, 3], [4, 5, 6]])), exif=exif)
    assert read_data(tmp_path).train.inputs.tolist() == [[[4, 1], [5, 2], [6, 3]]]


def test_a_photo_is_prepared_alike_in_every_form(tmp_path):
    path = save(tmp_path / "a/1.jpg", Image.fromarray(noise(200, 300, 3)))
    train = read_data(tmp_path, image_size=16).train
    with Image.open(path) as image:
        forms = [path, str(path), path.read_bytes(), image, np.asarray(image)]
        assert_array_equal(prepare_batch(train.layout, forms), np.repeat(train.inputs, 5, 0))


def test_a_camera_size_jpeg_is_close_to_its_full_decoding():
    photo, file = Image.radial_gradient("L").resize((1600, 1200)), io.BytesIO()
    photo.save(file, "JPEG")
    layout = Images((32, 32))
    assert_allclose(prepare(layout, file.getvalue()).astype(int), prepare(layout, photo), atol=2)


def test_an_image_over_the_pixel_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 15)
    with pytest.raises(InputError, match=r"1\.png: the image is 4×4"):
        prepare(COLOUR, save(tmp_path / "1.png"))


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 1), (4, 4, 3), (4, 4, 4)])
@pytest.mark.parametrize("given", [(7, 9), (7, 9, 1), (7, 9, 3), (7, 9, 4)])
def test_any_channels_fit_any_layout(shape, given):
    prepared = prepare(Images(shape), np.full(given, 255, np.uint8))
    assert_array_equal(prepared, np.full((1, *shape), 255, np.uint8), strict=True)


@pytest.mark.parametrize(("value", "pixel"), [(0.2, 51), (200.0, 200), (200, 200), (0.0, 0)])
def test_pixels_of_another_type_are_accepted_where_their_scale_is_clear(value, pixel):
    assert (prepare(COLOUR, np.full((4, 4, 3), value)) == pixel).all()


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        *[(np.full((4, 4), value), "scale") for value in (-0.5, 1.0, 1.5, 300, np.nan, np.inf)],
        (noise(3, 8, 8), "channels last"),
        (noise(0, 8), "8×0"),
        (b"text", "not an image"),
        ("absent.png", r"absent\.png: No such file"),
        (None, "not this NoneType"),
    ],
)
def test_what_is_not_clearly_an_image_is_refused(sample, message):
    with pytest.raises(InputError, match=message):
        prepare(COLOUR, sample)
