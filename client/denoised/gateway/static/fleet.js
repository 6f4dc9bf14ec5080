// The panel of queues and workers, which also fills the list of models.

import { explain, readFleet } from "./api.js";
import { byId, element } from "./dom.js";

const REFRESH_MS = 2000;

export function watchFleet(key) {
  let timer;
  let latest = 0;

  async function refresh() {
    clearTimeout(timer);
    const turn = ++latest;
    const answer = document.hidden ? null : await readFleet(key()).catch((error) => ({ error }));
    if (turn !== latest) return; // the key has changed meanwhile
    if (answer?.error) showProblem(answer.error);
    else if (answer) show(answer);
    timer = setTimeout(refresh, REFRESH_MS);
  }

  byId("key").addEventListener("input", refresh);
  refresh();
}

function showProblem(error) {
  if (error.status === 401) byId("key-field").hidden = false;
  byId("fleet-note").textContent = explain(error);
  byId("queues").replaceChildren();
}

function show({ models, queues }) {
  const note = queues ? "" : "A tenant's key does not show the fleet.";
  byId("fleet-note").textContent = models.length ? note : "No worker is running.";
  byId("queues").replaceChildren(...(queues ?? []).map(queueView));
  const select = byId("model");
  const listed = Array.from(select.options, (option) => option.value);
  // A model stays listed while its workers restart, so that the choice does not jump.
  for (const { name, masks } of models.filter(({ name }) => !listed.includes(name))) {
    const option = new Option(name, name);
    option.toggleAttribute("data-masks", masks);
    select.add(option);
  }
}

function queueView(queue) {
  const figures = { Waiting: queue.waiting, Running: queue.running, "Tokens/s": Math.round(queue.tokens_per_s) };
  const figure = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", `${value}`));
  return element(
    "section",
    "queue",
    element("div", "", element("h3", "", queue.model?.name ?? "No model yet"), element("p", "quiet", `Queue ${queue.queue}`)),
    element("dl", "", ...Object.entries(figures).map(figure)),
    queue.workers.length ? element("ul", "", ...queue.workers.map(workerView)) : element("p", "quiet", "No workers"),
  );
}

function workerView(worker) {
  const facts = [worker.device, worker.dtype, `${worker.running} of ${worker.max_batch} jobs`];
  if (worker.draining) facts.push("draining");
  return element("li", "", worker.name, element("p", "quiet", facts.join(" · ")));
}
