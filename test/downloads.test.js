import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  symlinkSync,
  truncateSync,
  writeFileSync,
} from "node:fs";
import { createServer } from "node:http";
import { connect } from "node:net";
import { basename, join } from "node:path";
import { Ollama } from "ollama";
import { expect, onTestFinished, test, vi } from "vitest";
import { load } from "../lib/model.js";
import { resolveDefaultModel, resolveModel } from "../lib/models/resolve.js";
import { MODELS, scratchFolder } from "./support/files.js";
import { COMMIT, startHub } from "./support/hub.js";
import { user } from "./support/requests.js";
import { cli, startServer } from "./support/server.js";

const GGUF = readFileSync(MODELS.marked);
const ONE = { "acme/one": { "one-Q4_K_M.gguf": GGUF } };
const expectWhole = async () =>
  expect(readFileSync((await resolveModel("acme/one")).path).equals(GGUF)).toBe(true);
const fileRequests = (hub) => hub.requests.filter(({ url }) => url.includes("/resolve/"));
const blobs = (hub) => readdirSync(join(hub.cache, "models--acme--one/blobs"));

function blobPath(hub) {
  const folder = join(hub.cache, "models--acme--one/blobs");
  mkdirSync(folder, { recursive: true });
  return join(folder, createHash("sha256").update(GGUF).digest("hex"));
}

const cutAt = (length) => (response, bytes) =>
  response
    .writeHead(200, { "content-length": bytes.length })
    .write(bytes.subarray(0, length), () => setTimeout(() => response.destroy(), 100));
const ignoreRange = (response, bytes) => response.end(bytes);
const wrongBytes = (response, bytes) => response.end(bytes.with(5000, bytes[5000] ^ 1));
const webPage = (response) =>
  response.writeHead(200, { "content-type": "text/html" }).end("<h1>Maintenance</h1>");
const busy = (response) => response.writeHead(503).end();

test("a model lands in the hub's own cache layout, with the token, and then needs no hub", async () => {
  const hub = await startHub(ONE);
  vi.stubEnv("HF_TOKEN", "token");
  const { path } = await resolveModel("acme/one");
  expect(path).toBe(join(hub.cache, "models--acme--one/snapshots", COMMIT, "one-Q4_K_M.gguf"));
  expect(readFileSync(join(hub.cache, "models--acme--one/refs/main"), "utf8")).toBe(COMMIT);
  expect(hub.requests.map(({ authorization }) => authorization)).toEqual(Array(3).fill("Bearer token"));
  hub.close();
  await expectWhole();
});

test("a gated repository is named as one", async () => {
  (await startHub(ONE)).isGated = true;
  await expect(resolveModel("acme/one")).rejects.toThrow(/acme\/one is gated; .*HF_TOKEN/);
});

test("the token that the hub's own client saved is used, and ~ in its paths is the home folder", async () => {
  const hub = await startHub(ONE);
  const home = scratchFolder();
  vi.stubEnv("HOME", home)
    .stubEnv("HF_TOKEN", "")
    .stubEnv("HF_HOME", "~")
    .stubEnv("HF_HUB_CACHE", "~/models");
  writeFileSync(join(home, "token"), "made-up\n");
  expect((await resolveModel("acme/one")).path.startsWith(join(home, "models"))).toBe(true);
  expect(hub.requests[0].authorization).toBe("Bearer made-up");
});

test("a rate limit is waited out", async () => {
  const hub = await startHub(ONE);
  hub.listingFaults.push((response) => response.writeHead(429, { ratelimit: '"api";r=0;t=1' }).end());
  await expectWhole();
  expect(hub.requests.filter(({ url }) => url.includes("/revision/"))).toHaveLength(2);
});

test("what another program cached serves when the hub is down, and offline mode asks it nothing", async () => {
  const hub = await startHub(ONE);
  const { path } = await resolveModel("acme/one");
  hub.requests.length = 0;
  vi.stubEnv("LLAMALOOP_HOME", scratchFolder()).stubEnv("HF_HUB_OFFLINE", "1");
  await expectWhole();
  await expect(resolveModel("acme/one:Q8_0")).rejects.toThrow(/not cached, and HF_HUB_OFFLINE is set/);
  expect(hub.requests).toEqual([]);
  hub.close();
  vi.stubEnv("LLAMALOOP_HOME", scratchFolder()).stubEnv("HF_HUB_OFFLINE", "0");
  await expectWhole();
  await cli(["rm", "acme/one"]).exited;
  expect(existsSync(path)).toBe(true);
});

