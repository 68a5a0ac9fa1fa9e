// The socket to /v1/npc. It reconnects by itself, and resumes its session if the server still has it.

const HEADER_BYTES = 4;
const RETRY_MS = [250, 1000, 2000];
const TRY_AGAIN_LATER = 1013;

export class Connection {
  #socket = null;
  #token = "";
  #secret = null;
  #received = 0;
  #failures = 0;
  #refusals = 0;
  #ready = false;
  #sampleRate;
  #listener;

  /** `listener` has `onState(state)`, `onMessage(message)` and `onAudio(reply, samples)`. */
  constructor(sampleRate, listener) {
    this.#sampleRate = sampleRate;
    this.#listener = listener;
  }

  connect(token) {
    this.#token = token;
    const socket = (this.#socket = new WebSocket(this.#address("v1/npc").replace("http", "ws")));
    let opened = false;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      opened = true;
      this.#greet();
    };
    socket.onmessage = ({ data }) => (typeof data === "string" ? this.#read(data) : this.#hear(data));
    socket.onclose = async ({ code }) => {
      this.#ready = false;
      const state = code === TRY_AGAIN_LATER ? "full" : opened ? "lost" : await this.#whyRefused();
      this.#listener.onState(state);
      if (state === "locked") return;
      setTimeout(() => this.connect(token), RETRY_MS[this.#failures++] ?? RETRY_MS.at(-1));
    };
  }

  send(type, fields = {}) {
    if (this.#ready) this.#write(type, fields);
  }

  sendAudio(stream, samples) {
    if (!this.#ready || this.#socket.readyState !== WebSocket.OPEN) return;
    const frame = new ArrayBuffer(HEADER_BYTES + samples.byteLength);
    new DataView(frame).setUint32(0, stream, true);
    new Int16Array(frame, HEADER_BYTES).set(samples);
    this.#socket.send(frame);
  }

  #write(type, fields) {
    this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #greet() {
    if (this.#secret) {
      this.#write("session.resume", { secret: this.#secret, received: this.#received });
    } else {
      this.#received = 0;
      this.#write("session.open", { sample_rate: this.#sampleRate, resumable: true });
    }
  }

  #read(text) {
    const message = JSON.parse(text);
    // These two come from outside any session, so they do not count as received.
    if (message.code === "capacity") return;
    if (message.code === "resume_failed") {
      this.#secret = null;
      this.#listener.onMessage(message);
      this.#greet();
      return;
    }
    this.#received++;
    if (message.type === "session.ready") {
      this.#secret = message.secret;
      this.#failures = this.#refusals = 0;
      this.#ready = true;
      this.#listener.onState("ready");
    }
    this.#listener.onMessage(message);
  }

  #hear(frame) {
    this.#listener.onAudio(new DataView(frame).getUint32(0, true), new Int16Array(frame, HEADER_BYTES));
  }

  /** Finds out why the socket was refused. A browser hides that, but /metrics needs the same token. */
  async #whyRefused() {
    try {
      if ((await fetch(this.#address("metrics"))).status === 401) return "locked";
      const health = await fetch("healthz");
      // One refusal by a healthy server may only mean that it was still loading.
      if (health.ok) return ++this.#refusals > 1 ? "refused" : "connecting";
      return (await health.text()).trim() === "loading" ? "loading" : "lost";
    } catch {
      return "lost";
    }
  }

  #address(path) {
    const url = new URL(path, location.href);
    if (this.#token) url.searchParams.set("token", this.#token);
    return url.href;
  }
}
