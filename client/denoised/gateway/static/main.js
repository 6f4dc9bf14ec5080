// The form, and one run at a time.

import { Answer } from "./answer.js";
import { explain, run } from "./api.js";
import { byId, counted, element } from "./dom.js";
import { showKeyProblem, watchFleet } from "./fleet.js";
import { attach, attached, attachFiles, withFileName } from "./images.js";
import { Models } from "./models.js";

const EXAMPLE_SCHEMA = {
  type: "object",
  properties: { answer: { type: "string", minLength: 1, maxLength: 80 } },
  required: ["answer"],
  additionalProperties: false,
};

const CUTS = {
  max_new_tokens_reached: "Cut at the limit. Raise Tokens for more.",
  max_model_len_reached: "Cut: the model's context is full.",
  max_nfe_reached: "Cut at the worker's limit on steps.",
  max_repetition_run_reached: "Cut: the model kept repeating a token.",
  time_limit_reached: "Cut at the worker's time limit.",
};

const form = byId("form");
const models = new Models();
const key = () => byId("key").value.trim();
const numberIn = (id) => (byId(id).value ? byId(id).valueAsNumber : null);
const mode = () => form.elements.mode.value;
const tokensByMode = { chat: "128", infill: "20" };
let conversation = [];
let running = null; // {model, answer, controller}

function settings() {
  return {
    model: byId("model").value,
    max_tokens: numberIn("tokens"),
    temperature: numberIn("temperature"),
    accept_threshold: numberIn("threshold"),
    json_schema: byId("schema").value.trim() || null,
  };
}

// Bring everything that depends on the form, the models or the run up to date.
function render() {
  const turns = byId(`${mode()}-turns`);
  for (const name of Object.keys(tokensByMode)) {
    byId(name).hidden = byId(name).disabled = byId(`${name}-turns`).hidden = name !== mode();
  }
  models.show(mode());
  byId("hint").hidden = turns.hasChildNodes();
  byId("clear").hidden = Boolean(running) || !turns.hasChildNodes();
  byId("attach").hidden = mode() !== "chat" || !models.selected?.takes_images;
  byId("run").hidden = Boolean(running);
  byId("stop").hidden = !running;

  const { max_tokens, temperature, accept_threshold, json_schema } = settings();
  const applied = [
    max_tokens !== null && counted(max_tokens, "token"),
    temperature !== null && `temperature ${temperature}`,
    accept_threshold !== null && `threshold ${accept_threshold}`,
    json_schema && "with a schema",
  ];
  byId("applied").textContent = applied.filter(Boolean).join(" · ");
  showProgress();
}

function showProgress() {
  if (!running) return;
  const { answer, model } = running;
  if (!models.isCurrent) answer.showStatus("Waiting for the gateway…");
  else answer.showStatus(answer.hasBegun && !models.hasNoWorker(model) ? "Denoising…" : "Waiting for a worker…");
}

function summary(request, { tokens, steps, seconds, finish_reason, ignored }) {
  const facts = [`${counted(tokens, "token")} in ${counted(steps, "step")}`, `${seconds.toFixed(1)} s`];
  // Some models always fill a gap to its end, so a full gap need not be a cut one.
  const isFullGap = finish_reason === "max_new_tokens_reached" && request.suffix && !request.json_schema;
  if (isFullGap) facts.push("The gap is full. If its text is cut, raise Tokens.");
  else if (finish_reason in CUTS) facts.push(CUTS[finish_reason]);
  if (ignored.length) facts.push(`No effect on this model: ${ignored.join(", ")}`);
  return facts.join(" · ");
}

// Run a request, and return its text, whole or not. Returns null if it was refused: it then leaves no turn.
async function converse(request, ...question) {
  const answer = new Answer(request.prompt, request.suffix);
  const nodes = [...question, answer.node];
  const controller = new AbortController();
  byId(`${mode()}-turns`).append(...nodes);
  byId("history").scrollTop = 0; // its end: see style.css
  byId("problem").textContent = "";
  setRunning({ model: request.model, answer, controller });
  try {
    for await (const frame of run(request, key(), controller.signal)) {
      answer.add(frame);
      showProgress();
      if (!frame.ending) continue;
      answer.showStatus(summary(request, frame.ending));
      return frame.ending.text;
    }
  } catch (error) {
    if (controller.signal.aborted) answer.showStatus("Stopped");
    else if (answer.hasBegun) answer.showStatus(explain(error), { isProblem: true });
    else {
      if (error.status === 401) showKeyProblem(error, { focus: true });
      else byId("problem").textContent = withFileName(explain(error));
      for (const node of nodes) node.remove();
      return null;
    }
    return answer.textSoFar;
  } finally {
    setRunning(null);
  }
}

function setRunning(state) {
  const hadFocus = [byId("run"), byId("stop")].includes(document.activeElement);
  running = state;
  render();
  if (hadFocus) byId(running ? "stop" : "run").focus();
}

async function chat() {
  const box = byId("message");
  const [text, images] = [box.value, attached()];
  const parts = [...images.map(({ src }) => ({ type: "image_url", image_url: { url: src } })), { type: "text", text }];
  const messages = [...conversation, { role: "user", content: images.length ? parts : text }];
  box.value = "";
  byId("attached").replaceChildren();
  const content = await converse({ ...settings(), messages }, element("li", "user", ...images, text));
  if (content !== null) {
    conversation = [...messages, { role: "assistant", content }];
  } else {
    box.value = [text, box.value].filter(Boolean).join("\n");
    images.forEach(attach);
  }
}

function infill() {
  converse({ ...settings(), prompt: byId("before").value, suffix: byId("after").value || null });
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) ({ chat, infill })[mode()]();
});
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  if (event.ctrlKey || event.metaKey || (event.target.id === "message" && !event.shiftKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
});
form.addEventListener("input", ({ target }) => {
  if (target.name === "mode") byId("tokens").value = tokensByMode[mode()];
  if (target.id === "model") models.pick(mode(), target.value);
  if (target.id === "tokens") tokensByMode[mode()] = target.value;
  byId("problem").textContent = "";
  render();
});
// The browser cannot point at a wrong value in a closed box.
byId("settings").addEventListener("invalid", () => (byId("settings").open = true), { capture: true });
byId("example").addEventListener("click", () => {
  byId("schema").value = JSON.stringify(EXAMPLE_SCHEMA);
  byId("problem").textContent = "";
  render();
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attachFiles([...target.files]);
  target.value = "";
});
byId("stop").addEventListener("click", () => running?.controller.abort());
byId("clear").addEventListener("click", () => {
  if (mode() === "chat") conversation = [];
  byId(`${mode()}-turns`).replaceChildren();
  byId("problem").textContent = "";
  render();
  byId(mode()).querySelector("textarea").focus();
});

byId("tokens").value = tokensByMode[mode()];
render();
watchFleet(key, (list) => {
  models.update(list);
  render();
});
