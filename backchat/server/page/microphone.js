// The user's microphone, either always on or push-to-talk.

const STREAM = 1;
const HIGHEST_RATE = 48000;
// The device stays open between presses, since opening it takes long enough to lose a syllable.
const LINGER_MS = 30000;
const FAULTS = {
  NotAllowedError: "The microphone is blocked. Allow it in this site's settings, or type instead.",
  NotFoundError: "No microphone was found. Plug one in, or type instead.",
  NotReadableError: "The microphone could not be opened. Another program may be using it.",
};

export class Microphone {
  /** "off", "open" or "held". */
  mode = "off";
  /** From 0 to 1. */
  level = 0;
  #npc = null;
  #device = null;
  #opening = false;
  #lingering = 0;
  #connection;
  #onFault;

  constructor(connection, onFault) {
    this.#connection = connection;
    this.#onFault = onFault;
  }

  get live() {
    return this.mode !== "off" && this.#device !== null;
  }

  turnTo(npc) {
    this.#npc = npc;
    this.#announce();
  }

  async start(mode) {
    clearTimeout(this.#lingering);
    this.mode = mode;
    if (this.#opening) return;
    this.#opening = true;
    try {
      this.#device ??= await openDevice((block) => this.#pass(block), () => this.#lose());
      this.#announce();
    } catch (error) {
      this.mode = "off";
      this.#onFault(FAULTS[error.name] ?? error.message);
    }
    this.#opening = false;
    if (this.mode === "off") this.#close(); // released during the browser's permission prompt
  }

  stop() {
    if (this.live) this.#connection.send("player.done", { stream: STREAM });
    clearTimeout(this.#lingering);
    if (this.mode === "held") this.#lingering = setTimeout(() => this.#close(), LINGER_MS);
    else this.#close();
    this.mode = "off";
    this.level = 0;
  }

  #announce() {
    if (!this.live) return;
    this.#connection.send("player.listen", {
      npc: this.#npc,
      stream: STREAM,
      sample_rate: this.#device.rate,
      push_to_talk: this.mode === "held",
    });
  }

  #pass(block) {
    if (!this.live) return;
    const peak = block.reduce((most, sample) => Math.max(most, Math.abs(sample)), 0) / 32768;
    this.level = Math.max(Math.sqrt(peak), 0.85 * this.level);
    this.#connection.sendAudio(STREAM, block);
  }

  #lose() {
    this.stop();
    this.#close();
    this.#onFault("The microphone was disconnected.");
  }

  #close() {
    this.#device?.close();
    this.#device = null;
  }
}

async function openDevice(onBlock, onEnded) {
  if (!isSecureContext) throw new Error("A browser lends its microphone only to https or localhost pages.");
  const media = await navigator.mediaDevices.getUserMedia({
    audio: { echoCancellation: true, channelCount: 1 },
  });
  const [track] = media.getAudioTracks();
  // Capture runs at the device's own rate, since Firefox will not resample a microphone.
  const context = new AudioContext();
  const close = () => {
    track.stop();
    context.close();
  };
  try {
    await context.audioWorklet.addModule("capture.js");
    const stride = Math.ceil(context.sampleRate / HIGHEST_RATE);
    const capture = new AudioWorkletNode(context, "capture", {
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { stride },
    });
    capture.port.onmessage = ({ data }) => onBlock(data);
    context.createMediaStreamSource(media).connect(capture).connect(context.destination);
    track.onended = onEnded;
    return { rate: Math.round(context.sampleRate / stride), close };
  } catch (error) {
    close();
    throw error;
  }
}
