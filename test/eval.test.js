import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import { attempt } from "../lib/eval/attempt.js";
import { endpointModel } from "../lib/eval/endpoint.js";
import { BUILT_IN_TASKS, readTasks } from "../lib/eval/read.js";
import { MODELS, referenceData, scratchFile, template } from "./support/files.js";
import { functionTool, object, user } from "./support/requests.js";
import { hermesCall, script } from "./support/script.js";
import { cli, startServer } from "./support/server.js";

let server;
let remote;
beforeAll(async () => {
  server = await startServer({
    models: { tiny: MODELS.marked },
    apiKeys: ["key"],
    chatTemplate: template("thinking-tools"),
  });
  remote = endpointModel({ url: server.url, apiKey: "key" });
});
afterAll(() => server.close());

const TOOLS = [functionTool("weather", object({ city: { type: "string" } })), { name: "clock" }];
const CALL = { name: "weather", arguments: { city: { $contains: "paris" } }, result: { rain_mm: 1800 } };
const TASK = { prompt: "Rain in Paris?", calls: [CALL], answer: [1800] };
const taskFile = (...tasks) => scratchFile("mine.json", JSON.stringify({ version: 1, tools: TOOLS, tasks }));
const weather = (city) => hermesCall("weather", `{"city": "${city}"}`);
const PARIS = weather("Paris, France");
const FLAKY = { calls: [{ ...CALL, firstError: "Error: busy" }] };

test.each([
  [null, {}, [PARIS, "It is 1,800.0 mm."]],
  [null, FLAKY, [PARIS, PARIS, "1800"]],
  [null, { calls: [], answer: [["no", "dry"]] }, ["It is dry."]],
  ['the answer lacks "1800": "18000"', {}, [PARIS, "18000"]],
  ["empty answer", {}, [PARIS, ""]],
  ['missing call of weather; it wrote "1800"', {}, ["1800"]],
  ['wrong city: weather({"city":"Oslo"})', {}, [weather("Oslo"), "1800"]],
  ["wrong tool: clock({}) in place of weather", {}, [hermesCall("clock", "{}"), "1800"]],
  ['no answer in 4 steps; repeated call: weather({"city":"Paris, France"})', {}, [PARIS]],
  ["weather was not tried again after its error", FLAKY, [PARIS, "1800"]],
  ["needless call: clock({})", { calls: [] }, [hermesCall("clock", "{}")]],
  ["cut by the token limit", {}, [PARIS, "rain ".repeat(50)]],
  [expect.stringMatching(/^error: .* answered 400/), { prompt: "x".repeat(3000) }, [""]],
])("%#: the verdict is %s", async (failure, change, replies) => {
  script(server.model, ...replies);
  const [task] = await readTasks(taskFile({ ...TASK, ...change }));
  expect((await attempt(remote, task, { maxTokens: 100 })).failure).toEqual(failure);
});

test("the built-in tasks cover each kind", async () => {
  const kinds = (await readTasks(BUILT_IN_TASKS)).map(({ kind }) => kind);
  expect([kinds.length, ...new Set(kinds)]).toEqual([
    64,
    "one call",
    "chained",
    "parallel",
    "fails once",
    "follow-up",
    "no tool",
  ]);
});

