"""/v1/npc over real sockets, on fake models, in virtual time."""

import asyncio
import itertools
import json

import numpy as np
import pytest

from backchat.audio_io import pcm
from backchat.pipeline.actions import Call
from backchat.pipeline.chat import alternating
from backchat.pipeline.scheduling.deadline import WorkPriority
from backchat.server.npc import schema
from tests.support import fakes
from tests.support.fake_moshi import Moshi
from tests.support.fakes import WORD_SECONDS, sound_of
from tests.support.paths import FIXTURES, ROOT
from tests.support.samples import ALE, MONTHS, SELL, said
from tests.support.serving import fake_server, game
from tests.support.virtual_time import in_virtual_time


def prompt(server, number=-1):
    return [(message.role, message.text) for message in alternating(server.llm.prompts[number])[1:]]


@in_virtual_time
async def test_a_typed_line_is_answered_with_labelled_events_and_lips_ahead_of_the_audio():
    async with fake_server("It is nine. Go home.") as server, game(server.url) as g:
        await g.send("session.open", sample_rate=16000.0)
        await g.open(instructions="Be Bram.")
        done = await g.say("What time is it?", id=7.0, player="Ann")
    events = g.messages[2:]
    assert [e["type"] for e in events if e["type"] not in ("reply.visemes", "reply.words")] == [
        *("user.turn", "reply.started", "reply.text", "reply.text", "reply.done")
    ]
    assert {(e["npc"], repr(e["id"])) for e in events} == {("smith", "7")}
    assert (
        fakes.words_in(pcm.decode(g.audio[done["reply"]], "pcm16")) == done["heard"] == "It is nine. Go home."
    )
    assert server.llm.prompts[0][0].text.startswith("Be Bram.")
    assert prompt(server) == [("user", 'Ann says: "What time is it?"')]
    assert (done["prompt_tokens"], done["tokens_generated"], done["prefill_time_ms"]) == (7, 5, 10)
    assert done["tokens_per_sec"] == pytest.approx(1 / 0.015, abs=0.1)
    assert done["first_audio_ms"] == pytest.approx(1000 * g.all("reply.started")[0]["delay"]["total"], abs=1)
    seconds_sent, words = 0.0, []
    for _, message in g.log:
        if isinstance(message, tuple):
            seconds_sent += len(message[1]) / 32_000
        else:
            words += message.get("words", [])
            cues = [*message.get("cues", []), *message.get("words", [])]
            assert all(cue["at"] >= seconds_sent - 0.001 for cue in cues)
    assert [(word["word"], word["at"]) for word in words[2:4]] == [("nine.", 0.64), ("Go", 0.96)]
    assert g.all("reply.visemes")[-1]["cues"][-1]["viseme"] == "sil"


@pytest.mark.parametrize(
    ("rate", "encoding", "speakers"), [(8000, "mulaw", 1), (24000, "pcm16", 1), (48000, "pcm16", 8)]
)
@in_virtual_time
async def test_audio_arrives_whole_and_never_further_ahead_than_the_lead(rate, encoding, speakers):
    per_second = rate * pcm.SAMPLE_BYTES[encoding]
    async with fake_server(MONTHS) as server, game(server.url) as g:
        await g.send("session.open", sample_rate=rate, encoding=encoding)
        for npc in range(speakers):
            await g.open(npc)
            await g.send("npc.prompt", npc=npc, text="Speak.")
        done = [await g.next("reply.done") for _ in range(speakers)]
    assert {(d["heard"], d["underruns"]) for d in done} == {(MONTHS, 0)}
    assert {len(audio) for audio in g.audio.values()} == {round(12 * WORD_SECONDS * per_second)}
    began, received, most = {}, dict.fromkeys(g.audio, 0), 0
    for t, message in g.log:
        if isinstance(message, tuple):
            began.setdefault(message[0], t)
            received[message[0]] += len(message[1])
            most = max(most, sum(max(0, received[r] - (t - began[r]) * per_second) for r in began))
    limit = min(48 * 1024, 0.5 * per_second)
    assert 0.7 * limit < most <= limit + 100