test("a cut connection resumes, and progress never runs backwards", async () => {
  const hub = await startHub(ONE);
  hub.faults.push(cutAt(100_000));
  const progress = [];
  await resolveModel("acme/one", { onProgress: ({ completed }) => progress.push(completed) });
  expect(fileRequests(hub).map(({ range }) => range)).toEqual([undefined, "bytes=100000-"]);
  expect(progress).toEqual(progress.toSorted((a, b) => a - b));
  await expectWhole();
});

test.each([
  ["a host that ignores the range", [cutAt(100_000), ignoreRange]],
  ["wrong bytes", [wrongBytes]],
  ["a web page and a busy host", [webPage, busy]],
])("it recovers from %s", async (_, faults) => {
  (await startHub(ONE)).faults.push(...faults);
  await expectWhole();
});

test.each([
  [wrongBytes, /its hash is not the one listed/],
  [webPage, /a web page instead of the file/],
])("a fault that persists is named, and nothing is kept (%#)", async (fault, message) => {
  const hub = await startHub(ONE);
  hub.faults.push(...Array(9).fill(fault));
  await expect(resolveModel("acme/one")).rejects.toThrow(message);
  expect(blobs(hub)).toEqual([]);
});

test.runIf(existsSync("/dev/full"))(
  "a full disk is named at once, and the download works when there is room",
  async () => {
    const hub = await startHub(ONE);
    const partial = `${blobPath(hub)}.llamaloop-partial`;
    symlinkSync("/dev/full", partial);
    await expect(resolveModel("acme/one")).rejects.toThrow(/cannot download one-Q4_K_M.gguf: ENOSPC/);
    expect(fileRequests(hub)).toHaveLength(1);
    rmSync(partial);
    await expectWhole();
  },
);

test("two processes download a file once", async () => {
  const hub = await startHub(ONE);
  hub.faults.push((response, bytes) => setTimeout(() => response.end(bytes), 1500));
  const results = await Promise.all([cli(["pull", "acme/one"]).exited, cli(["pull", "acme/one"]).exited]);
  expect(results.map(({ status }) => status)).toEqual([0, 0]);
  expect(fileRequests(hub)).toHaveLength(1);
});

