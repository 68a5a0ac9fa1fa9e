"""What version 0.1.0 released. A test here fails when something goes or changes, and allows additions.

Add to these lists at a release, and never edit an entry to make a test pass.
tests/support/surface.py explains the notation.
"""

import json
import re
import tomllib
from operator import attrgetter
from typing import get_args, get_type_hints

import pytest

import backchat
import backchat.testing
from backchat import events
from backchat.agent.messages.observations import Observation
from backchat.api.request import GenerateKwargs
from backchat.cli.app import app
from backchat.config.loading import given_in
from backchat.recording.tags import TAGS
from backchat.server.npc import schema
from tests.support import surface
from tests.support.paths import ROOT
from tests.support.requests import get, status_of
from tests.support.serving import fake_server

EXPORTS = "Agent Audio BackchatError Conversation Generation InputError Llm Orpheus Settings Speech bake events load_settings"
CALLS = {
    "Agent": "settings= * on_notice=",
    "Agent.talk": "* input= output= microphone= text_stages= speech_stages= tools= record=",
    "Audio": "samples rate",
    "Audio.resampled": "rate",
    "Conversation.expect": "... *",
    "Conversation.finish": "",
    "Conversation.reset_duplex": "",
    "Conversation.say": "text",
    "Generation": "text tokens_generated prefill_time_ms generation_time_ms tokens_per_sec prompt_tokens finish_reason",
    "Llm": "settings= * on_notice=",
    "Llm.generate": "async prompt **",
    "Llm.logits": "async prompt * system= raw=",
    "Llm.stream": "prompt **",
    "Orpheus": "settings= * on_notice=",
    "Orpheus.frames": "text",
    "Speech": "audio text= words= visemes= cut_short=",
    "events.Delay": "total recogniser llm voice waiting",
    "bake": "async file folder settings= * audio= on_progress= on_notice= **",
    "load_settings": "overrides= * config= preset=",
    "testing.assert_rerun": "recording settings= * max_word_error= max_delay= max_slowdown= same_turns= same_replies= trust=",
}
ATTRIBUTES = {
    "Agent": "__aenter__ __aexit__",
    "Audio": "rate samples seconds",
    "Conversation": "__aiter__ __anext__ level muted",
    "Generation": "finish_reason generation_time_ms prefill_time_ms prompt_tokens text tokens_generated tokens_per_sec",
    "Llm": "__aenter__ __aexit__",
    "Orpheus": "__aenter__ __aexit__",
    "Speech": "audio cut_short text visemes words",
}
BAKE_RESULT = "made problems results skipped total"
GENERATION_OPTIONS = "system raw stop seed temperature top_p top_k repetition_penalty max_tokens"
EVENT_EXPORTS = "Delay DuplexReset Error Event Notice ReplyAction ReplyDone ReplyPaused ReplyResumed ReplyStarted ReplyText UserSpeaking UserTurn"
EVENTS = {
    "UserSpeaking": ("user.speaking", "t player speaking * npc= id="),
    "UserTurn": ("user.turn", "t player text start end continues= * npc= id="),
    "ReplyStarted": ("reply.started", "t reply character delay * npc= id="),
    "ReplyText": ("reply.text", "t reply text at * npc= id="),
    "ReplyPaused": ("reply.paused", "t reply * npc= id="),
    "ReplyResumed": ("reply.resumed", "t reply at * npc= id="),
    "ReplyAction": ("reply.action", "t reply call name arguments * npc= id="),
    "ReplyDone": (
        "reply.done",
        "t reply text heard interrupted underruns prompt_tokens= tokens_generated= prefill_time_ms= generation_time_ms= tokens_per_sec= first_audio_ms= out_of_tokens= * npc= id=",
    ),
    "SceneDone": ("scene.done", "t scene * npc= id="),
    "DuplexReset": ("duplex.reset", "t character reason steps * npc= id="),
    "Notice": ("notice", "t message * npc= id="),
    "Error": ("error", "t code message reply= * npc= id="),
}
REPLICA_ARGUMENTS = "preset config settings record"

