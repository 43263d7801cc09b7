// The server as `npm start` runs it, with no flag but the port. Here the answers have to be right.

import { Ollama } from "ollama";
import OpenAI from "openai";
import { afterAll, beforeAll, expect, inject, test } from "vitest";
import { functionTool, object, user } from "./support/requests.js";
import { openSocket, spawnServer } from "./support/server.js";

let server;
beforeAll(async () => {
  server = await spawnServer([], {
    env: { ...process.env, LLAMALOOP_HOME: inject("sharedHome"), LLAMALOOP_DISK_CACHE: "0" },
  });
}, 1_200_000);
afterAll(() => server.stop());

const QUESTION = user("What is the weather in Paris?");
const TOOL = functionTool(
  "get_weather",
  object({ city: { type: "string" } }),
  "Get the current weather in a city",
);
const RESULT = '{"temperature_celsius": 18, "sky": "sunny"}';

test("SSE: the model calls the tool unasked, and answers from its result", async () => {
  const { completions } = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none" }).chat;
  const call = await completions.stream({ messages: [QUESTION], tools: [TOOL], seed: 1 }).finalMessage();
  expect(call).toMatchObject({
    content: null,
    tool_calls: [{ function: { name: "get_weather", arguments: '{"city": "Paris"}' } }],
  });
  const messages = [QUESTION, call, { role: "tool", tool_call_id: call.tool_calls[0].id, content: RESULT }];
  expect(await completions.stream({ messages, seed: 1 }).finalContent()).toMatch(/^[^<{].*18/);
});

test("NDJSON: the same", async () => {
  const ollama = new Ollama({ host: server.url });
  const lines = [];
  for await (const line of await ollama.chat({
    model: "any",
    messages: [QUESTION],
    tools: [TOOL],
    stream: true,
    options: { seed: 2 },
  }))
    lines.push(line);
  const [{ message }] = lines;
  expect(message.tool_calls).toMatchObject([
    { function: { name: "get_weather", arguments: { city: "Paris" } } },
  ]);
  const answer = await ollama.chat({
    model: "any",
    messages: [QUESTION, message, { role: "tool", content: RESULT }],
    options: { seed: 2 },
  });
  expect(answer.message.content).toContain("18");
});

test("WebSocket: the same", async () => {
  const peer = await openSocket(server.url);
  const { id, output } = (
    await peer.ask({ input: [QUESTION], tools: [{ type: "function", ...TOOL.function }], seed: 3 })
  ).at(-1).response;
  expect(output).toMatchObject([
    { type: "function_call", name: "get_weather", arguments: '{"city": "Paris"}' },
  ]);
  const input = [{ type: "function_call_output", call_id: output[0].call_id, output: RESULT }];
  expect(
    (await peer.ask({ previous_response_id: id, input, seed: 3 })).at(-1).response.output[0].content[0].text,
  ).toContain("18");
  peer.socket.close();
});
