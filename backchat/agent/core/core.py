"""The pure core: observations in, commands and events out. It never waits and never reads a clock."""

from dataclasses import replace
from typing import assert_never

from backchat import events
from backchat.agent.core.character import CharacterState
from backchat.agent.core.floor import Floor, FloorPriority, FloorRequest, interrupt_for, replies_around
from backchat.agent.core.state import CoreState, Decision
from backchat.agent.core.turns.endpointing import EndpointingRules
from backchat.agent.core.turns.player import PlayerState
from backchat.agent.core.turns.tracker import TurnTracker
from backchat.agent.messages import commands, observations
from backchat.agent.messages.effects import Finish
from backchat.agent.messages.memory import UNNAMED, Memory
from backchat.config.settings import Settings
from backchat.pipeline.output import reports

REVISION = 2
"""Raise it when the same observations come to give other events, so that old recordings still replay."""

_OfOneCharacter = (
    commands.UpdateCharacter
    | commands.CloseCharacter
    | commands.RequestReply
    | commands.AddEntry
    | commands.RemoveEntry
    | commands.MergeMemory
    | commands.AnswerAction
    | observations.ContextFilled
    | observations.Summarised
    | reports.DuplexWord
    | reports.DuplexFellSilent
    | reports.DuplexRestarted
)