COMMANDS = {
    "backchat": "--version",
    "backchat talk": "--input= --output= --type --record= --json --config= --preset= --set=",
    "backchat serve": "--host= --port= --characters= --parent= --store= --ray --record= --config= --preset= --set=",
    "backchat replay": "<1> --output= --report= --json --from= --to= --rerun --trust --record= --max-word-error= --max-delay= --max-slowdown= --same-turns --same-replies --config= --preset= --set=",
    "backchat say": "<1> --output= --config= --preset= --set=",
    "backchat generate": "<1> --system= --raw --seed= --temperature= --top-p= --max-tokens= --stop= --json --batch= --output= --audio --config= --preset= --set=",
    "backchat demo": "--output= --json --config= --preset= --set=",
    "backchat bench": "--script= --turns= --callers= --json --config= --preset= --set=",
    "backchat doctor": "--config= --preset= --set=",
    "backchat models": "",
    "backchat models pull": "--config= --preset= --set=",
    "backchat models list": "--config= --preset= --set=",
}
SETTINGS = {
    "agent": "instructions first_clause_words",
    "asr": "model language hints device",
    "turn": "model threshold min_wait max_wait max_length patience interruptions push_to_talk muted wake_words follow_up",
    "llm": "temperature top_p top_k repetition_penalty seed device context slots gpu_layers threads cache_type_k cache_type_v flash_attention prefill_chunk model config url api_key max_tokens cache_mb precision",
    "tts": "temperature top_p top_k repetition_penalty seed device context slots gpu_layers threads cache_type_k cache_type_v flash_attention prefill_chunk engine model voice voices speed codec codec_device trim_head",
    "duplex": "mode model improvise device slots temperature top_k text_temperature text_top_k seed max_steps max_lag",
    "audio": "input output latency buffer echo_cancellation",
    "server": "host port characters store token allow_anyone origins certificate private_key max_connections max_characters grace drain patience",
    "ray": "min_replicas max_replicas load gpus",
    "record": "stages",
    "runtime": "threads model_dir max_memory_gb timeout",
}
CHOICES = {
    "llm.cache_type_k": "f32 f16 bf16 q8_0 q4_0",
    "llm.cache_type_v": "f32 f16 bf16 q8_0 q4_0",
    "llm.flash_attention": "auto on off",
    "llm.precision": "q8_0 f16 f32",
    "tts.cache_type_k": "f32 f16 bf16 q8_0 q4_0",
    "tts.cache_type_v": "f32 f16 bf16 q8_0 q4_0",
    "tts.flash_attention": "auto on off",
    "tts.engine": "piper orpheus moss",
    "duplex.mode": "off alone chain",
}
PRESETS = "cpu gpu duplex chain"

EXTRAS = "orpheus moshi postgres ray dev"
MAKE_TARGETS = """
    talk serve demo test test-slow test-wheel test-clients lint schema portaudio test-packages bench bench-delay
    bench-server bench-soak bench-recording bench-manners bench-generate bench-orpheus bench-gpu bench-memory
"""
FILES = """
    backchat/__main__.py benchmarks/chart.py Dockerfile deploy/rayservice.yaml docs/npc.schema.json
    examples/conversation.py examples/custom_stage.py examples/npc_client.py examples/godot/project.godot
    examples/godot/addons/backchat/character.gd examples/godot/addons/backchat/connection.gd
    examples/godot/addons/backchat/microphone.gd examples/godot/addons/backchat/reply.gd
    examples/godot/addons/backchat/server.gd
"""