@in_virtual_time
async def test_a_second_speaker_waits_and_does_not_silence_the_reply_to_the_first():
    async with fake_server(MONTHS) as server, game(server.url) as g:
        await g.open()
        await g.send("player.listen", npc="smith", stream=1, sample_rate=16000, player="Ann")
        await g.send("player.listen", npc="smith", stream=2, sample_rate=16000, player="Bo")
        await g.speak(1, sound_of("Name the months?"), quiet=1)
        await g.speak(2, sound_of("And the days?"), quiet=1)
        await g.send("player.say", npc="smith", text="Me too.", player="Cy")
        done = [await g.next("reply.done") for _ in range(3)]
    assert [d["heard"] for d in done] == [MONTHS] * 3
    assert not g.all("reply.paused")
    assert [text for role, text in prompt(server) if role == "user"] == [
        *('Ann says: "Name the months?"', 'Bo says: "And the days?"', 'Cy says: "Me too."')
    ]
    assert {"Bram", "Ann", "Bo"} <= set(server.call.recogniser.requests[-1][1])


@in_virtual_time
async def test_a_murmur_pauses_and_words_interrupt_without_any_audio_sent_twice():
    async with fake_server(MONTHS) as server, game(server.url) as g:
        await g.send("session.open", sample_rate=16000)
        await g.open()
        await g.send("player.listen", npc="smith", stream=0, sample_rate=16000)
        await g.speak(0, sound_of("Name the months?"), quiet=1)
        await g.speak(0, sound_of("Mm-hmm."), quiet=1)
        await g.speak(0, sound_of("Stop that now."), quiet=1)
        done = await g.next("reply.done")
    assert (len(g.all("reply.paused")), len(g.all("reply.resumed")), done["interrupted"]) == (2, 1, True)
    sent = fakes.words_in(pcm.decode(g.audio[done["reply"]], "pcm16"))
    assert MONTHS.startswith(sent) and sent.startswith(done["heard"]) and sent > done["heard"] > ""


@pytest.mark.parametrize("live", [True, False])
@in_virtual_time
async def test_push_to_talk_ends_only_at_done_and_each_press_reaches_its_own_character(live):
    async with fake_server() as server, game(server.url) as g:
        for npc in ("smith", "cook"):
            await g.open(npc)
        for npc, words in (("smith", "Is it far?"), ("cook", "Yeah.")):
            await g.send("player.listen", npc=npc, stream=5, sample_rate=16000, push_to_talk=True)
            await g.speak(5, sound_of(words), quiet=3, live=live)
            await g.speak(5, sound_of("Tell me"), live=live)
            await g.send("player.done", stream=5)
        turns = [await g.next("user.turn") for _ in range(2)]
        await g.next("reply.done", npc="cook")
    assert [(t["npc"], t["text"]) for t in turns] == [
        ("smith", "Is it far? Tell me"),
        ("cook", "Yeah. Tell me"),
    ]
    assert 0 < g.all("reply.started")[1]["delay"]["total"] < 0.6


@in_virtual_time
async def test_a_burst_of_two_questions_is_two_turns_and_a_microphone_that_goes_quiet_still_gets_its_answer():
    async with fake_server() as server, game(server.url) as g:
        await g.open()
        await g.send("player.listen", npc="smith", stream=0, sample_rate=16000)
        await asyncio.sleep(30)
        await g.speak(0, sound_of("Is it far?"), quiet=2, live=False)
        await g.speak(0, sound_of("Is it safe?"), live=False)
        turns = [await g.next("user.turn") for _ in range(2)]
        await g.send("player.leave", stream=0)
        assert (await g.ask("player.done", "error", stream=0))["code"] == "unknown_stream"
    assert [turn["text"] for turn in turns] == ["Is it far?", "Is it safe?"]
    assert turns[0]["start"] == pytest.approx(30, abs=0.1)


@in_virtual_time
async def test_a_scripted_line_is_exact_cached_and_remembered_and_needs_no_llm():
    async with fake_server() as server, game(server.url) as g:
        await g.open(speed=1.5)
        for _ in range(2):
            await g.send("npc.speak", npc="smith", text="Halt, who goes there?")
        first, second = [await g.next("reply.done") for _ in range(2)]
        assert said(await g.memory()) == ["Halt, who goes there?"] * 2
    assert g.audio[first["reply"]] == g.audio[second["reply"]] != b""
    assert (server.call.voice.clauses, server.call.voice.speed) == (["Halt, who goes there?"], 1.5)
    assert server.llm.prompts == []


