"""MOSS-TTS-Delay: a Qwen3 that writes 32 books of codes, each one step behind the one before."""
