"""The page at `/`, in headless Chromium with a WAV for its microphone, against a real server."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager

import pytest
import soundfile
from playwright.sync_api import expect

from backchat import load_settings
from backchat.server.app import Server
from backchat.server.plain import listening
from tests.support import fakes
from tests.support.serving import fake_server

PATIENCE_MS = 90_000
SPEECH = (
    "Sit down by the fire. "
    + "The north road is long, the night is cold, and the wolves are out again. " * 20
)
TOKEN = "a+b/c=="
# Keeps the page's socket, so that a test can play the game's part, and every shape that the mouth takes.
SPY = """
window.WebSocket = class extends WebSocket {
    constructor(url) { super(url); window.socket = this; }
};
window.shapes = new Map();
new MutationObserver(() => {
    shapes.set(document.querySelector("#face").dataset.viseme, document.querySelector("#mouth").getAttribute("d"));
}).observe(document, { subtree: true, attributeFilter: ["d"] });
"""
# Returns only once the page itself has handled the answer.
PAUSE = """new Promise(resolve => {
    socket.addEventListener("message", ({ data }) => String(data).includes("reply.paused") && resolve());
    socket.send('{"type": "npc.pause"}');
})"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture
def tab(browser):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


class Visit:
    def __init__(self, page, url):
        self.page = page
        self.errors, self.sent, self.received = [], [], []
        self.bytes_spoken = 0
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("websocket", self._watch)
        page.add_init_script(SPY)
        page.goto(url.replace("ws", "http", 1))
        self.until(lambda: self.got("npc.ready"))

    def _watch(self, socket):
        socket.on("framesent", self._note_sent)
        socket.on("framereceived", lambda f: isinstance(f, str) and self.received.append(json.loads(f)))

    def _note_sent(self, frame):
        if isinstance(frame, str):
            self.sent.append(json.loads(frame))
        else:
            self.bytes_spoken += len(frame) - 4

    def got(self, kind):
        return [message for message in self.received if message["type"] == kind]

    def gave(self, kind):
        return [message for message in self.sent if message["type"] == kind]

    def until(self, condition):
        while not (value := condition()):
            self.page.wait_for_timeout(20)
        return value

    def press(self, name):
        self.page.get_by_role("button", name=name).click()

    def as_the_game(self, kind, **fields):
        self.page.evaluate("text => socket.send(text)", json.dumps({"type": kind, **fields}))

    def begin_speech(self):
        """Returns its line in the transcript, once three words have sounded."""
        self.page.locator("#transcript").click()
        self.as_the_game("npc.speak", npc="innkeeper", text=SPEECH)
        line = self.page.locator(".reply").first
        expect(line.locator(".heard").nth(2)).to_be_attached()
        return line

    def memory(self):
        self.as_the_game("memory.get", npc="innkeeper")
        return self.until(lambda: self.got("memory"))[0]["memory"]["entries"]


@pytest.fixture
def visit(tab, served):
    visit = Visit(tab, served)
    yield visit
    assert visit.errors == []


def words(line, state):
    return line.locator(f".{state}").all_text_contents()


def test_speaking_over_a_reply_cuts_it_and_gets_an_answer(visit):
    visit.page.context.grant_permissions(["microphone"])
    line = visit.begin_speech()
    visit.press("Open microphone")
    expect(visit.page.locator(".turn").first).to_contain_text("France")
    expect(line).to_have_attribute("data-state", "interrupted")
    assert visit.got("reply.paused") and words(line, "unheard")
    expect(visit.page.locator(".reply").nth(1).locator(".heard").first).to_be_attached()
    delay = visit.got("reply.started")[1]["delay"]["total"]
    expect(visit.page.locator(".delay").nth(1)).to_have_text(f"answered in {round(delay * 1000)} ms")


