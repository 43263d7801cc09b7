import { request } from "node:http";
import { Writable } from "node:stream";
import { pino } from "pino";
import { afterAll, beforeAll, expect, test } from "vitest";
import { MODELS } from "./support/files.js";
import { filler, user } from "./support/requests.js";
import { openSocket, startServer } from "./support/server.js";

let server;
let log = "";
beforeAll(async () => {
  const sink = new Writable({
    write(line, _, done) {
      log += line;
      done();
    },
  });
  const allowed = { allowOrigins: ["https://app.example"], allowHosts: ["llm.example"] };
  server = await startServer({
    models: { tiny: MODELS.marked },
    apiKeys: ["first", "second"],
    ...allowed,
    logger: pino({ level: "debug" }, sink),
  });
});
afterAll(() => server.close());

const OPEN = ["GET /", "GET /health", "GET /livez", "GET /playground"];
const KEYED = [
  ...[
    "/v1/models",
    "/v1/models/tiny",
    "/v1/responses/x",
    "/v1/responses/x/input_items",
    "/metrics",
    "/api/version",
    "/api/tags",
    "/api/ps",
  ].map((path) => `GET ${path}`),
  ...[
    "chat/completions",
    "completions",
    "embeddings",
    "rerank",
    "responses",
    "responses/input_tokens",
    "responses/x/cancel",
    "messages",
    "messages/count_tokens",
  ].map((path) => `POST /v1/${path}`),
  ...["chat", "generate", "show", "pull", "embed", "embeddings"].map((path) => `POST /api/${path}`),
  ...[
    "POST /tokenize",
    "POST /detokenize",
    "DELETE /v1/responses/x",
    "DELETE /api/delete",
    "UPGRADE /v1/responses",
  ],
];
const UPGRADE = {
  connection: "Upgrade",
  upgrade: "websocket",
  "sec-websocket-version": "13",
  "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
};
const bearer = (key) => ({ authorization: `Bearer ${key}` });

/** Every request goes to the test's own server; only its headers claim other names. */
function statusOf(route, headers) {
  const [method, path] = route.split(" ");
  const options = method === "UPGRADE" ? { headers: { ...UPGRADE, ...headers } } : { method, headers };
  return new Promise((resolve, reject) => {
    const answered = (response) => resolve(response.destroy().statusCode);
    request(server.url + path, options, answered)
      .on("upgrade", answered)
      .on("error", reject)
      .end();
  });
}

test.each([...OPEN, ...KEYED])("%s refuses foreign pages and names", async (route) => {
  for (const foreign of [
    { origin: "https://other.example" },
    { origin: "null" },
    { origin: "http://localhost.other.example" },
    { host: "other.example" },
  ]) {
    expect(await statusOf(route, { ...bearer("first"), ...foreign })).toBe(403);
  }
  for (const own of [
    {},
    { origin: "http://localhost:5173" },
    { origin: "https://app.example" },
    { origin: "vscode-webview://x" },
    { host: "LLM.example:443" },
  ]) {
    expect([401, 403]).not.toContain(await statusOf(route, { ...bearer("first"), ...own }));
  }
});

test.each(KEYED)("%s needs a key", async (route) => {
  for (const headers of [{}, bearer("firs"), { "x-api-key": "" }])
    expect(await statusOf(route, headers)).toBe(401);
  expect(await statusOf(route, { "x-api-key": "second" })).not.toBe(401);
});

test.each(OPEN)("%s needs none", async (route) => expect(await statusOf(route, {})).toBe(200));

test("an allowed page gets its preflight without a key", async () => {
  const headers = { origin: "https://app.example", "access-control-request-headers": "authorization" };
  const response = await fetch(`${server.url}/v1/chat/completions`, { method: "OPTIONS", headers });
  expect(Object.fromEntries(response.headers)).toMatchObject({
    "access-control-allow-origin": headers.origin,
    "access-control-allow-headers": "authorization",
  });
});

test("a browser's key travels as a subprotocol, and is not echoed", async () => {
  const offer = (key) =>
    openSocket(server.url, ["llamaloop", `llamaloop.key.${Buffer.from(key).toString("base64url")}`]);
  expect((await offer("first")).socket.protocol).toBe("llamaloop");
  await expect(offer("wrong")).rejects.toThrow(/401/);
});

test("one key sees neither another's cache nor its stored responses", async () => {
  const ask = (key, body) =>
    server.json(
      "/v1/responses",
      { instructions: filler(12), input: "Hi", max_output_tokens: 1, ...body },
      { headers: bearer(key) },
    );
  const cached = async (key) => (await ask(key)).usage.input_tokens_details.cached_tokens;
  const { id } = await ask("first");
  expect(await cached("first")).toBeGreaterThan(200);
  expect(await cached("second")).toBe(0);
  expect((await ask("second", { previous_response_id: id })).error.code).toBe("previous_response_not_found");
  for (const route of [
    `GET /v1/responses/${id}`,
    `DELETE /v1/responses/${id}`,
    `POST /v1/responses/${id}/cancel`,
  ])
    expect(await statusOf(route, bearer("second"))).toBe(404);
  expect(await statusOf(`GET /v1/responses/${id}`, bearer("first"))).toBe(200);
});

test("logs and metrics hold ids, counts and where a cache miss began, and no client's text", async () => {
  const headers = { ...bearer("first"), "x-request-id": "trace-7" };
  for (const ending of ["PrivateOne", "PrivateTwo"])
    await server.json(
      "/v1/chat/completions",
      { model: "PrivateModel", messages: [user(ending)], max_tokens: 1 },
      { headers },
    );
  await server.json(
    "/v1/chat/completions",
    { messages: [user("Hi")], tools: [{ function: { name: "Private", parameters: { $ref: "#/Private" } } }] },
    { headers },
  );
  const lines = log
    .trim()
    .split("\n")
    .map((line) => JSON.parse(line));
  expect(lines.slice(-3)).toMatchObject([
    { id: "trace-7", msg: "cache miss", reason: "changed", token: 13, part: "message", index: 0 },
    { id: "trace-7", outcome: "ok", model: "tiny", completionTokens: 1 },
    { id: "trace-7", outcome: "invalid_schema" },
  ]);
  expect(log + (await (await fetch(`${server.url}/metrics`, { headers })).text())).not.toMatch(
    /Private|Bearer/,
  );
});
