"""The playground in Chromium, against real servers and a proxy that misbehaves on demand."""

import json
import math
import re
import shutil

import pytest

from support.proxy import proxying
from support.scripted import BOS, EOS, byte_tokens, write_scripted
from support.servers import serving

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.lengthy

PHONE = {"width": 360, "height": 640}
INSECURE_HOST = "playground.test"  # Browsers trust loopback addresses, but not this name for one.
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1",
]
MARKUP = "<img src=x onerror=alert(1)>"
BLOCK_STORAGE = """
    for (const name of ["localStorage", "sessionStorage"])
        Object.defineProperty(window, name, { get() { throw new DOMException("Blocked") } })
"""
FILL_STORAGE = """() => {
    for (const storage of [localStorage, sessionStorage])
        for (let size = 1 << 22, count = 0; size; )
            try { storage.setItem(`filler${count++}`, "x".repeat(size)) } catch { size >>= 1 }
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)  # Only a failing test waits this long.
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=program, args=BROWSER_FLAGS)
        yield launched
        launched.close()


@pytest.fixture
def context(browser):
    """A browser profile with empty storage. An uncaught error in any of its tabs fails the test."""
    errors = []
    with browser.new_context(viewport=PHONE) as profile:
        profile.on("weberror", lambda event: errors.append(event.error))
        yield profile
    assert not errors


@pytest.fixture
def proxy(server):
    with proxying(server) as running:
        yield running


@pytest.fixture
def page(context, proxy):
    return open_tab(context, proxy.url)


@pytest.fixture(scope="module")
def keyed_server():
    with serving("--api-key", "sésame+1", "--allow-host", INSECURE_HOST) as running:
        yield running


def home_of(server):
    return server.url.removesuffix("v1")


def open_tab(context, url):
    page = context.new_page()
    page.goto(url)
    expect(page.locator("#model")).not_to_be_empty()
    return page


def reload(page):
    page.reload()
    expect(page.locator("#model")).not_to_be_empty()


def send(page, text):
    page.locator("#prompt").fill(text)
    page.keyboard.press("Enter")


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def wait_for_end(page):
    expect(page.locator("#send")).to_be_enabled()


def wait_until(page, condition):
    while not condition():  # The test's timeout bounds this.
        page.wait_for_timeout(10)


def say(answer, text="", tokens=None, field="content"):
    """Write one chat chunk. ``tokens`` are the names of its tokens; by default the text is one."""
    entries = [
        {"token": name, "logprob": math.log(0.25), "top_logprobs": []}
        for name in ([text] if tokens is None else tokens)
    ]
    choice = {"delta": {field: text}, "logprobs": {"content": entries}, "finish_reason": None}
    return answer.event({"model": "demo", "choices": [choice]})


def finish(answer):
    answer.event({"model": "demo", "choices": [{"delta": {}, "finish_reason": "stop"}]})
    answer.write("data: [DONE]\n\n").close()


def exchange(page, proxy, message, reply):
    finish(say(proxy.answer_next(), reply))
    send(page, message)
    wait_for_end(page)


def expect_chat(page, *texts):
    expect(page.locator("#log .text")).to_have_text(list(texts))


def tokens_by_segment(page):
    """Point at each coloured piece of text, and return it with the tokens that the page names."""
    segments = []
    for element in page.locator(".token").all():
        element.dispatch_event("pointermove")
        lines = page.locator("#alternatives").text_content().split("\n")
        segments.append((element.text_content(), [line.split("\xa0")[0] for line in lines]))
    return segments


def test_it_works_by_keyboard_on_a_phone_and_shows_text_as_text(context, keyed_server, model):
    page, fetched = context.new_page(), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(home_of(keyed_server))
    expect(page.locator("#key")).to_be_focused()
    page.keyboard.type("sésame+1\n")
    expect(page.locator("#prompt")).to_be_focused()
    expect(page.locator("#model")).to_have_text("demo")
    page.get_by_label("Temperature").fill("0.7")
    page.get_by_label("Seed").fill("5")
    page.get_by_label("Max tokens").fill("30")
    page.get_by_label("Top-p").fill("0.9")
    settings = {"seed": 5, "temperature": 0.7, "top_p": 0.9, "max_tokens": 30}

    send(page, MARKUP)
    expected = "".join(model.chat([{"role": "user", "content": MARKUP}], **settings))
    wait_for_end(page)
    assert page.locator(".reply").text_content() == expected
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#alternatives")).to_contain_text("Likeliest")
    assert page.locator("img").count() == 0

    page.get_by_label("Completion").check()
    send(page, MARKUP)
    wait_for_end(page)
    expected = MARKUP + "".join(model.generate(MARKUP, **settings))
    assert page.locator(".reply").text_content() == expected
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert all(url.startswith(home_of(keyed_server)) for url in fetched)


# Keeping what was typed.


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(page, proxy):
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Top-k").fill("7")
    page.get_by_label("Colour tokens").uncheck()
    exchange(page, proxy, "Hi", "Hello")
    page.locator("#prompt").fill("a draft\n😀")
    reload(page)
    expect_chat(page, "Hi", "Hello")
    expect(page.locator("#prompt")).to_have_value("a draft\n😀")
    expect(page.get_by_label("Colour tokens")).not_to_be_checked()
    assert tokens_by_segment(page) == [("Hello", ['"Hello"'])]

    exchange(page, proxy, "More", "Yes")
    before, after = proxy.posted
    assert [it["content"] for it in after["messages"]] == ["Be brief.", "Hi", "Hello", "More"]
    assert (after["top_k"], after["prompt_cache_key"]) == (7, before["prompt_cache_key"])


def test_each_mode_keeps_its_own_output_and_draft(page, proxy):
    exchange(page, proxy, "Hi", "Hello")
    page.locator("#prompt").fill("a draft")
    page.get_by_label("Completion").check()
    expect_chat(page)
    exchange(page, proxy, "Once", " upon")
    reload(page)
    expect_chat(page, "Once upon")
    expect(page.locator("#prompt")).to_have_value("Once")
    press(page, "Clear")
    expect_chat(page)
    page.get_by_label("Chat").check()
    expect_chat(page, "Hi", "Hello")
    expect(page.locator("#prompt")).to_have_value("a draft")


def test_a_reply_goes_on_while_the_other_mode_is_shown(page, proxy):
    answer = say(proxy.answer_next(), "One")
    send(page, "Count")
    expect_chat(page, "Count", "One")
    page.get_by_label("Completion").check()
    finish(say(answer, " two"))
    wait_for_end(page)
    expect_chat(page)
    page.get_by_label("Chat").check()
    expect_chat(page, "Count", "One two")


def test_a_new_tab_takes_up_where_a_closed_one_left_off(context, page, proxy):
    page.get_by_label("Seed").fill("12")
    exchange(page, proxy, "Hi", "Hello")
    page.locator("#prompt").fill("a draft")
    page.close()
    page = open_tab(context, proxy.url)
    expect_chat(page, "Hi", "Hello")
    expect(page.locator("#prompt")).to_have_value("a draft")
    expect(page.get_by_label("Seed")).to_have_value("12")


def test_a_reload_in_mid_reply_keeps_the_part_that_came_and_marks_it(page, proxy):
    say(say(proxy.answer_next(), "One"), " two")
    send(page, "Count")
    expect_chat(page, "Count", "One two")
    reload(page)
    expect_chat(page, "Count", "One two")
    expect(page.locator(".note")).to_contain_text("Cut short")


def test_a_reload_before_the_reply_puts_the_message_back_in_the_box(context, server):
    page = open_tab(context, home_of(server))
    page.route("**/chat/completions", lambda route: None)  # The request is never answered.
    send(page, "Count")
    expect_chat(page, "Count", "")
    reload(page)
    expect_chat(page)
    expect(page.locator("#prompt")).to_have_value("Count")


def test_two_tabs_do_not_overwrite_each_other(context, page, proxy):
    exchange(page, proxy, "Hi", "Hello")
    other = open_tab(context, proxy.url)
    exchange(other, proxy, "Left", "L")
    other.locator("#prompt").fill("last write")
    wait_until(page, lambda: "last write" in page.evaluate("JSON.stringify(localStorage)"))
    exchange(page, proxy, "Right", "R")
    for tab, ending in (other, ["Left", "L"]), (page, ["Right", "R"]):
        reload(tab)
        expect_chat(tab, "Hi", "Hello", *ending)
        tab.close()

    page, endings = open_tab(context, proxy.url), set()
    for index in range(2):
        page.locator("#saved").select_option(index=index)
        endings.add(page.locator(".reply").last.text_content())
    assert endings == {"L", "R"}


def test_a_cleared_conversation_can_be_opened_again(context, page, proxy):
    exchange(page, proxy, "Hi", "Hello")
    press(page, "Clear")
    expect_chat(page)
    page = open_tab(context, proxy.url)
    expect_chat(page)
    exchange(page, proxy, "Again", "Yes")
    before, after = proxy.posted
    assert len(after["messages"]) == 1 and after["prompt_cache_key"] != before["prompt_cache_key"]
    page.locator("#saved").select_option(label="Hi")
    expect_chat(page, "Hi", "Hello")


def test_clear_in_mid_reply_keeps_the_draft_and_saves_the_part_that_came(page, proxy):
    say(proxy.answer_next(), "One")
    send(page, "Count")
    expect_chat(page, "Count", "One")
    page.keyboard.type("a draft")
    press(page, "Clear")
    expect_chat(page)
    expect(page.locator("#prompt")).to_have_value("a draft")
    page.locator("#saved").select_option(label="Count")
    expect_chat(page, "Count", "One")


def test_delete_asks_first_and_leaves_no_copy(page, proxy):
    say(proxy.answer_next(), "private reply")
    send(page, "private message")
    page.once("dialog", lambda dialog: dialog.dismiss())
    press(page, "Delete")
    expect_chat(page, "private message", "private reply")
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect_chat(page)
    assert "private" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


@pytest.mark.parametrize("storage", ["blocked", "full"])
def test_without_storage_a_reload_loses_nothing_and_leaving_asks_first(page, proxy, storage):
    if storage == "blocked":
        page.add_init_script(BLOCK_STORAGE)
        reload(page)
    else:
        page.evaluate(FILL_STORAGE)
    page.locator("#prompt").click()  # A browser asks before leaving only after a user's gesture.
    exchange(page, proxy, "Hi", "Hello")
    page.locator("#prompt").fill("a draft")
    expect(page.locator("#unsaved")).to_be_visible()

    asked = []

    def allow_only_leaving(dialog):
        asked.append(dialog.type)
        dialog.accept() if dialog.type == "beforeunload" else dialog.dismiss()

    page.on("dialog", allow_only_leaving)
    press(page, "Clear")
    reload(page)
    assert asked == ["confirm", "beforeunload"]
    expect_chat(page, "Hi", "Hello")
    expect(page.locator("#prompt")).to_have_value("a draft")


def test_a_conversation_is_saved_once_another_tab_makes_room(context, page, proxy):
    other = open_tab(context, proxy.url)
    page.evaluate(FILL_STORAGE)
    exchange(page, proxy, "Hi", "Hello")
    expect(page.locator("#unsaved")).to_be_visible()
    wait_until(other, lambda: other.evaluate("'filler0' in localStorage"))
    other.evaluate("localStorage.removeItem('filler0')")
    expect(page.locator("#unsaved")).to_be_hidden()
    expect(other.locator("#saved")).to_contain_text("Hi")


@pytest.mark.parametrize("damage", ["{", "null", '"text"', '{"open": {"chat": {"turns": 1}}}'])
def test_it_starts_with_damaged_storage_and_leaves_other_versions_alone(page, proxy, damage):
    exchange(page, proxy, "Hi", "Hello")
    page.evaluate(
        """(damage) => {
            for (const storage of [localStorage, sessionStorage])
                for (const key of Object.keys(storage)) storage.setItem(key, damage);
            localStorage.setItem("llama-harness/v2/latest", "newer");
        }""",
        damage,
    )
    reload(page)
    exchange(page, proxy, "Again", "Yes")
    expect_chat(page, "Again", "Yes")
    assert page.evaluate("localStorage.getItem('llama-harness/v2/latest')") == "newer"


def test_text_typed_before_the_script_arrives_is_kept(page):
    page.locator("#prompt").fill("before, ")
    held = []
    page.route("**/playground.js", lambda route: held.append(route))
    page.reload(wait_until="commit")
    wait_until(page, lambda: held)
    page.locator("#prompt").fill("after")
    held[0].continue_()
    expect(page.locator("#prompt")).to_have_value("before, after")


def test_a_sent_message_shows_at_once_and_typing_after_it_is_kept(page, proxy):
    answer = proxy.answer_next()
    send(page, "First")
    expect_chat(page, "First", "")
    expect(page.locator(".note")).to_contain_text("Waiting")
    page.keyboard.type("Second\n")  # Enter sends nothing while a reply is awaited.
    finish(say(answer, "Reply"))
    wait_for_end(page)
    expect_chat(page, "First", "Reply")
    expect(page.locator("#prompt")).to_have_value("Second")
    assert len(proxy.posted) == 1


@pytest.mark.parametrize("ending", ["failure", "escape"])
def test_a_message_with_no_reply_goes_back_before_what_was_typed_since(page, proxy, ending):
    answer = proxy.answer_next(502, "text/html")
    send(page, "First")
    page.keyboard.type("Sec")
    answer.close() if ending == "failure" else page.keyboard.press("Escape")
    wait_for_end(page)
    page.keyboard.type("ond")
    expect_chat(page)
    expect(page.locator("#prompt")).to_have_value("First\n\nSecond")


# Explaining failures.


def test_a_dead_server_is_explained_and_the_message_is_kept(context):
    with serving() as server:
        page = open_tab(context, home_of(server))
    send(page, "Hi")
    expect(page.locator("#error")).to_contain_text(re.compile("cannot be reached.*harness serve"))
    expect(page.locator("#prompt")).to_have_value("Hi")


def api_error(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


@pytest.mark.parametrize(
    ("status", "content_type", "body", "explanation"),
    [
        (502, "text/html", "<h1>Bad Gateway</h1>", "a proxy cannot reach it (HTTP 502)"),
        (503, "text/plain", "Service Unavailable", "down or overloaded"),
        (504, "text/html", "<h1>Gateway Timeout</h1>", "took too long"),
        (413, "text/html", "<h1>Too Large</h1>", "too large to send"),
        (200, "text/html", "<h1>Sign in</h1>", "a proxy or a sign-in page"),
        (302, "text/html", "", "a proxy or a sign-in page"),
        (401, "application/json", '{"error": "login"}', "a proxy or a sign-in page"),
        (429, "application/json", api_error("The queue is full."), "busy"),
        (500, "application/json", api_error(MARKUP), f"may say more. It reported: {MARKUP}"),
        (200, "text/event-stream", "", "connection to the server was lost"),
        (200, "text/event-stream", "data: <h1>\n\n", "could not be read"),
    ],
)
def test_a_failed_send_is_explained_and_can_be_sent_again(
    page, proxy, status, content_type, body, explanation
):
    proxy.answer_next(status, content_type, Location="/sign-in").write(body).close()
    send(page, "Hi")
    expect(page.locator("#error")).to_contain_text(explanation)
    expect(page.locator("#prompt")).to_have_value("Hi")
    expect(page.locator("#error *, #unlock:visible")).to_have_count(0)

    finish(say(proxy.answer_next(), "Hello"))
    page.keyboard.press("Enter")
    expect_chat(page, "Hi", "Hello")
    expect(page.locator("#error")).to_be_hidden()
    assert proxy.posted[1]["messages"] == [{"role": "user", "content": "Hi"}]


def test_a_proxys_error_page_is_explained_when_the_page_opens(page, proxy):
    proxy.answer_next(502, "text/html").write("<h1>Bad Gateway</h1>").close()
    page.reload()
    expect(page.locator("#error")).to_contain_text("a proxy cannot reach it")


@pytest.mark.parametrize(
    ("last_bytes", "explanation"),
    [
        ('data: {"choices": [{"del', "connection to the server was lost"),
        (f"data: {api_error('Out of memory.')}\n\n", "Out of memory."),
    ],
)
def test_a_reply_that_breaks_off_is_marked_and_can_be_retried(page, proxy, last_bytes, explanation):
    say(proxy.answer_next(), "One").write(last_bytes).close()
    send(page, "Count")
    expect(page.locator("#error")).to_contain_text(explanation)
    expect(page.locator(".note")).to_contain_text("Cut short")

    proxy.answer_next(502, "text/html").close()
    press(page, "Retry")
    expect(page.locator("#error")).to_contain_text("502")
    expect_chat(page, "Count", "One")

    finish(say(proxy.answer_next(), "One two"))
    press(page, "Retry")
    wait_for_end(page)
    expect_chat(page, "Count", "One two")
    expect(page.locator(".note")).to_be_hidden()
    expect(page.locator("#prompt")).to_be_focused()
    assert proxy.posted[2]["messages"] == [{"role": "user", "content": "Count"}]


def test_a_proxy_may_add_comments_and_change_line_endings(page, proxy):
    chunk = {"model": "demo", "choices": [{"delta": {"content": "Hello"}}]}
    finish(proxy.answer_next().write(f": ping\r\n\r\ndata:{json.dumps(chunk)}\r\n\r\n"))
    send(page, "Hi")
    wait_for_end(page)
    expect_chat(page, "Hi", "Hello")
    expect(page.locator("#error")).to_be_hidden()


def test_a_stopped_reply_and_an_empty_one_are_marked(page, proxy):
    say(proxy.answer_next(), "One")
    send(page, "Count")
    expect_chat(page, "Count", "One")
    press(page, "Stop")
    wait_for_end(page)
    exchange(page, proxy, "Go on", "")
    expect(page.locator(".note")).to_contain_text(["You stopped", "without an answer"])
    expect(page.locator("#error")).to_be_hidden()


@pytest.mark.parametrize(("limit", "cause"), [("3", "Max tokens"), ("", "context is full")])
def test_a_reply_that_meets_a_limit_names_that_limit(context, tmp_path, limit, cause):
    script = [BOS, *byte_tokens(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ")]
    with serving(write_scripted(tmp_path, script, seq_len=20)) as server:
        page = open_tab(context, home_of(server))
        page.get_by_label("Completion").check()
        page.get_by_label("Max tokens").fill(limit)
        send(page, "")
        expect(page.locator(".note")).to_contain_text(cause)
        expect_chat(page, "ABC" if limit else "ABCDEFGHIJKLMNOPQRST")


def test_a_full_context_is_explained_for_a_message_and_for_a_conversation(page, proxy):
    send(page, "list " * 400)
    expect(page.locator("#error")).to_contain_text(re.compile("does not fit.*256. Send less"))
    exchange(page, proxy, "Hi", "list " * 400)
    send(page, "More")
    expect(page.locator("#error")).to_contain_text(re.compile("no longer fits.*256. Press Clear"))
    press(page, "Clear")
    expect_chat(page)
    expect(page.locator("#prompt")).to_have_value("More")


@pytest.mark.parametrize(("label", "value"), [("Seed", str(2**64)), ("Stop at", "x" * 300)])
def test_a_refused_setting_is_named_by_its_label(page, label, value):
    page.get_by_label(label).fill(value)
    send(page, "Hi")
    expect(page.locator("#error")).to_contain_text(f"the value of “{label}”")


@pytest.mark.parametrize("wrong", ["open", "钥匙"])
def test_a_wrong_key_is_explained_without_headers(context, keyed_server, wrong):
    page = context.new_page()
    page.goto(home_of(keyed_server))
    expect(page.locator("#error")).to_contain_text("needs its API key")
    page.get_by_label("API key").fill(wrong)
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("did not accept the key")
    expect(page.locator("#error")).not_to_contain_text("Authorization")


def test_the_key_in_the_address_is_kept_for_the_tab_only_over_plain_http(context, keyed_server):
    home = f"http://{INSECURE_HOST}:{keyed_server.port}/"
    page = open_tab(context, f"{home}#key=sésame+1")
    assert not page.evaluate("isSecureContext")
    assert page.evaluate("location.href") == home
    reload(page)
    page.get_by_label("Temperature").fill("0")
    send(page, "Hi")
    expect(page.locator(".token").first).to_be_visible()
    assert "same+1" not in page.evaluate("JSON.stringify([localStorage, history.state])")

    other = context.new_page()
    other.goto(home)
    expect(other.locator("#unlock")).to_be_visible()
    other.goto(f"{home}#key=sésame+1")  # Only the fragment changes, so the page does not load.
    expect(other.locator("#unlock")).to_be_hidden()
    assert other.evaluate("location.href") == home


# Tokens and their text.


def test_each_character_shows_its_own_tokens(context, tmp_path):
    script = [BOS, *byte_tokens("你A😀".encode() + b"\xe5B\xe6"), EOS]
    with serving(write_scripted(tmp_path, script)) as server:
        page = open_tab(context, home_of(server))
        page.get_by_label("Completion").check()
        send(page, "")
        wait_for_end(page)
        expected = [
            ("你", [r"\xe4", r"\xbd", r"\xa0"]),
            ("A", ['"A"']),
            ("😀", [r"\xf0", r"\x9f", r"\x98", r"\x80"]),
            ("\ufffd", [r"\xe5"]),
            ("B", ['"B"']),
            ("\ufffd", [r"\xe6"]),
        ]
        assert tokens_by_segment(page) == expected
        reload(page)
        assert tokens_by_segment(page) == expected


def test_each_chinese_character_of_a_real_model_shows_its_own_tokens(context, smollm2):
    prompt = "你好，我是一个学生。我喜欢"
    with serving(smollm2) as server:
        page = open_tab(context, home_of(server))
        page.get_by_label("Completion").check()
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("24")
        send(page, prompt)
        wait_for_end(page)
    segments = tokens_by_segment(page)
    assert prompt + "".join(text for text, _ in segments) == page.locator(".reply").text_content()
    assert any(len(names) > 1 for _, names in segments)
    for text, names in segments:
        data = b"".join(
            json.loads(name).encode() if name[0] == '"' else bytes.fromhex(name.replace(r"\x", ""))
            for name in names
        )
        assert text in data.decode(errors="replace")


def test_a_token_that_spans_two_characters_belongs_to_both(page, proxy):
    answer = say(proxy.answer_next(), " ", [r"bytes:\x20\xe4\xbd"])
    finish(say(say(answer, "你", [r"bytes:\xa0\xe5"]), "好", [r"bytes:\xa5\xbd"]))
    send(page, "Hi")
    wait_for_end(page)
    assert tokens_by_segment(page) == [
        (" ", [r"\x20\xe4\xbd"]),
        ("你", [r"\x20\xe4\xbd", r"\xa0\xe5"]),
        ("好", [r"\xa0\xe5", r"\xa5\xbd"]),
    ]


def test_tags_control_tokens_and_stop_strings_do_not_shift_the_tokens(page, proxy):
    answer = say(proxy.answer_next(), "", ["<think>", "\n"])
    say(answer, "So", field="reasoning_content")
    say(answer, ".", [".\n"], field="reasoning_content")
    say(answer, "", ["</", "think"])
    say(answer, "A", [">A", "<|vision_pad|>"])
    say(answer, "<")
    say(answer, " b", [" be"])  # The server holds back what may begin a stop string.
    say(answer, "e", [])
    finish(say(answer, "!", ["!END"]))
    send(page, "Hi")
    wait_for_end(page)
    names = {"So": "So", ".": ".\n", "A": ">A", "<": "<", " be": " be", "!": "!END"}
    expected = [(text, [json.dumps(name)]) for text, name in names.items()]
    assert tokens_by_segment(page) == expected
    reload(page)
    assert tokens_by_segment(page) == expected
    expect(page.locator(".reasoning")).to_have_text("So.")
    exchange(page, proxy, "More", "Yes")
    assert proxy.posted[1]["messages"][1] == {"role": "assistant", "content": "A< be!"}


# Controls.


def test_the_arrow_keys_keep_the_chosen_token_on_screen(page, proxy):
    lines = [f"line {number}\n" for number in range(60)]
    finish(say(proxy.answer_next(), "".join(lines), lines))
    send(page, "Hi")
    wait_for_end(page)
    expect(page.locator(".token").last).to_be_in_viewport()
    page.locator(".token").last.hover()  # The text will scroll under the resting pointer.
    page.keyboard.press("Shift+Tab")
    for keys, number in (["Home"], 0), (["ArrowRight"] * 30, 30), (["End", "ArrowLeft"], 58):
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator(".chosen")).to_have_text(f"line {number}")
        expect(page.locator(".chosen")).to_be_in_viewport(ratio=0.99)
        expect(page.locator("#alternatives")).to_be_in_viewport(ratio=0.99)


def test_the_log_follows_a_reply_until_the_user_scrolls_up(page, proxy):
    answer = say(say(proxy.answer_next(), "line\n" * 60), "middle")
    send(page, "Hi")
    expect(page.get_by_text("middle", exact=True)).to_be_in_viewport()
    page.locator("#log").evaluate("(log) => log.scrollTo(0, 0)")
    finish(say(answer, "\nend"))
    wait_for_end(page)
    page.evaluate("new Promise(requestAnimationFrame)")
    assert page.locator("#log").evaluate("(log) => log.scrollTop") == 0


def test_the_colour_switch_changes_replies_that_are_already_shown(page):
    switch, transparent = page.get_by_label("Colour tokens"), "rgba(0, 0, 0, 0)"
    switch.uncheck()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("10")
    send(page, "Hi")
    wait_for_end(page)
    colours = "(tokens) => tokens.map((it) => getComputedStyle(it).backgroundColor)"
    assert set(page.locator(".token").evaluate_all(colours)) == {transparent}
    switch.check()
    assert set(page.locator(".token").evaluate_all(colours)) - {transparent}
    switch.uncheck()
    assert set(page.locator(".token").evaluate_all(colours)) == {transparent}


@pytest.mark.parametrize(
    ("label", "typed", "field", "sent"),
    [
        ("Stop at", r"\n", "stop", "\n"),
        ("Stop at", r" \t\\n\d", "stop", " \t\\n\\d"),
        ("Seed", str(2**53 + 1), "seed", 2**53 + 1),
        ("Seed", " -001 ", "seed", -1),
        ("Temperature", "0", "temperature", 0),
    ],
)
def test_a_setting_is_sent_as_it_was_meant(page, proxy, label, typed, field, sent):
    page.get_by_label(label).fill(typed)
    reload(page)
    exchange(page, proxy, "Hi", "Hello")
    assert proxy.posted[0][field] == sent


def test_blank_settings_are_left_to_the_model(page, proxy):
    exchange(page, proxy, "Hi", "Hello")
    assert not {"temperature", "top_p", "top_k", "min_p", "seed", "stop"} & proxy.posted[0].keys()


def test_an_invalid_setting_stops_the_send_and_keeps_the_message(page, proxy):
    page.get_by_label("Seed").fill("1.5")
    send(page, "Hi")
    expect(page.get_by_label("Seed")).to_be_focused()
    expect(page.locator("#prompt")).to_have_value("Hi")
    expect_chat(page)


def test_the_picker_chooses_among_models_and_survives_a_reload(context, tiny_model):
    with serving("demo", tiny_model) as server:
        (page := context.new_page()).goto(home_of(server))
        expect(page.locator("#models option")).to_have_text(["demo", "tiny.bin"])
        page.get_by_label("Model", exact=False).first.select_option("tiny.bin")
        page.reload()
        expect(page.locator("#models")).to_have_value("tiny.bin")
        page.get_by_label("Completion").check()
        send(page, "a")
        server.wait_for('requests_total{status="200"}', 1)
        assert [it["loaded"] for it in server.ask("/v1/models").body["data"]] == [False, True]
