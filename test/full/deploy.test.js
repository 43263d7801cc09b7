import { readFileSync } from "node:fs";
import { expect, onTestFinished, test, vi } from "vitest";
import { freePort } from "../../scripts/free-port.js";
import { MODELS, scratchFile, scratchFolder } from "../support/files.js";
import { ENDLESS, filler, user } from "../support/requests.js";
import { clientOf, launch, openSocket, spawnServer, sseFrames } from "../support/server.js";

async function replica(name) {
  const server = await spawnServer([
    "--model",
    MODELS.marked,
    "--threads",
    "1",
    "--replica",
    name,
    "--disk-cache",
    "0",
  ]);
  onTestFinished(() => server.stop("SIGKILL"));
  return server;
}

async function startProgram(command, args, url, env) {
  const program = launch(command, args, { env: { ...process.env, ...env } });
  onTestFinished(() => program.stop("SIGKILL"));
  await vi.waitUntil(
    () =>
      program.child.exitCode !== null ||
      fetch(url).then(
        ({ ok }) => ok,
        () => false,
      ),
    { timeout: 30_000 },
  );
  expect(program.child.exitCode, program.stderr).toBeNull();
}

/** Twelve conversations of five turns on one system prompt, three at a time. */
async function cachedShare(server) {
  const total = { prompt: 0, cached: 0 };
  const converse = async (i) => {
    const messages = [{ role: "system", content: filler(10) }];
    for (let turn = 0; turn < 5; turn++) {
      messages.push(user(`${i} ${turn} ${filler(5)}`));
      const { choices, usage } = await server.json("/v1/chat/completions", {
        messages,
        max_tokens: 20,
        ...ENDLESS,
      });
      messages.push(choices[0].message);
      total.prompt += usage.prompt_tokens;
      total.cached += usage.prompt_tokens_details.cached_tokens;
    }
  };
  for (let i = 0; i < 12; i += 3) await Promise.all([i, i + 1, i + 2].map(converse));
  return total.cached / total.prompt;
}

async function cluster() {
  const replicas = await Promise.all(["r1", "r2", "r3"].map(replica));
  const front = clientOf(`http://127.0.0.1:${await freePort()}`);
  const addresses = Object.fromEntries(replicas.map(({ url }, i) => [`REPLICA${i + 1}`, new URL(url).host]));
  await startProgram("haproxy", ["-f", "deploy/haproxy.cfg"], `${front.url}/health`, {
    LISTEN: new URL(front.url).host,
    ...addresses,
  });
  return { front, replicas };
}

/** Resolves at a reply's first frame. `ended` says whether the reply was whole. */
async function startStream(front, i, tokens) {
  const body = { input: `Long ${i}`, max_output_tokens: tokens, stream: true, ...ENDLESS };
  const reader = (await front.post("/v1/responses", body)).body
    .pipeThrough(new TextDecoderStream())
    .getReader();
  let text = (await reader.read()).value;
  const rest = async () => {
    for (let part = await reader.read(); !part.done; part = await reader.read()) text += part.value;
    return Boolean(sseFrames(text).at(-1).response?.usage);
  };
  return { isOnVictim: text.includes("resp_r1_"), ended: rest().catch(() => false) };
}

async function expectAllServed(front) {
  const ask = (_, i) => front.post("/v1/chat/completions", { messages: [user(`After ${i}`)], max_tokens: 2 });
  const replies = await Promise.all(Array.from({ length: 12 }, ask));
  expect(replies.map(({ status }) => status)).toEqual(Array(12).fill(200));
}

test("behind HAProxy, tokens arrive while a reply runs, and a replica drains without losing a request", async () => {
  const { front, replicas } = await cluster();
  const running = async () =>
    Math.max(...(await Promise.all(replicas.map((one) => one.metric("requests_running")))));
  const peer = await openSocket(front.url);
  peer.send({ input: "Hi", max_output_tokens: 7000, ...ENDLESS });
  await peer.read(({ type }) => type === "response.output_text.delta");
  expect(await running()).toBe(1);
  peer.socket.close();
  await expect.poll(running).toBe(0);

  const streams = await Promise.all(Array.from({ length: 12 }, (_, i) => startStream(front, i, 600)));
  expect(await replicas[0].metric("requests_running")).toBeGreaterThan(0);
  const stopped = replicas[0].stop("SIGTERM");
  await expectAllServed(front);
  expect(await Promise.all(streams.map(({ ended }) => ended))).toEqual(Array(12).fill(true));
  expect((await stopped).status).toBe(0);
});

test("three replicas behind HAProxy keep their caches, their responses, and going when one dies", async () => {
  const [alone, { front, replicas }] = await Promise.all([replica("alone"), cluster()]);
  const shares = { alone: await cachedShare(alone), balanced: await cachedShare(front) };
  console.log(shares);
  expect(shares.balanced).toBeGreaterThan(0.9 * shares.alone);
  for (const one of replicas) expect(await one.metric('outcome="ok"')).toBeGreaterThan(0);

  for (let i = 0; i < 6; i++) {
    const { id } = await front.json("/v1/responses", { input: `First ${i}`, max_output_tokens: 2 });
    expect(
      (
        await front.json("/v1/responses", {
          input: `Next ${i}`,
          previous_response_id: id,
          max_output_tokens: 2,
        })
      ).usage,
    ).toBeTruthy();
    expect((await front.json(`/v1/responses/${id}`)).id).toBe(id);
  }
  expect(
    (await (await openSocket(front.url)).ask({ input: "Hi", max_output_tokens: 2 })).at(-1).response.usage,
  ).toBeTruthy();

  const streams = await Promise.all(Array.from({ length: 12 }, (_, i) => startStream(front, i, 800)));
  await replicas[0].stop("SIGKILL");
  await expectAllServed(front);
  expect(streams.some(({ isOnVictim }) => isOnVictim)).toBe(true);
  expect(await Promise.all(streams.map(({ ended }) => ended))).toEqual(
    streams.map(({ isOnVictim }) => !isOnVictim),
  );
});

test("every query of the Grafana dashboard has data in a real Prometheus", async () => {
  const server = await replica("one");
  const address = `127.0.0.1:${await freePort()}`;
  const job = {
    job_name: "llamaloop",
    scrape_interval: "1s",
    static_configs: [{ targets: [new URL(server.url).host] }],
  };
  const flags = [
    `--config.file=${scratchFile("prometheus.yml", JSON.stringify({ scrape_configs: [job] }))}`,
    `--storage.tsdb.path=${scratchFolder()}`,
  ];
  await startProgram(
    "prometheus",
    [...flags, `--web.listen-address=${address}`],
    `http://${address}/-/ready`,
  );
  const { panels } = JSON.parse(readFileSync("deploy/grafana-dashboard.json"));
  for (const { expr } of panels.flatMap(({ targets }) => targets)) {
    const value = async () => {
      await server.json("/v1/chat/completions", { messages: [user("Hi")], max_tokens: 5, ...ENDLESS });
      const query = new URLSearchParams({ query: expr.replaceAll("$__rate_interval", "1m") });
      return Number(
        (await (await fetch(`http://${address}/api/v1/query?${query}`)).json()).data.result[0]?.value[1],
      );
    };
    await expect.poll(value, { timeout: 30_000, interval: 500, message: expr }).toBeGreaterThanOrEqual(0);
  }
});
