"""Whisper. It runs on onnxruntime by default, and on CTranslate2 for a GPU or a large model."""
