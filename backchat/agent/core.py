"""The pure core: observations in, commands and events out. It never waits and never reads a clock."""

from dataclasses import replace
from typing import assert_never

from backchat import events
from backchat.agent import inbox
from backchat.agent.character import CharacterState
from backchat.agent.commands import Finish
from backchat.agent.cues import Cues
from backchat.agent.floor import Claim, Floor, Standing, make_way, replies_around
from backchat.agent.history import UNNAMED, Memory
from backchat.agent.ledger import Decision, Ledger
from backchat.agent.player import Player
from backchat.agent.turns import TurnTracker
from backchat.config.settings import Settings
from backchat.pipeline import reports

REVISION = 2
"""Raise it when the same observations come to give other events, so that old recordings still replay."""

_OfOneCharacter = (
    inbox.CharacterChanged
    | inbox.CharacterClosed
    | inbox.ReplyAsked
    | inbox.EntryAdded
    | inbox.EntryRemoved
    | inbox.MemoryMerged
    | inbox.ActionAnswered
    | inbox.ContextFilled
    | inbox.Summarised
    | reports.Improvised
    | reports.FellSilent
    | reports.StartedAfresh
)


class Core:
    """A step costs nothing for a character that is silent, however many there are."""

    def __init__(self, settings: Settings, has_turn_model: bool) -> None:
        self.characters: dict[str, CharacterState] = {}
        self.players: dict[str, Player] = {}
        self.ledger = Ledger()
        self.floor = Floor(self.ledger)
        self._settings = settings.turn
        self._cues = Cues.of(settings.asr.language, settings.turn.wake_words)
        self._expected = settings.asr.hints + settings.turn.wake_words
        self._has_turn_model = has_turn_model
        self._input_ended = False

    def step(self, t: float, observation: inbox.Observation) -> list[Decision]:
        ledger = self.ledger
        ledger.t, ledger.decisions = t, []
        self._learn(observation)
        self._carry_on()
        for player in self.players.values():
            if player.tracker.turn:
                player.advance(self._hints(player), self._speakers())
        self._carry_on()
        for ask in ledger.calls.follow_ups():
            if character := self.characters.get(ask.character):
                self._ask(character, ask)
        while self.floor.advance(self._speakers()):
            self._carry_on()
        if self._input_ended and self._is_idle():
            self._input_ended = False
            for character in self.characters.values():
                character.end_improvisation(interrupted=True)
            ledger.decide(Finish())
        return ledger.decisions

    def memory_of(self, name: str) -> Memory:
        """With as much of a reply under way as has been heard."""
        character = self.characters[name]
        heard = {reply.entry: replace(reply, interrupted=True).heard for reply in replies_around(character)}
        memory = character.history.memory
        return replace(
            memory, entries=tuple(replace(e, text=heard.get(e.id, e.text)) for e in memory.entries)
        )

    def _learn(self, seen: inbox.Observation) -> None:
        # News of a reply that was dropped, or of a character or microphone that was closed, finds no owner.
        if isinstance(seen, inbox.Hearing):
            if player := self.players.get(seen.microphone):
                player.learn(seen)
        elif isinstance(seen, inbox.Writing | reports.Played):
            if reply := self.ledger.replies.get(seen.reply):
                reply.learn(self.ledger.t, seen)
        elif isinstance(seen, _OfOneCharacter):
            if character := self.characters.get(seen.character):
                self._tell(character, seen)
        else:
            match seen:
                case inbox.CharacterOpened():
                    self._open(seen)
                case inbox.SceneOpened():
                    self.floor.open_scene(seen, self.characters)
                case inbox.SceneClosed(scene):
                    self.floor.close_scene(scene)
                case inbox.MicrophoneOpened():
                    self._listen(seen)
                case inbox.MicrophoneClosed(microphone):
                    self.players.pop(microphone).abandon_turn()
                case inbox.TurnEnded(microphone):
                    self.players[microphone].tracker.close()
                case inbox.TurnAbandoned(microphone):
                    self.players[microphone].abandon_turn()
                case inbox.InputEnded():
                    self._input_ended = True
                    for player in self.players.values():
                        if player.tracker.push_to_talk:
                            player.tracker.close()
                case inbox.NamesExpected(names):
                    self._expected = tuple(dict.fromkeys(self._expected + names))
                case inbox.Stopped(name):
                    for character in self._one_or_all(name):
                        self.floor.stop(character)
                case inbox.Held(name, held):
                    for character in self._one_or_all(name):
                        character.held = held
                case inbox.PlaybackReported():
                    if reply := self.ledger.replies.get(seen.reply):
                        reply.reported = seen.seconds
                    elif reply := self.ledger.finished.get(seen.reply):
                        reply.cut(seen)
                case reports.Trouble(message):
                    self.ledger.decide(events.Notice(self.ledger.t, message))
                case reports.StageFailed(code, message, None):
                    self.ledger.decide(events.Error(self.ledger.t, code, message))
                case reports.StageFailed(code, message, name):
                    for character in self._one_or_all(name):
                        character.fail(code, message)
                case _:
                    assert_never(seen)

    def _tell(self, character: CharacterState, seen: _OfOneCharacter) -> None:
        match seen:
            case inbox.CharacterChanged():
                character.become(seen.persona)
            case inbox.CharacterClosed():
                self._close(character)
            case inbox.ReplyAsked():
                self._ask(character, seen)
            case inbox.EntryAdded():
                character.remember(seen.entry, seen.before)
            case inbox.EntryRemoved():
                character.forget(seen.entry)
            case inbox.MemoryMerged():
                character.merge(seen.base, seen.theirs)
            case inbox.ActionAnswered():
                character.take_result(seen.call, seen.result)
                self.ledger.calls.answer(seen)
            case inbox.ContextFilled():
                character.let_go(seen.entries)
            case inbox.Summarised():
                character.take_summary(seen)
            case reports.Improvised():
                character.improvise(seen.word)
            case reports.FellSilent():
                character.end_improvisation(interrupted=False)
            case reports.StartedAfresh(name, reason, steps):
                character.end_improvisation(interrupted=True)
                self.ledger.decide(events.DuplexReset(self.ledger.t, name, reason, steps, npc=character.npc))
            case _:
                assert_never(seen)

    def _open(self, opened: inbox.CharacterOpened) -> None:
        if opened.character in self.characters:
            self._close(self.characters[opened.character])
        character = self.characters[opened.character] = CharacterState(opened, self.ledger)
        for player in self.players.values():
            if player.opened.character == character.name:
                player.turn_to(character)

    def _close(self, character: CharacterState) -> None:
        for player in self.players.values():
            if player.addressee is character:
                player.turn_to(None)
        self.floor.leave_scene(character)
        self.floor.stop(character)
        self.ledger.calls.forget(character.name)
        del self.characters[character.name]

    def _listen(self, opened: inbox.MicrophoneOpened) -> None:
        name = opened.microphone
        if name not in self.players:
            tracker = TurnTracker(name, self._settings, self._cues, self._has_turn_model)
            self.players[name] = Player(opened, tracker, self._cues, self.ledger, self.floor)
        player = self.players[name]
        player.turn_to(self.characters.get(opened.character))
        player.opened = opened
        turn = self._settings.model_copy(update=opened.turn)
        waits = {"min_wait": turn.min_wait * turn.patience, "max_wait": turn.max_wait * turn.patience}
        player.tracker.settings = turn.model_copy(update=waits)
        player.tracker.push_to_talk = opened.push_to_talk

    def _ask(self, character: CharacterState, ask: inbox.ReplyAsked) -> None:
        if not self.floor.has_room(ask, character):
            return
        t = self.ledger.t
        if ask.player is not None and ask.cue:
            make_way(character, ask.player)
            self.ledger.decide(
                events.UserTurn(t, ask.player, ask.cue.text, t, t, npc=character.npc, id=ask.id)
            )
        self.floor.queue(
            Claim(character, Standing.PROMPT if ask.player is None else Standing.PLAYER, t), ask, t
        )

    def _carry_on(self) -> None:
        for reply in list(self.ledger.replies.values()):
            character = self.characters[reply.ask.character]
            if character.current is reply:
                character.carry_on(
                    any(player.speaks_over(character, reply) for player in self.players.values())
                )

    def _is_idle(self) -> bool:
        speaking = any(player.tracker.turn for player in self.players.values())
        return self.floor.is_quiet and not speaking and not self.ledger.calls.awaited

    def _speakers(self) -> list[Claim]:
        return [
            claim for player in self.players.values() if player.opened.answered and (claim := player.claim)
        ]

    def _hints(self, player: Player) -> tuple[str, ...]:
        """The likeliest names last, since a recogniser that is short of room keeps those."""
        character = player.addressee
        if character is None or not character.npc:
            return self._expected
        players = [other.opened.player for other in self.players.values()]
        players += [entry.speaker for entry in character.history.entries]
        members = [member.persona.name for member in character.company]
        names = [*self._expected, *character.persona.lexicon, *players, *members, character.persona.name]
        return tuple(name for name in reversed(dict.fromkeys(reversed(names))) if name not in ("", UNNAMED))

    def _one_or_all(self, name: str | None) -> list[CharacterState]:
        return [character for character in self.characters.values() if name in (None, character.name)]
