// The list of characters, and which of them is selected.

import { element } from "./transcript.js";

const HUES = [45, 235, 150, 320, 95, 280, 10, 195];
// The default character, for a server whose character file is empty. It uses `agent.instructions`.
const PLAIN_AGENT = { character: "Agent", name: "Agent" };

export class Cast {
  facing = null;
  #members = new Map();
  #open = new Set();
  #keepsMany = true;
  #list;
  #send;
  #onFace;

  constructor(list, send, onFace) {
    this.#list = list;
    this.#send = send;
    this.#onFace = onFace;
    list.addEventListener("change", ({ target }) => this.#face(target.value));
  }

  member(npc) {
    return this.#members.get(npc) ?? { name: npc, hue: HUES[0] };
  }

  offer({ characters, npcs, has_llm }) {
    const offered = characters.length ? characters : [PLAIN_AGENT];
    this.#members = new Map(
      offered.map(({ character, name }, index) => [character, { name, hue: HUES[index % HUES.length] }]),
    );
    this.#open = new Set(npcs);
    // Without an LLM, each open character takes one of Moshi's few streams.
    this.#keepsMany = has_llm;
    const chosen = this.#members.has(this.facing) ? this.facing : offered[0].character;
    this.#list.replaceChildren(...offered.map(({ character }) => this.#choice(character, chosen)));
    this.#face(chosen);
  }

  #choice(npc, chosen) {
    const { name, hue } = this.member(npc);
    const radio = element("input", "unseen");
    Object.assign(radio, { type: "radio", name: "character", value: npc, checked: npc === chosen });
    const label = element("label", "", radio, element("b", "", name));
    if (name !== npc) label.append(" ", element("small", "", npc));
    label.style.setProperty("--hue", hue);
    return label;
  }

  #face(npc) {
    const left = this.facing;
    if (left !== npc && !this.#keepsMany && this.#open.delete(left)) this.#send("npc.close", { npc: left });
    if (!this.#open.has(npc)) this.#send("npc.open", { npc });
    this.#open.add(npc);
    this.facing = npc;
    this.#onFace(npc);
  }
}
