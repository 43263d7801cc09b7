import OpenAI from "openai";
import { afterAll, beforeAll, describe, expect, test, vi } from "vitest";
import { ENDLESS, filler, functionTool, object, user, VERDICT, WEATHER_TOOL } from "./support/requests.js";
import { sseFrames, startServer } from "./support/server.js";

let server;
let openai;
beforeAll(async () => {
  server = await startServer();
  openai = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none", maxRetries: 0 });
});
afterAll(() => server.close());

const chat = (body, content = "Tell me a story.") =>
  openai.chat.completions.create({ messages: [user(content)], max_tokens: 80, temperature: 0, ...body });
const textOf = async (body, content) => (await chat(body, content)).choices[0].message.content;
const streamed = async (body) =>
  sseFrames(
    await (
      await server.post("/v1/chat/completions", {
        messages: [user("Tell me a story.")],
        temperature: 0,
        stream: true,
        ...body,
      })
    ).text(),
  );
const jsonSchema = (schema) => ({
  type: "json_schema",
  json_schema: { name: "reply", strict: true, schema },
});
const CAPITAL = "What is the capital of France?";
const BELL = functionTool("ring_bell", object({ door: { enum: ["front", "back"] } }));

test("a stream is a role chunk, a chunk for each token, a finish, usage and [DONE]", async () => {
  const frames = await streamed({
    messages: [user(CAPITAL)],
    max_tokens: 6,
    stream_options: { include_usage: true },
  });
  expect(frames.pop()).toBe("[DONE]");
  expect(frames.pop()).toMatchObject({
    choices: [],
    usage: { completion_tokens: 6 },
    timings: { predicted_n: 6 },
  });
  expect(frames.pop().choices).toEqual([{ index: 0, delta: {}, logprobs: null, finish_reason: "length" }]);
  expect(frames.shift().choices[0].delta).toEqual({ role: "assistant", content: "" });
  expect(frames).toHaveLength(6);
  expect(new Set(frames.map(({ id }) => id)).size).toBe(1);
  const whole = await chat({ max_tokens: 6 }, CAPITAL);
  expect(frames.map(({ choices }) => choices[0].delta.content).join("")).toBe(
    whole.choices[0].message.content,
  );
  expect(whole.system_fingerprint).toMatch(/^fp_/);
  expect(whole.usage.prompt_tokens_details.cached_tokens).toBe(whole.usage.prompt_tokens - 1);
});

test("a call's id and name go once, and its arguments stream", async () => {
  const frames = await streamed({
    tools: [WEATHER_TOOL],
    tool_choice: "required",
    parallel_tool_calls: false,
  });
  const [first, ...rest] = frames.flatMap((frame) => frame.choices?.[0].delta.tool_calls ?? []);
  expect(first).toEqual({
    index: 0,
    id: expect.stringMatching(/^call_/),
    type: "function",
    function: { name: "get_weather", arguments: "" },
  });
  expect(rest.length).toBeGreaterThan(3);
  for (const delta of rest) expect(delta).toEqual({ index: 0, function: { arguments: expect.any(String) } });
  expect(frames.at(-2).choices[0].finish_reason).toBe("tool_calls");
  expect(await server.metric("llamaloop_tool_calls_total")).toBe(1);
});

