import {
  copyFileSync,
  existsSync,
  mkdirSync,
  readdirSync,
  statSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { beforeEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { Reply } from "../lib/chat/fold.js";
import { ChatModel } from "../lib/chat/model.js";
import { inHome } from "../lib/home.js";
import { MODELS, scratchFile, scratchFolder, template } from "./support/files.js";
import { filler, user, WEATHER } from "./support/requests.js";
import { hermesCall, script } from "./support/script.js";
import { startServer } from "./support/server.js";

beforeEach(() => {
  process.env.LLAMALOOP_HOME = scratchFolder();
});

const KINDS = ["marked", "slidingWindow", "recurrent", "hybrid"];
const SETTINGS = { maxTokens: 6, sampling: { temperature: 0, logitBias: [{ token: 256, bias: -100 }] } };
const TOOLS = ["read", "write", "search"].map((name) => ({
  ...WEATHER,
  name,
  description: filler(15, name),
}));
const system = (content) => ({ role: "system", content });

const stored = () =>
  existsSync(inHome("prefixes"))
    ? readdirSync(inHome("prefixes"), { recursive: true }).map((name) => inHome("prefixes", name))
    : [];

async function open(path, options) {
  const model = await ChatModel.load(path, { context: 4096, ...options });
  onTestFinished(() => model.close());
  return model;
}

async function ask(model, request) {
  const { text, done } = await Reply.of((await model.chat({ ...SETTINGS, ...request })).events);
  const { cachedTokens: cached, promptTokens } = done.usage;
  return { text, cached, evaluated: promptTokens - cached, miss: done.timings.cacheMiss };
}

/** One request in the life of one engine. */
async function afterRestart(path, request = {}, options = {}) {
  const model = await open(path, options);
  const reply = await ask(model, {
    messages: [system(filler(12)), user("Which bay?")],
    tools: [WEATHER],
    ...request,
  });
  await model.close();
  return reply;
}

describe("the disk cache", () => {
  test.each(["small", "marked", "slidingWindow", "recurrent", "hybrid", "withHead"])(
    "gives the %s model its system text and tools after a restart",
    async (kind) => {
      const first = await afterRestart(MODELS[kind]);
      const second = await afterRestart(MODELS[kind]);
      expect([first.cached, second.text]).toEqual([0, first.text]);
      expect(second.evaluated).toBeLessThan(25);
      expect(new Set(stored().map((path) => statSync(path).mode & 0o777))).toEqual(new Set([0o600, 0o700]));
    },
  );

  test.each(KINDS)("holds nothing of the %s model's conversation", async (kind) => {
    await afterRestart(MODELS[kind]);
    const files = stored();
    await afterRestart(MODELS[kind], { messages: [system(filler(12)), user(filler(30, "secret"))] });
    await afterRestart(MODELS[kind], { messages: [user(filler(30, "secret"))], tools: [] });
    expect(stored()).toEqual(files);
  });

  test.each(KINDS)("resumes the %s model's conversation, if it is asked to keep it", async (kind) => {
    const opening = [user(filler(40))];
    const say = (messages, scope) =>
      afterRestart(MODELS[kind], { messages, scope, tools: [] }, { cacheConversations: true });
    await say(opening);
    const next = [...opening, { role: "assistant", content: "So." }, user("And?")];
    expect((await say(next)).evaluated).toBeLessThan(45);
    expect((await say(next, "another key")).cached).toBe(0);
  });

  test("gives nothing to another key, or to another file under the model's name", async () => {
    const copy = join(scratchFolder(), "copy.gguf");
    copyFileSync(MODELS.marked, copy);
    await afterRestart(copy);
    expect((await afterRestart(copy, { scope: "other" })).cached).toBe(0);
    utimesSync(copy, 1, 1);
    expect((await afterRestart(copy)).cached).toBe(0);
  });

  test("removes prefix files of the first format", async () => {
    mkdirSync(inHome("prefixes"));
    writeFileSync(inHome("prefixes", "0123.prefix"), "old");
    await afterRestart(MODELS.marked);
    expect(existsSync(inHome("prefixes", "0123.prefix"))).toBe(false);
  });

  test("says once that it cannot be written, which costs only speed; the stock levers write nothing", async () => {
    const { text } = await afterRestart(MODELS.marked, {}, { levers: "stock" });
    expect(stored()).toEqual([]);
    process.env.LLAMALOOP_HOME = scratchFile("not-a-folder", "");
    const onNotice = vi.fn();
    expect((await afterRestart(MODELS.marked, {}, { onNotice })).text).toBe(text);
    await expect
      .poll(() => onNotice.mock.calls)
      .toEqual([[expect.stringMatching(/disk cache in .*not-a-folder.* cannot be written: \w/)]]);
  });
});

describe("stable text first", () => {
  const inFolder = (folder) => ({
    messages: [system(`Folder: ${folder}\n${filler(8)}`), user("Go.")],
    tools: TOOLS,
  });
  const thinking = { chatTemplate: template("thinking-tools") };

  test.each(
    KINDS.flatMap((kind) => [
      [kind, "generic", {}],
      [kind, "native", thinking],
    ]),
  )(
    "a new folder costs the %s model, with %s tools, none of them, also after a restart",
    async (kind, _, options) => {
      const model = await open(MODELS[kind], { ...options, context: 8192 });
      const { prompt } = await model.explain(inFolder("/srv/one"));
      const start = prompt.slice(0, prompt.indexOf("Folder:")).trimEnd();
      const toolTokens = (await model.engine.tokenize(model.engine.vocabulary.split(start))).length;
      expect(prompt.indexOf("Folder:")).toBeGreaterThan(prompt.indexOf("Bay 14 holds a search"));
      await ask(model, inFolder("/srv/one"));
      await ask(model, { messages: [user("Give this a title.")] });
      const second = await ask(model, inFolder(String.raw`C:\work\two`));
      await model.close();
      const third = await afterRestart(MODELS[kind], inFolder("~/three"), { ...options, context: 8192 });
      expect(Math.min(second.cached, third.cached)).toBeGreaterThanOrEqual(toolTokens);
    },
  );

  test.each([
    ["Working directory: /app", true],
    ['<cwd>/Users/me/code</cwd> "D:/code"', true],
    [String.raw`Share: \\host\code`, true],
    ["Today is 2031-04-05.", true],
    ["Date: 5.4.2031", true],
    ["Today's date: Sat Apr 05 2031", true],
    ["It is 5 April 2031.", true],
    ["Answer yes/no, and cite https://example.com/docs.", false],
    ["You may round to 2 decimals. /no_think", false],
  ])("%s moves behind the tools: %s", async (text, isMoved) => {
    const model = await open(MODELS.marked, thinking);
    const order = async (tools) => {
      const { prompt } = await model.explain({ messages: [system(text), user("Go.")], tools });
      return prompt.indexOf(text) > prompt.indexOf('"city"');
    };
    expect([await order(TOOLS), await order([WEATHER])]).toEqual([isMoved, false]);
  });
});

test.each(KINDS)("a miss of the %s model names the part that changed", async (kind) => {
  const model = await open(MODELS[kind], { chatTemplate: template("thinking-tools") });
  const messages = [
    system(filler(3, "rule")),
    user(filler(20)),
    { role: "assistant", content: "", calls: [{ name: "read", arguments: { city: "Oslo" } }] },
    { role: "tool", content: filler(20, "result") },
  ];
  const missOf = async (changes) => (await ask(model, { messages, tools: TOOLS, ...changes })).miss;
  const edited = (index, changes) => ({ messages: messages.with(index, { ...messages[index], ...changes }) });
  expect(await missOf({})).toBeUndefined();
  expect(await missOf({})).toBeUndefined();
  expect(await missOf(edited(3, { content: "Cleared." }))).toMatchObject({
    part: "message",
    index: 3,
    role: "tool",
  });
  expect(await missOf(edited(2, { calls: [{ name: "read", arguments: { city: "Paris" } }] }))).toMatchObject({
    part: "message",
    index: 2,
  });
  expect(await missOf({ tools: TOOLS.with(1, { ...TOOLS[1], name: "put" }) })).toMatchObject({
    part: "tool",
    index: 1,
  });
  expect(await missOf(edited(0, { content: "Be brief." }))).toMatchObject({
    part: "system",
    reason: "changed",
  });
});

test.each(KINDS)("the %s model resumes a turn whose reply came back changed", async (kind) => {
  const model = await open(MODELS[kind]);
  await ask(model, { messages: [user(filler(15))] });
  const messages = [user(filler(15)), { role: "assistant", content: "Other." }, user("Next")];
  expect((await ask(model, { messages })).evaluated).toBeLessThan(45);
});

test("a text that was sent in other tokens does not change a later reply", async () => {
  const [server, fresh] = [await startServer(), await startServer()];
  onTestFinished(() => Promise.all([server.close(), fresh.close()]));
  const prompt = "The capital of Italy is";
  const complete = (given, on = server) =>
    on.json("/v1/completions", { prompt: given, max_tokens: 3, temperature: 0 });
  const letters = await Promise.all([...prompt].map((letter) => server.model.engine.tokenize([letter])));
  await complete(letters.flatMap((tokens) => [...tokens]));
  const { choices, timings } = await complete(prompt);
  expect(choices).toEqual((await complete(prompt, fresh)).choices);
  expect(timings.cache_miss).toEqual({ reason: "changed", token: 0 });
});

describe.each(["marked", "hybrid"])("while it is idle, the %s model evaluates", (kind) => {
  async function evaluatedAfter(written, request, next) {
    const model = await open(MODELS[kind], { chatTemplate: template("thinking-tools") });
    const first = await model.chat({ ...request, messages: [user("Hi")] });
    script(model, written);
    await Reply.of(first.events);
    delete model.engine.generate;
    await vi.waitUntil(
      () => model.engine.currentLoad().cachedTokens > 200 && model.engine.currentLoad().running === 0,
    );
    return (await ask(model, { ...request, messages: [user("Hi"), ...next] })).evaluated;
  }
  const answer = filler(10);

  test("a turn without its reasoning", async () => {
    const request = { templateVariables: { forget_thoughts: true, always_think: true } };
    const next = [{ role: "assistant", content: answer, reasoning: "Hm." }, user("More")];
    expect(await evaluatedAfter(`Hm.</think>${answer}`, request, next)).toBeLessThan(32);
  });

  test("a call in the tokenizer's spelling", async () => {
    const tools = [
      { name: "note", parameters: { type: "object", properties: { text: { type: "string" } } } },
    ];
    const [before, after] = hermesCall("note", `{"text": "ab ${answer}"}`).split("ab ");
    const { vocabulary } = (await open(MODELS[kind], { chatTemplate: template("thinking-tools") })).engine;
    const written = [...vocabulary.split(before), "a", "b ", ...vocabulary.split(after)];
    const next = [
      { role: "assistant", content: "", calls: [{ name: "note", arguments: { text: `ab ${answer}` } }] },
      { role: "tool", content: "Done." },
    ];
    expect(await evaluatedAfter(written, { tools }, next)).toBeLessThan(32);
  });
});
