"""The chat page in headless Chromium, which can resolve no host but the test's own server."""

import os
import shutil

import pytest
from PIL import Image
from selenium import webdriver
from selenium.webdriver import Keys

import nspeed
from nspeed.serve.models import model_entry
from support.models import vision
from support.serving import serving_models, wait_until, watched_steps

MARKDOWN = (
    "# Plan\n\nUse **bold** and [a link](https://a.test/b).\n\n3. one\n4. two\n\n```py\na < b\n```\n\n|x|\n|-:|\n|1|"
)
MARKUP = (
    "<script>document.title = 'ran'</script> <img src=/health onerror=\"document.title = 'ran'\"> "
    "![a](https://a.test/a.png) [b](javascript:document.title='ran')"
)


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __call__(self, selector):
        return self.browser.find_element("css selector", selector)

    def read(self, selector, name="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map((one) => one[arguments[1]])"
        return self.browser.execute_script(script, selector, name)

    def open(self, served, key=None):
        self.browser.get(str(served.http.base_url))
        if key:
            self.give_key(key)
        wait_until(lambda: self.read("option"))

    def give_key(self, key):
        wait_until(lambda: self.read("dialog[open]"))
        self("#key").send_keys(key, Keys.ENTER)

    def say(self, text):
        count = len(self.read(".assistant"))
        self("#text").send_keys(text, Keys.ENTER)
        wait_until(lambda: len(self.read("[aria-busy=false]")) > count or self("#problem").text)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        (pytest.fail if os.environ.get("NSPEED_REQUIRE_BROWSER") else pytest.skip)("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # With the driver's path given, Selenium looks for nothing on the network.
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.execute_script("sessionStorage.clear()")
    browser.get("about:blank")
    # Refusals are the only errors: no script has failed, and nothing has met the content policy.
    assert [entry for entry in browser.get_log("browser") if " status of 40" not in entry["message"]] == []


def test_a_chat_with_a_key_thoughts_and_markdown(page, chatting, script):
    page.browser.get(str(chatting.http.base_url))
    page.give_key("wrong")
    wait_until(lambda: "wrong" in page("#login-reason").text)
    page.give_key("sesame")
    wait_until(lambda: page.read("option") == ["tiny"])
    script(f"<think>Let me see.</think>{MARKDOWN}", "Fine.")
    page.say("Hello")
    assert page.read(".answer :is(h1, strong, li, pre, td)") == ["Plan", "bold", "one", "two", "a < b\n", "1"]
    assert (page.read(".answer a", "href"), page.read(".answer ol", "start")) == (["https://a.test/b"], [3])
    assert page(".thought").text == "Thoughts"
    page("summary").click()
    assert page(".thought").text == "Thoughts\nLet me see."
    count = len(chatting.model.tokenizer.encode(f"<think>Let me see.</think>{MARKDOWN}")) + 1
    assert page(".speed").text.startswith(f"tiny · {count} tokens")
    page.say("More")
    assert script.prompts[-1] == f"[user]Hello|[assistant]<think>Let me see.</think>{MARKDOWN}|[user]More|[assistant]"
    page("#clear").click()
    page.say("Again")
    assert (script.prompts[-1], page.read(".user")) == ("[user]Again|[assistant]", ["Again"])


def test_text_stays_text_and_nothing_comes_from_elsewhere(page, chatting, script):
    page.open(chatting, "sesame")
    script(f"<think>{MARKUP}</think>{MARKUP}")
    page.say(MARKUP)
    assert page.read(".user") == page.read(".thought div") == [MARKUP]
    assert page(".answer").text.startswith(MARKUP[: MARKUP.index("![")])
    assert (page.read("main :is(script, img)"), page.browser.title) == ([], "nspeed")
    assert page.read("main a", "href") == ["https://a.test/a.png"]
    fetched = page.browser.execute_script("return performance.getEntriesByType('resource').map((one) => one.name)")
    assert {name.removeprefix(page.browser.current_url).split("/")[0] for name in fetched} == {"page", "v1"}
    assert "default-src 'none'; script-src 'self';" in chatting.http.get("/").headers["content-security-policy"]


def test_a_reply_streams_and_can_be_stopped(page, chatting, script):
    page.open(chatting, "sesame")
    script("1 2 3 4 5 6 7 8 9 " * 20)
    cancelled = chatting.metric("nspeed_sequences_total", reason="cancelled")
    with watched_steps(chatting.model, held=True) as (_, permits):
        page("#text").send_keys("Count", Keys.ENTER)
        for shown in ("1 2", "1 2 3 4 5 6"):
            permits.release(6)
            wait_until(lambda shown=shown: page.read(".answer")[0].startswith(shown))
        assert "tokens/s" in page(".speed").text
        page("#stop").click()
        wait_until(lambda: not chatting.server.server_state.tasks)
    wait_until(lambda: chatting.metric("nspeed_sequences_total", reason="cancelled") > cancelled)
    assert page(".speed").text.endswith("stopped")
    assert (page("#stop").is_displayed(), page("#send").is_displayed()) == (False, True)


def test_an_image_is_kept_after_a_refusal_and_goes_to_the_picked_model(page, f32_file, tmp_path):
    vision.llava(tmp_path)
    files = {"<b>text</b>": f32_file, "seeing": nspeed.convert_model(tmp_path, tmp_path / "f32.gguf")}
    upright = Image.Exif()
    upright[0x0112] = 6  # The phone was turned.
    vision.picture(0, 2400, 1200).save(tmp_path / "photo.jpg", quality=95, exif=upright)
    with serving_models([model_entry(name, str(path), {"threads": 1}) for name, path in files.items()]) as served:
        page.open(served)
        assert page.read("option") == list(files)
        page("#file").send_keys(str(tmp_path / "photo.jpg"))
        wait_until(lambda: page.read("#attachments img"))
        page.say("What?")
        assert ("image" in page("#problem").text, page.read("#text", "value")) == (True, ["What?"])
        page("option[value=seeing]").click()
        page.say("")
        assert (page("#problem").text, page(".speed").text.split(" · ")[0]) == ("", "seeing")
        assert [page.read(".user img", f"natural{side}") for side in ("Width", "Height")] == [[1024], [2048]]