describe("tool_choice", () => {
  const namesCalled = async (tool_choice, body) => {
    const { choices } = await chat(
      { tools: [WEATHER_TOOL, BELL], tool_choice, ...body },
      "Call get_weather for Paris now.",
    );
    return choices[0].message.tool_calls?.map((call) => call.function.name);
  };
  const bell = { type: "function", function: { name: "ring_bell" } };
  test("none", async () => expect(await namesCalled("none", { max_tokens: 24 })).toBeUndefined());
  test("a named tool", async () => expect(await namesCalled(bell)).toEqual(["ring_bell"]));
  test("allowed_tools", async () => {
    expect(
      new Set(
        await namesCalled({ type: "allowed_tools", allowed_tools: { mode: "required", tools: [bell] } }),
      ),
    ).toEqual(new Set(["ring_bell"]));
  });
  test("required, which a response format does not suppress", async () => {
    expect(
      await namesCalled("required", { response_format: jsonSchema(VERDICT), parallel_tool_calls: false }),
    ).toHaveLength(1);
  });
  test("auto beside a response format allows a call or the schema, and no prose", async () => {
    // Tokens 44 and 107 are "<" and "{".
    const body = { response_format: jsonSchema(VERDICT), parallel_tool_calls: false };
    expect(await namesCalled("auto", { ...body, logit_bias: { 44: 100 } })).toHaveLength(1);
    expect(await textOf({ ...body, tools: [WEATHER_TOOL], logit_bias: { 44: -100 } })).toMatch(
      /^\{"sunny": (true|false)\}$/,
    );
  });
});

test.each([
  ["an unanchored pattern", { type: "string", pattern: "[a-z]", maxLength: 12 }, /^(?=.*[a-z]).{1,12}$/s],
  ["regex shorthand", { type: "string", pattern: "^R\\d{3}$" }, /^R\d{3}$/],
  ["a needless escape", { type: "string", pattern: "^ok\\=1$" }, /^ok=1$/],
  ["characters of several tokens", { enum: ["🦩鱻ő🪐"] }, /^🦩鱻ő🪐$/],
  [
    "a control token's text",
    { enum: ["Turns end with <|im_end|> here."] },
    /^Turns end with <\|im_end\|> here\.$/,
  ],
])("%s holds in a call and in an answer", async (_, value, expected) => {
  const schema = object({ value });
  const { choices } = await chat({
    tools: [functionTool("save", schema)],
    tool_choice: { type: "function", function: { name: "save" } },
  });
  expect(JSON.parse(choices[0].message.tool_calls[0].function.arguments).value).toMatch(expected);
  expect(JSON.parse(await textOf({ response_format: jsonSchema(schema) })).value).toMatch(expected);
});

