"""Buy something from a game character. Needs only `websockets`, and `backchat serve` running.

    python npc_client.py "One lantern, please." --buy
    python npc_client.py "What did I just buy?"

Her answer goes to reply.wav, and her memory to memory.json, which the next run loads.
"""

import argparse
import json
import os
import sys
import wave
from pathlib import Path
from typing import Any

from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

NPC = "pedlar"
RATE = 24_000
PRICES = {"rope": 3, "lantern": 8, "map": 12}
CHARACTER = {
    "name": "Odile",
    "instructions": f"You are Odile, a pedlar. Your prices in coppers: {PRICES}. Answer in one sentence.",
    "actions": [
        {
            "name": "sell",
            "description": "Sell something that the customer has asked to buy.",
            "parameters": {
                "type": "object",
                "properties": {"item": {"enum": list(PRICES)}},
                "required": ["item"],
            },
        }
    ],
}


def send(socket: ClientConnection, kind: str, **fields: Any) -> None:
    socket.send(json.dumps({"type": kind, **fields}))


def read_until(socket: ClientConnection, until: str, audio: bytearray) -> dict[str, Any]:
    """Handle what the server sends, up to the first message of the type `until`."""
    while True:
        frame = socket.recv()
        if isinstance(frame, bytes):
            audio += frame[4:]  # the first four bytes are the reply's id
            continue
        message: dict[str, Any] = json.loads(frame)
        match message:
            case {"type": "reply.text", "at": at, "text": text}:
                print(f"{at:5.1f} s  {text}")
            case {"type": "reply.action", "call": call, "arguments": {"item": item}}:
                print(f"[sells: {item}]")
                # Without `respond=False`, an action that came with no words would get a second reply.
                send(socket, "action.result", call=call, result=f"paid {PRICES[item]} coppers", respond=False)
            case {"type": "error", "code": code, "message": reason}:
                sys.exit(f"{code}: {reason}")
        if message["type"] == until:
            return message


def visit(socket: ClientConnection, line: str, buy: bool, save: Path) -> bytearray:
    audio = bytearray()
    memory = json.loads(save.read_text("utf-8")) if save.exists() else None
    send(socket, "session.open", sample_rate=RATE)
    send(socket, "npc.open", npc=NPC, memory=memory, **CHARACTER)
    read_until(socket, "npc.ready", audio)

    send(socket, "player.say", npc=NPC, text=line, action="sell" if buy else None)
    if not read_until(socket, "reply.done", audio)["text"]:
        send(socket, "npc.speak", npc=NPC, text="There you are.")
        read_until(socket, "reply.done", audio)

    send(socket, "memory.get", npc=NPC)
    save.write_text(json.dumps(read_until(socket, "memory", audio)["memory"], indent=2), "utf-8")
    return audio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("line", help="what the player says")
    parser.add_argument("--buy", action="store_true", help="make her sell, as a shop's button would")
    parser.add_argument("--url", default="ws://127.0.0.1:8765", help="from the server's ready line")
    parser.add_argument("--output", default="reply.wav")
    parser.add_argument("--memory", type=Path, default=Path("memory.json"))
    options = parser.parse_args()

    token = os.environ.get("BACKCHAT_SERVER_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with connect(f"{options.url}/v1/npc", additional_headers=headers) as socket:
            audio = visit(socket, options.line, options.buy, options.memory)
    except (ConnectionError, WebSocketException) as error:
        sys.exit(f"cannot talk to `backchat serve` at {options.url}: {error}")
    with wave.open(options.output, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(audio)


if __name__ == "__main__":
    main()
