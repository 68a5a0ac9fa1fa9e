"""Who speaks next. Players come first, in the order they began; then the game's prompts; then scenes."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from backchat import events
from backchat.agent import inbox
from backchat.agent.character import CharacterState
from backchat.agent.ledger import Ledger
from backchat.agent.reply_state import ReplyState
from backchat.pipeline.word_errors import words_of

MOST_WAITING = 64
# Replies to no player that may run at once. More would only make each other stutter.
MOST_CHATTER = 16


class Standing(IntEnum):
    PLAYER = 0
    PROMPT = 1
    SCENE = 2


@dataclass(frozen=True)
class Claim:
    """Someone wants a character to answer."""

    character: CharacterState
    standing: Standing
    since: float

    @property
    def order(self) -> tuple[Standing, float]:
        return self.standing, self.since


@dataclass(frozen=True, eq=False)
class _Waiting:
    claim: Claim
    ask: inbox.ReplyAsked
    turn_end: float


@dataclass
class _Scene:
    members: list[CharacterState]
    turns: int | None
    """How many are left, until the last has ended."""
    id: events.RequestId


class Floor:
    """A character that is alone has a floor of its own, and the members of a scene share one."""

    def __init__(self, ledger: Ledger) -> None:
        self.scenes: dict[str, _Scene] = {}
        self._waiting: list[_Waiting] = []
        self._ledger = ledger

    @property
    def is_quiet(self) -> bool:
        return not self._waiting and not self._ledger.replies

    def has_room(self, ask: inbox.ReplyAsked, character: CharacterState) -> bool:
        if len(self._waiting) >= MOST_WAITING:
            message = f"{MOST_WAITING} replies are waiting already: wait for a reply.done, or stop some"
            self._ledger.decide(events.Error(self._ledger.t, "busy", message, npc=character.npc, id=ask.id))
        return len(self._waiting) < MOST_WAITING

    def queue(self, claim: Claim, ask: inbox.ReplyAsked, turn_end: float) -> None:
        bisect.insort(self._waiting, _Waiting(claim, ask, turn_end), key=lambda waiting: waiting.claim.order)

    def is_free(self, claim: Claim, speakers: Iterable[Claim]) -> bool:
        """`speakers` are the claims of turns that are still open."""
        company = claim.character.company
        rivals = (*speakers, *(waiting.claim for waiting in self._waiting))
        return not replies_around(claim.character) and not any(
            rival.order < claim.order and rival.character in company for rival in rivals
        )

    def advance(self, speakers: Sequence[Claim]) -> bool:
        """Begin the first reply whose turn has come, if there is one."""
        chatter = sum(reply.ask.player is None for reply in self._ledger.replies.values())
        for waiting in self._waiting:
            claim = waiting.claim
            if claim.standing is not Standing.PLAYER and chatter >= MOST_CHATTER:
                return False
            if self.is_free(claim, speakers):
                self._waiting.remove(waiting)
                claim.character.commit(claim.character.draft(waiting.ask, waiting.turn_end))
                return True
        t = self._ledger.t
        for name, scene in self.scenes.items():
            if scene.turns is None or not self.is_free(Claim(scene.members[0], Standing.SCENE, t), speakers):
                continue
            if scene.turns == 0:
                self._rest(name)
            elif chatter < MOST_CHATTER:
                scene.turns -= 1
                speaker = _next_speaker(scene.members)
                speaker.commit(speaker.draft(inbox.ReplyAsked(speaker.name, id=scene.id), t))
                return True
        return False

    def stop(self, character: CharacterState) -> None:
        character.held = False
        character.interrupt()
        character.end_improvisation(interrupted=True)
        t = self._ledger.t
        for waiting in [waiting for waiting in self._waiting if waiting.claim.character is character]:
            self._waiting.remove(waiting)
            ask = waiting.ask
            if ask.cue:
                character.remember(ask.cue)
            unsaid = ReplyState(
                next(self._ledger.reply_ids), ask, character.persona, 0, t, t, interrupted=True
            )
            self._ledger.decide(*unsaid.last_events(t))
        for name, scene in self.scenes.items():
            if character in scene.members:
                self._rest(name)

    def open_scene(self, opened: inbox.SceneOpened, characters: Mapping[str, CharacterState]) -> None:
        self.close_scene(opened.scene)
        members = [characters[name] for name in opened.members]
        for member in members:
            self.leave_scene(member)
            member.company = members
        self.scenes[opened.scene] = _Scene(members, opened.turns or None, opened.id)

    def close_scene(self, name: str) -> None:
        if name in self.scenes:
            self._rest(name)
            for member in self.scenes.pop(name).members:
                member.company = (member,)

    def leave_scene(self, character: CharacterState) -> None:
        for name, scene in list(self.scenes.items()):
            if character in scene.members:
                scene.members.remove(character)
                character.company = (character,)
                if len(scene.members) < 2:
                    self.close_scene(name)

    def _rest(self, name: str) -> None:
        scene = self.scenes[name]
        if scene.turns is not None:
            scene.turns = None
            self._ledger.decide(events.SceneDone(self._ledger.t, name, id=scene.id))


def replies_around(character: CharacterState) -> list[ReplyState]:
    return [member.current for member in character.company if member.current]


def yields_to(reply: ReplyState, player: str) -> bool:
    """A player may cut into any reply but one to another player."""
    return reply.ask.player in (None, player)


def make_way(character: CharacterState, player: str) -> None:
    for member in character.company:
        if member.current and yields_to(member.current, player):
            member.interrupt()


def _next_speaker(members: Sequence[CharacterState]) -> CharacterState:
    """Whoever the last speaker named, or else has been silent longest."""
    last = max(members, key=lambda member: member.last_reply)
    if not last.last_reply:
        return members[0]
    said = next((entry.text for entry in reversed(last.history.entries) if entry.kind == "reply"), "")
    words = set(words_of(said))
    others = [member for member in members if member is not last]
    named = [member for member in others if words.issuperset(words_of(member.persona.name)[-1:] or [""])]
    return min(named or others, key=lambda member: member.last_reply)
