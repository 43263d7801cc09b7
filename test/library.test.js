import { afterAll, beforeAll, describe, expect, onTestFinished, test, vi } from "vitest";
import { z } from "zod";
import { connect } from "../lib/client/index.js";
import { LlamaloopError, load, tool } from "../lib/index.js";
import { Model } from "../lib/model.js";
import { MODELS, template } from "./support/files.js";
import { object, user, VERDICT } from "./support/requests.js";
import { hermesCall, promptText, script } from "./support/script.js";
import { clientOf, launch, startServer } from "./support/server.js";

let server;
beforeAll(async () => {
  server = await startServer({
    models: { tiny: MODELS.marked },
    apiKeys: ["s3cret/+"],
    chatTemplate: template("thinking-tools"),
  });
});
afterAll(() => server.close());

const City = z.object({
  city: z.string().refine((city) => city !== "Atlantis", "no such city"),
  days: z.int().default(1),
});
const weather = (city) => hermesCall("weather", `{"city": "${city}"}`);
const shown = (request) => promptText(server.model, request);
const tokensOf = (text) => server.model.engine.tokenize(server.model.engine.vocabulary.split(text));

describe.each([
  ["in process", () => new Model({}, { model: server.model })],
  ["over SSE", () => connect(server.url, { apiKey: "s3cret/+" })],
  ["over WebSocket", () => connect(`${server.url}/v1/`, { apiKey: "s3cret/+", transport: "websocket" })],
])("%s", (_, open) => {
  test("the loop runs tools, hands their errors back, and ends in a typed answer", async () => {
    const requests = script(
      server.model,
      `<think>Hm.</think>${["Paris", "Atlantis", "Oslo"].map(weather).join("\n")}`,
      '{"sunny": true}',
    );
    const run = open().chat({
      prompt: "Weather?",
      tools: {
        weather: tool({
          input: City,
          run: ({ city, days }) => (city === "Oslo" ? Promise.reject(new Error("offline")) : { city, days }),
        }),
      },
      output: z.object({ sunny: z.boolean() }).transform(({ sunny }) => (sunny ? "go out" : "stay in")),
    });
    const events = [];
    for await (const event of run) events.push(event);
    expect(await run.result).toMatchObject({
      object: "go out",
      steps: 2,
      finishReason: "stop",
      messages: { length: 6 },
    });
    expect(new Set(events.map(({ type }) => type))).toEqual(
      new Set(["reasoning", "toolCallDelta", "toolCall", "toolResult", "text"]),
    );
    expect(shown(requests[1])).toMatch(
      /Hm\..*\{"city":"Paris","days":1\}.*Error: city: no such city.*Error: offline/s,
    );
  });

  test("a tool without a handler is proposed, and the conversation can go on", async () => {
    const requests = script(server.model, weather("Paris"), "Sunny.");
    const tools = { weather: { input: object({ city: { type: "string" } }) } };
    const { toolCalls, messages, finishReason } = await open().chat({ prompt: "Weather?", tools }).result;
    expect([finishReason, toolCalls]).toMatchObject([
      "tool_calls",
      [{ name: "weather", input: { city: "Paris" } }],
    ]);
    messages.push({ role: "tool", tool_call_id: toolCalls[0].id, content: "18" });
    expect((await open().chat({ messages, tools }).result).text).toBe("Sunny.");
    expect(shown(requests[1])).toContain("weather: 18");
  });

  test("the last allowed step sees the tools but may call none, and a cut answer has no object", async () => {
    const requests = script(server.model, weather("Paris"), weather("Oslo"), "<tool_call>", "Done.");
    const tools = { weather: tool({ input: City, run: () => "ok" }) };
    expect(await open().chat({ prompt: "Weather?", tools, maxSteps: 3 }).result).toMatchObject({
      text: "Done.",
      steps: 3,
    });
    expect(shown(requests[3]).startsWith(shown(requests[1]))).toBe(true);
    script(server.model, '{"sunny": true}');
    expect(await open().chat({ prompt: "Hi", output: VERDICT, maxTokens: 3 }).result).toMatchObject({
      finishReason: "length",
      object: undefined,
    });
  });

  test("a begun message is completed, and a finished one is kept beside the new turn", async () => {
    const after = async (content, ...replies) => {
      script(server.model, ...replies);
      const messages = [user("Sunny?"), { role: "assistant", content }];
      const result = await open().chat({ messages, output: VERDICT }).result;
      return [result.object, result.messages.slice(1).map((message) => message.content)];
    };
    const json = '{"sunny": true}';
    expect(await after('{"sunny":', " true}")).toEqual([{ sunny: true }, [json]]);
    expect(await after("It is.", json)).toEqual([{ sunny: true }, ["It is.", json]]);
  });

  test("reasoning takes a boolean, and a wrong value is named", async () => {
    const requests = script(server.model, "Yes.");
    await open().chat({ prompt: "Hi", reasoning: false }).result;
    expect(await server.model.engine.fit(requests[0].grammar, await tokensOf("<think>"))).toBe("none");
    await expect(open().chat({ prompt: "Hi", reasoning: 3 }).result).rejects.toThrow(/^reasoning: expected/);
  });

  test("errors are typed", async () => {
    const failure = await open()
      .chat({ prompt: "x".repeat(3000) })
      .result.catch((error) => error);
    expect(failure).toBeInstanceOf(LlamaloopError);
    expect(failure).toMatchObject({ code: "context_length_exceeded", details: { contextTokens: 2048 } });
  });

  test("an abort ends the run, even inside a tool that ignores it", async () => {
    script(server.model, weather("Paris"));
    const controller = new AbortController();
    const tools = { weather: tool({ input: City, run: () => new Promise(() => controller.abort()) }) };
    await expect(
      open().chat({ prompt: "Hi", tools, signal: controller.signal }).result,
    ).rejects.toMatchObject({ name: "AbortError" });
  });

  test("leaving the loop stops the engine, and forty chats run at once", async () => {
    delete server.model.engine.generate;
    const model = open();
    const output = { type: "string", minLength: 1900 };
    const run = model.chat({ prompt: "Hi", output, reasoning: "none" });
    for await (const _ of run) break;
    await expect(run.result).rejects.toMatchObject({ name: "AbortError" });
    await vi.waitUntil(() => server.model.engine.currentLoad().running === 0);
    const ask = (n) => model.chat({ prompt: "Hi", output: { const: n }, reasoning: "none" }).result;
    const numbers = Array.from({ length: 40 }, (_, n) => n);
    expect((await Promise.all(numbers.map(ask))).map(({ object }) => object)).toEqual(numbers);
  });
});

