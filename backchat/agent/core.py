"""The pure core: observations in, commands and events out. It never waits and never reads a clock."""

import itertools
from dataclasses import dataclass
from typing import assert_never

from backchat import events
from backchat.agent import inbox
from backchat.agent.character import CharacterState, Decision, ReplyState
from backchat.agent.commands import Finish
from backchat.agent.cues import Cues
from backchat.agent.turns import Turn, TurnTracker
from backchat.config.settings import Settings
from backchat.pipeline import reports


@dataclass
class _Player:
    name: str
    addressee: CharacterState
    tracker: TurnTracker
    draft: ReplyState | None = None


class Core:
    def __init__(self, settings: Settings, has_turn_model: bool) -> None:
        self.characters: dict[str, CharacterState] = {}
        self._players: dict[str, _Player] = {}
        self._settings = settings.turn
        self._cues = Cues.of(settings.asr.language)
        self._hints = settings.asr.hints
        self._has_turn_model = has_turn_model
        self._reply_ids = itertools.count(1)
        self._input_ended = False
        self._decisions: list[Decision] = []

    def step(self, t: float, observation: inbox.Observation) -> list[Decision]:
        self._learn(t, observation)
        for player in self._players.values():
            self._advance(t, player)
        for character in dict.fromkeys(player.addressee for player in self._players.values()):
            character.keep_quiet(t, self._is_spoken_over(character))
        if self._input_ended and self._is_idle():
            self._input_ended = False
            for character in self.characters.values():
                character.end_improvisation(t, interrupted=True)
            self._decide(Finish())
        decisions, self._decisions = self._decisions, []
        return decisions

    def _decide(self, *decisions: Decision) -> None:
        self._decisions += decisions

    def _learn(self, t: float, seen: inbox.Observation) -> None:
        match seen:
            case inbox.CharacterOpened(name, instructions):
                self.characters[name] = CharacterState(name, instructions, self._decide)
            case inbox.MicrophoneOpened(name, addressee):
                tracker = TurnTracker(name, self._settings, self._cues, self._has_turn_model)
                self._players[name] = _Player(name, self.characters[addressee], tracker)
            case inbox.InputEnded():
                self._input_ended = True
            case inbox.NamesExpected(names):
                self._hints = tuple(dict.fromkeys(self._hints + names))
            case inbox.FrameHeard(name, until, probability):
                self._hear(t, self._players[name], until, probability)
            case inbox.Transcribed(name, text, error):
                self._players[name].tracker.take_transcript(text)
                if error:
                    self._decide(events.Error(t, "recognition_failed", error))
            case inbox.EndingJudged(name, until, probability):
                self._players[name].tracker.take_judgement(until, probability)
            case inbox.LineTyped(name, addressee, text):
                character = self.characters[addressee]
                character.interrupt(t)
                self._decide(events.UserTurn(t, name, text, t, t))
                character.commit(t, character.draft(t, next(self._reply_ids), text, turn_end=t))
            case inbox.ClauseWritten() | inbox.SpeechWritten() | inbox.GenerationEnded() | reports.Played():
                # News of a reply that has been dropped finds no owner.
                for character in self.characters.values():
                    if seen.reply in character.replies:
                        character.learn(t, seen)
            case inbox.ContextFilled(name, keep_from):
                self.characters[name].history = self.characters[name].history.starting_at(keep_from)
            case reports.Improvised(name, word):
                self.characters[name].improvise(t, word, self._reply_ids)
            case reports.FellSilent(name):
                self.characters[name].end_improvisation(t, interrupted=False)
            case reports.StartedAfresh(name, reason, steps):
                self.characters[name].end_improvisation(t, interrupted=True)
                self._decide(events.DuplexReset(t, name, reason, steps))
            case reports.Trouble(message):
                self._decide(events.Notice(t, message))
            case _:
                assert_never(seen)

    def _hear(self, t: float, player: _Player, until: float, probability: float) -> None:
        was_silent = player.tracker.turn is None
        player.tracker.hear(until, probability)
        if was_silent and player.tracker.turn:
            self._decide(events.UserSpeaking(t, player.name, True))

    def _advance(self, t: float, player: _Player) -> None:
        """Start early and commit late: draft a reply at every pause, and play it once the turn is over."""
        tracker, character = player.tracker, player.addressee
        turn = tracker.turn
        if turn is None:
            return
        self._decide(*tracker.requests(self._hints))
        if player.draft and not (turn.transcribed and character.still_answers(player.draft, turn.text)):
            character.discard(player.draft)
            player.draft = None
        if not turn.transcribed:
            return
        if not self._deserves_answer(player, turn):
            if turn.closed or tracker.silence >= self._settings.min_wait:
                self._end_turn(t, player)
            return
        if self._settings.interruptions:
            character.interrupt(t)
        if character.current:
            return
        draft = player.draft = player.draft or character.draft(
            t, next(self._reply_ids), turn.text, turn.words_end
        )
        # Until there is something to play, nothing is lost by leaving the turn open for more.
        if tracker.is_over() and (draft.ready or tracker.silence >= self._settings.max_wait):
            self._end_turn(t, player)
            self._decide(events.UserTurn(t, player.name, turn.text, turn.start, turn.words_end))
            character.commit(t, draft)

    def _deserves_answer(self, player: _Player, turn: Turn) -> bool:
        reply = player.addressee.current
        if reply and self._cues.is_murmur(turn.text):
            # "Yes" over the last word of a question is its answer.
            return bool(turn.text) and reply.has_just_asked
        return bool(turn.text)

    def _end_turn(self, t: float, player: _Player) -> None:
        player.tracker.end_turn()
        player.draft = None
        self._decide(events.UserSpeaking(t, player.name, False))

    def _is_spoken_over(self, character: CharacterState) -> bool:
        turns = (player.tracker.turn for player in self._players.values() if player.addressee is character)
        return self._settings.interruptions and any(turn and turn.trusted for turn in turns)

    def _is_idle(self) -> bool:
        speaking = any(player.tracker.turn for player in self._players.values())
        return not speaking and not any(character.current for character in self.characters.values())
