// Requests as real clients send them. The engine is scripted: what counts is the prompt, and the reply's form.

import { request as httpRequest } from "node:http";
import { hostname } from "node:os";
import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import { MODELS, scratchFile, template } from "./support/files.js";
import { filler, functionTool, object, user } from "./support/requests.js";
import { hermesCall, promptText, script } from "./support/script.js";
import { sseFrames, startServer } from "./support/server.js";

let server;
beforeAll(async () => {
  server = await startServer({ models: { tiny: MODELS.marked }, chatTemplate: template("thinking-tools") });
});
afterAll(() => server.close());

const [CHAT, RESPONSES, MESSAGES, OLLAMA] = [
  "/v1/chat/completions",
  "/v1/responses",
  "/v1/messages",
  "/api/chat",
];
const HELLO = [user("Hello.")];
const PLACE = object({ place: { type: "string" } });
const assistant = (content) => ({ role: "assistant", content });

/** The reply, with the request that the engine got and its prompt's text. */
async function send(route, body, written = "Fine.", on = server) {
  const requests = script(on.model, written);
  const reply = await on.json(route, {
    stream: false,
    ...(route === MESSAGES && { max_tokens: 200 }),
    ...body,
  });
  return { ...reply, request: requests[0], prompt: requests[0] && promptText(on.model, requests[0]) };
}

const chatResult = (content) => [
  ...HELLO,
  { role: "assistant", tool_calls: [{ id: "c", function: { name: "look", arguments: "{}" } }] },
  { role: "tool", tool_call_id: "c", content },
];
const anthropicResult = (content, rest) => [
  ...HELLO,
  assistant([{ type: "tool_use", id: "c", name: "look", input: {} }]),
  user([{ type: "tool_result", tool_use_id: "c", content, ...rest }]),
];
const responsesResult = (output) => [
  ...HELLO,
  { type: "function_call", call_id: "c", name: "look", arguments: "{}" },
  { type: "function_call_output", call_id: "c", output },
];

describe("content that the model cannot take", () => {
  const url = "data:image/png;base64,AAAA";
  const pictures = {
    [CHAT]: user([{ type: "image_url", image_url: { url } }]),
    [RESPONSES]: user([{ type: "input_image", image_url: url }]),
    [MESSAGES]: user([{ type: "image", source: { type: "base64", data: "AAAA" } }]),
    [OLLAMA]: { role: "user", content: "", images: ["AAAA"] },
  };
  const bodyOf = (route, history) => (route === RESPONSES ? { input: history } : { messages: history });
  const results = {
    [CHAT]: chatResult,
    [OLLAMA]: chatResult,
    [RESPONSES]: responsesResult,
    [MESSAGES]: anthropicResult,
  };

  test.each(Object.entries(pictures))(
    "on %s is a note, unless the user has just sent it",
    async (route, picture) => {
      for (const history of [
        [picture, assistant("So."), ...HELLO],
        [picture, ...HELLO],
        [...results[route]("Attached."), picture],
        results[route](pictures[route === OLLAMA ? CHAT : route].content),
      ]) {
        expect((await send(route, bodyOf(route, history))).prompt).toContain("[image omitted");
      }
      const refused = await send(route, bodyOf(route, [...HELLO, assistant("So."), picture]));
      expect([refused.status, refused.error.message ?? refused.error]).toEqual([
        400,
        expect.stringMatching(/^(messages|input)\[2\]\.(content|images)\[0\]: .*image.* is not supported/),
      ]);
    },
  );

  test.each([
    [MESSAGES, { messages: [user([{ type: "document", source: { type: "text", data: "Inside" } }])] }],
    [
      MESSAGES,
      { messages: anthropicResult([{ type: "search_result", content: [{ type: "text", text: "Inside" }] }]) },
    ],
    [
      CHAT,
      {
        messages: [user([{ type: "file", file: { file_data: `data:text/plain;base64,${btoa("Inside")}` } }])],
      },
    ],
    [CHAT, { messages: chatResult([{ type: "resource", resource: { text: "Inside" } }]) }],
    [CHAT, { messages: chatResult({ found: "Inside" }) }],
  ])("is not what text in a wrapper is (%#)", async (route, body) => {
    expect((await send(route, body)).prompt).toContain("Inside");
  });

  test("includes the work of hosted tools", async () => {
    const searched = assistant([{ type: "server_tool_use", id: "s", name: "web_search", input: {} }]);
    expect((await send(MESSAGES, { messages: [...HELLO, searched, ...HELLO] })).prompt).toContain("omitted");
    expect(
      (await send(RESPONSES, { input: [...HELLO, { type: "web_search_call" }, ...HELLO] })).prompt,
    ).toContain("omitted");
  });
});

