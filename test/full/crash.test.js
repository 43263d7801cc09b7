import { setTimeout as sleep } from "node:timers/promises";
import { expect, onTestFinished, test } from "vitest";
import { MODELS, scratchFolder } from "../support/files.js";
import { filler, user } from "../support/requests.js";
import { cli, spawnServer } from "../support/server.js";

const inNewHome = () => ({ env: { ...process.env, LLAMALOOP_HOME: scratchFolder() } });
const ask = async (server, i) => {
  const messages = [{ role: "system", content: filler(30, `crate ${i}`) }, user("Hi")];
  const { choices } = await server.json("/v1/chat/completions", { messages, max_tokens: 1, top_logprobs: 1 });
  return choices[0].logprobs.content[0].top_logprobs[0].logprob;
};

test("after kill -9 at any stage of an import, the next start serves the model", {
  timeout: 600_000,
}, async () => {
  const began = performance.now();
  await (await spawnServer(["--model", "smollm2-135m"], inNewHome())).stop();
  const took = performance.now() - began;
  for (const share of [0.2, 0.4, 0.6, 0.8, 0.95]) {
    const { env } = inNewHome();
    const victim = cli(["serve", "--port", "0", "--model", "smollm2-135m"], { env });
    await sleep(share * took);
    await victim.stop("SIGKILL");
    const server = await spawnServer(["--model", "smollm2-135m"], { env });
    onTestFinished(() => server.stop());
    expect(await ask(server, 0)).toBeLessThan(0);
  }
});

test("after kill -9 while prefixes are being saved, the next start gives the same answers", async () => {
  const options = inNewHome();
  const start = () => spawnServer(["--model", MODELS.small, "--ctx", "2048"], options);
  const expected = [];
  for (const delay of [0, 2, 5, 10, 20, 50]) {
    const victim = await start();
    expected.push(expect.closeTo(await ask(victim, expected.length), 0));
    await sleep(delay);
    await victim.stop("SIGKILL");
  }
  const server = await start();
  onTestFinished(() => server.stop());
  expect(await Promise.all(expected.map((_, i) => ask(server, i)))).toEqual(expected);
});