test("a BFCL case is scored on its first reply, by its possible answers", async () => {
  const parameters = {
    type: "dict",
    properties: { city: { type: "string" }, days: { type: "float" } },
    required: ["city"],
  };
  const path = scratchFile(
    "parallel.json",
    JSON.stringify({
      id: "parallel_0",
      question: [[user("Rain?")]],
      function: [{ name: "weather", parameters }],
    }),
  );
  await expect(readTasks(path)).rejects.toThrow(/possible_answer/);
  const truth = [{ weather: { city: ["New York", "NYC"], days: ["", 1] } }, { weather: { city: ["Oslo"] } }];
  mkdirSync(join(dirname(path), "possible_answer"));
  writeFileSync(
    join(dirname(path), "possible_answer", "parallel.json"),
    JSON.stringify({ id: "parallel_0", ground_truth: truth }),
  );
  const [task] = await readTasks(path);
  expect(task).toMatchObject({
    kind: "BFCL parallel",
    tools: [{ parameters: { type: "object", properties: { days: { type: "number" } } } }],
  });
  const verdict = async (...calls) => {
    script(server.model, calls.map((json) => hermesCall("weather", json)).join("\n"));
    return (await attempt(remote, task, {})).failure;
  };
  const oslo = '{"city": "Oslo"}';
  expect(await verdict(oslo, '{"city": "new-york"}')).toBe(null);
  expect(await verdict('{"city": "NYC", "days": 1.0}', oslo)).toBe(null);
  expect(await verdict('{"city": "NYC", "days": 2}', oslo)).toMatch(/^wrong days/);
  expect(await verdict('{"city": "NYC"}', '{"city": "Oslo", "days": 1}')).toMatch(/^wrong days/);
  expect(await verdict(oslo)).toMatch(/^missing call/);
  expect(await verdict(oslo, '{"city": "NYC"}', '{"city": "Rome"}')).toMatch(/^needless call/);
});

const bfcl = referenceData("bfcl");
test.runIf(bfcl)("BFCL's own files are read", async () => {
  const tasks = await readTasks(bfcl);
  expect(tasks).toHaveLength(400);
  expect(tasks.filter(({ calls }) => calls.length === 0)).toHaveLength(100);
  expect(JSON.stringify(tasks.map(({ tools }) => tools))).not.toMatch(/"type":"(dict|float|tuple|any)"/);
});

test("a file of tasks may have a byte-order mark and CRLF, and its faults are named", async () => {
  const content = { tools: TOOLS, tasks: [TASK] };
  const saved = (text) => readTasks(scratchFile("mine.json", text));
  const windows = `\ufeff${JSON.stringify(content, null, 2).replaceAll("\n", "\r\n")}\r\n`;
  expect(await saved(windows)).toEqual(await saved(JSON.stringify(content)));
  await expect(saved(Buffer.from(windows, "utf16le"))).rejects.toThrow(/not text in UTF-8/);
  await expect(saved("")).rejects.toThrow(/mine.json: it is empty/);
  await expect(readTasks(taskFile({ ...TASK, anwser: 1 }))).rejects.toThrow(/tasks\[0\].*anwser/);
  await expect(readTasks(taskFile({ ...TASK, calls: [{ name: "wether" }] }))).rejects.toThrow(
    /"wether" is not among/,
  );
});

test("the command scores a server as a table or as JSON, and stops where it cannot ask", async () => {
  const file = taskFile(TASK, { id: "plain", prompt: "Hi", answer: "hello" });
  const run = (...args) => {
    script(server.model, PARIS, "1800 \x1b[2J");
    return cli(["eval", file, "--url", `${server.url}/v1/`, ...args]).exited;
  };
  const { status, stdout, stderr } = await run("--api-key", "key");
  expect([status, stderr]).toEqual([0, "[1/2] pass mine-1\n[2/2] FAIL plain\n"]);
  expect(stdout).toMatch(
    /^plain \(no tool, \d+ tokens, [\d.]+ s\): the answer lacks "hello".*one call +1\/1 +100%.*all +1\/2 +50%/s,
  );
  expect(stdout).not.toContain("\x1b");
  expect(JSON.parse((await run("--api-key", "key", "--json", "--kind", "one call")).stdout)).toMatchObject({
    version: 1,
    total: { passed: 1, tasks: 1, steps: 2 },
    tasks: [{ failure: null, messages: { length: 4 } }],
  });
  expect(await run()).toMatchObject({
    status: 1,
    stdout: "",
    stderr: expect.stringContaining("answered 401"),
  });
  expect((await run("--kind", "one")).stderr).toMatch(/not one of one call, no tool/);
});

test("the command scores a local model", async () => {
  const question = { prompt: "What is the capital of France?", tools: [], answer: "Paris" };
  const { stdout } = await cli([
    "eval",
    taskFile(question, question),
    "-m",
    MODELS.small,
    "--parallel",
    "2",
    "--json",
  ]).exited;
  expect(JSON.parse(stdout).total).toMatchObject({ passed: 2, tasks: 2 });
});
