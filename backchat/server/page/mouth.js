// An animated mouth that interpolates between the 15 Oculus visemes.

// Each shape is: half the width, how far each lip opens, how far the corners lift, how much shows
// of each row of teeth, and how high the tongue is.
const FEATURES = ["width", "upper", "lower", "smile", "upperTeeth", "lowerTeeth", "tongue"];
const SHAPES = {
  sil: [25, -6, 6, 4, 0, 0, 0],
  PP: [20, -2, 2, 0, 0, 0, 0],
  FF: [25, 4, 4, 0, 9, 0, 0],
  TH: [25, 5, 10, 0, 5, 0, 14],
  DD: [26, 5, 12, 1, 5, 3, 10],
  kk: [26, 6, 16, 1, 4, 3, 6],
  CH: [19, 8, 11, -1, 8, 8, 0],
  SS: [29, 4, 9, 2, 6, 6, 0],
  nn: [25, 4, 11, 1, 4, 0, 9],
  RR: [17, 6, 11, -1, 4, 0, 4],
  aa: [27, 9, 29, 0, 6, 0, 10],
  E: [31, 6, 18, 2, 6, 3, 7],
  ih: [33, 4, 13, 3, 5, 4, 0],
  oh: [18, 11, 23, -5, 3, 0, 7],
  ou: [11, 7, 13, -3, 0, 0, 0],
};
const GLIDE_MS = 30;

export class Mouth {
  #shape = [...SHAPES.sil];
  #movedAt = 0;
  #face;

  constructor(face) {
    this.#face = face;
  }

  move(viseme, nowMs) {
    const target = SHAPES[viseme] ?? SHAPES.sil;
    const step = 1 - Math.exp((this.#movedAt - nowMs) / GLIDE_MS);
    this.#movedAt = nowMs;
    const resting = this.#shape.every((value, index) => Math.abs(target[index] - value) < 0.01);
    if (resting && this.#face.dataset.viseme === viseme) return;
    this.#face.dataset.viseme = viseme;
    this.#shape = this.#shape.map((value, index) => value + (target[index] - value) * step);
    this.#draw(Object.fromEntries(FEATURES.map((feature, index) => [feature, this.#shape[index]])));
  }

  #draw({ width, upper, lower, smile, upperTeeth, lowerTeeth, tongue }) {
    const set = (id, name, value) => this.#face.getElementById(id).setAttribute(name, value);
    const corner = -smile;
    // Dropped corners make the mouth round, and raised ones pointed.
    const bulge = width * Math.min(1, 0.75 - smile / 12);
    const lip = (middle, side) => {
      const handle = (4 * middle - corner) / 3;
      return `C${-side * bulge} ${handle} ${side * bulge} ${handle} ${side * width} ${corner}`;
    };
    set("mouth", "d", `M${-width} ${corner}${lip(-upper, 1)}${lip(lower, -1)}Z`);
    set("upper-teeth", "y", upperTeeth - upper - 30);
    set("lower-teeth", "y", lower - lowerTeeth);
    set("tongue", "cy", lower + 12 - tongue);
  }
}