test("a proxy is used", async () => {
  const hub = await startHub(ONE);
  let tunnels = 0;
  const proxy = createServer().on("connect", (_, socket) => {
    tunnels++;
    socket.write("HTTP/1.1 200 OK\r\n\r\n");
    socket
      .on("error", () => {})
      .pipe(connect(hub.port, "127.0.0.1").on("error", () => {}))
      .pipe(socket);
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void proxy.close());
  const env = { ...process.env, http_proxy: `http://127.0.0.1:${proxy.address().port}`, no_proxy: "" };
  expect((await cli(["pull", "acme/one"], { env }).exited).status).toBe(0);
  expect(tunnels).toBeGreaterThan(0);
});

test("the quantisation is chosen by name, with all its parts", async () => {
  const names = [
    "m-q4_k_m.gguf",
    "m-Q4_K_S.gguf",
    "m-UD-Q4_K_M.gguf",
    "mmproj-Q8_0.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
  ];
  const hub = await startHub({ "acme/many": Object.fromEntries(names.map((name) => [name, name])) });
  expect(basename((await resolveModel("hf.co/acme/many")).path)).toBe("m-q4_k_m.gguf");
  expect(basename((await resolveModel("acme/many:q8_0")).path)).toBe("m-Q8_0-00001-of-00002.gguf");
  expect(fileRequests(hub).map(({ url }) => basename(url))).toEqual(
    [names[0], names[3], names[5], names[4]].map((name) => basename(name)),
  );
  await expect(resolveModel("acme/many:Q2_K")).rejects.toThrow(/has no Q2_K file; it has .*m-Q4_K_S/);
});

test("a split model is fetched and runs as the whole one does; a damaged or missing part is named", async () => {
  const folder = scratchFolder();
  execFileSync("build/native/test/split-model", [MODELS.marked, join(folder, "m-Q4_K_M")]);
  const parts = readdirSync(folder)
    .sort()
    .map((name) => join(folder, name));
  await startHub({
    "acme/split": Object.fromEntries(parts.map((path) => [basename(path), readFileSync(path)])),
  });
  const sample = async (source) => {
    const model = await load(source);
    const { text } = await model.chat({ prompt: "Hi", temperature: 0, maxTokens: 20 }).result;
    const { parameters, memoryBytes } = model.core.model.engine.facts;
    await model.close();
    return {
      text,
      parameters,
      sizes: [model.info.bytes, memoryBytes].map((bytes) => Math.round(bytes / 1e5)),
    };
  };
  expect(await sample("acme/split")).toEqual(await sample(MODELS.marked));

  await expect(load(parts[1])).rejects.toThrow(/give the first part/);
  truncateSync(parts[2], 9000);
  await expect(load(parts[0])).rejects.toThrow(/00003-of-00003.gguf: the file is truncated/);
  rmSync(parts[1]);
  await expect(load(parts[0])).rejects.toThrow(/00002-of-00003.gguf: the file cannot be opened/);
});

test("the default model gives way in one line when the hub refuses it; a named one never does", async () => {
  const notices = [];
  const repositories = { "HuggingFaceTB/SmolLM2-1.7B-Instruct": { "m-Q8_0.gguf": GGUF } };
  await startHub(repositories);
  expect((await resolveDefaultModel((line) => notices.push(line))).name).toBe("smollm2-1.7b");
  await expect(resolveModel("qwen2.5-1.5b")).rejects.toThrow(/the hub answered 403/);
  repositories["Qwen/Qwen2.5-1.5B-Instruct-GGUF"] = { "qwen2.5-1.5b-instruct-q4_k_m.gguf": GGUF };
  expect((await resolveDefaultModel((line) => notices.push(line))).name).toBe("qwen2.5-1.5b");
  expect(notices).toEqual(["The hub refused qwen2.5-1.5b; using smollm2-1.7b instead."]);
});

test("a model that cannot be converted is refused before its weights are fetched", async () => {
  const hub = await startHub({
    "acme/odd": { "config.json": '{"architectures": ["LemurForCausalLM"]}', "model.safetensors": "weights" },
  });
  await expect(resolveModel("acme/odd")).rejects.toThrow(/the architecture LemurForCausalLM/);
  expect(fileRequests(hub)).toHaveLength(1);
});

test("rm deletes what we downloaded once nothing needs it, and never another program's file", async () => {
  const hub = await startHub(ONE);
  const run = async (...args) => (await cli(args).exited).stdout;
  await Promise.all([await resolveModel("acme/one"), await resolveModel("acme/one:Q4_K_M")]);
  expect(await run("ls")).toMatch(/acme\/one:Q4_K_M +1 MB.*qwen2.5-3b +not pulled.*non-commercial/s);
  await run("rm", "acme/one");
  expect(blobs(hub)).toHaveLength(1);
  await run("rm", "acme/one:Q4_K_M");
  expect(blobs(hub)).toEqual([]);

  const theirs = blobPath(hub);
  writeFileSync(theirs, GGUF);
  await resolveModel("acme/one");
  await run("rm", "acme/one");
  expect(existsSync(theirs)).toBe(true);
  expect((await cli(["rm", "acme/one"]).exited).status).toBe(1);
});

test("Ollama's client pulls a model, chats with it and deletes it", async () => {
  const hub = await startHub(ONE);
  const server = await startServer({ models: { first: MODELS.hybrid } });
  onTestFinished(() => server.close());
  const ollama = new Ollama({ host: server.url });
  const lines = [];
  for await (const line of await ollama.pull({ model: "acme/one", stream: true })) lines.push(line);
  expect(lines.slice(-2)).toMatchObject([
    { digest: expect.stringMatching(/^sha256:/), completed: GGUF.length },
    { status: "success" },
  ]);
  expect(
    (await ollama.chat({ model: "acme/one:latest", messages: [user("Hi")], options: { num_predict: 1 } }))
      .model,
  ).toBe("acme/one");
  await ollama.delete({ model: "acme/one" });
  expect([blobs(hub), (await ollama.list()).models.length]).toEqual([[], 1]);
  await expect(ollama.pull({ model: "acme/none" })).rejects.toThrow(/403/);
});