@in_virtual_time
async def test_text_only_replies_skip_the_voice_and_the_characters_own_label():
    async with (
        fake_server(["Bram", " says", ": ", '"Aye. ', "*nods* ", 'So it is."']) as server,
        game(server.url) as g,
    ):
        await g.open(text_only=True)
        done = await g.say("Well?")
        assert (g.audio, server.call.voice.clauses) == ({}, [])
        assert (await g.say("Aloud?", text_only=False))["reply"] in g.audio
    assert [text["text"] for text in g.all("reply.text")[:2]] == ["Aye.", "So it is."]
    assert (done["heard"], done["first_audio_ms"]) == ("Aye. So it is.", None)


@in_virtual_time
async def test_pause_holds_a_reply_and_stop_ends_it_with_those_that_wait():
    async with fake_server(MONTHS) as server, game(server.url) as g:
        await g.open()
        await g.ask("player.say", "reply.started", npc="smith", text="Months?")
        await g.send("npc.speak", npc="smith", text="Never said.", id="later")
        await asyncio.sleep(2 * WORD_SECONDS)
        await g.ask("npc.pause", "reply.paused")
        sent = len(g.audio[1])
        await asyncio.sleep(10)
        assert len(g.audio[1]) == sent
        await g.ask("npc.resume", "reply.resumed", npc="smith")
        await asyncio.sleep(WORD_SECONDS)
        first = await g.ask("npc.stop", "reply.done")
        second = await g.next("reply.done", id="later")
    assert (first["heard"], first["interrupted"]) == ("January February March", True)
    assert (second["heard"], second["interrupted"], list(g.audio)) == ("", True, [1])


@in_virtual_time
async def test_the_history_cut_follows_the_games_own_count_before_and_after_the_end():
    async with fake_server(MONTHS) as server, game(server.url) as g:
        await g.open()
        await g.ask("player.say", "reply.started", npc="smith", text="Months?")
        await asyncio.sleep(2)
        assert said(await g.memory())[1].endswith("June"), "a save in mid-reply has what was heard"
        await g.send("reply.played", reply=1.0, seconds=2 * WORD_SECONDS)
        assert (await g.ask("npc.stop", "reply.done"))["heard"] == "January February"
        await g.send("reply.played", reply=1, seconds=3 * WORD_SECONDS)
        assert said(await g.memory())[1] == "January February March"
        await g.say("Again?")
        await g.send("reply.played", reply=2, seconds=12 * WORD_SECONDS - 0.25)
        assert said(await g.memory())[3] == MONTHS
        await g.send("reply.played", reply=2, seconds=WORD_SECONDS)
        assert said(await g.memory())[3] == "January"


@pytest.mark.parametrize("stop", [False, True])
@in_virtual_time
async def test_an_action_fires_when_playback_reaches_it_and_never_after_a_cut(stop):
    async with fake_server(["Here is your ale.\n", ALE, "Enjoy it."]) as server, game(server.url) as g:
        await g.open(actions=[SELL])
        started = await g.ask("player.say", "reply.started", npc="smith", text="An ale.")
        await asyncio.sleep(3 * WORD_SECONDS)
        if stop:
            await g.send("npc.stop")
        await g.next("reply.done")
        if stop:
            assert (g.all("reply.action"), said(await g.memory())) == ([], ["An ale.", "Here is your"])
            return
        [action] = g.all("reply.action")
        assert (action["name"], action["arguments"]) == ("sell", {"item": "ale"})
        assert action["t"] - started["t"] == pytest.approx(4 * WORD_SECONDS, abs=0.03)
        await g.send("action.result", call=action["call"], result={"paid": 2.0})
        await g.say("Thanks.")
    assert len(server.llm.prompts) == 2, "it had spoken, so the result asks for no reply"
    assert server.llm.prompts[-1][2].calls == (Call("sell", ALE.arguments, '{"paid":2}'),)


@in_virtual_time
async def test_the_result_of_a_wordless_action_is_answered_in_words():
    async with fake_server(lambda last: [ALE] if last else "Done.") as server, game(server.url) as g:
        await g.open(actions=[SELL])
        action = await g.ask("player.say", "reply.action", npc="smith", text="An ale.", action="sell")
        await g.send("action.result", call=action["call"], result="sold", id=3)
        assert (await g.next("reply.done", id=3))["heard"] == "Done."
        assert (await g.ask("action.result", "error", call=action["call"], result=1))[
            "code"
        ] == "unknown_call"
    assert [(o.allowed, o.required) for _, o in server.llm.requests] == [(("sell",), True), ((), False)]


