"""From an LLM's text to clauses for the voice."""

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from backchat.pipeline.text.clauses import MAX_CLAUSE_CHARS, ClauseSplitter
from backchat.pipeline.text.speakable import SpeakableText
from backchat.pipeline.voice.speech import join_clauses, split_words


def stream(pieces, first_clause_words=0):
    text, splitter = SpeakableText(), ClauseSplitter(first_clause_words)
    early = [clause for piece in pieces for clause in splitter.feed(text.feed(piece))]
    return early, splitter.feed(text.feed("", last=True)) + splitter.flush()


def clauses(text, first_clause_words=0):
    """The clauses of `text`, checked to be the same wherever a token ends."""
    cuttings = [list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]
    [result] = {tuple(early + late) for early, late in (stream(p, first_clause_words) for p in cuttings)}
    return list(result)


@pytest.mark.parametrize(
    "sentences",
    [
        ["It costs $12.75 today.", "Pay now."],
        ["Prof. Lind meets Mrs. Okoro at 4 p.m. on Friday.", "Be early."],
        ["J. R. R. Tolkien, Ph.D. or not, lived on St. Giles.", "So did I.", "Really."],
        ["Pi is 3.14, e.g. in version 1.2.3 at example.com today.", "No.", "It is No. 5."],
        ["Buy eggs, milk, etc. and come home.", "Well... maybe not.", "It was 1984.", "Go!"],
        ['"Who goes there?" he asked.', '"A friend."', "Fine?!", "Yes."],
        ["Das ist z.B. ca. 1.000 Euro wert.", "Über alles."],
        ["it is late.", "go home."],
        ["今天下雨。", "你带伞了吗？", "快回家！"],
        ["他说：「好。」", "我走了。"],
        ["आज बारिश है।", "घर जाओ।"],
        ["كيف حالك؟", "أنا بخير."],
    ],
)
def test_sentences_end_only_where_they_end(sentences):
    assert clauses(join_clauses(sentences)) == sentences


def test_no_space_is_needed_after_the_marks_of_other_scripts():
    assert stream("今天下雨。你带伞了吗？快回家！", 4) == (["今天下雨。", "你带伞了吗？"], ["快回家！"])
    assert clauses("आज बारिश है।घर जाओ।") == ["आज बारिश है।", "घर जाओ।"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The capital of France is Paris. It is big, old and grey.", ["The capital of France", "is Paris.", "It is big, old and grey."]),
        ("Sure, I can do that, gladly.", ["Sure,", "I can do that, gladly."]),
        ("It costs $12.75 today. Pay now.", ["It costs $12.75 today.", "Pay now."]),
        ("It weighs 1,200 kg at 10:30 sharp.", ["It weighs 1,200 kg", "at 10:30 sharp."]),
        ("Prof. Lind meets Mrs. Okoro at 4 p.m. on Friday.", ["Prof. Lind meets", "Mrs. Okoro at 4 p.m. on Friday."]),
        ("Go to the very old mill now.", ["Go to the very old", "mill now."]),
        ("Right this way", ["Right this way"]),
    ],
)  # fmt: skip
def test_the_first_clause_is_short_and_the_rest_are_sentences(text, expected):
    assert clauses(text, first_clause_words=4) == expected


@pytest.mark.parametrize("opening", ["Yes. ", "Well, ", ""])
def test_a_long_sentence_early_in_a_reply_comes_in_growing_parts(opening):
    long = "Many travellers have asked me about the old road that winds through the hills towards the distant sea."
    *early, last = clauses(f"{opening}{long} {long}", first_clause_words=3)
    assert len(early[1]) <= 3 * max(17, len(early[0])) and last == long
    assert clauses(f"{long} {long}") == [long, long]


def test_the_first_clause_leaves_before_its_sentence_ends():
    assert stream(["The", " capital", " of", " France", " is"], 4)[0] == ["The capital of France"]


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("## Steps\n- **Boil** water\n- Add _salt_", "Steps Boil water Add salt"),
        ("1. Boil water\r\n2. Add ***salt***\n\n---\n> Enjoy", "1. Boil water 2. Add salt Enjoy"),
        ("* one\n* two\n  + [x] three", "one two three"),
        ("| Item | Price |\n|---|:-:|\n| Ale | 3 |", "Item, Price, Ale, 3,"),
        ("See [the *map*](https://a.b/c_d) ![logo](x.png)now[1].", "See the map now."),
        ("Run `ls` ~~not~~ <b>now</b>.\n```sh\nrm x\n```\nDone.", "Run ls not now. Done."),
        ("It is -5 in C#, 2 * 3 = 6, 1 < 2 and my_name is #1.", "It is -5 in C#, 2 × 3 = 6, 1 < 2 and my name is #1."),
        ("Well done! 🎉", "Well done!"),
        ("Hi 👩‍👩‍👧 and 👍🏽 🇫🇷 ❤️ bye", "Hi and bye"),
        ("👍", ""),
        ("...", ""),
        ("", ""),
        ("<think>They want a sum.</think>It is nine.", "It is nine."),
        ("Yes. <think>Never closed. At all", "Yes."),
        ("<|channel>thought\nHmm.<channel|>It is nine.<|im_end|>", "It is nine."),
        ("*leans on the bar* What will it be?", "What will it be?"),
        ("*Adjusts his hat* Evening. *She turns away.*", "Evening."),
        ("Fine *sighs*, come in. (laughs) Sit. [long pause] _smiles_", "Fine, come in. Sit."),
        ("*The old man spits on the floor* No.", "No."),
        ("Go. *nods slowly and", "Go."),
        ("I *really* mean it. *Never* again. *No!* Stop.", "I really mean it. Never again. No! Stop."),
        ("He *laughs* at you. Read *The Hobbit*. *Paris*", "He laughs at you. Read The Hobbit. Paris"),
        ("*I told you so.* **Warning** Keep out.", "I told you so. Warning Keep out."),
        ("Paris (the capital) is big. (It has 2 million people.)", "Paris (the capital) is big. (It has 2 million people.)"),
        ("Oh <sigh> well. <laugh> Good one.", "Oh <sigh> well. <laugh> Good one."),
    ],
)  # fmt: skip
def test_only_words_are_spoken(text, spoken):
    assert join_clauses(clauses(text)) == spoken


PARTS = [*"*_`[]()<>#-|~!.,?\n ", "**", "```", "<think>", "</think>", "<laugh>", "](", "Dr.", "sighs", "He", "ok", "3", "。", "雨", "🙂"]  # fmt: skip
markup = st.lists(st.sampled_from(PARTS), max_size=25).map("".join)


@settings(max_examples=600)
@given(markup | st.text(max_size=30), st.sampled_from([0, 1, 4]))
def test_any_text_gives_the_same_clauses_however_it_arrives(text, first_clause_words):
    whole, by_character = (
        early + late for early, late in (stream(pieces, first_clause_words) for pieces in ([text], text))
    )
    assert whole == by_character
    for clause in whole:
        assert regex.search(r"[\p{L}\p{N}]", clause)
        assert not regex.search(r"[*_`\n]", clause)
        assert "".join(split_words(clause)) == clause


@given(
    st.lists(
        st.sampled_from(["the", "old", "mill,", "is", "shut.", "Why?", "Dr.", "4.5", "a" * 70]), max_size=150
    )
)
def test_plain_prose_loses_no_word_and_no_clause_is_endless(words):
    early, late = stream([" ".join(words)], first_clause_words=4)
    assert "".join(early + late).replace(" ", "") == "".join(words)
    assert all(len(clause) <= MAX_CLAUSE_CHARS + 1 for clause in early + late)
