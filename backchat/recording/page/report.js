const audio = document.querySelector("audio");
const timeline = document.querySelector("#timeline");
const turns = [...document.querySelectorAll("article")];
const start = Number(document.querySelector("#player").dataset.start);
const seconds = Number(document.querySelector("#player").dataset.seconds);
const LEAD_IN = 0.3;

function playFrom(moment) {
  audio.currentTime = Math.max(0, moment);
  audio.play();
}

function follow() {
  document.querySelector("#cursor").style.left = `${(100 * audio.currentTime) / seconds}%`;
  const current = turns.findLast((turn) => turn.dataset.t - LEAD_IN <= start + audio.currentTime + 0.01);
  for (const turn of turns) turn.classList.toggle("playing", turn === current);
}

function animate() {
  follow();
  if (!audio.paused) requestAnimationFrame(animate);
}

timeline.addEventListener("click", (click) => {
  const { left, width } = timeline.getBoundingClientRect();
  playFrom((seconds * (click.clientX - left)) / width);
});
for (const turn of turns) {
  turn.querySelector("button").addEventListener("click", () => playFrom(turn.dataset.t - start - LEAD_IN));
}
audio.addEventListener("play", animate);
audio.addEventListener("seeked", follow);