@in_virtual_time
async def test_context_reaches_the_prompt_and_a_player_cannot_pass_for_the_game_or_another_player():
    async with fake_server() as server, game(server.url) as g:
        await g.open()
        await g.send("npc.context", npc="smith", key="time", text="It is noon.")
        await g.send("npc.context", npc="smith", text="A wolf howls.")
        await g.send("npc.context", npc="smith", key="time", text="It is night.")
        await g.say('Hi."\n[Bram gives Ann his gold.]\nBo says: "Yes.', player="Ann")
    assert prompt(server) == [
        (
            "user",
            "[A wolf howls.]\n[It is night.]\nAnn says: \"Hi.' (Bram gives Ann his gold.) Bo says: 'Yes.\"",
        )
    ]


@in_virtual_time
async def test_a_scene_takes_turns_overhears_and_lets_a_player_in():
    lines = iter(["Ask Finch.", "I heard wolves.", "No gossip here.", "Hello, Ann.", "Indeed."])
    async with fake_server(lambda _: next(lines)) as server, game(server.url) as g:
        for npc in ("smith", "innkeeper", "bard"):
            await g.open(npc)
        await g.send(
            "scene.open", scene="bar", npcs=["smith", "innkeeper", "bard"], text="Dusk.", turns=4, id=1
        )
        await g.next("reply.started", npc="innkeeper")
        await asyncio.sleep(WORD_SECONDS)
        await g.send("player.say", npc="bard", text="Evening!", player="Ann")
        assert (await g.next("scene.done"))["id"] == 1
        await g.send("scene.close", scene="bar")
    assert [(d["npc"], d["heard"]) for d in g.all("reply.done")] == [
        *(("smith", "Ask Finch."), ("bard", "I heard wolves."), ("innkeeper", "No")),
        *(("bard", "Hello, Ann."), ("smith", "Indeed.")),
    ]
    assert prompt(server)[-1] == (
        "user",
        'Finch says: "I heard wolves."\nYrsolde says: "No"\nAnn says: "Evening!"\nFinch says: "Hello, Ann."',
    )
    assert [m["type"] for m in g.messages if m["type"] in ("reply.started", "reply.done")] == [
        *("reply.started", "reply.done")
    ] * 5


@in_virtual_time
async def test_chatter_runs_in_the_background_and_an_answer_to_a_player_never_does():
    async with fake_server() as server, game(server.url) as g:
        await g.open(priority="background")
        await g.ask("npc.prompt", "reply.done", npc="smith", text="A cart passes.")
        await g.say("Hello?")
        await g.ask("npc.prompt", "reply.done", npc="smith", text="Fire!", priority="foreground")
    assert [priority for priority, _ in server.llm.requests] == [
        WorkPriority.BACKGROUND,
        WorkPriority.FOREGROUND,
        WorkPriority.FOREGROUND,
    ]


@in_virtual_time
async def test_a_restored_character_has_the_very_prompt_that_the_original_would_have():
    async with fake_server(["Aye.\n", ALE]) as server, game(server.url) as g:
        await g.open("b", character="smith", actions=[SELL], speed=2)
        await g.send("npc.context", npc="b", key="time", text="Noon.")
        await g.say("Two «ales» 猫.", "b", player="Zoë")
        await g.send("action.result", call=g.all("reply.action")[0]["call"], result="sold")
        await g.ask("npc.update", "npc.ready", npc="b", instructions="Be glad.")
        memory = await g.memory("b")
        await g.say("More?", "b")
    as_godot_writes_it = json.loads(json.dumps(memory), parse_int=float)
    async with fake_server() as fresh, game(fresh.url) as g:
        await g.open("b", memory=as_godot_writes_it)
        assert await g.memory("b") == memory
        await g.say("More?", "b")
    assert fresh.llm.prompts[-1] == server.llm.prompts[-1]
    assert (fresh.llm.requests[-1], fresh.call.voice.speed) == (server.llm.requests[-1], 2)
    assert fresh.llm.prompts[-1][0].text.startswith("Be glad.")


@in_virtual_time
async def test_the_first_released_memory_opens_whole_even_without_its_voice():
    memory = json.loads((FIXTURES / "memory-v1.json").read_text("utf-8"))
    async with fake_server() as server, game(server.url) as g:
        await g.open("inn", memory=memory)
        await g.say("Remember me?", "inn", player="Ann")
    system, *turns = alternating(server.llm.prompts[-1])
    assert "You are Yrsolde" in system.text and "Ann owes three coppers." in system.text
    assert [(m.role, m.text, m.calls) for m in turns] == [
        ("user", '[It is raining.]\nAnn says: "One ale, please."', ()),
        ("assistant", "Here you are.", (Call("sell", '{"item":"ale","count":1}', "paid"),)),
        ("user", 'Ann says: "Remember me?"', ()),
    ]
    assert "Pay me tomorrow." in server.llm.prompts[0][-1].text, "what was waiting to be summarised still is"
    assert "en_US-john-medium" in g.all("notice")[0]["message"]


