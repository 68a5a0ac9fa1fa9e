"""The peer: Hugging Face's speech-to-speech on backchat's models, tuned for speed.

It serves the Realtime protocol, and runs in its own environment. It has no Piper backend, so this
process also serves Piper as the OpenAI speech endpoint that it can use.
"""

import argparse
import json
import sys
import threading
from functools import partialmethod
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution

import nltk
import soxr
import torch
from faster_whisper import WhisperModel
from openai.resources.chat import Completions
from piper import PiperVoice

from backchat.cli.caller import MAX_TOKENS

HOST = "127.0.0.1"
# As for the tuned Pipecat: the wait after a turn that sounds unfinished.
TUNED_WAIT_MS = 600
# Its own rate. Its resampler runs far slower than real time on Piper's 22,050 Hz.
VOICE_RATE = 16_000


def serve_voice(voice: PiperVoice) -> str:
    class Speech(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Type", "audio/pcm")
            self.end_headers()
            try:
                for sentence in voice.synthesize(request["input"]):
                    self.wfile.write(
                        soxr.resample(sentence.audio_int16_array, sentence.sample_rate, VOICE_RATE).tobytes()
                    )
            except ConnectionError:
                return  # the reply was interrupted

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer((HOST, 0), Speech)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{HOST}:{server.server_port}/v1"


def avoid_downloads() -> None:
    """It fetches Silero and Punkt's tables from GitHub. Use Silero's wheel, and Punkt without tables."""
    silero = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    torch.hub.load = lambda *_, **__: (torch.jit.load(str(silero)).eval(), None)
    nltk.download = lambda *_, **__: False
    nltk.sent_tokenize = nltk.tokenize.PunktSentenceTokenizer().tokenize


def tune_libraries(threads: int) -> None:
    """It has no settings for these."""
    WhisperModel.__init__ = partialmethod(WhisperModel.__init__, cpu_threads=threads)
    WhisperModel.transcribe = partialmethod(WhisperModel.transcribe, temperature=0)
    Completions.create = partialmethod(Completions.create, max_tokens=MAX_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whisper", required=True, help="a CTranslate2 Whisper folder")
    parser.add_argument("--voice", required=True, help="a Piper .onnx file")
    parser.add_argument("--smart-turn", required=True, help="a Smart Turn .onnx file")
    parser.add_argument("--llm-url", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    avoid_downloads()
    tune_libraries(args.threads)
    voice = PiperVoice.load(args.voice)
    settings = {
        "host": HOST,
        "port": args.port,
        "log_level": "warning",
        "torch_num_threads": 1,
        "smart_turn_model_path": args.smart_turn,
        "speculative_reopen_ms": 0,
        "smart_turn_max_wait_ms": TUNED_WAIT_MS,
        "smart_turn_incomplete_delay_ms": 0,
        "stt": "faster-whisper",
        "faster_whisper_stt_model_name": args.whisper,
        "faster_whisper_stt_device": "cpu",
        "faster_whisper_stt_compute_type": "int8",
        "enable_live_transcription": False,
        "llm_backend": "chat-completions",
        "model_name": "local",
        "responses_api_base_url": args.llm_url,
        "responses_api_api_key": "none",
        "stream_batch_sentences": 1,
        "tts": "openai",
        "openai_tts_base_url": serve_voice(voice),
        "openai_tts_api_key": "none",
        "openai_tts_sample_rate": VOICE_RATE,
    }
    # It binds what avoid_downloads replaces when it is imported.
    from speech_to_speech import cli

    sys.argv[1:] = ["serve", *(f"--{name}={value}" for name, value in settings.items())]
    cli.main()


if __name__ == "__main__":
    main()
