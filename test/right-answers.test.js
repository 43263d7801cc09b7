// The server as `npm start` runs it where the default cannot be had. Here the answers have to be right.

import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";
import { promisify } from "node:util";
import { Ollama } from "ollama";
import OpenAI from "openai";
import { afterAll, beforeAll, expect, inject, test } from "vitest";
import { FALLBACK_PROFILE } from "../lib/models/profiles.js";
import { openSocket, spawnServer } from "./support/server.js";

const MODEL = "smollm2-1.7b";
const README = readFileSync("README.md", "utf8");
const { messages, tools } = JSON.parse(README.match(/chat\/completions -d '([^']+)'/)[1]);
const RESULT = '{"temperature_celsius": 23, "sky": "sunny"}';
const env = { ...process.env, LLAMALOOP_HOME: inject("sharedHome"), LLAMALOOP_DISK_CACHE: "0" };

let server;
beforeAll(async () => {
  server = await spawnServer(["--model", MODEL], { env });
}, 1_200_000);
afterAll(() => server.stop());

test("this is the model that a plain start falls back to", () => {
  expect(FALLBACK_PROFILE).toBe(MODEL);
});

test("SSE: the README's request gets a call, and its result an answer, with the tools still offered", async () => {
  const { completions } = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none" }).chat;
  const call = await completions.stream({ messages, tools, seed: 1 }).finalMessage();
  expect(call).toMatchObject({
    content: null,
    tool_calls: [{ function: { name: "get_weather", arguments: '{"city": "Paris"}' } }],
  });
  const result = { role: "tool", tool_call_id: call.tool_calls[0].id, content: RESULT };
  const answer = await completions
    .stream({ messages: [...messages, call, result], tools, seed: 1 })
    .finalChatCompletion();
  expect(answer.choices).toMatchObject([
    { finish_reason: "stop", message: { content: expect.stringMatching(/^[^<{].*23/) } },
  ]);
});

test("NDJSON: the same", async () => {
  const ollama = new Ollama({ host: server.url });
  const request = { model: MODEL, tools, options: { seed: 2 } };
  const lines = [];
  for await (const line of await ollama.chat({ ...request, messages, stream: true })) lines.push(line);
  const [{ message }] = lines;
  expect(message.tool_calls).toMatchObject([
    { function: { name: "get_weather", arguments: { city: "Paris" } } },
  ]);
  const answer = await ollama.chat({
    ...request,
    messages: [...messages, message, { role: "tool", content: RESULT }],
  });
  expect(answer.message).toEqual({ role: "assistant", content: expect.stringMatching(/^[^<{].*23/) });
});

test("WebSocket: the same", async () => {
  const peer = await openSocket(server.url);
  const request = { tools: tools.map((tool) => ({ type: "function", ...tool.function })), seed: 3 };
  const { id, output } = (await peer.ask({ ...request, input: messages })).at(-1).response;
  expect(output).toMatchObject([
    { type: "function_call", name: "get_weather", arguments: '{"city": "Paris"}' },
  ]);
  const input = [{ type: "function_call_output", call_id: output[0].call_id, output: RESULT }];
  const { response } = (await peer.ask({ ...request, previous_response_id: id, input })).at(-1);
  expect(response.output).toMatchObject([
    { type: "message", content: [{ text: expect.stringMatching(/^[^<{].*23/) }] },
  ]);
  peer.socket.close();
});

test("the README's program calls its tool unasked, and answers", { timeout: 120_000 }, async () => {
  expect(README).toContain(readFileSync("examples/agent.js", "utf8"));
  const { stdout } = await promisify(execFile)(process.execPath, ["examples/agent.js", MODEL], { env });
  expect(stdout).toMatch(/^get_weather \{ city: 'Paris' \}\n.*18/s);
});