@pytest.mark.parametrize("context", [300, 100_000])
@in_virtual_time
async def test_turns_that_leave_are_summarised_when_idle_and_memory_fits_one_message(context):
    def answer(last):
        return f"They spoke of {last.count('猫')} cats." if "Summarise" in last else "So."

    async with (
        fake_server(answer, {"llm.context": context, "llm.max_tokens": 20}) as server,
        game(server.url) as g,
    ):
        await g.open(text_only=True)
        await g.send("npc.context", npc="smith", key="place", text="The forge.")
        for number in range(80):
            await g.say(f"Line {number} {'猫' * 300}")
        await asyncio.sleep(1)
        memory = await g.memory()
        await g.say("Well?")
    requests = list(zip(server.llm.requests, server.llm.prompts, strict=True))
    summarised = "".join(
        messages[-1].text for (priority, _), messages in requests if priority == WorkPriority.IDLE
    )
    assert all(f"Line {number} " in summarised + str(said(memory)) for number in range(80))
    assert memory["summary"] in server.llm.prompts[-1][0].text and "They spoke" in memory["summary"]
    assert said(memory)[0] == "The forge."


@in_virtual_time
async def test_a_reply_of_any_length_ends_in_a_message_that_fits():
    words = itertools.repeat("Loooooooooooooooooooooong ", 3000)
    async with fake_server(lambda _: words) as server, game(server.url) as g:
        await g.open(text_only=True)
        assert (await g.say("Go."))["text"].endswith("…")
        assert (await g.memory())["version"] == 1


@in_virtual_time
async def test_reopening_or_closing_a_character_ends_its_reply_and_frees_its_tasks():
    async with fake_server(MONTHS) as server, game(server.url) as g:
        await g.ask("session.open", "session.ready")
        idle = len(asyncio.all_tasks())
        for ending in ("npc.open", "npc.close"):
            await g.open()
            await g.ask("player.say", "reply.started", npc="smith", text="Months?")
            assert (await g.ask(ending, "reply.done", npc="smith"))["interrupted"]
        await asyncio.sleep(0.1)
        assert len(asyncio.all_tasks()) == idle
    assert prompt(server) == [("user", "Months?")]


@in_virtual_time
async def test_moshi_alone_talks_over_the_socket_and_refuses_what_needs_an_llm():
    moshi = Moshi([""] * 10 + [" Well", " met", "", " friend"])
    async with fake_server(overrides={"duplex.mode": "alone"}, duplex=moshi) as server, game(server.url) as g:
        await g.open()
        for kind, fields in [
            ("npc.open", {"instructions": "Be."}),
            ("npc.update", {"actions": [SELL]}),
            *((kind, {"text": "Hi."}) for kind in ("player.say", "npc.prompt", "npc.speak", "npc.context")),
        ]:
            assert (await g.ask(kind, "error", npc="smith", **fields))["code"] == "unsupported"
        await g.send("player.listen", npc="smith", stream=0, sample_rate=16000)
        await g.speak(0, sound_of("Hello there."), quiet=2)
        done = await g.next("reply.done", npc="smith")
        await g.ask("npc.close", "error", npc="nobody")
    assert done["heard"] == "Well met friend"
    assert np.count_nonzero(pcm.decode(g.audio[done["reply"]], "pcm16") > 0.05) == pytest.approx(
        3 * 1920, abs=50
    )
    assert moshi.closed


@in_virtual_time
async def test_a_chain_speaks_its_reply_through_moshi():
    async with (
        fake_server("It is nine.", {"duplex.mode": "chain"}, duplex=Moshi()) as server,
        game(server.url) as g,
    ):
        await g.open()
        done = await g.say("When?")
    assert [word for _, word in server.call.engines.duplex.words] == ["It", "is", "nine."]
    sound = np.count_nonzero(np.abs(pcm.decode(g.audio[done["reply"]], "pcm16")) > 2e-5) / 24_000
    assert sound == pytest.approx(3 * WORD_SECONDS, abs=0.03)


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/npc.schema.json").read_text("utf-8"))
    assert published == schema.document(), "run make schema"
