import { request } from "node:http";
import { text as readText } from "node:stream/consumers";
import { gzipSync } from "node:zlib";
import fc from "fast-check";
import { afterAll, beforeAll, expect, test } from "vitest";
import { parseJson, stringifyExact } from "../lib/json.js";
import { MODELS } from "./support/files.js";
import { ENDLESS, functionTool, object, user, WEATHER_TOOL } from "./support/requests.js";
import { startServer } from "./support/server.js";

let server;
beforeAll(async () => {
  server = await startServer({ models: { tiny: MODELS.marked }, maxBodyMib: 4 });
});
afterAll(() => server.close());

const GOOD = { messages: [user("Hi")], max_tokens: 2 };
const chat = (body, init) =>
  server.json("/v1/chat/completions", typeof body === "string" ? body : { ...GOOD, ...body }, init);
const nested = (depth) => `${"[".repeat(depth)}${"]".repeat(depth)}`;

test.each([
  ['{"messages": [', "body", /not valid JSON/],
  ["[]", "body", /expected object/],
  [`{"messages": ${nested(200)}}`, "body", /limit of 128 levels/],
  [`{"messages": [${"0,".repeat(600_000)}0]}`, "body", /limit of 500000 values/],
  [{ messages: undefined }, "messages", /expected array/],
  [{ messages: [] }, "messages", /./],
  [{ messages: [{ role: "robot", content: "Hi" }] }, "messages[0].role", /user/],
  [{ messages: [user(7)] }, "messages[0].content", /expected a string/],
  [
    { messages: [user([{ type: "image_url", image_url: { url: "x" } }])] },
    "messages[0].content[0]",
    /image content is not supported/,
  ],
  [{ temperature: "hot" }, "temperature", /expected number/],
  [{ top_p: 2 }, "top_p", /<=1/],
  [{ max_tokens: 1.5 }, "max_tokens", /int/],
  [{ logit_bias: { 999999: 1 } }, "logit_bias", /outside the vocabulary/],
  [{ grammar: 'root ::= "a"' }, "grammar", /GBNF is not supported/],
  [{ mirostat: 2 }, "mirostat", /not supported/],
  [{ n: 17 }, "n", /limit is 16/],
  [{ top_logprobs: 21 }, "top_logprobs", /limit is 20/],
  [{ stop: Array(65).fill("x") }, "stop", /limit is 64/],
  [{ tools: Array(1025).fill(WEATHER_TOOL) }, "tools", /limit is 1024/],
  [{ tools: [WEATHER_TOOL, functionTool("get_weather")] }, "tools[1].name", /declared twice/],
  [{ tools: [functionTool('a"b')] }, "tools[0].name", /without/],
  [{ tools: [{ type: "function" }] }, "tools[0].function", /expected a function/],
  [{ tools: [functionTool("f", { type: "string" })] }, "tools", /tool "f": "type" at # must allow an object/],
  [{ tool_choice: "required" }, "tool_choice", /no tools/],
  [
    { tools: [WEATHER_TOOL], tool_choice: { type: "function", function: { name: "other" } } },
    "tool_choice",
    /"other" is not among/,
  ],
  [{ response_format: { type: "json_schema" } }, "response_format", /needs a schema/],
  [
    { response_format: { type: "grammar", grammar: { syntax: "lark", definition: "start: missing" } } },
    "response_format",
    /missing/,
  ],
])("bad request %# gets 400 naming its field", async (body, param, message) => {
  expect(await chat(body)).toMatchObject({
    status: 400,
    error: { type: "invalid_request_error", param, message: expect.stringMatching(message) },
  });
});

test("a prompt over the context is refused in each vendor's words, with both numbers", async () => {
  const messages = [user("word ".repeat(600))];
  for (const stream of [false, true]) {
    const error = {
      type: "exceed_context_size_error",
      code: "context_length_exceeded",
      n_prompt_tokens: 3019,
      n_ctx: 2048,
    };
    expect(await chat({ messages, stream })).toMatchObject({ status: 400, error });
  }
  expect(await server.json("/api/chat", { messages })).toEqual({
    status: 400,
    error: expect.stringMatching(/3019 tokens.*context length is 2048/),
  });
  expect(await server.json("/v1/messages", { messages, max_tokens: 1 })).toEqual({
    status: 400,
    type: "error",
    error: { type: "invalid_request_error", message: "prompt is too long: 3019 tokens > 2048 maximum" },
  });
  expect((await chat({ messages: [user("x".repeat(3_000_000))] })).error.code).toBe(
    "context_length_exceeded",
  );
});

test("a reply that fills the context ends as length", async () => {
  const { choices, usage } = await chat({
    messages: [user("x".repeat(2020))],
    max_tokens: undefined,
    ...ENDLESS,
  });
  expect([choices[0].finish_reason, usage.total_tokens]).toEqual(["length", 2048]);
});

test("a body over the limit gets 413, also when it is compressed", async () => {
  const body = JSON.stringify({ messages: [user("x".repeat(5 << 20))] });
  expect(await chat(body)).toMatchObject({ status: 413, error: { message: "body: the limit is 4 MiB" } });
  const response = await fetch(`${server.url}/api/chat`, {
    method: "POST",
    body: gzipSync(body),
    headers: { "content-encoding": "gzip" },
  });
  expect(response.status).toBe(413);
});

test("input as clients really send it gives the same prompt as clean input", async () => {
  const history = (call, result, system = { role: "system", content: "Be kind." }) => [
    system,
    user("Hi"),
    { role: "assistant", ...call },
    { role: "tool", content: "7", ...result },
  ];
  const called = (values, id) => ({
    tool_calls: [{ id, type: "function", function: { name: "f", arguments: values } }],
  });
  const clean = {
    messages: history({ content: "", ...called('{"n": 1}', "a") }, { tool_call_id: "a" }),
    max_tokens: 6,
    temperature: 0,
  };
  const { choices, usage } = await chat(clean);
  const variants = [
    { ...clean, messages: history({ content: null, refusal: null, ...called({ n: 1 }) }, {}) },
    {
      ...clean,
      messages: history(
        called('{"n":1}', "b"),
        { name: "f", content: [{ type: "text", text: "7" }] },
        { role: "developer", content: "Be kind." },
      ),
    },
    {
      ...clean,
      model: "gpt-4o",
      tools: [],
      stop: null,
      seed: null,
      n: null,
      grammar: "",
      user: "someone",
      unknown: { field: 1 },
    },
    `\ufeff${JSON.stringify(clean, null, "\t").replaceAll("\n", "\r\n")}`,
  ];
  for (const variant of variants) {
    const reply = await chat(variant, { headers: { "content-type": "application/x-www-form-urlencoded" } });
    expect(reply).toMatchObject({ choices, usage: { prompt_tokens: usage.prompt_tokens } });
  }
  const ollama = await server.json("/api/chat", {
    ...variants[1],
    stream: false,
    options: { num_predict: 6, temperature: 0 },
  });
  expect(ollama.message.content).toBe(choices[0].message.content);
});

test("NUL, lone surrogates and __proto__ are just text", async () => {
  const schema = parseJson(
    '{"type": "object", "properties": {"__proto__": {"const": "a\\u0000\\ud800"}}, "required": ["__proto__"]}',
  );
  const reply = await chat({
    messages: [user("a\0b\ud800")],
    max_tokens: 80,
    response_format: { type: "json_schema", json_schema: { schema } },
  });
  expect(reply.choices[0].message.content).toBe('{"__proto__": "a\\u0000\ufffd"}');
});

test("an ordinary request that offers HTTP/2 is served", async () => {
  const headers = { connection: "Upgrade, HTTP2-Settings", upgrade: "h2c", "http2-settings": "AA" };
  const response = await new Promise((resolve) =>
    request(`${server.url}/v1/chat/completions`, { method: "POST", headers }, resolve).end(
      JSON.stringify(GOOD),
    ),
  );
  expect(JSON.parse(await readText(response)).object).toBe("chat.completion");
});

test("unknown routes and missing features get each vendor's error shape", async () => {
  expect(await server.json("/v2/chat", {})).toMatchObject({ status: 404, error: { code: "not_found" } });
  expect(await server.json("/v1/models/%E0")).toMatchObject({
    status: 400,
    error: { code: "invalid_request" },
  });
  expect(await server.json("/api/copy", {})).toEqual({ status: 404, error: expect.any(String) });
  expect((await server.json("/api/chat", { ...GOOD, think: true })).error).toMatch(
    /does not support thinking/,
  );
  expect((await server.json("/api/generate", { prompt: "a", suffix: "b" })).error).toMatch(
    /no fill-in-the-middle tokens/,
  );
  expect((await server.json("/v1/embeddings", { input: "a" })).error.message).toMatch(
    /not an embedding model/,
  );
  const image = [user([{ type: "image", source: {} }])];
  expect((await server.json("/v1/messages", { ...GOOD, messages: image })).error.message).toMatch(
    /^messages\[0\].content\[0\]: image content/,
  );
  expect((await server.json("/v1/responses", { input: image })).error.message).toMatch(
    /^input\[0\].content\[0\]: image content/,
  );
});

test("no JSON in any field is a server error", async () => {
  const tools = [functionTool("f", object({ a: { type: "string" } }))];
  const routes = {
    "/v1/chat/completions": {
      ...GOOD,
      tools,
      tool_choice: "auto",
      response_format: { type: "json_object", schema: {} },
      stop: ["x"],
      logit_bias: { 1: 1 },
      chat_template_kwargs: { a: 1 },
    },
    "/v1/responses": {
      input: [user("Hi"), { type: "function_call", name: "f", arguments: "{}" }],
      tools: [{ type: "function", ...tools[0].function }],
      max_output_tokens: 2,
    },
    "/v1/messages": {
      ...GOOD,
      system: [{ type: "text", text: "a" }],
      tools: [{ name: "f", input_schema: object({}) }],
      tool_choice: { type: "any" },
    },
    "/api/chat": { ...GOOD, tools, stream: false, format: object({}), options: { num_predict: 2, top_k: 1 } },
  };
  const places = (value) =>
    Object.keys(value).flatMap((key) => [
      [value, key],
      ...(typeof value[key] === "object" ? places(value[key]) : []),
    ]);
  await fc.assert(
    fc.asyncProperty(
      fc.constantFrom(...Object.keys(routes)),
      fc.nat(),
      fc.jsonValue({ maxDepth: 2 }),
      async (path, choice, junk) => {
        const body = JSON.parse(JSON.stringify(routes[path]));
        const [holder, key] = places(body)[choice % places(body).length];
        holder[key] = junk;
        const response = await server.post(path, body);
        expect([200, 400], await response.text()).toContain(response.status);
      },
    ),
    { seed: 3, numRuns: 500 },
  );
});

test("the exact JSON reader agrees with JSON.parse", () => {
  const outcome = (parse, text) => {
    try {
      return JSON.stringify(parse(text));
    } catch {
      return "refused";
    }
  };
  fc.assert(
    fc.property(
      fc.json(),
      fc.nat(),
      fc.constantFrom("", ",", '"', "0", " ", "\\", "}", "e"),
      (json, at, extra) => {
        expect(stringifyExact(parseJson(json))).toBe(json);
        const damaged = json.slice(0, at % json.length) + extra + json.slice((at % json.length) + 1);
        expect(outcome(parseJson, damaged)).toBe(outcome(JSON.parse, damaged));
      },
    ),
    { seed: 4, numRuns: 2000 },
  );
});
