// A streamed two-step tool loop and a structured answer, through each vendor's SDK, on a real model.

import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import Anthropic from "@anthropic-ai/sdk";
import { betaZodTool } from "@anthropic-ai/sdk/helpers/beta/zod";
import { zodOutputFormat } from "@anthropic-ai/sdk/helpers/zod";
import { ToolMessage } from "@langchain/core/messages";
import { ChatOpenAI } from "@langchain/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { Ollama } from "ollama";
import OpenAI from "openai";
import { zodResponseFormat, zodTextFormat } from "openai/helpers/zod";
import { ResponsesWS } from "openai/resources/responses/ws";
import { afterAll, beforeAll, expect, test, vi } from "vitest";
import { z } from "zod";
import { llamaloop } from "../lib/ai-sdk.js";
import { Model } from "../lib/model.js";
import { filler, user, VERDICT, WEATHER, WEATHER_TOOL } from "./support/requests.js";
import { hermesCall, promptText } from "./support/script.js";
import { startServer } from "./support/server.js";

let server;
let openai;
let anthropic;
beforeAll(async () => {
  server = await startServer({ apiKeys: ["secret"] });
  openai = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "secret" });
  anthropic = new Anthropic({ baseURL: server.url, apiKey: "secret" });
  vi.spyOn(server.model.engine, "generate");
});
afterAll(() => server.close());

const QUESTION = "What is the weather in Paris?";
const RESULT = "It is 18 degrees and sunny in Paris.";
const City = z.object({ city: z.enum(["Paris", "Oslo"]) });
const Verdict = z.object({ sunny: z.boolean() });
const VERDICT_SHAPE = { sunny: expect.any(Boolean) };
const settings = { model: "small", temperature: 0 };
const forced = { type: "function", function: { name: WEATHER.name } };

/** The small model's answers are poor, so this looks at what it was shown. right-answers.test.js has the rest. */
function expectAnswerFromResult(text) {
  const shown = promptText(server.model, server.model.engine.generate.mock.lastCall[0]);
  expect(shown).toContain(
    `${QUESTION}<|im_end|>\n<|im_start|>assistant\n${hermesCall(WEATHER.name, '{"city": "Paris"}')}<|im_end|>\n` +
      `<|im_start|>tool\nResult of get_weather:\n${RESULT}<|im_end|>`,
  );
  expect(text).toMatch(/Paris|sunny/);
}

test("openai: chat completions", async () => {
  const messages = [user(QUESTION)];
  const call = await openai.chat.completions
    .stream({ ...settings, messages, tools: [WEATHER_TOOL], tool_choice: forced })
    .finalMessage();
  expect(call).toMatchObject({
    content: null,
    tool_calls: [{ function: { name: "get_weather", arguments: '{"city": "Paris"}' } }],
  });
  messages.push(call, { role: "tool", tool_call_id: call.tool_calls[0].id, content: RESULT });
  expectAnswerFromResult(
    await openai.chat.completions
      .stream({ ...settings, messages, tools: [WEATHER_TOOL], max_tokens: 80 })
      .finalContent(),
  );

  const again = await openai.chat.completions.create({
    ...settings,
    messages,
    tools: [WEATHER_TOOL],
    max_tokens: 1,
  });
  expect(again.usage.prompt_tokens - again.usage.prompt_tokens_details.cached_tokens).toBeLessThan(45);
  const parsed = await openai.chat.completions.parse({
    ...settings,
    messages,
    response_format: zodResponseFormat(Verdict, "verdict"),
  });
  expect(parsed.choices[0].message.parsed).toEqual(VERDICT_SHAPE);
});

const ASKING = {
  ...settings,
  input: QUESTION,
  tools: [{ type: "function", ...WEATHER }],
  tool_choice: { type: "function", name: WEATHER.name },
};
const answering = ({ id, output }) => ({
  ...settings,
  previous_response_id: id,
  tools: ASKING.tools,
  input: [{ type: "function_call_output", call_id: output[0].call_id, output: RESULT }],
  max_output_tokens: 80,
});