test("JSON mode starts an object and cannot get lost in whitespace", async () => {
  const text = await textOf(
    { response_format: { type: "json_object" }, max_tokens: 40, logit_bias: { 198: 100 } },
    "Tell me about rain.",
  );
  expect(text).toMatch(/^\{/);
  expect(text).not.toContain("\n");
});

test("an answer can follow a regex or a Lark grammar", async () => {
  const under = (syntax, definition) =>
    textOf({ response_format: { type: "grammar", grammar: { syntax, definition } } });
  expect(await under("regex", "^[0-9]{2}/[a-c]$")).toMatch(/^\d\d\/[a-c]$/);
  expect(await under("lark", 'start: "(" start ")" | "x"')).toMatch(/^\(*x\)*$/);
});

test("a call that the limit cuts is length, streamed or whole", async () => {
  const body = {
    tools: [functionTool("save", object({ text: { type: "string", minLength: 400 } }))],
    tool_choice: "required",
    max_tokens: 28,
  };
  expect((await streamed(body)).flatMap((frame) => frame.choices?.[0].finish_reason ?? [])).toEqual([
    "length",
  ]);
  expect((await chat(body)).choices[0]).toMatchObject({ finish_reason: "length", message: { content: "" } });
});

test("logprobs are the model's own, also for tokens that a grammar forces", async () => {
  const free = (await chat({ logprobs: true, top_logprobs: 3, max_tokens: 4 })).choices[0];
  expect(free.logprobs.content.map(({ token }) => token).join("")).toBe(free.message.content);
  for (const { token, logprob, top_logprobs } of free.logprobs.content)
    expect(top_logprobs).toMatchObject([{ token, logprob }, {}, {}]);
  const forced = await chat({
    logprobs: true,
    top_logprobs: 1,
    response_format: { type: "grammar", grammar: { syntax: "regex", definition: "zebra quartz" } },
  });
  const [first] = forced.choices[0].logprobs.content;
  expect(first.logprob).toBeLessThan(-8);
  expect(first.top_logprobs[0].token).toBe(free.logprobs.content[0].token);
});

test("a seed repeats a reply, and n choices differ while sharing their prompt", async () => {
  // With equal odds and no sorting, rounding cannot tip a draw even without our kernels.
  const body = {
    ...ENDLESS,
    top_k: 0,
    top_p: 1,
    min_p: 0,
    seed: 7,
    max_tokens: 8,
    n: 3,
    response_format: { type: "grammar", grammar: { syntax: "regex", definition: "[0-9]{8}" } },
  };
  const { choices, usage } = await chat(body, filler(20, "barrel"));
  expect(new Set(choices.map(({ message }) => message.content)).size).toBe(3);
  expect(choices.map(({ index }) => index)).toEqual([0, 1, 2]);
  expect(await textOf({ ...body, n: 1 }, filler(20, "barrel"))).toBe(choices[0].message.content);
  expect(usage.prompt_tokens).toBeLessThan(250);
});

test("eight streams run at once, and each gets its own answer", async () => {
  let mostRunning = 0;
  const texts = await Promise.all(
    Array.from({ length: 8 }, async (_, i) => {
      let text = "";
      const response_format = {
        type: "grammar",
        grammar: { syntax: "regex", definition: `${i}:[a-z ]{60}` },
      };
      for await (const chunk of await chat({ stream: true, response_format }, `Story ${i}`)) {
        text += chunk.choices[0].delta.content ?? "";
        mostRunning = Math.max(mostRunning, server.model.engine.currentLoad().running);
      }
      return text;
    }),
  );
  for (const [i, text] of texts.entries()) expect(text).toMatch(new RegExp(`^${i}:[a-z ]{60}$`));
  expect(mostRunning).toBe(8);
});

test.each([
  ["decoding", { max_tokens: 1900, stream: true }, "Go on.", 400],
  ["a whole reply", { max_tokens: 1900 }, "Go on again.", 400],
  ["prefill", { stream: true }, filler(230, "sack"), 1700],
])("a disconnect during %s stops the work", async (_, body, content, mostTokens) => {
  const load = () => server.model.engine.currentLoad();
  const [before, cancelled] = [load().cachedTokens, await server.metric('outcome="cancelled"')];
  const controller = new AbortController();
  server
    .post(
      "/v1/chat/completions",
      { messages: [user(content)], ...ENDLESS, ...body },
      { signal: controller.signal },
    )
    .catch(() => {});
  await vi.waitUntil(() => load().running === 1, { timeout: 20_000, interval: 5 });
  controller.abort();
  await vi.waitUntil(() => load().running === 0, { timeout: 20_000 });
  expect(load().cachedTokens - before).toBeLessThan(mostTokens);
  expect(await server.metric('outcome="cancelled"')).toBe(cancelled + 1);
});

test("text completions take strings and tokens, and stream", async () => {
  const body = { max_tokens: 4, temperature: 0 };
  const { tokens } = await server.json("/tokenize", { content: "One, two, three," });
  expect((await server.json("/detokenize", { tokens })).content).toBe("One, two, three,");
  const { choices, usage } = await openai.completions.create({
    ...body,
    prompt: ["One, two, three,", tokens],
    logprobs: 1,
  });
  expect(choices[0].text).toMatch(/^ four/);
  expect(choices[1]).toMatchObject({ index: 1, text: choices[0].text, logprobs: { tokens: { length: 4 } } });
  expect(usage.prompt_tokens).toBe(2 * tokens.length);
  let text = "";
  for await (const chunk of await openai.completions.create({ ...body, prompt: tokens, stream: true }))
    text += chunk.choices[0].text;
  expect(text).toBe(choices[0].text);
});

test("models are listed with their kind of tool support", async () => {
  expect((await openai.models.list()).data).toMatchObject([
    { id: "small", object: "model", tool_support: "generic", context_length: 2048 },
  ]);
  expect((await openai.models.retrieve("any/name:latest")).id).toBe("small");
});
