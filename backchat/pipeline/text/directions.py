"""Distinguishes a stage direction (*leans on the bar*) from emphasis (*really*)."""

import regex

# Gestures, which are unlikely to be emphasised speech.
_GESTURE = regex.compile(
    r"(?i)(?:(?:sigh|laugh|cough|chuckl|giggl|smil|smirk|wink|frown|gasp|groan|yawn|snort|scoff|whisper"
    r"|mutter|paus|blush|sniff|sniffl|grunt|growl|cackl|winc|gulp|chortl|snicker|grumbl|exhal|inhal|gestur"
    r"|squint|shudder)(?:s|es|ing)|nods|nodding|shrugs|shrugging|grins|grinning|sobs|sobbing)\b"
    r"|clear(?:s|ing) (?:\w+ )?throat"
)
# Words that count as a direction only when they are the whole of the marked text.
_MANNER = regex.compile(
    r"(?i)(?:(?:an? )?(?:long|short|brief|dramatic|deep) )?(?:pause|beat|sigh|laugh|laughter|cough|silence"
    r"|breath|aside|softly|quietly|loudly|angrily|sadly|nervously|excitedly|cheerfully|warmly|sarcastically)\W*"
)
# "Adjusts his hat", "She leans closer", "The old man spits": a verb in the third person.
_NARRATION = regex.compile(
    r"(?:\p{Lu}\p{Ll}+(?:s|ing)(?<!Thanks|This|Yes|Always|Perhaps|Sometimes|thing)\s\p{Ll}"
    r"|(?:He|She|They)\s"
    r"|(?!I\b|You\b|We\b|It\b|That\b|This\b)(?:\S+\s){1,3}(?!(?:is|was|has|does|this|his|us|as|yes)\b)"
    r"\p{Ll}+(?:s|ly)(?:\s|,))"
)
_SENTENCE_OVER = regex.compile(r"(?:\A|[\n.!?…。！？\"”])[ \t]*\Z")
_SUBJECT = regex.compile(r"(?i)\b(?:he|she|it|who|that|one|is|was|are|were|am|be|not|the|your|my|of)\s+\Z")


def is_direction(mark: str, body: str, before: str, after: str) -> bool:
    """`mark` opened `body`; `before` is the text spoken so far, and `after` the next visible character."""
    body = body.strip()
    if _GESTURE.match(body):
        return mark in "([" or not _SUBJECT.search(before)
    if mark in "([" and _MANNER.fullmatch(body):
        return True
    bold = len(mark) > 1
    stands_alone = _SENTENCE_OVER.search(before) and not (after.islower() or after in tuple(",.;:!?"))
    if bold or not stands_alone or body.endswith(("!", "?")):
        return False
    if _MANNER.fullmatch(body) or _GESTURE.search(body):
        return True
    is_remark = mark == "(" and body.endswith(".")
    return body[:1].islower() or (not is_remark and bool(_NARRATION.match(body)))