describe("a deferred tool", () => {
  const VISIT = hermesCall("visit", '{"place": "Oslo"}');

  test("of Anthropic's is shown where a search found it, and can then be called", async () => {
    const tools = [
      { name: "look" },
      { name: "visit", description: "GoThere", input_schema: PLACE, defer_loading: true },
    ];
    const before = await send(MESSAGES, { tools, messages: HELLO });
    const found = anthropicResult([{ type: "tool_reference", tool_name: "visit" }]);
    const after = await send(MESSAGES, { tools, messages: found }, VISIT);
    expect(before.prompt).not.toContain("GoThere");
    expect(after.prompt.slice(before.prompt.length)).toContain("GoThere");
    expect(after.prompt.startsWith(before.prompt)).toBe(true);
    expect(after.content).toMatchObject([{ type: "tool_use", name: "visit", input: { place: "Oslo" } }]);

    const hosted = [...tools, { type: "tool_search_tool_regex_20251119", name: "tool_search_tool_regex" }];
    expect((await send(MESSAGES, { tools: hosted, messages: HELLO })).prompt).toContain("GoThere");
  });

  test("of Responses is found by the client's search, and stays callable in later responses", async () => {
    const openai = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none" });
    const tools = [{ type: "tool_search", execution: "client", parameters: PLACE }];
    const requests = script(
      server.model,
      hermesCall("tool_search", '{"place": "any"}'),
      "Ready.",
      VISIT.replace("visit", "trips__visit"),
    );
    const search = await openai.responses.stream({ input: "Go.", tools }).finalResponse();
    expect(search.output).toMatchObject([
      { type: "tool_search_call", execution: "client", arguments: { place: "any" } },
    ]);
    const visit = { type: "function", name: "visit", parameters: PLACE, defer_loading: true };
    const output = {
      type: "tool_search_output",
      call_id: search.output[0].call_id,
      tools: [{ type: "namespace", name: "trips", tools: [visit] }],
    };
    const ready = await openai.responses.create({ previous_response_id: search.id, input: [output], tools });
    const call = await openai.responses.create({ previous_response_id: ready.id, input: "Now.", tools });
    expect(call.output).toMatchObject([{ type: "function_call", namespace: "trips", name: "visit" }]);
    const [first, , last] = requests.map((request) => promptText(server.model, request));
    expect(last.startsWith(first)).toBe(true);
  });

  test("that opens the input is listed like any other", async () => {
    const tools = [{ type: "function", name: "visit", parameters: PLACE }];
    const added = await send(
      RESPONSES,
      { input: [{ type: "additional_tools", role: "developer", tools }, ...HELLO] },
      VISIT,
    );
    expect(added.output).toMatchObject([{ name: "visit" }]);
    expect(added.prompt).toBe((await send(RESPONSES, { input: HELLO, tools })).prompt);
  });
});

