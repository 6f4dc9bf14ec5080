// The panel of queues and workers, and the field for the key that opens it.

import { explain, readFleet } from "./api.js";
import { byId, element } from "./dom.js";

const REFRESH_MS = 2000;

// `onModels` gets the running models after each read, or null if the read failed.
export function watchFleet(key, onModels) {
  let timer;
  let latest = 0;

  async function refresh() {
    clearTimeout(timer);
    const turn = ++latest;
    const answer = document.hidden ? null : await readFleet(key()).catch((error) => ({ error }));
    if (turn !== latest) return; // the key has changed meanwhile
    if (answer) {
      show(answer);
      onModels(answer.models ?? null);
    }
    timer = setTimeout(refresh, REFRESH_MS);
  }

  byId("key").addEventListener("input", () => {
    byId("key-problem").textContent = "";
    refresh();
  });
  document.addEventListener("visibilitychange", refresh);
  byId("fleet").open = matchMedia("(min-width: 54rem)").matches;
  refresh();
}

export function showKeyProblem(error, { focus = false } = {}) {
  byId("key-field").hidden = false;
  if (byId("key-problem").textContent !== error.message) byId("key-problem").textContent = error.message;
  if (focus) byId("key").focus();
}

function show({ models, queues, error }) {
  let note = "";
  if (error?.status === 401) showKeyProblem(error);
  else if (error) note = explain(error);
  else if (!models.length) note = "No worker is running.";
  else if (!queues) note = "A tenant's key does not show the fleet.";
  if (!error) byId("key-problem").textContent = "";
  byId("fleet-note").textContent = note;
  byId("queues").replaceChildren(...(queues ?? []).map(queueView));
}

function queueView(queue) {
  const figures = { Waiting: queue.waiting, Running: queue.running, "Tokens/s": Math.round(queue.tokens_per_s) };
  if (queue.held_back) figures["Held back"] = queue.held_back;
  const figure = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", `${value}`));
  return element(
    "section",
    "queue",
    element("div", "", element("h2", "", queue.model?.name ?? "No model yet"), element("p", "quiet", `Queue ${queue.queue}`)),
    element("dl", "", ...Object.entries(figures).map(figure)),
    queue.workers.length ? element("ul", "", ...queue.workers.map(workerView)) : element("p", "quiet", "No workers"),
  );
}

function workerView(worker) {
  const facts = [worker.device, worker.dtype, `${worker.running} of ${worker.max_batch} jobs`];
  if (worker.draining) facts.push("draining");
  return element("li", "", worker.name, element("p", "quiet", facts.join(" · ")));
}
