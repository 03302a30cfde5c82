import base64
import io
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from siftline_central.labelling.listing import shown
from siftline_central.store import database
from siftline_central.store.database import Store
from siftline_central.web import labelling_views as views
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Clips, Column, Table
from tests.labelling.desk import catch_up, labels, send
from tests.rigs import Rig, points, wait_until
from tests.web.serving import client_for, served, stepping

LEFT, NOTE = "<b>left</b>", "<img src=x onerror=alert(1)>"
LAYOUT = Table((Column("<i>x</i>"), Column("note", (NOTE,))), "side")
# The second press must do nothing. From within the page, no delay can come between the two.
BOUNCING_ENTER = """for (const _ of [1, 2])
    document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter", bubbles: true}))"""


def rows(count, seed):
    """Far from the boundary, so that every guess is right."""
    inputs = points(count, seed=seed).inputs
    inputs[:, 0] += np.sign(inputs[:, 0])
    inputs[:, 1] = 0
    return Dataset(LAYOUT, inputs, np.where(inputs[:, 0] > 0, "right", LEFT).astype(object))


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """An address, and a view of the store behind it."""
    rig = Rig(tmp_path_factory.mktemp("desk"), rows(200, 0), retraining__policy="never")
    with closing(Store(rig.store.folder / database.FILE, durable=False)) as store:
        send(store, rows(400, 1).inputs)
        send(store, rows(100, 2).inputs, audit=4)
        catch_up(store)
        with served(store.folder) as address, stepping(rig):
            yield address, store
    rig.fleet.close()


def test_100_correct_guesses_take_three_keystrokes_and_no_audit_sample_goes_with_them(desk, visit):
    address, store = desk
    page, before = visit(address, "/labelling"), store.samples.last_position()
    had = store.samples.labelled_count()
    for pressed in range(3):
        expect(page.locator("#accept")).to_be_enabled()
        expect(page.locator("#accept")).to_have_text("Accept 40 guesses")
        page.keyboard.press("Enter") if pressed else page.evaluate(BOUNCING_ENTER)
    wait_until(lambda: store.samples.labelled_count() >= had + 120)
    expect(page.locator("#accept")).to_be_enabled()
    accepted = [each for each in shown(store, range(101, before + 1)) if each.label]
    assert store.samples.labelled_count() == had + 120
    assert not any(each.audit_level and each.label == each.guess for each in accepted)
    expect(page.locator("[data-part=audit] .tag.none")).to_have_count(10)
    assert page.locator("main b, main i, main img").count() == 0
    expect(page.locator(".sample td.text").last).to_have_text(NOTE)


def test_a_person_adds_a_class_labels_deletes_undoes_and_browses_by_keys(desk, visit):
    address, store = desk
    page = visit(address, "/labelling")
    first, second = (int(page.locator(".sample").nth(n).get_attribute("data-key")) for n in (0, 1))
    page.keyboard.press("l")
    page.keyboard.type("=odd one\n")
    expect(page.locator(".class").nth(2)).to_contain_text("=odd one")
    for key in ("3", "1", "ArrowUp", "Delete"):
        page.keyboard.press(key)
    expect(page.locator(".sample").nth(1)).to_have_attribute("data-mark", "deleted")
    assert labels(store, [first, second]) == ["=odd one", None]
    page.keyboard.press("Control+z")
    expect(page.locator(".sample").nth(1).locator(".given")).to_have_text(LEFT)
    expect(page.locator("#standing")).to_contain_text("The gate lacks 98 labels")

    page.get_by_role("button", name="Labelled", exact=True).click()
    page.locator("#of-class").select_option("=odd one")
    expect(page.locator(".sample")).to_have_count(1)
    page.keyboard.press("2")
    wait_until(lambda: labels(store, [first]) == ["right"])


def test_the_api_hides_guesses_for_audit_samples_and_reports_a_conflict(desk):
    with client_for(desk[0]) as client:

        def give(position, label):
            body = {"changes": [{"position": position, "label": label}]}
            number = client.post("/api/v1/labelling/edits", json=body).json()["command"]
            ticket = client.get(f"/api/v1/commands/{number}?wait_s=60").json()
            return ticket["message"] or client.get(f"/api/v1/labelling/edits/{number}").json()

        audit, *_, last = client.get("/api/v1/labelling/queue?count=5").json()["samples"]
        (alone,) = client.get(f"/api/v1/labelling/samples/{audit['position']}").json()["samples"]
        assert (alone["audit_chance"], alone["guess"], alone["confidence"]) == (1 / 16, None, None)
        assert last["guess"] == ("right" if last["cells"][0] > 0 else LEFT)
        assert "is no class" in give(last["position"], "rihgt")
        assert give(last["position"], "right")["changed"] == [last["position"]]
        assert give(last["position"], LEFT)["conflicts"] == [last["position"]]
        assert client.get("/api/v1/labelling/samples/99999").status_code == 404
        assert client.get("/api/v1/labelling/labelled?site=nowhere").status_code == 400


def test_large_samples_are_shown_small_without_losing_their_ends_or_spikes():
    clip = np.arange(40, dtype=np.uint8)[:, None, None, None] * np.ones((40, 32, 16, 1), np.uint8)
    strip = np.asarray(Image.open(io.BytesIO(views.still(Clips(clip.shape), clip, 8))))
    assert (strip.shape, strip[0, 0], strip[0, -1]) == ((8, 6 * 5 - 1), 0, 39)
    kind, _, content = views.thumbnail(Clips(clip.shape), clip).partition(",")
    small = Image.open(io.BytesIO(base64.b64decode(content)))
    assert (kind, small.size) == ("data:image/png;base64", (6 * 17 - 1, 32))
    assert Image.open(io.BytesIO(views.animation(clip))).n_frames == 40

    sequence = np.zeros((10_000, 3), np.float32)
    sequence[777, 0], sequence[:, 1] = 5, np.nan
    spiked, missing = views.series(sequence, channels=2, points=100)
    assert (len(spiked), max(spiked), set(missing)) == (100, 5, {None})
    assert views.entries(np.float32([[3, 1], [8, -2], [9, 0.5], [-1, 0]]), 2) == [(8, -2), (3, 1)]
