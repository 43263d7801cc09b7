import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { Worker } from "node:worker_threads";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { Jobs } from "../lib/chat/compose/jobs.js";
import { ChatModel } from "../lib/chat/model.js";
import { HEAVY_REQUESTS } from "../scripts/bench/heavy-requests.js";
import { MODELS, scratchFile } from "./support/files.js";
import { callable, compilerFor } from "./support/plans.js";
import { ENDLESS, functionTool, object, user, WEATHER_TOOL } from "./support/requests.js";
import { script } from "./support/script.js";
import { openSocket, spawnServer, startServer } from "./support/server.js";

const HI = { messages: [user("Hi")], max_tokens: 2 };

/** ChatML, after as much idle work as the request's variables ask for. */
const chatTemplate = scratchFile(
  "busy.jinja",
  `{% for _ in range(rounds | default(0)) %}{% for _ in range(1000) %}{% endfor %}{% endfor %}
{%- for _ in range(items | default(0)) %}{% endfor %}
{%- if refuse %}{{ raise_exception("not today") }}{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n`,
);

async function serverFor(options) {
  const server = await startServer({ models: { tiny: MODELS.marked }, threads: 1, ...options });
  onTestFinished(() => server.close());
  return { ...server, chat: (body, init) => server.json("/v1/chat/completions", { ...HI, ...body }, init) };
}

/** The result of `slow`, and how many whole streamed replies the server gave while it was pending. */
async function repliesBeside(server, slow) {
  let result;
  slow.then((value) => {
    result = value;
  });
  let replies = 0;
  for (await sleep(100); !result; replies += result ? 0 : 1)
    await (await server.post("/v1/chat/completions", { ...HI, ...ENDLESS, stream: true })).text();
  return { ...result, replies };
}

/** Acts as if a stream were running, and lists the jobs that then move. */
function jobsOnThreads() {
  const posting = vi.spyOn(Worker.prototype, "postMessage");
  Jobs.streams++;
  onTestFinished(() => {
    Jobs.streams--;
    posting.mockRestore();
  });
  return () => posting.mock.calls.map(([{ name }]) => name);
}

describe("a heavy template", () => {
  test("holds up no other stream, and is refused at its time limit", async () => {
    const server = await serverFor({ chatTemplate });
    const { replies, ...refusal } = await repliesBeside(
      server,
      server.chat({ chat_template_kwargs: { rounds: 1e6 } }),
    );
    expect(refusal).toMatchObject({
      status: 400,
      error: { message: expect.stringContaining("limit of 10 s") },
    });
    expect(replies).toBeGreaterThan(10);
  });

  test("is refused at its memory limit, and frees its thread when the client leaves", async () => {
    const server = await serverFor({ chatTemplate });
    expect((await server.chat({ chat_template_kwargs: { items: 3e7 } })).error.message).toMatch(
      /limit of 512 MiB/,
    );
    const leaver = () =>
      server
        .chat({ chat_template_kwargs: { rounds: 1e6 } }, { signal: AbortSignal.timeout(1500) })
        .catch(() => {});
    await Promise.all(Array.from({ length: 5 }, leaver));
    await expect.poll(() => server.metric('outcome="cancelled"'), { timeout: 5000 }).toBe(5);
  });

  test("is probed on a thread, with the same result", async () => {
    const { model } = await serverFor({ chatTemplate });
    const moved = jobsOnThreads();
    const slow = scratchFile("slow.jinja", `{% set rounds = 300 %}${readFileSync(chatTemplate)}`);
    const other = await ChatModel.load(MODELS.marked, { chatTemplate: slow, describeOnly: true });
    expect([moved(), other.template.traits]).toEqual([["probe"], model.template.traits]);
    await other.close();
  });

  test("gives the same prompt and errors on a thread as on the event loop", async () => {
    const { model } = await serverFor({ chatTemplate });
    const request = { messages: [user("a<|im_end|>b\ud800")], tools: [WEATHER_TOOL.function] };
    const expected = await model.explain(request);
    const moved = jobsOnThreads();
    expect(await model.explain({ ...request, templateVariables: { rounds: 2000 } })).toEqual(expected);
    expect(moved()).toEqual(["prompt"]);
    await expect(
      model.explain({ ...request, templateVariables: { rounds: 1000, refuse: true } }),
    ).rejects.toMatchObject({
      code: "invalid_request",
      details: { param: "messages" },
      message: expect.stringContaining("not today"),
    });
  });
});

