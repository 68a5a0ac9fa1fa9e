"""One microphone's side of the core: it turns speech into turns, and has a reply ready when each ends."""

from collections.abc import Sequence
from dataclasses import replace

from backchat import events
from backchat.agent.core.character import CharacterState
from backchat.agent.core.floor import (
    Floor,
    FloorPriority,
    FloorRequest,
    interrupt_for,
    replies_around,
    yields_to,
)
from backchat.agent.core.replies.reply import Labels, ReplyState
from backchat.agent.core.state import CoreState
from backchat.agent.core.turns.endpointing import EndpointingRules
from backchat.agent.core.turns.tracker import AHEAD_SECONDS, Turn, TurnTracker
from backchat.agent.messages import commands, observations, signals
from backchat.agent.messages.memory import Entry
from backchat.pipeline.voice.speech import join_clauses

# Someone who goes on before this much of the reply has sounded is not reacting to it.
SECOND_THOUGHT = 0.6
# How long the end of a reply may still be coming back to the microphone.
ECHO_SECONDS = 0.5


class PlayerState:
    def __init__(
        self,
        opened: commands.OpenMicrophone,
        tracker: TurnTracker,
        rules: EndpointingRules,
        state: CoreState,
        floor: Floor,
    ) -> None:
        self.opened = opened
        self.tracker = tracker
        self.addressee: CharacterState | None = None
        self._rules = rules
        self._state = state
        self._floor = floor
        self._draft: ReplyState | None = None
        self._offset = 0.0
        # On the conversation's timeline: when the open turn began, and when its voice was last heard.
        self._began = 0.0
        self._voiced = (0.0, 0.0)
        self._was_invited = False
        self._last: tuple[ReplyState, float] | None = None
        """The reply to the last turn and that turn's start, while the two turns may still become one."""
        self._earlier = ""

    @property
    def floor_request(self) -> FloorRequest | None:
        turn = self.tracker.turn
        if turn and turn.trusted and self.addressee:
            return FloorRequest(self.addressee, FloorPriority.PLAYER, min(self._began, self._voiced[1]))
        return None

    @property
    def _labels(self) -> Labels:
        return {"npc": self.addressee.npc if self.addressee else None, "id": self.opened.id}

    def turn_to(self, character: CharacterState | None) -> None:
        if character is None:
            self.abandon_turn()
        elif character is not self.addressee:
            self._discard_draft()
        self.addressee = character

    def speaks_over(self, character: CharacterState, reply: ReplyState) -> bool:
        within_earshot = self.floor_request is not None and self.addressee in character.scene_members
        return within_earshot and self.tracker.settings.interruptions and yields_to(reply, self.opened.player)

    def learn(self, observation: observations.InputObservation) -> None:
        match observation:
            case observations.FrameHeard():
                self._hear(observation)
            case observations.GapPassed():
                self._offset = observation.offset
            case observations.Transcribed():
                self.tracker.take_transcript(observation.text)
                if observation.error:
                    failure = events.Error(
                        self._state.t, "recognition_failed", observation.error, **self._labels
                    )
                    self._state.decide(failure)
            case observations.PunctuationScored():
                self.tracker.take_punctuation(observation.text, observation.ending)
            case observations.TurnModelScored():
                self.tracker.take_turn_score(observation.until, observation.probability)

    def abandon_turn(self) -> None:
        if self.tracker.turn:
            self._end_turn()
        self.tracker.forget()

    def advance(self, hints: tuple[str, ...], speakers: Sequence[FloorRequest]) -> None:
        """Start early and commit late: draft a reply at every pause, and play it once the turn is over."""
        tracker, character, turn = self.tracker, self.addressee, self.tracker.turn
        if turn is None or character is None:
            return
        # The turn model waits for the draft, so that it runs in time that would be spent waiting anyway.
        self._state.decide(
            *tracker.requests(hints, may_judge=self._draft.ready if self._draft else turn.is_put_off)
        )
        draft, current = self._draft, (self._ask(character, turn), character.history.revision)
        if draft and not (turn.transcribed and (draft.request, draft.revision) == current):
            self._discard_draft()
        if not turn.transcribed:
            return
        if not self._deserves_answer(character, turn):
            if turn.closed or tracker.silence >= tracker.settings.min_wait:
                self._end_turn()
            return
        if not (turn.meant or self._is_addressed(turn)):
            turn.is_put_off = True
            if tracker.is_over():
                self._end_turn()
            return
        if not turn.meant:
            self._state.decide(signals.SpeechConfirmed())
        if tracker.settings.interruptions:
            interrupt_for(character, self.opened.player)
        if not turn.meant:
            turn.meant = True
            self._join_last_turn(character, turn)
        request = self._ask(character, turn)
        floor_request = self.floor_request
        if floor_request and self.opened.answered and self._floor.is_free(floor_request, speakers):
            self._answer(character, turn, request)
        elif floor_request and tracker.is_over():
            self._defer_turn(floor_request, turn, request)
        turn.is_put_off = self._draft is None

    def _answer(self, character: CharacterState, turn: Turn, request: commands.RequestReply) -> None:
        tracker = self.tracker
        draft = self._draft = self._draft or character.draft(request, self._words_end(turn))
        # Until there is something to play, nothing is lost by leaving the turn open for more.
        if tracker.is_over() and (draft.ready or turn.closed or tracker.silence >= tracker.settings.max_wait):
            self._draft = None
            draft.request = replace(request, trigger=self._take_turn(turn))
            character.commit(draft)
            self._last = None if turn.closed else (draft, self._began)

    def _join_last_turn(self, character: CharacterState, turn: Turn) -> None:
        """If the speaker had not finished after all, the reply is taken back and the turn goes on."""
        last, self._last = self._last, None
        if last is None or self._rules.objects(turn.text):
            return
        reply, began = last
        is_latest = character.name == reply.request.character and character.last_reply == reply.id
        if reply.interrupted and is_latest and reply.request.trigger and not reply.has_acted:
            reply.retract()
            self._earlier, self._began = reply.request.trigger.text, began

    def _is_addressed(self, turn: Turn) -> bool:
        needs_waking = bool(self._rules.wake_phrases) and not self.tracker.push_to_talk
        return not needs_waking or self._was_invited or self._rules.wakes(turn.text)

    def _defer_turn(self, floor_request: FloorRequest, turn: Turn, request: commands.RequestReply) -> None:
        """The turn is over, but is not to be answered yet."""
        if not self.opened.answered:
            floor_request.character.remember(self._take_turn(turn))
        elif self._floor.has_room(request, floor_request.character):
            self._floor.queue(
                floor_request, replace(request, trigger=self._take_turn(turn)), self._words_end(turn)
            )
        else:
            self._end_turn()

    def _hear(self, frame: observations.FrameHeard) -> None:
        if self.addressee is None:
            self.tracker.hear(frame.until, 0.0, is_quiet=False)
            return
        t, was_silent = self._state.t, self.tracker.turn is None
        is_quiet = not replies_around(self.addressee) and t - self.addressee.quiet_since > ECHO_SECONDS
        self.tracker.hear(frame.until, frame.speech_probability, is_quiet)
        if (turn := self.tracker.turn) is None:
            return
        if turn.end == frame.until:
            self._voiced = self._offset, t
        if was_silent:
            self._began = turn.start + self._offset
            is_recent = t - self.addressee.quiet_since <= self.tracker.settings.follow_up
            self._was_invited = is_recent or self.addressee.current is not None
            # Audio that comes faster than it was spoken says nothing of when its speaker heard the reply.
            reply, is_live = self.addressee.current, self._began <= t + AHEAD_SECONDS
            if not (self._last and self._last[0] is reply and reply.position < SECOND_THOUGHT and is_live):
                self._last = None
            speaking = events.UserSpeaking(t, self.opened.player, True, **self._labels)
            self._state.decide(speaking, signals.SpeechStarted(turn.start))
            if self.addressee.npc:
                self.addressee.prefill()  # other characters may have had its place in the LLM meanwhile

    def _ask(self, character: CharacterState, turn: Turn) -> commands.RequestReply:
        player = self.opened.player
        line = Entry("line", join_clauses([self._earlier, turn.text]), player)
        return commands.RequestReply(character.name, line, player, id=self.opened.id)

    def _words_end(self, turn: Turn) -> float:
        """Audio that came faster than real time ended when it came."""
        offset, arrived = self._voiced
        return min(turn.words_end + offset, arrived)

    def _deserves_answer(self, character: CharacterState, turn: Turn) -> bool:
        replies = replies_around(character)
        if replies and not self.tracker.push_to_talk and self._rules.is_backchannel(turn.text):
            # "Yes" over the last word of a question is its answer.
            return bool(turn.text) and any(reply.has_just_asked for reply in replies)
        return bool(turn.text)

    def _take_turn(self, turn: Turn) -> Entry:
        player, end = self.opened.player, turn.words_end + self._voiced[0]
        text, continues = join_clauses([self._earlier, turn.text]), bool(self._earlier)
        entry = self._state.identified(Entry("line", text, player))
        self._end_turn(replace(entry, text=turn.text))
        self._state.decide(
            events.UserTurn(self._state.t, player, text, self._began, end, continues, **self._labels)
        )
        return entry

    def _end_turn(self, entry: Entry | None = None) -> None:
        self._discard_draft()
        self.tracker.end_turn()
        if self._earlier and entry is None and self.addressee:
            self.addressee.remember(Entry("line", self._earlier, self.opened.player))
        self._earlier = ""
        closed = signals.TurnClosed(self.opened.microphone, self.tracker.now)
        self._state.decide(
            events.UserSpeaking(self._state.t, self.opened.player, False, **self._labels),
            replace(closed, entry=entry.id, text=entry.text) if entry else closed,
        )

    def _discard_draft(self) -> None:
        draft, self._draft = self._draft, None
        if draft and self.addressee:
            self.addressee.discard(draft)
