import { once } from "node:events";
import { request } from "node:http";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { MODELS } from "./support/files.js";
import { ENDLESS, filler, user } from "./support/requests.js";
import { ndjsonLines, openSocket, spawnServer, sseFrames, startServer } from "./support/server.js";

async function serverFor(options) {
  const server = await startServer({ models: { tiny: MODELS.marked }, ...options });
  onTestFinished(() => server.close());
  return server;
}
const HI = { messages: [user("Hi")], max_tokens: 2 };
const until = (condition) => vi.waitUntil(condition, { timeout: 60_000 });

test("while loading, requests get 503 and the server is alive but not ready", async () => {
  const server = await serverFor();
  server.service.state = "loading";
  const response = await server.post("/v1/chat/completions", HI);
  expect([response.status, response.headers.get("retry-after"), (await response.json()).error.type]).toEqual([
    503,
    "1",
    "unavailable_error",
  ]);
  expect([(await fetch(`${server.url}/health`)).status, (await fetch(`${server.url}/livez`)).status]).toEqual(
    [503, 200],
  );
  await expect(openSocket(server.url)).rejects.toThrow(/503/);
});

test("requests that each fit the context all finish, however many arrive together", async () => {
  const server = await serverFor({ context: 512 });
  const ask = (i) =>
    server.json("/v1/chat/completions", {
      messages: [user(`${i} ${filler(10)}`)],
      max_tokens: 200,
      ...ENDLESS,
    });
  const replies = await Promise.all(Array.from({ length: 48 }, (_, i) => ask(i)));
  expect(replies.map(({ usage }) => usage.completion_tokens)).toEqual(Array(48).fill(200));
});

test("past its queue a key gets 429 with Retry-After, and other keys are served", async () => {
  const server = await serverFor({
    models: { small: MODELS.small },
    maxQueue: 2,
    apiKeys: ["busy", "quiet"],
  });
  const as = (key) => ({ headers: { "x-api-key": key } });
  await server.post(
    "/v1/chat/completions",
    { ...HI, ...ENDLESS, max_tokens: 900, n: 2, stream: true },
    as("busy"),
  );
  const refused = await server.post("/v1/chat/completions", HI, as("busy"));
  expect([refused.status, refused.headers.get("retry-after")]).toEqual([429, "1"]);
  expect((await server.post("/api/chat", HI, as("busy"))).status).toBe(503);
  expect((await server.post("/v1/chat/completions", HI, as("quiet"))).status).toBe(200);
});

test("past the limit on connections, requests get 503 and health checks still pass", async () => {
  const server = await serverFor({ maxConnections: 2 });
  await Promise.all([openSocket(server.url), openSocket(server.url)]);
  expect((await server.json("/v1/chat/completions", HI)).error.message).toMatch(/limit of 2 connections/);
  expect((await fetch(`${server.url}/health`)).status).toBe(200);
});

describe("a reader that stalls pauses its own sequence, holds up nobody, and gets everything in the end", () => {
  // The reply must outgrow the kernel's socket buffers, or it ends without a pause.
  const TOKENS = 14_000;
  const wordy = { logprobs: true, top_logprobs: 20, logit_bias: { 65: 100 } };
  async function overHttp(url, body, pattern) {
    const [response] = await once(
      request(url, { method: "POST" }).end(JSON.stringify({ ...HI, ...body })),
      "response",
    );
    return async () => (await response.toArray()).join("").match(pattern).length;
  }
  test.each([
    [
      "SSE",
      ({ url }) =>
        overHttp(
          `${url}/v1/chat/completions`,
          { ...wordy, max_tokens: TOKENS, stream: true },
          /"content":"A"/g,
        ),
    ],
    [
      "NDJSON",
      ({ url }) =>
        overHttp(
          `${url}/api/chat`,
          { ...wordy, options: { ...wordy, num_predict: TOKENS } },
          /"content":"A"/g,
        ),
    ],
    [
      "WebSocket",
      async ({ url }) => {
        const peer = await openSocket(url);
        peer.send({ ...wordy, input: "Hi", max_output_tokens: TOKENS });
        peer.socket.pause();
        return async () => {
          peer.socket.resume();
          return (await peer.read()).filter(({ delta }) => delta === "A").length;
        };
      },
    ],
  ])("%s", async (_, stall) => {
    const server = await serverFor({ context: 16_384 });
    const readAll = await stall(server);
    const isPaused = () => server.model.engine.currentLoad().waiting === 1;
    await until(
      async () => isPaused() && (await server.json("/v1/chat/completions", HI)).status === 200 && isPaused(),
    );
    expect(await readAll()).toBe(TOKENS);
  });
});