test.each([
  [CHAT, { messages: HELLO }, functionTool("look"), { type: "web_search" }, { type: "web_search" }],
  [
    RESPONSES,
    { input: HELLO },
    { type: "function", name: "look" },
    { type: "image_generation" },
    { type: "image_generation" },
  ],
  [
    MESSAGES,
    { messages: HELLO },
    { name: "look" },
    { type: "web_search_20250305", name: "web_search" },
    { type: "tool", name: "web_search" },
  ],
])(
  "on %s a hosted tool is left out, unless it is forced or alone",
  async (route, body, own, hosted, tool_choice) => {
    expect((await send(route, { ...body, tools: [hosted, own] })).prompt).toBe(
      (await send(route, { ...body, tools: [own] })).prompt,
    );
    for (const needs of [{ tools: [hosted, own], tool_choice }, { tools: [hosted] }])
      expect((await send(route, { ...body, ...needs })).error.message).toContain(
        `the hosted tool ${hosted.type}`,
      );
  },
);

test("one odd tool fails only a request that cannot do without it", async () => {
  const odd = functionTool("odd", object({ place: { $ref: "#/gone" }, size: { enum: [1, 2] } }));
  const body = { messages: HELLO, tools: [odd, functionTool("look")] };
  expect(await send(CHAT, body, hermesCall("odd", '{"place": [0], "size": 2}'))).toMatchObject({
    choices: [{ finish_reason: "tool_calls" }],
    warnings: [expect.stringMatching(/^tool "odd": "\$ref" at #\/properties\/place/)],
  });
  expect((await send(CHAT, { ...body, tool_choice: { function: { name: "odd" } } })).error.code).toBe(
    "invalid_schema",
  );
});

describe("another server's spelling", () => {
  const thought = { role: "assistant", content: "Eight.", reasoning_content: "Hm." };
  const system = (content) => ({ role: "system", content });
  const look = functionTool("look", PLACE);
  test.each([
    [
      "of roles",
      { messages: [{ role: "Human", content: "Hi" }, { role: "model", content: "So." }, ...HELLO] },
      { messages: [user("Hi"), assistant("So."), ...HELLO] },
    ],
    [
      "of past reasoning",
      { messages: [...HELLO, { role: "thinking", content: "Hm." }, assistant("Eight."), ...HELLO] },
      { messages: [...HELLO, thought, ...HELLO] },
    ],
    [
      "of speakers",
      {
        messages: [
          { ...user("Soup."), name: "A" },
          { ...assistant("So."), name: "bot" },
          { ...user("Salad."), name: "B" },
        ],
      },
      { messages: [user("A: Soup."), assistant("So."), user("B: Salad.")] },
    ],
    [
      "of Claude Code's system text",
      { messages: [system("x-anthropic-billing-header: cc_version=2.1; cch=9;\nBe kind."), ...HELLO] },
      { messages: [system("Be kind."), ...HELLO] },
    ],
    [
      "of a tool",
      { tools: [{ name: "look", input_schema: PLACE }], tool_choice: { type: "auto" } },
      { tools: [look] },
    ],
    ["of a tool, twice", { tools: [look, look] }, { tools: [look] }],
    ["of no parameters", { tools: [functionTool("look", [])] }, { tools: [functionTool("look")] }],
  ])("%s gives the same prompt", async (_, given, clean) => {
    const { prompt } = await send(CHAT, { messages: HELLO, ...clean });
    expect([prompt, (await send(CHAT, { messages: HELLO, ...given })).prompt]).toEqual([
      expect.any(String),
      prompt,
    ]);
  });

  test("of a failed result gives the same prompt", async () => {
    const [flagged, failed] = [{ is_error: true }, { status: "failed" }].map((rest) => ({
      messages: anthropicResult("Gone.", rest),
    }));
    expect((await send(MESSAGES, failed)).prompt).toBe((await send(MESSAGES, flagged)).prompt);
  });

  const COLOUR = object({ colour: { enum: ["red"] } });
  test.each([
    [{ guided_json: COLOUR }, '{"colour": "red"}'],
    [{ guided_json: JSON.stringify(COLOUR), response_format: { type: "json_object" } }, '{"colour": "red"}'],
    [{ structured_outputs: { json: COLOUR } }, '{"colour": "red"}'],
    [{ guided_choice: ["a/b (c)"] }, "a/b (c)"],
    [{ guided_regex: "red" }, "red"],
  ])("of a constraint, %j, holds", async (constraint, answer) => {
    delete server.model.engine.generate;
    const { choices } = await server.json(CHAT, { messages: HELLO, reasoning_effort: "none", ...constraint });
    expect(choices[0].message.content).toBe(answer);
  });

  test.each([
    { lora: [{ id: 0, scale: 1 }] },
    { min_tokens: 5 },
    { ignore_eos: true },
    { guided_grammar: "a" },
    { chat_template: "a" },
    { top_n_sigma: 1 },
    { add_generation_prompt: false },
  ])("%j would change the answer, and is refused by name", async (field) => {
    expect((await send(CHAT, { messages: HELLO, ...field })).error.param).toBe(Object.keys(field)[0]);
  });

  test.each([
    "/chat/completions",
    "/v1/v1/chat/completions",
    "/api/v1/chat/completions",
    "/v1/api/chat",
    "/v1/v1/messages",
  ])("of a route, %s, is served", async (route) =>
    expect((await send(route, { messages: HELLO, max_tokens: 9 })).status).toBe(200),
  );

  test("of Ollama's options is read as Ollama reads it", async () => {
    const options = { mirostat: 2, typical_p: 0.9, top_k: 40.5 };
    expect((await send(OLLAMA, { messages: HELLO, options })).request.sampling).toMatchObject({
      typicalP: 0.9,
      topK: 40,
    });
  });

  test("of the reasoning switch reaches the template, as the nearest level that it knows", async () => {
    const source = `{% if reasoning_effort and reasoning_effort not in ["low", "medium", "xhigh"] %}{{ raise_exception("level") }}{% endif %}
      {{- messages[-1].content }} {{ enable_thinking }} {{ reasoning_effort }}{# <think></think> #}`;
    const own = await startServer({
      models: { tiny: MODELS.marked },
      chatTemplate: scratchFile("levels.jinja", source),
    });
    onTestFinished(() => own.close());
    for (const [route, given, shown] of [
      [CHAT, { reasoning_effort: "xhigh" }, "True xhigh"],
      [CHAT, { reasoning: { effort: "high" } }, "True xhigh"],
      [CHAT, { reasoning_effort: "minimal" }, "True low"],
      [CHAT, { reasoning: { enabled: false } }, "False low"],
      [CHAT, { thinking: { type: "disabled" } }, "False low"],
      [CHAT, { enable_thinking: false }, "False low"],
      [OLLAMA, { think: "xhigh" }, "True xhigh"],
      [MESSAGES, { thinking: { type: "adaptive" }, output_config: { effort: "low" } }, "True low"],
    ]) {
      expect((await send(route, { messages: HELLO, ...given }, "Fine.", own)).prompt).toContain(
        `Hello. ${shown}`,
      );
    }
  });
});

describe("a prompt over the context", () => {
  const turns = (count) =>
    Array.from({ length: count }, (_, i) => [user(`Q${i}. ${filler(4)}`), assistant("Noted.")]).flat();
  const history = (count) => [{ role: "system", content: "Be kind." }, ...turns(count), ...HELLO];

  test("fails a stream of Responses with the event on which Codex compacts", async () => {
    const response = await server.post(RESPONSES, { input: history(40), stream: true });
    const failed = sseFrames(await response.text()).find(({ type }) => type === "response.failed");
    expect([response.status, failed.response.error.code]).toEqual([200, "context_length_exceeded"]);
  });

  test.each([
    [OLLAMA, (messages) => ({ messages }), { truncate: true }],
    [CHAT, (messages) => ({ messages }), { truncate: true }],
    [RESPONSES, (input) => ({ input }), { truncation: "auto" }],
  ])("on %s loses its oldest turns only if that is asked for, and says so", async (route, bodyOf, asked) => {
    expect((await send(route, bodyOf(history(40)))).status).toBe(400);
    expect((await send(route, { ...bodyOf(history(3)), ...asked })).truncated_messages).toBeUndefined();
    const { prompt, truncated_messages: count } = await send(route, { ...bodyOf(history(40)), ...asked });
    expect(prompt).toMatch(
      new RegExp(`Be kind\\.\\s*<\\|im_end\\|>\\s*<\\|im_start\\|>user\\s(Q${count / 2}\\.|Hello)`),
    );
    expect((await send(route, { ...bodyOf([user(filler(200))]), ...asked })).status).toBe(400);
  });

  test("is cut in large steps, so that the cache holds", async () => {
    const cuts = new Set();
    for (let count = 30; count < 60; count++)
      cuts.add((await send(CHAT, { messages: history(count), truncate: true })).truncated_messages);
    expect(cuts.size).toBeLessThanOrEqual(8);
  });
});

describe("replies have what clients look for:", () => {
  const REASONED = "<think>Hm.</think>Fine.";

  test("a summary of reasoning, and cache writes", async () => {
    script(server.model, REASONED);
    const openai = new OpenAI({ baseURL: `${server.url}/v1`, apiKey: "none" });
    const stream = openai.responses.stream({ input: "Hi", reasoning: { effort: "low", summary: "auto" } });
    let summary = "";
    const { output, usage } = await stream
      .on("response.reasoning_summary_text.delta", ({ delta }) => (summary += delta))
      .finalResponse();
    expect([summary, output[0].summary, usage.input_tokens_details.cache_write_tokens]).toEqual([
      "Hm.",
      [{ type: "summary_text", text: "Hm." }],
      0,
    ]);
  });

  test("a signature, a request id and a model's limits", async () => {
    script(server.model, REASONED);
    const anthropic = new Anthropic({ baseURL: server.url, apiKey: "none" });
    const stream = anthropic.messages.stream({
      model: "any",
      messages: HELLO,
      max_tokens: 99,
      thinking: { type: "adaptive" },
    });
    expect([(await stream.finalMessage()).content[0].signature, stream.request_id]).toEqual([
      expect.stringMatching(/./),
      expect.stringMatching(/^req_/),
    ]);
    expect(await server.json("/v1/models?client_version=1")).toMatchObject({
      models: [],
      data: [{ max_input_tokens: 2048, capabilities: null }],
    });
    expect((await server.json("/api/tags")).models).toMatchObject([
      { capabilities: expect.arrayContaining(["tools"]), details: { context_length: 2048 } },
    ]);
  });

  test("a context that continues the conversation", async () => {
    const { context } = await send("/api/generate", { system: "Be kind.", prompt: "Grüß dich." });
    const messages = [
      { role: "system", content: "Be kind." },
      user("Grüß dich."),
      assistant("Fine."),
      ...HELLO,
    ];
    expect((await send("/api/generate", { prompt: "Hello.", context })).prompt).toBe(
      (await send(OLLAMA, { messages })).prompt,
    );
    expect((await send("/api/generate", { prompt: "Hello.", context: [1, 2, 3] })).error).toMatch(
      /^context: /,
    );
  });
});

test.each([
  [`${hostname().split(".")[0]}.local`, 200],
  ["host.containers.internal", 200],
  ["printer.local", 403],
])("the Host %s gets %i", async (host, status) => {
  const response = await new Promise((resolve) =>
    httpRequest(`${server.url}/api/tags`, { headers: { host } }, resolve).end(),
  );
  expect(response.resume().statusCode).toBe(status);
});

test("a body in another encoding is refused by that name", async () => {
  const body = Buffer.from(JSON.stringify({ messages: [user("café")] }), "latin1");
  expect((await (await fetch(server.url + CHAT, { method: "POST", body })).json()).error.message).toContain(
    "UTF-8",
  );
});
