// Calls to the gateway. Addresses are relative, so the page works under a proxy's path.

const FLEET_TIMEOUT_MS = 4000;

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) {
    if (/[^\x20-\x7e]/.test(key)) throw new Refusal("An API key has only ASCII characters.", 401);
    headers.Authorization = `Bearer ${key}`;
  }
  const response = await fetch(`playground/${path}`, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && !key) throw new Refusal("This gateway needs an API key.", 401);
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error?.message ?? `The gateway answered ${response.status}.`, response.status);
}

let tenantKey = null; // the last key that was refused the fleet

// A tenant's key gets the models, and no queues.
export async function readFleet(key) {
  const signal = AbortSignal.timeout(FLEET_TIMEOUT_MS);
  try {
    return await (await call(key === tenantKey ? "models" : "fleet", key, { signal })).json();
  } catch (error) {
    if (error.status !== 403 || key === tenantKey) throw error;
    tenantKey = key;
    return readFleet(key);
  }
}

// The frames of one run, of which the last has an `ending`. Aborting the signal closes the stream, which aborts the job.
export async function* run(request, key, signal) {
  const response = await call("run", key, { method: "POST", body: JSON.stringify(request), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Refusal("The connection closed before the output was complete.");
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const frame = JSON.parse(line.slice("data: ".length));
      if (frame.error) throw new Refusal(frame.error.message);
      yield frame;
    }
  }
}

export function explain(error) {
  if (error.name === "TimeoutError") return "The gateway does not answer.";
  if (!(error instanceof Refusal)) return "The gateway cannot be reached.";
  return error.message.replace(/^(sampling_params\.)?structured_outputs\.json/, "The schema");
}
