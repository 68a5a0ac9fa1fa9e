"""A long reply and an action that many tests use, and a reader of saved memories."""

from backchat.pipeline.actions import Call

MONTHS = "January February March April May June July August September October November December"
SELL = {"name": "sell", "parameters": {"type": "object", "properties": {"item": {"type": "string"}}}}
ALE = Call("sell", '{"item":"ale"}')


def said(memory):
    return [entry.get("text") for entry in memory.get("entries", [])]
