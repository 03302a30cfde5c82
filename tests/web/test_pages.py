"""The pages in a browser."""

import numpy as np
from playwright.sync_api import expect

from siftline_common.samples.readers import Dataset
from tests.rigs import points
from tests.web.serving import served, stepping

MARKUP = "<img src=x onerror=alert(1)>"
LINK = '<a href="/">x</a>'  # which plotly would make a link of


def test_a_new_projects_pages_say_what_is_missing_and_fit_a_phone(new_project, visit):
    hints = {
        "/": "No sites yet",
        "/training": "Nothing has been decided yet",
        "/tuner": "The tuner has not run yet",
        "/releases": "No sites have been invited yet",
        "/labelling": "Nothing waits for a label",
        "/reference": "/api/v1/rollback",
    }
    with served(new_project) as address:
        page = visit(address, "/releases")
        page.set_viewport_size({"width": 400, "height": 800})
        for path, hint in hints.items():
            page.goto(address + path)
            expect(page.locator("main")).to_contain_text(hint)
            assert page.evaluate("document.documentElement.scrollWidth") == 400
        page.get_by_role("button", name="Sign out").click()
        page.get_by_label("Token").fill("not the token")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not this project's token")


def test_names_stay_text_and_a_refresh_keeps_what_is_being_typed(rig, visit):
    data = points(200)
    labels = np.where(data.labels == "left", LINK, "%{x} & co").astype(object)
    rig = rig(data=Dataset(data.layout, data.inputs, labels))
    (site,) = rig.store.sites.all()
    site.name, site.refused = MARKUP, 2
    with rig.store.transaction:
        rig.store.sites.save(site)
    rig.fleet.coordinator.restart()
    rig.predict(data.inputs, labels)
    rig.wait(600)
    with served(rig.store.folder) as address, stepping(rig):
        page = visit(address)
        expect(page.locator("#news")).to_have_text(f"{MARKUP}: 2 parcels were refused")
        page.get_by_role("button", name=MARKUP).click()
        chart = page.locator("#site-predictions")
        expect(chart.locator(".xtick")).to_have_text(["%{x} & co", f"{LINK[:13]}…"])
        chart.locator(".bars .point").nth(1).hover(force=True)
        expect(chart.locator(".hovertext")).to_contain_text(LINK)
        assert page.locator("main img, svg a").count() == 0

        page.locator("#budget").fill("2MB/")
        for _ in range(2):  # so that one whole refresh lies between
            page.wait_for_event("request", lambda request: request.url.endswith("/fleet"))
        page.keyboard.press("Enter")
        expect(page.locator("#site-mistake")).to_contain_text("'2MB/'")
        page.keyboard.type("day")
        page.keyboard.press("Enter")
        expect(page.locator("#applied")).to_contain_text("The site runs with 2MB/day")
    assert rig.state.settings.budget == "2MB/day"