def test_the_mouth_moves_and_stop_strikes_out_what_the_character_then_forgets(visit):
    line = visit.begin_speech()
    visit.until(lambda: visit.page.evaluate("new Set(shapes.values()).size") >= 5)
    visit.press("Stop")
    [done] = visit.until(lambda: visit.got("reply.done"))
    entries = visit.memory()
    heard, unheard = words(line, "heard"), words(line, "unheard")
    assert done["interrupted"] and unheard and heard + unheard == done["text"].split()
    assert re.findall(r"\w+", entries[-1]["text"]) == re.findall(r"\w+", " ".join(heard))
    expect(line.locator(".unheard").first).to_have_css("text-decoration-line", "line-through")
    expect(visit.page.locator("#face")).to_have_attribute("data-viseme", "sil")


@pytest.mark.slow
def test_a_paused_reply_keeps_its_place_and_its_buffer(visit):
    line = visit.begin_speech()
    visit.page.evaluate(PAUSE)
    before = len(visit.gave("reply.played"))
    visit.until(lambda: visit.gave("reply.played")[before + 1 :])
    assert len({report["seconds"] for report in visit.gave("reply.played")[before - 1 :]}) == 1
    expect(visit.page.locator("#face")).to_have_attribute("data-viseme", "sil")
    lit = len(words(line, "heard"))
    visit.as_the_game("npc.resume")
    expect(line.locator(".heard").nth(lit)).to_be_attached()
    assert not words(line, "unheard")


@pytest.mark.slow
def test_holding_space_speaks_to_the_chosen_character(visit, question):
    visit.page.context.grant_permissions(["microphone"])
    visit.page.get_by_role("radio", name="Yrsolde").press("ArrowDown")
    visit.page.keyboard.down("Space")
    [listen] = visit.until(lambda: visit.gave("player.listen"))
    seconds = soundfile.info(question).duration + 0.3
    visit.until(lambda: visit.bytes_spoken > 2 * listen["sample_rate"] * seconds)
    assert listen["push_to_talk"] and not visit.got("user.turn")
    visit.page.keyboard.up("Space")
    expect(visit.page.locator(".turn")).to_contain_text("France")
    expect(visit.page.locator(".speaker")).to_have_text("Bram")
    assert visit.gave("player.done")


def test_markup_stays_text_and_an_unvoiced_reply_is_shown(visit):
    markup = "<img src=x onerror=alert(1)><i>Hello</i> &amp; goodbye"
    visit.page.get_by_label("Your line").fill(markup)
    visit.page.keyboard.press("Enter")
    expect(visit.page.locator(".turn .bubble")).to_have_text(markup)
    visit.press("Stop")
    visit.as_the_game("npc.speak", npc="innkeeper", text="Mind the step.", text_only=True)
    expect(visit.page.locator(".reply .bubble").last).to_have_text("Mind the step.")
    visit.as_the_game("npc.close", npc="<img src=x>")
    expect(visit.page.locator(".error")).to_contain_text("no character '<img src=x>'")
    assert visit.page.locator("#transcript :is(img, i)").count() == 0


def test_an_action_is_shown_and_answered(visit):
    visit.page.locator("#transcript").click()
    visit.as_the_game("player.say", npc="innkeeper", text="One ale, please.", action="buy")
    expect(visit.page.locator(".action").first).to_contain_text(re.compile(r'Yrsolde acts buy\(.*item: "'))
    visit.until(lambda: visit.gave("action.result"))
    assert "done" in [entry.get("result") for entry in visit.memory()]


@pytest.mark.slow
def test_a_lost_socket_is_resumed_and_a_lost_session_begun_again(visit):
    line = visit.begin_speech()
    visit.page.evaluate("socket.close()")
    visit.until(lambda: len(visit.got("session.ready")) == 2)
    assert visit.got("session.ready")[1]["npcs"] == ["innkeeper"] and len(visit.got("npc.ready")) == 1
    expect(line).to_have_attribute("data-state", "interrupted")
    assert visit.memory()[-1]["text"].startswith("Sit down by")

    forget = json.dumps({"type": "session.open", "resumable": False})
    visit.page.evaluate("text => { socket.onmessage = () => socket.close(); socket.send(text) }", forget)
    expect(visit.page.locator(".notice").last).to_contain_text("a new one begins")
    visit.until(lambda: len(visit.got("npc.ready")) == 2)
    expect(visit.page.get_by_role("status")).to_have_text("Connected")


