// One suite for every protocol: the same events give the same answer, streamed or whole.

import Anthropic from "@anthropic-ai/sdk";
import { Ollama } from "ollama";
import OpenAI from "openai";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { MODELS, template } from "./support/files.js";
import { object, user, WEATHER, WEATHER_TOOL } from "./support/requests.js";
import { hermesCall, script } from "./support/script.js";
import { openSocket, sseFrames, startServer } from "./support/server.js";

let server;
let openai;
let anthropic;
let ollama;
beforeAll(async () => {
  server = await startServer({
    models: { tiny: MODELS.marked },
    chatTemplate: template("thinking-tools"),
    heartbeatMs: 20,
  });
  openai = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none", maxRetries: 0 });
  anthropic = new Anthropic({ baseURL: server.url, apiKey: "none", maxRetries: 0 });
  ollama = new Ollama({ host: server.url });
});
afterAll(() => server.close());

const messages = [user("Weather?")];
const collect = async (stream) => {
  const items = [];
  for await (const item of await stream) items.push(item);
  return items;
};
const joined = (items, pick) => items.map((item) => pick(item) ?? "").join("");

function fromChat({ choices: [{ message, finish_reason }], usage }, reasoning = message.reasoning_content) {
  // A stream has already sent the start of a call that the limit then cuts.
  const calls = (message.tool_calls ?? [])
    .map(({ function: call }) => call)
    .filter((call) => call.arguments.endsWith("}"));
  return {
    text: message.content ?? "",
    reasoning: reasoning ?? "",
    calls: calls.map((call) => [call.name, JSON.parse(call.arguments)]),
    isCut: finish_reason === "length",
    tokens: usage.completion_tokens,
  };
}
function fromResponse({ output, status, usage }) {
  const of = (type) => output.filter((item) => item.type === type);
  const text = (type) => joined(of(type), (item) => item.content[0].text);
  return {
    text: text("message"),
    reasoning: text("reasoning"),
    calls: of("function_call").map((call) => [call.name, JSON.parse(call.arguments)]),
    isCut: status === "incomplete",
    tokens: usage.output_tokens,
  };
}
function fromMessage({ content, stop_reason, usage }) {
  const calls = content
    .filter(({ type, input }) => type === "tool_use" && Object.keys(input).length > 0)
    .map(({ name, input }) => [name, input]);
  return {
    text: joined(content, (block) => block.text),
    reasoning: joined(content, (block) => block.thinking),
    calls,
    isCut: stop_reason === "max_tokens",
    tokens: usage.output_tokens,
  };
}
function fromLines(lines) {
  const calls = lines
    .flatMap(({ message }) => message.tool_calls ?? [])
    .map(({ function: call }) => [call.name, call.arguments]);
  const last = lines.at(-1);
  return {
    text: joined(lines, (line) => line.message.content),
    reasoning: joined(lines, (line) => line.message.thinking),
    calls,
    isCut: last.done_reason === "length",
    tokens: last.eval_count,
  };
}

const chatBody = (limit) => ({
  model: "tiny",
  messages,
  tools: [WEATHER_TOOL],
  max_completion_tokens: limit,
});
const responseBody = (limit) => ({
  model: "tiny",
  input: "Weather?",
  tools: [{ type: "function", ...WEATHER }],
  max_output_tokens: limit,
});
const messageBody = (limit) => ({
  model: "tiny",
  messages,
  tools: [{ name: WEATHER.name, input_schema: WEATHER.parameters }],
  max_tokens: limit,
  thinking: { type: "adaptive" },
});
const ollamaBody = (limit) => ({
  model: "tiny",
  messages,
  tools: [WEATHER_TOOL],
  options: { num_predict: limit },
});

const WAYS = {
  "chat completions": async (limit) => fromChat(await openai.chat.completions.create(chatBody(limit))),
  "chat completions, streamed": async (limit) => {
    const stream = openai.chat.completions.stream({
      ...chatBody(limit),
      stream_options: { include_usage: true },
    });
    const reasoning = joined(await collect(stream), (chunk) => chunk.choices[0]?.delta.reasoning_content);
    return fromChat(await stream.finalChatCompletion(), reasoning);
  },
  Responses: async (limit) => fromResponse(await openai.responses.create(responseBody(limit))),
  "Responses, streamed": async (limit) => {
    const events = await collect(openai.responses.stream(responseBody(limit)));
    expect(events.map((event) => event.sequence_number)).toEqual(events.map((_, i) => i));
    const { response } = events.findLast((event) => event.response);
    if (response.error) throw new Error(response.error.message);
    expect(
      events.filter(({ type }) => type === "response.output_item.done").map(({ item }) => item),
    ).toMatchObject(response.output);
    expect(joined(events, (event) => (event.type === "response.output_text.delta" ? event.delta : ""))).toBe(
      fromResponse(response).text,
    );
    return fromResponse(response);
  },
  "Responses over WebSocket": async (limit) => {
    const peer = await openSocket(server.url);
    const last = (await peer.ask(responseBody(limit))).at(-1);
    peer.socket.close();
    if (last.error) throw new Error(last.error.message);
    return fromResponse(last.response);
  },
  Messages: async (limit) => fromMessage(await anthropic.messages.create(messageBody(limit))),
  "Messages, streamed": async (limit) =>
    fromMessage(await anthropic.messages.stream(messageBody(limit)).finalMessage()),
  Ollama: async (limit) => fromLines([await ollama.chat({ ...ollamaBody(limit), stream: false })]),
  "Ollama, streamed": async (limit) =>
    fromLines(await collect(ollama.chat({ ...ollamaBody(limit), stream: true }))),
};

