import shutil

import pytest

from support.servers import serving

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture
def page():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser.new_page(viewport={"width": 360, "height": 740})
        browser.close()


@pytest.mark.lengthy
def test_it_works_by_keyboard_on_a_phone_and_shows_text_as_text(page, model):
    from playwright.sync_api import expect

    fetched, faults, markup = [], [], "<img src=x onerror=alert(1)>"
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: faults.append(error))
    with serving("--api-key", "sesame") as server:
        page.goto(home := server.url.removesuffix("v1"))
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.type("sesame\n")
        expect(page.locator("#model")).to_have_text("demo")
        page.get_by_label("Seed").fill("5")
        page.get_by_label("Most tokens").fill("30")
        settings = {"seed": 5, "temperature": 0.7, "max_tokens": 30}

        page.locator("#prompt").focus()
        page.keyboard.type(markup + "\n")
        expected = "".join(model.chat([{"role": "user", "content": markup}], **settings))
        expect(page.locator(".reply")).to_have_js_property("textContent", expected)
        expect(page.locator("#speed")).to_contain_text("tok/s")
        page.keyboard.press("Shift+Tab")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#alternatives")).to_contain_text("Likeliest")

        page.get_by_label("Completion").check()
        page.locator("#prompt").fill(markup)
        page.keyboard.press("Enter")
        expected = markup + "".join(model.generate(markup, **settings))
        expect(page.locator(".reply")).to_have_js_property("textContent", expected)
    assert page.locator("img").count() == 0 and not faults
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert all(url.startswith(home) for url in fetched)
