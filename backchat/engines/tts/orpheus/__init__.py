"""Orpheus: a Llama that writes SNAC codes, seven tokens to a frame."""
