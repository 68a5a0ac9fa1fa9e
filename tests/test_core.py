"""The pure core, driven by random observations in any order that the real stages could produce."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backchat import events, load_settings
from backchat.agent import commands, inbox
from backchat.agent.core import Core
from backchat.agent.history import Entry
from backchat.agent.persona import Persona
from backchat.pipeline.interfaces import Ending
from backchat.pipeline.reports import Played

SETTINGS = {allowed: load_settings({"turn.interruptions": allowed}) for allowed in (True, False)}
SEATS = {"first": "smith", "second": "smith", "third": "cook"}


class World:
    """Answers the core's commands late and out of order, and keeps the journal."""

    def __init__(self, seed, interruptions):
        self.random = random.Random(seed)
        self.core = Core(SETTINGS[interruptions], has_turn_model=True)
        self.t = 0.0
        self.journal, self.decisions, self.due = [], [], []
        self.playing, self.ended = {}, set()
        self.voiced = dict.fromkeys(SEATS, False)
        for character in dict.fromkeys(SEATS.values()):
            self.post(inbox.CharacterOpened(character, Persona("Be brief.", character)))
        for player, character in SEATS.items():
            self.post(inbox.MicrophoneOpened(player, player, character))

    def post(self, observation):
        self.journal.append((self.t, observation))
        for decision in self.core.step(self.t, observation):
            self.decisions.append(decision)
            self.carry_out(decision)

    def carry_out(self, command):
        match command:
            case commands.Transcribe(player):
                self.due.append(
                    [inbox.Transcribed(player, self.random.choice(["", "Yeah.", "Why?", "I go to"]))]
                )
            case commands.JudgeEnding(player, _, until):
                self.due.append([inbox.EndingJudged(player, until, self.random.choice([None, 0.1, 0.9]))])
            case commands.WeighEnding(player, text):
                self.due.append(
                    [
                        inbox.EndingWeighed(
                            player, text, self.random.choice([None, Ending(0.5, 0.1), Ending(0, 0)])
                        )
                    ]
                )
            case commands.Generate(_, reply):
                speech = [
                    inbox.ClauseWritten(reply, "So it is."),
                    inbox.SpeechWritten(reply, 1.0, "So it is.", ()),
                ]
                self.due.append([*speech, inbox.GenerationEnded(reply, self.random.choice([None, "failed"]))])
            case commands.Play(character, reply, at):
                assert self.playing.get(character, (reply,))[0] == reply, "two replies at once"
                self.playing[character] = (reply, at)
            case commands.Pause(character):
                self.playing[character] = (self.playing[character][0], None)
            case commands.Drop(character, reply) if self.playing.get(character, (0,))[0] == reply:
                del self.playing[character]

    def tick(self, lively):
        self.t += 0.032
        for player, character in SEATS.items():
            self.voiced[player] = lively and self.voiced[player] != (self.random.random() < 0.06)
            self.post(inbox.FrameHeard(player, self.t, float(self.voiced[player])))
            if lively and self.random.random() < 0.003:
                self.post(inbox.ReplyAsked(character, Entry("line", "Typed.", player), player))
        for answers in [answers for answers in self.due if answers and self.random.random() < 0.3]:
            if isinstance(answer := answers.pop(0), inbox.GenerationEnded):
                self.ended.add(answer.reply)
            self.post(answer)
        for character in list(self.playing):
            reply, at = self.playing.get(character, (0, None))
            if at is not None and reply in self.ended:
                self.playing[character] = (reply, at + 0.1)
                self.post(Played(reply, at + 0.1, finished=at >= 0.9))

    def all(self, kind):
        return [decision for decision in self.decisions if isinstance(decision, kind)]


@pytest.mark.parametrize("examples", [20, pytest.param(100, marks=pytest.mark.slow)])
def test_every_turn_gets_one_ending_every_state_has_a_way_out_and_the_journal_replays(examples):
    settings(max_examples=examples)(given(st.integers(), st.booleans())(check_a_world))()


def check_a_world(seed, interruptions):
    world = World(seed, interruptions)
    for _ in range(500):
        world.tick(lively=True)
    world.post(inbox.InputEnded())
    for _ in range(400):
        world.tick(lively=False)

    done = [event.reply for event in world.all(events.ReplyDone)]
    assert len(world.all(commands.Finish)) == 1
    assert len(world.all(events.UserTurn)) == len(done) == len(set(done)) > 0
    assert sorted(c.reply for c in world.all(commands.Generate)) == sorted(
        c.reply for c in world.all(commands.Drop)
    )
    assert all(event.text.startswith(event.heard) for event in world.all(events.ReplyDone))

    again = Core(SETTINGS[interruptions], has_turn_model=True)
    assert [decision for t, seen in world.journal for decision in again.step(t, seen)] == world.decisions