test("openai: Responses", async () => {
  const first = await openai.responses.stream(ASKING).finalResponse();
  expect(first.output).toMatchObject([{ type: "function_call", arguments: '{"city": "Paris"}' }]);
  expectAnswerFromResult(
    (await openai.responses.stream(answering(first)).finalResponse()).output[0].content[0].text,
  );
  const parsed = await openai.responses.parse({
    ...settings,
    input: RESULT,
    text: { format: zodTextFormat(Verdict, "verdict") },
  });
  expect(parsed.output_parsed).toEqual(VERDICT_SHAPE);
});

test("openai: ResponsesWS", async () => {
  const socket = new ResponsesWS(openai);
  const ask = (body) =>
    new Promise((resolve, reject) => {
      socket.once("error", reject).on("event", ({ response }) => response?.usage && resolve(response));
      socket.send({ type: "response.create", store: false, ...body });
    });
  const first = await ask(ASKING);
  expect(first.output[0].arguments).toBe('{"city": "Paris"}');
  expectAnswerFromResult((await ask(answering(first))).output[0].content[0].text);
  const structured = await ask({ input: RESULT, text: { format: zodTextFormat(Verdict, "verdict") } });
  expect(JSON.parse(structured.output[0].content[0].text)).toEqual(VERDICT_SHAPE);
  socket.close();
});

test("@anthropic-ai/sdk, with its tool runner", async () => {
  const inputs = [];
  const run = (input) => inputs.push(input) && RESULT;
  const base = { ...settings, max_tokens: 40, messages: [user(QUESTION)] };
  const runner = anthropic.beta.messages.toolRunner({
    ...base,
    tools: [betaZodTool({ name: WEATHER.name, description: WEATHER.description, inputSchema: City, run })],
    tool_choice: { type: "tool", name: WEATHER.name },
    stream: true,
    max_iterations: 2,
  });
  const replies = [];
  for await (const stream of runner) {
    replies.push(await stream.finalMessage());
    runner.setMessagesParams((params) => ({ ...params, tool_choice: { type: "auto" } }));
    if (replies.length === 1) runner.pushMessages({ role: "assistant", content: replies[0].content });
  }
  expect(inputs).toEqual([{ city: "Paris" }]);
  expect(replies[0].stop_reason).toBe("tool_use");
  expectAnswerFromResult(replies[1].content[0].text);

  const parsed = await anthropic.messages.parse({
    ...base,
    output_config: { format: zodOutputFormat(Verdict) },
  });
  expect(parsed.parsed_output).toEqual(VERDICT_SHAPE);
  const { usage } = await anthropic.messages.create({ ...base, max_tokens: 1 });
  expect((await anthropic.messages.countTokens(base)).input_tokens).toBe(
    usage.input_tokens + usage.cache_read_input_tokens,
  );
});

test("Claude Code's changing header does not defeat the cache", async () => {
  const ask = (mark) => {
    const system = [`x-anthropic-billing-header: cc_version=2.1; cch=${mark};`, filler(12)].map((text) => ({
      type: "text",
      text,
    }));
    return anthropic.messages.create({ ...settings, system, max_tokens: 1, messages: [user("Hi")] });
  };
  await ask("a1b2c");
  expect((await ask("99fe0")).usage.input_tokens).toBe(1);
});

