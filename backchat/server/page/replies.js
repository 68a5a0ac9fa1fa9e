// The active replies. Keeps their audio, words and visemes in sync with each other and with the server.

import { Playback } from "./playback.js";

export const SAMPLE_RATE = 24000;
const REPORT_MS = 200;

export class Replies {
  #context = new AudioContext({ sampleRate: SAMPLE_RATE });
  #replies = new Map();
  #send;

  constructor(send) {
    this.#send = send;
    setInterval(() => this.#keepUp(), REPORT_MS);
    // A browser allows sound only after a user gesture.
    for (const gesture of ["pointerup", "keydown", "click"]) {
      addEventListener(gesture, () => this.#context.resume(), { capture: true });
    }
  }

  get speaking() {
    return this.#audible().length > 0;
  }

  /** `line` is the reply's place in the transcript. */
  start(id, line) {
    const playback = new Playback(this.#context, this.#audible().at(-1)?.playback);
    this.#replies.set(id, { id, line, playback, cues: [], cut: false, done: false });
  }

  addAudio(id, samples) {
    const reply = this.#replies.get(id);
    if (reply && !reply.cut) reply.playback.add(samples);
  }

  follow(message) {
    const reply = this.#replies.get(message.reply);
    if (!reply) return;
    switch (message.type) {
      case "reply.words":
        return reply.line.addWords(message.words);
      case "reply.visemes":
        return reply.cues.push(...message.cues);
      case "reply.paused":
        reply.playback.pause();
        return this.#report(reply);
      case "reply.resumed":
        return reply.cut || reply.playback.resume();
      case "reply.done":
        reply.done = true;
        reply.text = message.text;
        if (message.interrupted || reply.cut || this.#context.state !== "running") this.#cut(reply);
    }
  }

  /** Stops playback now, without waiting for the server. */
  cutAll() {
    for (const reply of this.#replies.values()) this.#cut(reply);
  }

  /** Resets for a new session, whose reply ids start again. */
  forget() {
    this.cutAll();
    this.#replies.clear();
  }

  /** Highlights the word that is playing, and returns the current viseme. */
  animate() {
    const [reply] = this.#audible();
    if (!reply?.playback.sounding) return "sil";
    const seconds = reply.playback.seconds - (this.#context.outputLatency ?? 0);
    reply.line.light(seconds);
    return reply.cues.findLast((cue) => cue.at < seconds)?.viseme ?? "sil";
  }

  #audible() {
    return [...this.#replies.values()].filter(({ cut, done, playback }) => !cut && !(done && playback.drained));
  }

  #keepUp() {
    for (const reply of this.#replies.values()) {
      if (reply.done && reply.playback.drained) {
        reply.line.finish(reply.text);
        this.#replies.delete(reply.id);
      } else if (!reply.done && this.#context.state === "running") {
        this.#report(reply);
      }
    }
  }

  #cut(reply) {
    reply.cut = true;
    reply.playback.pause();
    reply.line.cut(reply.playback.seconds, reply.text);
    this.#report(reply);
    if (reply.done) this.#replies.delete(reply.id);
  }

  #report({ id, playback }) {
    this.#send("reply.played", { reply: id, seconds: playback.seconds });
  }
}