test("SIGTERM stops admitting, lets a short reply finish, and ends the rest with each protocol's error", async () => {
  const server = await spawnServer(["--model", MODELS.small, "--drain", "4s"]);
  onTestFinished(() => server.child.kill("SIGKILL"));
  const endless = { ...HI, ...ENDLESS, max_tokens: 4000, stream: true };
  const peer = await openSocket(server.url);
  peer.send({ ...ENDLESS, input: "Hi" });
  const responses = await Promise.all([
    server.post("/v1/chat/completions", endless),
    server.post("/v1/messages", endless),
    server.post("/api/chat", { ...HI, options: ENDLESS }),
  ]);
  responses.push(await server.post("/v1/chat/completions", { ...endless, max_tokens: 5 }));
  const exited = server.stop();
  await until(async () => (await fetch(`${server.url}/health`)).status === 503);
  expect((await server.post("/v1/chat/completions", HI)).status).toBe(503);

  const [openai, anthropic, ollama, short] = await Promise.all(responses.map((response) => response.text()));
  expect(sseFrames(short).at(-1)).toBe("[DONE]");
  expect(sseFrames(openai).at(-1).error.type).toBe("unavailable_error");
  expect(sseFrames(anthropic).at(-1)).toMatchObject({ type: "error", error: { type: "overloaded_error" } });
  expect(ndjsonLines(ollama).at(-1)).toEqual({ error: "the server is shutting down" });
  expect((await peer.read()).at(-1)).toMatchObject({ type: "error", status: 503 });
  expect((await exited).status).toBe(0);
});

describe("several models", () => {
  const models = { first: MODELS.marked, second: MODELS.hybrid, third: MODELS.recurrent };
  const loaded = async (server) =>
    (await server.json("/api/ps")).models.map(({ name }) => name.replace(":latest", ""));

  test("load on demand by name, and unload when idle or when told to", async () => {
    const server = await serverFor({ models, keepAliveMs: 300 });
    expect(await loaded(server)).toEqual(["first"]);
    expect((await server.json("/v1/chat/completions", { ...HI, model: "Second:latest" })).model).toBe(
      "second",
    );
    expect(await loaded(server)).toEqual(["first", "second"]);
    expect((await server.json("/api/generate", { model: "third", keep_alive: "1h30m" })).done_reason).toBe(
      "load",
    );
    await until(async () => (await loaded(server)).join() === "first,third");
    expect((await server.json("/api/chat", { model: "third", keep_alive: 0 })).done_reason).toBe("unload");
    expect(await loaded(server)).toEqual(["first"]);
  });

  test("make room for each other, but never in mid-request", async () => {
    const server = await serverFor({ models, memoryMib: 1 });
    const ask = (model) => server.json("/v1/chat/completions", { ...HI, ...ENDLESS, model, max_tokens: 300 });
    const replies = await Promise.all(["first", "second", "third", "first", "second"].map(ask));
    expect(replies.map(({ usage }) => usage.completion_tokens)).toEqual(Array(5).fill(300));
    expect(await loaded(server)).toHaveLength(1);
  });

  test("steady traffic to one does not starve another that needs its memory", async () => {
    const server = await serverFor({ models, memoryMib: 1 });
    const { signal } = new AbortController();
    const running = await server.pool.lease("first", signal);
    const order = [];
    const use = async (name) => {
      (await server.pool.lease(name, signal)).release();
      order.push(name);
    };
    const waiting = [use("second")];
    await server.json("/api/ps");
    waiting.push(use("first"));
    await server.json("/api/ps");
    running.release();
    await Promise.all(waiting);
    expect(order).toEqual(["second", "first"]);
  });

  test("a request can name neither a file nor a download, and deletes no file of the operator's", async () => {
    const server = await serverFor({ models });
    for (const model of [MODELS.small, "smollm2-135m", "../first"]) {
      expect(await server.json("/v1/chat/completions", { ...HI, model })).toMatchObject({
        status: 404,
        error: { code: "model_not_found" },
      });
    }
    for (const model of [MODELS.small, "../x/y"])
      expect((await server.json("/api/pull", { model })).status).toBe(400);
    expect((await server.json("/api/delete", { model: "first" }, { method: "DELETE" })).error).toMatch(
      /never deletes/,
    );
  });
});
