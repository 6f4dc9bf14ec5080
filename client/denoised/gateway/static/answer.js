// One answer: its steps, the slider that shows any of them, and its status line.

import { byId, element } from "./dom.js";

const REPLAY_MS = 3000;
const LONGEST_FRAME_MS = 400;

export class Answer {
  node = byId("answer").content.firstElementChild.cloneNode(true);
  #frames = []; // {step, settled, cells}; a cell is {text, step}, or null for a mask
  #slider = this.node.querySelector("input");
  #timer;
  #drawing = false;

  // `before` and `after` are the texts around a gap.
  constructor(before, after) {
    const [lead, tail] = this.node.querySelectorAll(".given");
    lead.textContent = before ?? "";
    tail.textContent = after ?? "";
    this.#slider.addEventListener("input", () => {
      clearInterval(this.#timer);
      this.#draw();
    });
    this.node.querySelector("button").addEventListener("click", () => this.#play());
  }

  get hasBegun() {
    return this.#frames.length > 0;
  }

  // The text up to the first mask or guess.
  get textSoFar() {
    const { cells = [], settled } = this.#frames.at(-1) ?? {};
    const end = cells.findIndex((cell, position) => !cell || position >= settled);
    return (end < 0 ? cells : cells.slice(0, end)).map((cell) => cell.text).join("");
  }

  showStatus(text, { isProblem = false } = {}) {
    const line = this.node.querySelector("[role=status]");
    if (line.textContent !== text) line.textContent = text; // or a screen reader repeats it
    line.className = isProblem ? "problem" : "quiet";
  }

  // A frame lists only the positions that have changed.
  add({ step, settled, length, changes, has_masks }) {
    const following = this.#slider.value === this.#slider.max;
    const last = this.#frames.at(-1);
    const cells = Array.from({ length }, (_, position) => last?.cells[position] ?? null);
    for (const [position, text] of changes) cells[position] = text === null ? null : { text, step };
    if (!last) this.#frames.push({ step: 0, cells: has_masks ? cells.map(() => null) : [] });
    if (last?.step === step) this.#frames.pop();
    this.#frames.push({ step, settled, cells });
    this.#slider.max = this.#frames.length - 1;
    if (following) this.#slider.value = this.#slider.max;
    this.node.querySelector(".replay").hidden = false;
    // Steps may come faster than the screen refreshes.
    if (!this.#drawing) requestAnimationFrame(() => this.#draw());
    this.#drawing = true;
  }

  #play() {
    clearInterval(this.#timer);
    this.#slider.value = 0;
    this.#draw();
    this.#timer = setInterval(() => {
      this.#slider.stepUp();
      this.#draw();
      if (this.#slider.value === this.#slider.max) clearInterval(this.#timer);
    }, Math.min(LONGEST_FRAME_MS, REPLAY_MS / this.#frames.length));
  }

  #draw() {
    this.#drawing = false;
    const frame = this.#frames[this.#slider.valueAsNumber];
    const steps = this.#frames.at(-1).step;
    const name = `Step ${frame.step} of ${steps}`;
    this.#slider.nextElementSibling.textContent = name;
    this.#slider.setAttribute("aria-valuetext", name);
    // An earlier step must not make the answer shorter, or the slider would move from under the pointer.
    const output = this.node.querySelector(".output");
    output.style.minHeight = frame === this.#frames.at(-1) ? "" : `${output.offsetHeight}px`;
    this.node
      .querySelector(".canvas")
      .replaceChildren(...frame.cells.map((cell, position) => (cell ? token(cell, position, frame, steps) : mask())));
  }
}

const mask = () => element("span", "mask");

function token(cell, position, frame, steps) {
  const node = element("span", "token", cell.text);
  node.classList.toggle("draft", position >= frame.settled);
  node.classList.toggle("fresh", cell.step === frame.step && frame.step < steps);
  node.style.setProperty("--when", (cell.step - 1) / Math.max(1, steps - 1));
  node.title = `Step ${cell.step}`;
  return node;
}
