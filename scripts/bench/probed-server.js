// The server, in a process that overheads.js can question. "scripted" replaces the engine's output.

import { monitorEventLoopDelay } from "node:perf_hooks";
import { setImmediate as nextStep } from "node:timers/promises";
import { Reply } from "../../dist/chat/fold.js";
import { ModelPool } from "../../dist/models/pool.js";
import { Server } from "../../dist/server/server.js";
import { Service } from "../../dist/server/service.js";
import { median } from "./workloads.js";

const [path, mode] = process.argv.slice(2);
const pool = new ModelPool({ context: 2048, levers: { drafts: false } });
const service = new Service(pool);
const { loaded: model } = await pool.add({ name: "model", path });

if (mode === "scripted") {
  const [token] = await model.engine.tokenize([" the"]);
  // One token for each turn of the event loop, as a real engine delivers them.
  model.engine.generate = async function* ({ maxTokens }) {
    for (let i = 0; i < maxTokens; i++) yield await nextStep({ tokens: [token] });
  };
}

async function firstTokenWithoutTransport() {
  const times = [];
  for (let i = 0; i < 300; i++) {
    const start = performance.now();
    await Reply.of(
      (await model.chat({ messages: [{ role: "user", content: "Write a long essay." }], maxTokens: 1 }))
        .events,
    );
    times.push(performance.now() - start);
  }
  return median(times);
}

const delay = monitorEventLoopDelay({ resolution: 10 });
delay.enable();
// The histogram includes its own interval.
process.on("message", async (question) =>
  process.send(question === "delay" ? delay.percentile(99) / 1e6 - 10 : await firstTokenWithoutTransport()),
);
service.state = "ready";
process.send((await Server.listen(service, { port: 0, host: "127.0.0.1" })).url);
