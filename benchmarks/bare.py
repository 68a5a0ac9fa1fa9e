"""The library calls that one turn needs, one after another, with none of backchat's machinery."""

import json
import re
import time

import ctranslate2
import numpy as np
import onnxruntime
from faster_whisper.feature_extractor import FeatureExtractor
from llama_cpp import Llama
from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from piper import PiperConfig, PiperVoice
from tokenizers import Tokenizer

from benchmarks.contenders import published_voice

RATE = 16_000


def _session(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(path, options)


class Bare:
    def __init__(self, paths, settings):
        threads = settings.runtime.threads
        self._settings = settings
        self._mel = FeatureExtractor()
        self._turn = paths["turn"] and _session(paths["turn"], threads)
        self._whisper = ctranslate2.models.Whisper(
            str(paths["asr"]), compute_type="int8", intra_threads=threads
        )
        self._tokenizer = Tokenizer.from_file(str(paths["asr"] / "tokenizer.json"))
        self._llm = Llama(
            str(paths["llm"]), n_ctx=2048, n_threads=threads, n_threads_batch=threads, verbose=False
        )
        self._format = Jinja2ChatFormatter(self._llm.metadata["tokenizer.chat_template"], "", "")
        config = PiperConfig.from_dict(json.loads((paths["tts"] / "voice.json").read_text()))
        self._voice = PiperVoice(_session(published_voice(), threads), config)

    def turn(self, clip, history):
        """Return the seconds spent in each library. Spectrograms and the history's prefill are not timed."""
        seconds = {}

        def timed(name, call):
            time.sleep(0.05)  # lets the last library's threads stop spinning
            began = time.perf_counter()
            result = call()
            seconds[name] = time.perf_counter() - began
            return result

        if self._turn:
            window = np.pad(clip[-8 * RATE :], (max(0, 8 * RATE - len(clip)), 0))
            inputs = {"input_features": self._mel((window - window.mean()) / window.std(), padding=0)[None]}
            timed("turn", lambda: self._turn.run(None, inputs))
        mel = ctranslate2.StorageView.from_array(
            self._mel(np.pad(clip, (0, 10 * RATE - len(clip))), padding=0)[None]
        )
        task = [["<|startoftranscript|>", "<|notimestamps|>"]]
        [heard] = timed("asr", lambda: self._whisper.generate(mel, task, beam_size=1))
        text = self._tokenizer.decode(heard.sequences_ids[0]).strip()

        prompt = self._format(messages=[*history, {"role": "user", "content": text}]).prompt
        next(self._llm.generate(self._llm.tokenize(prompt[: prompt.rindex(text)].encode(), special=True)))
        clause = timed("llm", lambda: self._first_clause(self._llm.tokenize(prompt.encode(), special=True)))
        timed("tts", lambda: list(self._voice.synthesize(clause)))
        return seconds

    def _first_clause(self, prompt):
        """Up to the first punctuation mark, or four words."""
        text = ""
        for token in self._llm.generate(prompt, temp=0, repeat_penalty=self._settings.llm.repetition_penalty):
            text += self._llm.detokenize([token]).decode(errors="ignore")
            if re.search(r"[,.!?:;]", text) or len(text.split()) > 4 or token == self._llm.token_eos():
                return " ".join(text.split()[:4])
        return text
