"""The store of characters' memories, on real SQLite and PostgreSQL, behind servers on fake models."""

import asyncio
import json
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace

import psutil
import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backchat import BackchatError, InputError
from backchat.agent.messages.memory import Entry, Memory
from backchat.agent.messages.merge import merged, with_known_ids
from backchat.server.npc import persistence
from backchat.server.store import open_store
from tests.support.paths import FIXTURES
from tests.support.samples import ALE, MONTHS, SELL, said
from tests.support.serving import fake_server, game


@pytest.fixture(params=["sqlite", "postgresql"])
def address(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "mes mondes é?.db")
    return request.getfixturevalue("postgresql").new_database()


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "worlds.db")


def execute(address, script):
    if "://" in address:
        with psycopg.connect(address) as connection:
            connection.execute(script)
    else:
        with closing(sqlite3.connect(address)) as connection:
            connection.executescript(script)


@asynccontextmanager
async def visit(address, answer=lambda last: f"Re {last.strip()}", world="w", **fields):
    """A game on a server of its own, with the smith open."""
    async with (
        open_store(address) as store,
        fake_server(answer, services=lambda _: {"store": store}) as server,
        game(server.url) as g,
    ):
        g.server, g.store = server, store
        await g.ask("session.open", "session.ready", world=world)
        await g.open(**{"text_only": True} | fields)
        yield g


async def stored(address, world="w", npc="smith"):
    async with open_store(address) as store:
        return said(json.loads((await store.read(world, npc)).memory))


async def test_a_turn_is_stored_before_it_is_acknowledged_and_only_in_its_own_world(address):
    async with visit(address, instructions="You mend swords.") as first:
        assert (await first.say("One'; --\0猫"))["stored"]
        turn = said(await first.memory())
        assert await stored(address) == turn and len(turn) == 2
    async with visit(address) as second, visit(address, world="other") as elsewhere:
        await second.say("Two.")
        assert said(await second.memory()) == [*turn, "Two.", "Re Two."]
        assert said(await elsewhere.memory()) == []
    assert "You mend swords." in second.server.llm.prompts[-1][0].text
    assert [g.all("npc.ready")[0]["restored"] for g in (first, second, elsewhere)] == [False, True, False]


async def test_the_games_own_memory_wins(address):
    async with visit(address) as g:
        await g.say("Saved.")
        save = await g.memory()
        await g.say("Undone.")
        await g.open(memory=save)
        assert await stored(address) == ["Saved.", "Re Saved."]
        await g.open(memory={"version": 1})
        assert await stored(address) == []


async def test_two_servers_that_write_one_character_lose_no_turn(address):
    async def talk(g, name):
        for number in range(8):
            assert (await g.say(f"{name}{number}"))["stored"]

    async with visit(address) as ann, visit(address) as bo:
        await asyncio.gather(talk(ann, "A"), talk(bo, "B"))
        await ann.say("A8")
        known_to_ann = said(await ann.memory())
    lines = await stored(address)
    for name, count in (("A", 9), ("B", 8)):
        assert [line for line in lines if name in line] == [
            line for number in range(count) for line in (f"{name}{number}", f"Re {name}{number}")
        ]
    assert known_to_ann == lines


async def test_what_was_heard_of_a_reply_and_what_comes_between_turns_is_stored_when_a_game_vanishes(file):
    async with visit(file, lambda last: [ALE] if "Ale" in last else MONTHS, actions=[SELL]) as g:
        await g.say("Ale?")
        await g.send("action.result", call=g.all("reply.action")[0]["call"], result="paid", respond=False)
        await g.send("npc.context", npc="smith", key="sky", text="Rain.")
        await g.ask("player.say", "reply.started", npc="smith", text="Months?", text_only=False)
        await asyncio.sleep(0.7)
        g.socket.transport.abort()
    async with visit(file) as g:
        *_, action, sky, question, cut = (await g.memory())["entries"]
    assert (action["result"], sky["text"], question["text"]) == ("paid", "Rain.", "Months?")
    assert MONTHS.startswith(cut["text"]) and cut["text"] != MONTHS


async def test_a_database_that_is_down_costs_no_turn(postgresql):
    address = postgresql.new_database()
    async with visit(address) as g:
        await asyncio.to_thread(postgresql.stop)
        try:
            assert not (await g.say("One."))["stored"]
            await g.send("npc.close", npc="smith")
            await g.send("npc.open", npc="cook")
            await g.memory()
        finally:
            await asyncio.to_thread(postgresql.start)
        assert (await g.say("Two."))["stored"]
    assert [error["code"] for error in g.all("error")] == ["store_failed"] * 3
    assert await stored(address) == ["One.", "Re One.", "Two.", "Re Two."]