def test_a_blocked_microphone_is_explained_and_a_phone_needs_no_sideways_scrolling(visit):
    visit.page.set_viewport_size({"width": 320, "height": 568})
    visit.press("Open microphone")
    expect(visit.page.locator(".error")).to_contain_text("The microphone is blocked")
    expect(visit.page.locator("#open-microphone")).to_have_attribute("aria-pressed", "false")
    assert visit.page.evaluate("document.documentElement.scrollWidth") == 320


@contextmanager
def on_another_loop(serving):
    """Playwright holds this thread's event loop."""
    stack, loop = AsyncExitStack(), asyncio.new_event_loop()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(loop.run_forever)
        try:
            yield asyncio.run_coroutine_threadsafe(stack.enter_async_context(serving), loop).result()
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)
    loop.close()


class Dictated:
    """A streaming recogniser that hears whatever the test says."""

    def __init__(self):
        self.so_far = self.final = ""

    def open_stream(self):
        return self

    async def partial(self, samples, hints, deadline):
        return self.so_far

    async def transcribe(self, samples, hints, deadline):
        return self.final


@pytest.fixture
def dictation(tab):
    """A visit with push-to-talk held, and a detector that takes everything for speech."""
    recogniser = Dictated()
    with on_another_loop(fake_server(recogniser=recogniser, detector=fakes.Detector(floor=-1))) as served:
        visit = Visit(tab, served.url)
        tab.context.grant_permissions(["microphone"])
        tab.locator("#transcript").click()
        tab.keyboard.down("Space")
        yield visit, recogniser
        assert visit.errors == []


def test_a_caption_is_revised_below_the_other_entries_and_replaced_by_its_turn(dictation):
    visit, recogniser = dictation
    caption = visit.page.locator(".caption")
    recogniser.so_far = "How <i>fast</i>"
    expect(caption).to_have_text("How <i>fast</i>")
    visit.as_the_game("npc.close", npc="nobody")
    expect(visit.page.locator(".error + .caption")).to_be_visible()
    recogniser.so_far = "How far is"
    expect(caption).to_have_text("How far is")
    recogniser.final = "How far is the mill?"
    visit.page.keyboard.up("Space")
    expect(visit.page.locator(".turn .bubble")).to_have_text("How far is the mill?")
    assert caption.count() == 0


@pytest.mark.parametrize("ending", ["no words", "socket lost"])
def test_a_caption_that_makes_no_turn_is_removed(dictation, ending):
    visit, recogniser = dictation
    recogniser.so_far = "Thanks for watching"
    expect(visit.page.locator(".caption")).to_be_visible()
    if ending == "no words":
        visit.page.keyboard.up("Space")
    else:
        visit.page.evaluate("socket.close()")
    expect(visit.page.locator(".caption, .turn")).to_have_count(0)


@pytest.fixture
def loading_server():
    """Has a token, and never gets its models."""
    with on_another_loop(listening(Server(load_settings({"server.port": 0, "server.token": TOKEN})))) as url:
        yield url.replace("ws", "http", 1)


def test_a_token_is_asked_for_or_taken_from_the_address(loading_server, tab):
    tab.goto(loading_server)
    tab.get_by_label("needs its token").fill("wrong")
    tab.keyboard.press("Enter")
    tab.get_by_label("was refused").fill(TOKEN)
    tab.keyboard.press("Enter")
    expect(tab.get_by_role("status")).to_contain_text("loading its models")
    expect(tab.get_by_label("Your line")).to_be_disabled()

    other = tab.context.new_page()
    other.goto(f"{loading_server}/#token={TOKEN}")
    expect(other.get_by_role("status")).to_contain_text("loading its models")
    assert other.url == f"{loading_server}/"
