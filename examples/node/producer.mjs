// A producer with only a Redis client and msgpack: add a command, then read its reply stream.
//
//   npm install && node producer.mjs "Why is the sky blue?"

import { randomUUID } from "node:crypto";
import { decode, encode } from "@msgpack/msgpack";
import { Redis } from "ioredis";

const PATIENCE_MS = 60_000; // a bare reader sets its own deadline

const url = process.env.DENOISED_REDIS_URL ?? "redis://localhost:6379";
const redis = new Redis(url.replace(/^unix:\/\//, ""), { lazyConnect: true });
redis.on("error", (error) => console.error(`Redis: ${error.message}`));
const { DENOISED_KEY_PREFIX = "denoised", DENOISED_QUEUE = "default" } = process.env;
const prefix = `${DENOISED_KEY_PREFIX}:{${DENOISED_QUEUE}}`;
const send = (command) => redis.xadd(`${prefix}:commands`, "*", "data", Buffer.from(encode(command)));

async function* events(rid) {
  for (let cursor = "0"; ; ) {
    const found = await redis.xreadBuffer("BLOCK", PATIENCE_MS, "STREAMS", `${prefix}:reply:${rid}`, cursor);
    if (!found) {
      await send({ type: "abort", rid });
      throw new Error("No worker answered in time.");
    }
    for (const [id, [, data]] of found[0][1]) {
      cursor = id.toString();
      yield decode(data);
    }
  }
}

const rid = randomUUID();
try {
  await redis.connect(); // a wrong URL fails here at once, and a later outage is retried
  await send({
    type: "generate",
    rid,
    input: { type: "chat", messages: [{ role: "user", content: process.argv[2] ?? "Hello!" }] },
    sampling_params: { temperature: 0, max_tokens: 64 },
    stream: true,
    stream_mode: "block_append",
  });
  for await (const event of events(rid)) {
    if (event.type === "error") throw new Error(event.message);
    if (event.type === "reply") break;
    process.stdout.write(event.text);
  }
  process.stdout.write("\n");
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  redis.disconnect();
}
