// The list of models, and which of them each mode uses.

import { byId, element } from "./dom.js";

const MODES = {
  chat: { trait: "chats", action: "chat", example: "HuggingFaceTB/SmolLM2-135M-Instruct" },
  infill: { trait: "fills_gaps", action: "fill a gap", example: "answerdotai/ModernBERT-base" },
};

export class Models {
  #known = new Map(); // a model stays listed while its workers restart, so that the choice does not jump
  #running = null; // their names, or null while the gateway does not say
  #picked = {}; // by hand, for each mode

  get selected() {
    return this.#known.get(byId("model").value);
  }

  get isCurrent() {
    return this.#running !== null;
  }

  hasNoWorker(name) {
    return this.#running?.includes(name) === false;
  }

  update(models) {
    this.#running = models?.map(({ name }) => name) ?? null;
    for (const model of models ?? []) {
      if (!this.#known.has(model.name)) byId("model").add(new Option(model.name, model.name));
      this.#known.set(model.name, model);
    }
  }

  pick(mode, name) {
    this.#picked[mode] = name;
  }

  // Select the mode's model, and say what to do if it will not serve.
  show(mode) {
    const { trait, action, example } = MODES[mode];
    const all = [...this.#known.values()];
    const able = all.filter((model) => model[trait]);
    const name = this.#picked[mode] ?? (able[0] ?? all[0])?.name ?? "";
    if (byId("model").value !== name) byId("model").value = name;

    const other = able.find((model) => !this.hasNoWorker(model.name));
    let note = [];
    if (this.#running && !other) {
      const command = element("code", "", `denoised worker --model ${example} --queue ${mode}`);
      note = [`No running model can ${action}. Start one, such as: `, command];
    } else if (other && !able.includes(this.selected)) {
      note = [`${name} cannot ${action}. Choose ${other.name}.`];
    } else if (this.hasNoWorker(name)) {
      note = [`No worker of ${name} is running. Wait for one, or choose ${other.name}.`];
    }
    // Writing the same note again would undo a selection of its command.
    const line = element("span", "", ...note);
    if (line.textContent !== byId("model-note").textContent) byId("model-note").replaceChildren(...line.childNodes);
  }
}