async def test_a_slow_database_does_not_hold_up_the_talk(file, monkeypatch):
    monkeypatch.setattr(persistence, "ACKNOWLEDGE_SECONDS", 0.2)
    async with visit(file) as g:
        await g.say("One.")
        with closing(sqlite3.connect(file)) as hog:
            hog.execute("BEGIN EXCLUSIVE")
            assert [(await g.say(line))["stored"] for line in ("Two.", "Three.")] == [False, False]
    assert (await stored(file))[::2] == ["One.", "Two.", "Three."]


async def test_a_row_that_was_deleted_meanwhile_is_written_again(file):
    async with visit(file) as g:
        await g.say("One.")
        execute(file, "DELETE FROM backchat_memories")
        assert (await g.say("Two."))["stored"]
    assert (await stored(file))[::2] == ["One.", "Two."]


@pytest.mark.parametrize("row", ["rubbish", '{"version": 2}'])
async def test_a_row_that_cannot_be_read_is_reported_and_left_alone(file, row):
    async with visit(file) as g:
        await g.say("One.")
        execute(file, f"UPDATE backchat_memories SET memory = '{row}', revision = 99")
        assert not (await g.say("Two."))["stored"]
        async with game(g.server.url) as other:
            assert (await other.ask("npc.open", "error", npc="smith", world="w"))["code"] == "store_failed"
        assert (await g.store.read("w", "smith")).memory == row


async def test_without_a_world_nothing_is_stored_and_without_a_store_a_world_is_refused(file):
    async with visit(file, world=None) as g:
        assert "stored" not in await g.say("One.")
    async with fake_server() as server, game(server.url) as g:
        assert "--store" in (await g.ask("npc.open", "error", npc="smith", world="w"))["message"]


async def test_the_first_released_store_opens_whole(address):
    execute(address, (FIXTURES / "store-v1.sql").read_text("utf-8"))
    async with visit(address, "Done.", world="Ann's world") as g:
        assert (await g.say("Well?"))["stored"]
    assert await stored(address, "Ann's world") == ["Mend my épée.", "Tomorrow.", "Well?", "Done."]
    assert "Ann owes three coppers." in g.server.llm.prompts[-1][0].text


async def test_servers_may_start_together_and_a_newer_store_is_refused(address):
    async with AsyncExitStack() as stack:
        await asyncio.gather(*(stack.enter_async_context(open_store(address)) for _ in range(4)))
    execute(address, "INSERT INTO backchat_schema VALUES (2)")
    with pytest.raises(InputError, match="has version 2"):
        await AsyncExitStack().enter_async_context(open_store(address))


async def test_a_crowd_of_writers_leaves_no_file_open(file):
    async with open_store(file) as store:
        assert all(await asyncio.gather(*(store.write("w", str(n), "{}", after=0) for n in range(8))))
        assert file not in [each.path for each in psutil.Process().open_files()]


async def test_a_store_that_cannot_be_opened_is_named_without_its_password(tmp_path, postgresql):
    (tmp_path / "notes.txt").write_text("My notes, and no database.")
    missing = postgresql.new_database().replace("tester@", "tester:sesame@") + "_missing"
    for address, names in [
        (tmp_path / "notes.txt", "notes.txt.*not a database"),
        (tmp_path / "no" / "such.db", "such.db"),
        ("mysql://me:sesame@127.0.0.1/db", "postgresql://"),
        (missing, "_missing.* does not exist"),
    ]:
        with pytest.raises(BackchatError, match=names) as refusal:
            await AsyncExitStack().enter_async_context(open_store(str(address)))
        assert "sesame" not in str(refusal.value)
    assert (tmp_path / "notes.txt").read_text() == "My notes, and no database."


WORDS = st.lists(st.sampled_from(["Yes.", "No.", "Ale?"]), max_size=5)


@given(WORDS, WORDS, WORDS, st.integers(0, 5), st.integers(0, 5))
def test_a_merge_has_every_new_line_once_and_none_that_was_summarised(old, mine, others, my_cut, their_cut):
    def lines(texts, speaker):
        return tuple(Entry("line", text, speaker, id=f"{speaker}{n}") for n, text in enumerate(texts))

    def going_on(cut, texts, speaker):
        return Memory(speaker if base.entries[:cut] else "", (), base.entries[cut:] + lines(texts, speaker))

    base = Memory(entries=lines([f"{n} {text}" for n, text in enumerate(old)], "old"))
    ours, theirs = going_on(my_cut, mine, "Ann"), going_on(their_cut, others, "Bo")
    read_back = replace(theirs, entries=tuple(replace(entry, id="") for entry in theirs.entries))
    joint = merged(base, ours, with_known_ids(read_back, base))
    expected = base.entries[max(my_cut, their_cut) :] + lines(others, "Bo") + lines(mine, "Ann")
    assert [(e.speaker, e.text) for e in joint.entries] == [(e.speaker, e.text) for e in expected]
    assert ours.summary in joint.summary and theirs.summary in joint.summary