describe.each(["sse", "websocket"])("the %s client", (transport) => {
  const ask = (options) =>
    connect(server.url, { apiKey: "s3cret/+", transport, ...options }).chat({ prompt: "Hi" }).result;

  test("waits for a loading server, but not for ever", async () => {
    script(server.model, "Up.");
    server.service.state = "loading";
    await expect(ask({ maxRetries: 1 })).rejects.toMatchObject({ code: "unavailable" });
    setTimeout(() => Object.assign(server.service, { state: "ready" }), 300);
    expect((await ask()).text).toBe("Up.");
  });

  test("names a wrong key, a timeout and a server that is gone", async () => {
    await expect(ask({ apiKey: "wrong" })).rejects.toMatchObject({ code: "invalid_api_key" });
    script(server.model, () => new Promise((resolve) => setTimeout(resolve, 500, "Late")));
    await expect(ask({ timeoutMs: 50 })).rejects.toMatchObject({ code: "timeout" });
    const gone = await startServer({ models: {} });
    await gone.close();
    await expect(connect(gone.url, { transport }).chat({ prompt: "Hi" }).result).rejects.toMatchObject({
      code: "connection_failed",
    });
  });
});

test("loading reports progress and can be aborted; closing fails what is running", async () => {
  const progress = [];
  const model = await load(MODELS.small, { context: 512, onProgress: (step) => progress.push(step) });
  expect(progress.at(-1)).toMatchObject({ stage: "load", total: 1 });
  const run = model.chat({ prompt: "Hi", output: { type: "string", minLength: 900 } });
  await run[Symbol.asyncIterator]().next();
  await model[Symbol.asyncDispose]();
  await expect(run.result).rejects.toMatchObject({ code: "unavailable" });
  await expect(model.chat({ prompt: "Hi" }).result).rejects.toMatchObject({ code: "unavailable" });

  const controller = new AbortController();
  await expect(
    load(MODELS.small, { signal: controller.signal, onProgress: () => controller.abort() }),
  ).rejects.toMatchObject({ name: "AbortError" });
});

describe("a process", () => {
  const node = (...args) => launch(process.execPath, args).exited;
  const start = `const { load } = require("llamaloop");
    const ready = load(${JSON.stringify(MODELS.small)}, { context: 512 });
    const long = { prompt: "Hi", output: { type: "string", minLength: 900 } };`;
  const inWorkers = (count, code, after) => `const { Worker } = require("node:worker_threads");
    for (let i = 0; i < ${count}; i++) { const worker = new Worker(${JSON.stringify(start + code)}, { eval: true }); ${after} }`;
  const midReply = (action) =>
    `ready.then(async (model) => { for await (const _ of model.chat(long)) { ${action} } })`;
  const shortChat =
    'ready.then((model) => model.chat({ prompt: "Hi", output: { const: 7 } }).result).then(({ text }) => console.log(text))';

  test.each([
    ["ends by itself with a model left open, after require()", start + shortChat, "7\n"],
    ["can exit in mid-reply", start + midReply("process.exit(0)"), ""],
    ["can exit in mid-load", `${start} setTimeout(() => process.exit(0), 60)`, ""],
    ["runs a model in each of two workers", inWorkers(2, shortChat, ""), "7\n7\n"],
    [
      "can end workers in mid-reply",
      inWorkers(
        2,
        midReply('require("node:worker_threads").parentPort.postMessage(0)'),
        'worker.on("message", () => worker.terminate())',
      ),
      "",
    ],
    [
      "can exit while a worker replies",
      inWorkers(
        1,
        midReply('require("node:worker_threads").parentPort.postMessage(0)'),
        'worker.on("message", () => process.exit(0))',
      ),
      "",
    ],
  ])("%s", async (_, code, stdout) => {
    expect(await node("-e", code)).toEqual({ status: 0, signal: null, stdout, stderr: "" });
  });

  test("runs the examples", async () => {
    expect(JSON.parse((await node("examples/structured.js", MODELS.small)).stdout)).toEqual({
      name: expect.any(String),
      born: expect.any(Number),
    });

    const app = launch(process.execPath, ["examples/express-app.js", MODELS.small], {
      env: { ...process.env, PORT: "0" },
    });
    onTestFinished(() => app.stop());
    const [, url] = await app.until(/Listening on (\S+)/);
    expect(await clientOf(url).json("/tool-demo", {})).toMatchObject({
      finishReason: "tool_calls",
      toolCalls: [{ name: "get_weather", input: { city: expect.any(String) } }],
    });
    expect((await clientOf(url).json("/llm/v1/models")).data).toHaveLength(1);
    expect((await node("examples/remote.js", `${url}/llm`)).stdout).toContain("Paris");
  });
});
