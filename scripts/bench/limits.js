// What large requests cost, and how long they hold up another stream.

import { fork } from "node:child_process";
import { once } from "node:events";
import { resolveModel } from "../../dist/models/resolve.js";
import { HEAVY_REQUESTS } from "./heavy-requests.js";
import { median } from "./workloads.js";

export async function limits() {
  const { path } = await resolveModel("smollm2-135m");
  const child = fork("scripts/bench/probed-server.js", [path, "paced"]);
  const [url] = await once(child, "message");
  const post = (body) => fetch(`${url}/v1/chat/completions`, { method: "POST", body });
  const question = async (name) => child.send(name) && (await once(child, "message"))[0];
  const bystander = await post(JSON.stringify({ messages: [{ role: "user", content: "Hi" }], stream: true }));
  bystander.body.pipeTo(new WritableStream()).catch(() => {});

  let salt = 0;
  async function measure(make, size, rounds) {
    const results = [];
    for (let round = 0; round < rounds; round++) {
      const body = Buffer.from(JSON.stringify({ ...make(size, salt++), max_tokens: 0 }));
      await question("pause");
      const start = performance.now();
      const { error } = await (await post(body)).json();
      results.push({ ms: performance.now() - start, pause: await question("pause"), error });
    }
    const [ms, pause] = ["ms", "pause"].map((key) => median(results.map((result) => result[key])));
    const { error } = results[0];
    return {
      ms,
      text: `${size}: ${ms.toFixed(0)} ms, pause ${pause.toFixed(0)}${error ? ` (${error.code})` : ""}`,
    };
  }
  for (const { name, usual, most, make } of HEAVY_REQUESTS) {
    const [one, ten] = [await measure(make, usual, 5), await measure(make, usual * 10, 5)];
    const largest = await measure(make, most, 1);
    console.log(
      `limits: ${name}: ${one.text}; ${ten.text}, ${(ten.ms / one.ms).toFixed(1)}x; ${largest.text}`,
    );
  }
  console.log(`limits: peak memory ${(await question("memory")).toFixed(0)} MiB`);
  child.kill();
}
