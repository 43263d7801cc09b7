// The server, in a process that a benchmark can question. The mode "scripted" replaces the engine's
// output. "paced" does too, with a token every 5 ms, and loads no weights.

import { monitorEventLoopDelay } from "node:perf_hooks";
import { setImmediate as nextStep, setTimeout as sleep } from "node:timers/promises";
import { Reply } from "../../dist/chat/fold.js";
import { ChatModel } from "../../dist/chat/model.js";
import { modelCard } from "../../dist/models/card.js";
import { ModelPool } from "../../dist/models/pool.js";
import { Server } from "../../dist/server/server.js";
import { Service } from "../../dist/server/service.js";
import { median } from "./workloads.js";

const [path, mode, context = 2048] = process.argv.slice(2);
const pool = new ModelPool();
const service = new Service(pool);
const local = { name: "model", path };
const room = { context: Number(context), describeOnly: mode === "paced" };
const model = await ChatModel.load(path, { ...room, levers: { drafts: false } });
pool.share(local, model, await modelCard(local, model));

if (mode !== "real") {
  const [token] = await model.engine.tokenize([" the"]);
  // One token for each turn of the event loop, as a real engine delivers them.
  model.engine.generate = async function* ({ maxTokens }) {
    for (let i = 0; i < maxTokens; i++)
      yield await (mode === "paced" ? sleep(5, { tokens: [token] }) : nextStep({ tokens: [token] }));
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
const ANSWERS = {
  library: firstTokenWithoutTransport,
  delay: () => delay.percentile(99) / 1e6 - 10,
  async pause() {
    await sleep(25);
    const longest = delay.max / 1e6 - 10;
    delay.reset();
    return sleep(25, longest);
  },
  memory: () => process.resourceUsage().maxRSS / 1024,
};
process.on("message", async (question) => process.send(await ANSWERS[question]()));
service.state = "ready";
process.send((await Server.listen(service, { port: 0, host: "127.0.0.1" })).url);
