// What large requests cost, and how long they hold up another stream.

import { fork } from "node:child_process";
import { once } from "node:events";
import { resolveModel } from "../../dist/models/resolve.js";
import { HEAVY_REQUESTS } from "./heavy-requests.js";
import { median } from "./workloads.js";

/** A server with one stream running. `measure` times requests beside it. */
async function busyServer(context) {
  const { path } = await resolveModel("smollm2-135m");
  const child = fork("scripts/bench/probed-server.js", [path, "paced", context]);
  const [url] = await once(child, "message");
  const post = (body) => fetch(`${url}/v1/chat/completions`, { method: "POST", body });
  const question = async (name) => child.send(name) && (await once(child, "message"))[0];
  const bystander = await post(JSON.stringify({ messages: [{ role: "user", content: "Hi" }], stream: true }));
  bystander.body.pipeTo(new WritableStream()).catch(() => {});

  let salt = 0;
  async function measure(make, size) {
    const results = [];
    for (let round = 0; round < 5; round++) {
      const body = Buffer.from(JSON.stringify({ ...make(size, salt++), max_tokens: 0 }));
      await question("pause");
      const start = performance.now();
      const { error } = await (await post(body)).json();
      results.push({ ms: performance.now() - start, pause: await question("pause"), error });
    }
    const [ms, pause] = ["ms", "pause"].map((key) => median(results.map((result) => result[key])));
    const outcome = results[0].error?.code ?? "served";
    return { ms, text: `${size} ${outcome} in ${ms.toFixed(0)} ms, pause ${pause.toFixed(0)} ms` };
  }
  async function stop() {
    console.log(`limits: peak memory ${(await question("memory")).toFixed(0)} MiB`);
    child.kill();
  }
  return { measure, stop };
}

export async function limits() {
  const roomy = await busyServer(1 << 20);
  for (const { name, usual, make } of HEAVY_REQUESTS) {
    const [one, ten] = [await roomy.measure(make, usual), await roomy.measure(make, usual * 10)];
    console.log(`limits: ${name}: ${one.text}; ${ten.text}: ${(ten.ms / one.ms).toFixed(1)}x`);
  }
  await roomy.stop();
  const ordinary = await busyServer(32_768);
  for (const { name, most, make } of HEAVY_REQUESTS)
    console.log(`limits: ${name}: ${(await ordinary.measure(make, most)).text}`);
  await ordinary.stop();
}