HTTP_ROUTES = "/ /healthz /metrics"
SOCKET_ROUTES = "/v1/npc /v1/realtime"
METRICS = "connections suspended_sessions characters tasks refused_total errors_total turns_total replies_total tokens_total underruns_total first_audio_seconds"
CLIENT_MESSAGES = {
    "session.open": "id= sample_rate= encoding= lead= lexicon= resumable= world=",
    "session.resume": "id= secret received=",
    "npc.open": "name= instructions= voice= speed= actions= lexicon= text_only= priority= id= npc character= memory= world=",
    "npc.update": "name= instructions= voice= speed= actions= lexicon= text_only= priority= id= npc",
    "npc.close": "id= npc",
    "player.say": "id= npc text text_only= player= action=",
    "player.listen": "id= npc stream sample_rate encoding= player= push_to_talk=",
    "player.done": "id= stream",
    "player.leave": "id= stream",
    "npc.context": "id= npc text key=",
    "npc.prompt": "id= npc text text_only= action= priority=",
    "npc.speak": "id= npc text text_only= priority=",
    "npc.stop": "id= npc=",
    "npc.pause": "id= npc=",
    "npc.resume": "id= npc=",
    "scene.open": "id= scene npcs text= turns=",
    "scene.close": "id= scene",
    "reply.played": "id= reply seconds",
    "action.result": "id= call result respond=",
    "memory.get": "id= npc",
}
SERVER_MESSAGES = {
    "user.speaking": "t player speaking npc= id=",
    "user.turn": "t player text start end continues= npc= id=",
    "reply.started": "t reply character delay sample_rate encoding npc= id=",
    "reply.text": "t reply text at npc= id=",
    "reply.paused": "t reply npc= id=",
    "reply.resumed": "t reply at npc= id=",
    "reply.action": "t reply call name arguments npc= id=",
    "reply.done": "t reply text heard interrupted underruns prompt_tokens= tokens_generated= prefill_time_ms= generation_time_ms= tokens_per_sec= first_audio_ms= out_of_tokens= stored= npc= id=",
    "scene.done": "t scene npc= id=",
    "duplex.reset": "t character reason steps npc= id=",
    "notice": "t message npc= id=",
    "error": "t code message reply= npc= id=",
    "session.ready": "t sample_rate encoding secret grace has_llm has_store voices characters npcs npc= id=",
    "npc.ready": "t name restored= npc= id=",
    "reply.visemes": "t reply cues npc= id=",
    "reply.words": "t reply words npc= id=",
    "memory": "t memory npc= id=",
}


def under(path, shape):
    return {path + rest: names for rest, names in shape.items()}


# Recordings: each observation's tag, and the stored names of its fields at every depth.
ENTRY = {
    "": "kind text speaker key call id",
    ".kind": "'line' 'note' 'reply' 'action'",
    ".call": "name arguments result",
}
MEMORY = {
    "": "summary leaving entries",
    **under(".leaving", ENTRY),
    **under(".entries", ENTRY),
}
PERSONA = {
    "": "instructions name voice speed lexicon medium options awaits_results background",
    ".medium": "'speech' 'captions' 'text'",
    ".options": "actions allowed required max_tokens",
    ".options.actions": "name description parameters",
}
USAGE = {
    "": "prompt_tokens generated_tokens prefill_seconds generation_seconds ran_out",
}
STORED = {
    "CharacterOpened": "character persona memory rewinds",
    **under("CharacterOpened.persona", PERSONA),
    **under("CharacterOpened.memory", MEMORY),
    "CharacterChanged": "character persona",
    **under("CharacterChanged.persona", PERSONA),
    "CharacterClosed": "character",
    "SceneOpened": "scene members turns id",
    "SceneClosed": "scene",
    "MicrophoneOpened": "microphone player character push_to_talk answered turn id",
    "MicrophoneClosed": "microphone",
    "TurnEnded": "microphone",
    "TurnAbandoned": "microphone",
    "InputEnded": "",
    "NamesExpected": "names",
    "ReplyAsked": "character cue player script persona id",
    **under("ReplyAsked.cue", ENTRY),
    **under("ReplyAsked.persona", PERSONA),
    "EntryAdded": "character entry before",
    **under("EntryAdded.entry", ENTRY),
    "EntryRemoved": "character entry",
    "MemoryMerged": "character base theirs",
    **under("MemoryMerged.base", MEMORY),
    **under("MemoryMerged.theirs", MEMORY),
    "ActionAnswered": "character call result respond id",
    "Stopped": "character",
    "Held": "character held",
    "PlaybackReported": "reply seconds final",
    "FrameHeard": "microphone until speech_probability",
    "GapPassed": "microphone offset",
    "Transcribed": "microphone text error",
    "EndingJudged": "microphone until probability",
    "EndingWeighed": "microphone text ending",
    "EndingWeighed.ending": "stop comma",
    "ClauseWritten": "reply text usage",
    **under("ClauseWritten.usage", USAGE),
    "SpeechWritten": "reply seconds text words",
    "SpeechWritten.words": "text start end",
    "ActionWritten": "reply call",
    "ActionWritten.call": "name arguments result",
    "GenerationEnded": "reply error too_long usage",
    **under("GenerationEnded.usage", USAGE),
    "ContextFilled": "character entries",
    "Summarised": "character summary entries",
    "Played": "reply seconds finished underruns",
    "Improvised": "character word",
    "FellSilent": "character",
    "StartedAfresh": "character reason steps",
    "Trouble": "message",
    "StageFailed": "code message character",
}


