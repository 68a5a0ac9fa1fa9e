"""The copy of a Piper voice that opens sooner."""

import json
from dataclasses import replace

import numpy as np
import onnxruntime
from piper import PiperConfig

from backchat.config.settings import TtsSettings
from backchat.engines.tts.piper import files
from backchat.engines.tts.piper.network import Network


def test_it_has_the_same_name_and_sound_and_is_not_optimised_again(store):
    folder = files.fetch(store, TtsSettings())
    copy = files.optimised(store, folder)
    assert copy != folder and files.name_of_voice(copy) == files.name_of_voice(folder)

    config = PiperConfig.from_dict(json.loads((copy / files.CONFIG).read_text(encoding="utf-8")))
    plain, quick = (Network(f, replace(config, noise_scale=0, noise_w_scale=0), 2) for f in (folder, copy))
    level = quick.session.get_session_options().graph_optimization_level
    assert level == onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected, sound = (
        n.vocode(n.encode([1, 0, 20, 0, 59, 0, 2], 1.0, None), 0, 2000) for n in (plain, quick)
    )
    np.testing.assert_allclose(sound, expected, atol=1e-5)