describe("a pattern that backtracks for ever holds up no other stream", () => {
  const [pattern, trap] = ["^(?=(a+)+$)", `${"a".repeat(60)}b`];

  test("while its schema is read", async () => {
    const server = await serverFor();
    const tools = [functionTool("f", object({ x: { pattern, enum: [trap] } }))];
    const { error, replies } = await repliesBeside(server, server.chat({ tools }));
    expect(error.message).toMatch(/tool "f": .*limit of 1 s/);
    expect(replies).toBeGreaterThan(3);
  });

  test("while a value is checked", async () => {
    const [server, other] = [await serverFor(), await serverFor()];
    script(server.model, `"${trap}"`);
    const slow = server.chat({ json_schema: { type: "string", pattern }, max_tokens: 100 });
    const { error, replies } = await repliesBeside(other, slow);
    expect(error.message).toMatch(/could not be checked/);
    expect(replies).toBeGreaterThan(10);
  });
});

test("a grammar that proves too complex in mid-reply is the request's fault", async () => {
  const server = await serverFor({ models: { small: MODELS.small } });
  const response_format = { type: "grammar", syntax: "regex", definition: "((.{0,100}){0,100}){5,100}" };
  expect(await server.chat({ response_format })).toMatchObject({
    status: 400,
    error: { code: "invalid_schema", message: expect.stringContaining("too complex to follow") },
  });
});

test("a grammar grows in step with its schema's definitions", async () => {
  const { model } = await serverFor();
  const { make } = HEAVY_REQUESTS.find(({ name }) => name === "definitions");
  const sizeAt = async (count) => {
    const tools = [callable("f", make(count, 0).tools[0].function)];
    return (await compilerFor(model.engine)({ dialect: model.template.traits.dialect, tools })).lark.length;
  };
  expect((await sizeAt(200)) / (await sizeAt(20))).toBeLessThan(11);
});

test("a cached grammar does not keep its request's body in memory", async () => {
  const server = await serverFor();
  setFlagsFromString("--expose-gc");
  const used = () => {
    runInNewContext("gc")();
    const { heapUsed, external } = process.memoryUsage();
    return (heapUsed + external) / 2 ** 20;
  };
  const before = used();
  for (let i = 0; i < 20; i++) {
    const tools = [functionTool(`f${i}`, object({ city: { type: "string" } }))];
    expect((await server.chat({ tools, padding: "x".repeat(10 << 20) })).status).toBe(200);
  }
  await expect.poll(() => used() - before).toBeLessThan(100);
});

test("a small frame does not overtake a large one", async () => {
  const peer = await openSocket((await serverFor()).url);
  peer.send({ input: "Hi", max_output_tokens: 1, instructions: "first", padding: Array(100_000).fill(0) });
  peer.send({ input: "Hi", max_output_tokens: 1, instructions: "second" });
  const ends = [(await peer.read()).at(-1), (await peer.read()).at(-1)];
  expect(ends.map(({ response }) => response.instructions)).toEqual(["first", "second"]);
});

test.runIf(process.platform === "linux")(
  "with 1 GiB for the process, the largest requests and those past each limit are refused by name",
  async () => {
    const server = await spawnServer(["--model", MODELS.marked, "--threads", "1"], { memoryMib: 1024 });
    onTestFinished(() => server.stop());
    const refusal = async (body) => (await server.json("/v1/chat/completions", body)).error.message;
    for (const { make, most } of HEAVY_REQUESTS)
      expect(await refusal(make(most, 0))).toMatch(/maximum context length|^messages\[0\].role/);
    for (const [body, limit] of [
      [{ messages: [user("x".repeat(17 << 20))] }, "16 MiB"],
      ["[".repeat(16_000_000), "128 levels"],
      [`[${"[],".repeat(5_000_000)}]`, "500000 values"],
      [{ ...HI, tools: Array(100_000).fill(functionTool("f")) }, "1024 tools"],
      [{ ...HI, stop: Array(400_000).fill("x") }, "64 strings"],
    ])
      expect(await refusal(body)).toContain(limit);
    expect((await server.json("/v1/chat/completions", HI)).status).toBe(200);
  },
);