class Core:
    """A step costs nothing for a character that is silent, however many there are."""

    def __init__(self, settings: Settings, has_turn_model: bool) -> None:
        self.characters: dict[str, CharacterState] = {}
        self.players: dict[str, PlayerState] = {}
        self.state = CoreState()
        self.floor = Floor(self.state)
        self._settings = settings.turn
        self._rules = EndpointingRules.of(settings.asr.language, settings.turn.wake_words)
        self._expected = settings.asr.hints + settings.turn.wake_words
        self._has_turn_model = has_turn_model
        self._input_ended = False

    def step(self, t: float, observation: observations.Observation) -> list[Decision]:
        state = self.state
        state.t, state.decisions = t, []
        self._learn(observation)
        self._advance_playback()
        for player in self.players.values():
            if player.tracker.turn:
                player.advance(self._hints(player), self._speakers())
        self._advance_playback()
        for request in state.calls.follow_ups():
            if character := self.characters.get(request.character):
                self._ask(character, request)
        while self.floor.advance(self._speakers()):
            self._advance_playback()
        if self._input_ended and self._is_idle():
            self._input_ended = False
            for character in self.characters.values():
                character.end_improvisation(interrupted=True)
            state.decide(Finish())
        return state.decisions

    def memory_of(self, name: str) -> Memory:
        """With as much of a reply under way as has been heard."""
        character = self.characters[name]
        heard = {reply.entry: replace(reply, interrupted=True).heard for reply in replies_around(character)}
        memory = character.history.memory
        return replace(
            memory, entries=tuple(replace(e, text=heard.get(e.id, e.text)) for e in memory.entries)
        )

    def _learn(self, observation: observations.Observation) -> None:
        # News of a reply that was dropped, or of a character or microphone that was closed, finds no owner.
        if isinstance(observation, observations.InputObservation):
            if player := self.players.get(observation.microphone):
                player.learn(observation)
        elif isinstance(observation, observations.GenerationObservation | reports.Played):
            if reply := self.state.replies.get(observation.reply):
                reply.learn(self.state.t, observation)
        elif isinstance(observation, _OfOneCharacter):
            if character := self.characters.get(observation.character):
                self._tell(character, observation)
        else:
            match observation:
                case commands.OpenCharacter():
                    self._open(observation)
                case commands.OpenScene():
                    self.floor.open_scene(observation, self.characters)
                case commands.CloseScene(scene):
                    self.floor.close_scene(scene)
                case commands.OpenMicrophone():
                    self._listen(observation)
                case commands.CloseMicrophone(microphone):
                    self.players.pop(microphone).abandon_turn()
                case commands.EndTurn(microphone):
                    self.players[microphone].tracker.close()
                case commands.AbandonTurn(microphone):
                    self.players[microphone].abandon_turn()
                case commands.EndInput():
                    self._input_ended = True
                    for player in self.players.values():
                        if player.tracker.push_to_talk:
                            player.tracker.close()
                case commands.ExpectNames(names):
                    self._expected = tuple(dict.fromkeys(self._expected + names))
                case commands.Stop(name):
                    for character in self._one_or_all(name):
                        self.floor.stop(character)
                case commands.Hold(name, held):
                    for character in self._one_or_all(name):
                        character.held = held
                case commands.ReportPlayback():
                    if reply := self.state.replies.get(observation.reply):
                        reply.reported = observation.seconds
                    elif reply := self.state.finished.get(observation.reply):
                        reply.cut(observation)
                case reports.NoticeRaised(message):
                    self.state.decide(events.Notice(self.state.t, message))
                case reports.StageFailed(code, message, None):
                    self.state.decide(events.Error(self.state.t, code, message))
                case reports.StageFailed(code, message, name):
                    for character in self._one_or_all(name):
                        character.fail(code, message)
                case _:
                    assert_never(observation)

    def _tell(self, character: CharacterState, observation: _OfOneCharacter) -> None:
        match observation:
            case commands.UpdateCharacter():
                character.become(observation.persona)
            case commands.CloseCharacter():
                self._close(character)
            case commands.RequestReply():
                self._ask(character, observation)
            case commands.AddEntry():
                character.remember(observation.entry, observation.before)
            case commands.RemoveEntry():
                character.forget(observation.entry)
            case commands.MergeMemory():
                character.merge(observation.base, observation.theirs)
            case commands.AnswerAction():
                character.take_result(observation.call, observation.result)
                self.state.calls.answer(observation)
            case observations.ContextFilled():
                character.evict(observation.entries)
            case observations.Summarised():
                character.take_summary(observation)
            case reports.DuplexWord():
                character.improvise(observation.word)
            case reports.DuplexFellSilent():
                character.end_improvisation(interrupted=False)
            case reports.DuplexRestarted(name, reason, steps):
                character.end_improvisation(interrupted=True)
                self.state.decide(events.DuplexReset(self.state.t, name, reason, steps, npc=character.npc))
            case _:
                assert_never(observation)

    def _open(self, opened: commands.OpenCharacter) -> None:
        if opened.character in self.characters:
            self._close(self.characters[opened.character])
        character = self.characters[opened.character] = CharacterState(opened, self.state)
        for player in self.players.values():
            if player.opened.character == character.name:
                player.turn_to(character)

    def _close(self, character: CharacterState) -> None:
        for player in self.players.values():
            if player.addressee is character:
                player.turn_to(None)
        self.floor.leave_scene(character)
        self.floor.stop(character)
        self.state.calls.forget(character.name)
        del self.characters[character.name]

    def _listen(self, opened: commands.OpenMicrophone) -> None:
        name = opened.microphone
        if name not in self.players:
            tracker = TurnTracker(name, self._settings, self._rules, self._has_turn_model)
            self.players[name] = PlayerState(opened, tracker, self._rules, self.state, self.floor)
        player = self.players[name]
        player.turn_to(self.characters.get(opened.character))
        player.opened = opened
        turn = self._settings.model_copy(update=opened.turn)
        waits = {"min_wait": turn.min_wait * turn.patience, "max_wait": turn.max_wait * turn.patience}
        player.tracker.settings = turn.model_copy(update=waits)
        player.tracker.push_to_talk = opened.push_to_talk

    def _ask(self, character: CharacterState, request: commands.RequestReply) -> None:
        if not self.floor.has_room(request, character):
            return
        t = self.state.t
        if request.player is not None and request.trigger:
            interrupt_for(character, request.player)
            self.state.decide(
                events.UserTurn(
                    t, request.player, request.trigger.text, t, t, npc=character.npc, id=request.id
                )
            )
        self.floor.queue(
            FloorRequest(
                character, FloorPriority.PROMPT if request.player is None else FloorPriority.PLAYER, t
            ),
            request,
            t,
        )

    def _advance_playback(self) -> None:
        for reply in list(self.state.replies.values()):
            character = self.characters[reply.request.character]
            if character.current is reply:
                character.advance_playback(
                    any(player.speaks_over(character, reply) for player in self.players.values())
                )

    def _is_idle(self) -> bool:
        speaking = any(player.tracker.turn for player in self.players.values())
        return self.floor.is_quiet and not speaking and not self.state.calls.awaited

    def _speakers(self) -> list[FloorRequest]:
        return [
            floor_request
            for player in self.players.values()
            if player.opened.answered and (floor_request := player.floor_request)
        ]

    def _hints(self, player: PlayerState) -> tuple[str, ...]:
        """The likeliest names last, since a recogniser that is short of room keeps those."""
        character = player.addressee
        if character is None or not character.npc:
            return self._expected
        players = [other.opened.player for other in self.players.values()]
        players += [entry.speaker for entry in character.history.entries]
        members = [member.persona.name for member in character.scene_members]
        names = [*self._expected, *character.persona.lexicon, *players, *members, character.persona.name]
        return tuple(name for name in reversed(dict.fromkeys(reversed(names))) if name not in ("", UNNAMED))

    def _one_or_all(self, name: str | None) -> list[CharacterState]:
        return [character for character in self.characters.values() if name in (None, character.name)]