const [PARIS, OSLO] = ["Paris", "Oslo"].map((city) => hermesCall("get_weather", `{"city": "${city}"}`));
const [paris, oslo] = ["Paris", "Oslo"].map((city) => ["get_weather", { city }]);

describe.each(Object.entries(WAYS))("%s", (_, ask) => {
  test.each([
    ["text", 'It is "sunny"\n\ndata: 🦩', 999, { text: 'It is "sunny"\n\ndata: 🦩', tokens: 25 }],
    ["nothing", "", 999, { tokens: 0 }],
    [
      "reasoning, text and two calls",
      `<think>Hm.</think>Wait.\n${PARIS}\n${OSLO}`,
      999,
      { reasoning: "Hm.", text: "Wait.", calls: [paris, oslo] },
    ],
    ["text that is cut", "Sunny today", 5, { text: "Sunny", isCut: true, tokens: 5 }],
    ["a second call that is cut", `${PARIS}\n${OSLO}`, 102, { calls: [paris], isCut: true }],
  ])("%s", async (_, written, limit, expected) => {
    script(server.model, written);
    expect(await ask(limit)).toMatchObject({ text: "", reasoning: "", calls: [], isCut: false, ...expected });
  });

  test("heartbeats during a long silence change nothing", async () => {
    script(server.model, () => new Promise((resolve) => setTimeout(resolve, 600, "Late")));
    expect((await ask(9)).text).toBe("Late");
  });

  test("a failure after the reply has begun reaches the client as an error", async () => {
    script(server.model, () => Promise.reject(new Error("the engine broke")));
    await expect(ask(9)).rejects.toThrow(/the engine broke/);
  });
});

test("a silent stream carries events that say nothing, and NDJSON carries whitespace", async () => {
  script(server.model, () => new Promise((resolve) => setTimeout(resolve, 200, "Late")));
  for (const [route, silence] of [
    ["/v1/chat/completions", { choices: [{ delta: {} }] }],
    ["/v1/responses", { type: "keepalive" }],
    ["/v1/messages", { type: "ping" }],
  ]) {
    const text = await (
      await server.post(route, { messages, input: messages, max_tokens: 9, stream: true })
    ).text();
    expect(text).not.toMatch(/^:/m);
    expect(sseFrames(text).slice(2, 4)).toMatchObject([silence, silence]);
  }
  expect(await (await server.post("/api/chat", { messages })).text()).toMatch(/^ +\{/);
});

test("arguments that are sent as an object keep their key order and number text", async () => {
  const json = '{"b": 20.0, "2": 12345678901234567890}';
  script(server.model, hermesCall("f", json));
  const replies = [
    await server.post("/api/chat", {
      messages,
      tools: [{ function: { name: "f", parameters: { type: "object" } } }],
    }),
    await server.post("/v1/messages", {
      messages,
      max_tokens: 99,
      tools: [{ name: "f", input_schema: { type: "object" } }],
    }),
  ];
  for (const reply of replies) expect(await reply.text()).toContain(json.replaceAll(" ", ""));
});

test("custom and namespaced tools come back as they were declared, and are accepted in history", async () => {
  const requests = script(
    server.model,
    `${hermesCall("mcp__files__read", "{}")}\n${hermesCall("patch", '{"input": "+a\\n"}')}`,
    "Done",
  );
  const tools = [
    {
      type: "namespace",
      name: "mcp__files__",
      tools: [{ type: "function", name: "read", parameters: object({}) }],
    },
    {
      type: "custom",
      name: "patch",
      format: { type: "grammar", syntax: "lark", definition: 'start: ("+" /.+/ "\\n")+' },
    },
    { type: "web_search" },
  ];
  const { output } = await openai.responses.stream({ input: "Go", tools }).finalResponse();
  expect(output).toMatchObject([
    { type: "function_call", namespace: "mcp__files__", name: "read", arguments: "{}" },
    { type: "custom_tool_call", name: "patch", input: "+a\n" },
  ]);
  const results = output.map(({ type, call_id }) => ({ type: `${type}_output`, call_id, output: "ok" }));
  const references = output.map(({ id }) => ({ type: "item_reference", id }));
  for (const past of [output, references])
    await openai.responses.create({ input: [user("Go"), ...past, ...results], tools });
  expect(requests[2].prompt).toEqual(requests[1].prompt);

  script(server.model, hermesCall("patch", '{"input": "text"}'));
  const { choices } = await openai.chat.completions.create({
    messages,
    tools: [{ type: "custom", custom: { name: "patch" } }],
  });
  expect(choices[0].message.tool_calls).toMatchObject([
    { type: "custom", custom: { name: "patch", input: "text" } },
  ]);
});

test("a stop string is reported as Anthropic reports it", async () => {
  script(server.model, "one two three");
  const reply = await anthropic.messages.create({ ...messageBody(99), stop_sequences: ["two"] });
  expect(reply).toMatchObject({
    stop_reason: "stop_sequence",
    stop_sequence: "two",
    content: [{ text: "one " }],
  });
});

test("a failed Responses stream ends with response.failed and a flat error", async () => {
  script(server.model, () => Promise.reject(new Error("broke")));
  const frames = sseFrames(await (await server.post("/v1/responses", { input: "Hi", stream: true })).text());
  expect(frames.slice(-2)).toMatchObject([
    { type: "response.failed" },
    { type: "error", code: "internal", message: "broke" },
  ]);
});