def missing(released, current):
    return [name for name in released.split() if name not in current]


def missing_by_key(released, current):
    """Each key that has gone, and each name that has gone from a key."""
    gone = [key for key in released if key not in current]
    return gone + [
        f"{key} {name}" for key in released if key in current for name in missing(released[key], current[key])
    ]


def only_broken(problems):
    return {name: found for name, found in problems.items() if found}


def test_the_exported_names():
    assert missing(EXPORTS, [n for n in backchat.__all__ if hasattr(backchat, n)]) == []
    assert "assert_rerun" in backchat.testing.__all__
    assert issubclass(backchat.InputError, backchat.BackchatError)


def test_every_released_call_still_fits():
    current = {name: surface.parameters(attrgetter(name)(backchat)) for name in CALLS}
    assert only_broken({name: surface.broken_calls(CALLS[name], current[name]) for name in CALLS}) == {}
    assert missing(GENERATION_OPTIONS, get_type_hints(GenerateKwargs)) == []


def test_the_attributes_of_the_exported_classes():
    current = {name: surface.attributes(getattr(backchat, name)) for name in ATTRIBUTES}
    assert missing_by_key(ATTRIBUTES, current) == []
    assert missing(BAKE_RESULT, surface.attributes(get_type_hints(backchat.bake)["return"])) == []


def test_the_events_and_their_fields():
    assert missing(EVENT_EXPORTS, events.__all__) == []
    for name, (tag, parameters) in EVENTS.items():
        kind = getattr(events, name)
        assert kind.type == tag and kind in get_args(events.Event) and callable(kind.to_dict)
        assert surface.broken_calls(parameters, surface.parameters(kind)) == [], name


def test_the_ray_entry_point_and_its_arguments():
    from backchat.server.replica import build  # Ray takes a second to import

    [model] = [hint for name, hint in get_type_hints(build).items() if name != "return"]
    assert missing(REPLICA_ARGUMENTS, model.model_fields) == []
    assert [name for name, field in model.model_fields.items() if field.is_required()] == []


def test_the_commands_and_their_flags():
    assert missing_by_key(COMMANDS, surface.commands(app)) == []


def test_the_settings():
    settings = backchat.load_settings()
    current = {name: type(section).model_fields for name, section in settings}
    assert missing_by_key(SETTINGS, current) == []