test("ollama", async () => {
  const ollama = new Ollama({ host: server.url, headers: { authorization: "Bearer secret" } });
  const chat = async (body, options) => {
    const message = { role: "assistant", content: "", tool_calls: [] };
    for await (const line of await ollama.chat({
      model: "small",
      stream: true,
      options: { temperature: 0, num_predict: 40, ...options },
      ...body,
    })) {
      message.content += line.message.content;
      message.tool_calls.push(...(line.message.tool_calls ?? []));
    }
    return message;
  };
  // This API has no tool_choice, so the small model is shown an example.
  const example = [
    user("What is the weather in Oslo?"),
    {
      role: "assistant",
      content: "",
      tool_calls: [{ function: { name: WEATHER.name, arguments: { city: "Oslo" } } }],
    },
  ];
  const call = await chat(
    { messages: [...example, user(QUESTION)], tools: [WEATHER_TOOL], format: VERDICT },
    { logit_bias: { 44: 100 } },
  );
  expect(call.tool_calls[0].function).toMatchObject({ name: "get_weather", arguments: { city: "Paris" } });
  const messages = [
    user(QUESTION),
    { ...call, tool_calls: call.tool_calls.slice(0, 1) },
    { role: "tool", tool_name: WEATHER.name, content: RESULT },
  ];
  expectAnswerFromResult((await chat({ messages, tools: [WEATHER_TOOL] })).content);
  expect(JSON.parse((await chat({ messages, format: VERDICT })).content)).toEqual(VERDICT_SHAPE);

  const generate = (body) =>
    ollama.generate({ model: "small", options: { temperature: 0, num_predict: 8 }, ...body });
  expect((await generate({ prompt: "One, two, three,", raw: true })).response).toMatch(/^ four/);
  expect((await generate({ prompt: "What is the capital of France?" })).response).toContain("Paris");
  expect((await ollama.list()).models).toMatchObject([
    {
      name: "small:latest",
      details: { family: "llama", parameter_size: "135M", quantization_level: "Q8_0" },
    },
  ]);
  expect(await ollama.show({ model: "small" })).toMatchObject({
    capabilities: ["completion", "tools"],
    model_info: { "llama.context_length": 2048 },
  });
});

test.each([
  [
    "an OpenAI-compatible provider",
    (baseURL) =>
      createOpenAICompatible({ name: "local", baseURL, apiKey: "secret", supportsStructuredOutputs: true })(
        "small",
      ),
  ],
  ["the OpenAI provider, on Responses", (baseURL) => createOpenAI({ baseURL, apiKey: "secret" })("small")],
  ["our provider, in process", () => llamaloop(new Model({ name: "small" }, { model: server.model }))],
])("the AI SDK with %s", async (_, provider) => {
  const base = { model: provider(`${server.url}/v1`), temperature: 0, maxOutputTokens: 40 };
  const result = streamText({
    ...base,
    prompt: QUESTION,
    tools: {
      get_weather: tool({ description: WEATHER.description, inputSchema: City, execute: () => RESULT }),
    },
    prepareStep: ({ stepNumber }) => ({
      toolChoice: stepNumber === 0 ? { type: "tool", toolName: WEATHER.name } : "auto",
    }),
    stopWhen: stepCountIs(2),
  });
  expectAnswerFromResult(await result.text);
  expect((await result.steps)[0].toolCalls).toMatchObject([{ input: { city: "Paris" } }]);
  expect(
    (await generateText({ ...base, prompt: RESULT, output: Output.object({ schema: Verdict }) })).output,
  ).toEqual(VERDICT_SHAPE);
});

test.each([false, true])("LangChain, with useResponsesApi %s", async (useResponsesApi) => {
  const model = new ChatOpenAI({
    ...settings,
    maxTokens: 40,
    apiKey: "secret",
    useResponsesApi,
    configuration: { baseURL: `${server.url}/v1` },
  });
  const gather = async (stream) => {
    let message;
    for await (const chunk of await stream) message = message?.concat(chunk) ?? chunk;
    return message;
  };
  const tools = [{ name: WEATHER.name, description: WEATHER.description, schema: City }];
  const call = await gather(model.bindTools(tools, { tool_choice: WEATHER.name }).stream(QUESTION));
  expect(call.tool_calls).toMatchObject([{ name: "get_weather", args: { city: "Paris" } }]);
  const result = new ToolMessage({
    content: RESULT,
    tool_call_id: call.tool_calls[0].id,
    name: WEATHER.name,
  });
  expectAnswerFromResult((await gather(model.bindTools(tools).stream([user(QUESTION), call, result]))).text);
  expect(await model.withStructuredOutput(Verdict).invoke(RESULT)).toEqual(VERDICT_SHAPE);
});