def test_each_setting_has_its_variable(monkeypatch):
    defaults = backchat.load_settings()
    for key in (f"{section}.{name}" for section, names in SETTINGS.items() for name in names.split()):
        default = attrgetter(key)(defaults)
        with monkeypatch.context() as patch:
            patch.setenv(
                f"BACKCHAT_{key.replace('.', '_').upper()}", "" if default in (None, ()) else str(default)
            )
            assert key in given_in(backchat.load_settings())


def test_the_presets_and_the_values_that_settings_choose_from():
    for preset in PRESETS.split():
        assert isinstance(backchat.load_settings(preset=preset), backchat.Settings)
    for key, values in CHOICES.items():
        assert [
            attrgetter(key)(backchat.load_settings({key: value})) for value in values.split()
        ] == values.split()


def test_the_program_its_extras_and_the_files_that_the_docs_name():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert "backchat" in project["scripts"]
    assert missing(EXTRAS, project["optional-dependencies"]) == []
    assert [name for name in FILES.split() if not (ROOT / name).is_file()] == []


def test_the_make_targets():
    rules = re.findall(r"^([\w -]+):(?!=)", (ROOT / "Makefile").read_text("utf-8"), re.M)
    assert missing(MAKE_TARGETS, " ".join(rules).split()) == []


async def test_the_routes_and_the_metrics():
    async with fake_server() as server:
        assert [path for path in HTTP_ROUTES.split() if (await get(server, path)).status_code != 200] == []
        assert [path for path in SOCKET_ROUTES.split() if await status_of(server.url + path) != 101] == []
        metrics = (await get(server, "/metrics")).text
    assert missing(METRICS, re.findall(r"^# TYPE backchat_(\w+)", metrics, re.M)) == []


@pytest.mark.parametrize("source", ["the code", "docs/npc.schema.json"])
def test_the_npc_messages_and_their_fields(source):
    document = schema.document() if source == "the code" else json.loads((ROOT / source).read_text("utf-8"))
    client, server = surface.messages(document, "client"), surface.messages(document, "server")
    # A client's field may become optional, and a server's may become certain.
    accepted = {kind: names + [name.rstrip("=") for name in names] for kind, names in client.items()}
    sent = {kind: names + [f"{name}=" for name in names] for kind, names in server.items()}
    assert missing_by_key(CLIENT_MESSAGES, accepted) == missing_by_key(SERVER_MESSAGES, sent) == []
    required = {
        kind: " ".join(name for name in client[kind] if not name.endswith("=")) for kind in CLIENT_MESSAGES
    }
    assert missing_by_key(required, {kind: names.split() for kind, names in CLIENT_MESSAGES.items()}) == []


def stored_today():
    return [row for kind, tag in TAGS.items() for row in surface.stored(tag, kind)]


def test_every_observation_has_a_tag_of_its_own():
    assert set(get_args(Observation)) - set(TAGS) == set()
    assert len(set(TAGS.values())) == len(TAGS)


def test_recordings_keep_their_tags_and_stored_names():
    current = {tag: [] for tag in TAGS.values()}
    for path, name, _ in stored_today():
        current.setdefault(path, []).append(name)
    assert missing_by_key(STORED, current) == []


def test_a_stored_field_that_old_recordings_lack_has_a_default():
    required = [(path, name) for path, name, needed in stored_today() if needed and path in STORED]
    assert (
        required and [f"{path}.{name}" for path, name in required if name not in STORED[path].split()] == []
    )


@pytest.mark.parametrize(
    ("current", "fits"),
    [
        ("a b= * c= **", True),
        ("a= b= d= * e= c= **", True),
        ("a b= c= **", True),
        ("a * c= **", False),
        ("a b * c= **", False),
        ("a * b= c= **", False),
        ("a d= b= * c= **", False),
        ("a b= * c= d **", False),
        ("a b= * c=", False),
        ("async a b= * c= **", False),
    ],
)
def test_the_comparison_of_parameters_allows_only_additions(current, fits):
    assert (surface.broken_calls("a b= * c= **", current) == []) == fits
