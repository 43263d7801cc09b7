import {
  copyFileSync,
  existsSync,
  readdirSync,
  readFileSync,
  statSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { beforeEach, expect, test, vi } from "vitest";
import { Reply } from "../lib/chat/fold.js";
import { ChatModel } from "../lib/chat/model.js";
import { PrefixFiles } from "../lib/engine/prefix-files.js";
import { inHome } from "../lib/home.js";
import { MODELS, scratchFile, scratchFolder, template } from "./support/files.js";
import { filler, user, WEATHER } from "./support/requests.js";
import { script } from "./support/script.js";

beforeEach(() => {
  process.env.LLAMALOOP_HOME = scratchFolder();
});

const files = () =>
  existsSync(inHome("prefixes"))
    ? readdirSync(inHome("prefixes")).map((name) => inHome("prefixes", name))
    : [];
const SETTINGS = { maxTokens: 6, sampling: { temperature: 0, logitBias: [{ token: 256, bias: -100 }] } };

/** One request in the life of one engine. */
async function afterRestart(path, { system = filler(12), scope, question = "Which bay?", ...options } = {}) {
  const model = await ChatModel.load(path, { context: 4096, ...options });
  const messages = [{ role: "system", content: system }, user(question)];
  const { text, done } = await Reply.of(
    (await model.chat({ ...SETTINGS, messages, scope, tools: [WEATHER] })).events,
  );
  await model.close();
  return {
    text,
    cached: done.usage.cachedTokens,
    evaluated: done.usage.promptTokens - done.usage.cachedTokens,
  };
}

test.each(Object.keys(MODELS))(
  "the %s model finds its system-and-tools prefix after a restart",
  async (kind) => {
    const first = await afterRestart(MODELS[kind]);
    const second = await afterRestart(MODELS[kind]);
    expect([first.cached, second.text]).toEqual([0, first.text]);
    expect(second.evaluated).toBeLessThan(25);
    expect(files().map((file) => statSync(file).mode & 0o777)).toEqual([0o600]);
  },
);

test.each(["slidingWindow", "recurrent", "hybrid"])(
  "the %s model resumes a turn whose reply came back changed",
  async (kind) => {
    const model = await ChatModel.load(MODELS[kind], { context: 1024 });
    const ask = async (messages) =>
      (await Reply.of((await model.chat({ ...SETTINGS, messages })).events)).done.usage;
    const first = await ask([user(filler(15))]);
    const second = await ask([
      user(filler(15)),
      { role: "assistant", content: "Something else." },
      user("Next"),
    ]);
    expect(second.cachedTokens).toBeGreaterThan(0.9 * first.promptTokens);
    await model.close();
  },
);

test("nothing of the conversation goes to disk", async () => {
  await afterRestart(MODELS.marked, { question: "Short?" });
  const saved = readFileSync(files()[0]);
  process.env.LLAMALOOP_HOME = scratchFolder();
  await afterRestart(MODELS.marked, { question: filler(10, "secret") });
  expect(readFileSync(files()[0]).length).toBe(saved.length);
});

test("a damaged prefix is ignored, computed again and replaced", async () => {
  const first = await afterRestart(MODELS.marked);
  const bytes = readFileSync(files()[0]);
  bytes[bytes.length - 9] ^= 0x40;
  writeFileSync(files()[0], bytes);
  expect(await afterRestart(MODELS.marked)).toEqual(first);
  expect((await afterRestart(MODELS.marked)).cached).toBeGreaterThan(0);
});

test("a prefix file past 2 GiB does not end the process", { timeout: 120_000 }, async () => {
  const first = await afterRestart(MODELS.marked);
  truncateSync(files()[0], 2 ** 31 + 1);
  expect(await afterRestart(MODELS.marked)).toEqual(first);
});

test("another key and another model file do not get it, even under its name", async () => {
  const copy = join(scratchFolder(), "copy.gguf");
  copyFileSync(MODELS.marked, copy);
  await afterRestart(copy);
  const [original] = files();
  expect((await afterRestart(copy, { scope: "other" })).cached).toBe(0);
  copyFileSync(
    original,
    files().find((file) => file !== original),
  );
  expect((await afterRestart(copy, { scope: "other" })).cached).toBe(0);
  utimesSync(copy, 1, 1);
  expect((await afterRestart(copy)).cached).toBe(0);
});

test("the folder keeps to its cap, dropping the oldest", async () => {
  for (const word of ["box", "bag", "can"])
    await afterRestart(MODELS.marked, { system: filler(12, word), diskCacheMib: 6 });
  expect(files()).toHaveLength(2);
  expect((await afterRestart(MODELS.marked, { system: filler(12, "can") })).cached).toBeGreaterThan(0);
  expect((await afterRestart(MODELS.marked, { system: filler(12, "box") })).cached).toBe(0);
});

test("a home that cannot be written costs only speed, and the stock levers write nothing", async () => {
  const { text } = await afterRestart(MODELS.marked, { levers: "stock" });
  expect(files()).toEqual([]);
  process.env.LLAMALOOP_HOME = scratchFile("not-a-folder", "");
  expect((await afterRestart(MODELS.marked)).text).toBe(text);
});

test("no change to a prefix file gets past its reader", async () => {
  const store = new PrefixFiles("model", "settings", 1 << 20);
  const identity = store.identify("", Int32Array.of(1, 2, 3));
  await store.write(identity, new Uint8Array(500).fill(7));
  const whole = readFileSync(store.path(identity));
  expect(JSON.parse(whole.subarray(0, 1024))).toMatchObject({
    format: "llamaloop-prefix",
    version: 1,
    bytes: 500,
  });
  expect(await store.read(identity)).toHaveLength(500);
  await fc.assert(
    fc.asyncProperty(
      fc.nat(whole.length - 1),
      fc.integer({ min: 1, max: 255 }),
      fc.boolean(),
      async (at, bits, isCut) => {
        writeFileSync(store.path(identity), isCut ? whole.subarray(0, at) : whole.with(at, whole[at] ^ bits));
        expect(await store.read(identity)).toHaveLength(0);
      },
    ),
    { seed: 5, numRuns: 200 },
  );
});

test.each(["marked", "hybrid"])(
  "the %s model evaluates a turn's rewritten form while it is idle",
  async (kind) => {
    const model = await ChatModel.load(MODELS[kind], {
      context: 1024,
      chatTemplate: template("thinking-tools"),
    });
    const [settings, answer] = [
      { templateVariables: { forget_thoughts: true, always_think: true } },
      filler(10),
    ];
    const first = await model.chat({ ...settings, messages: [user("Hi")] });
    script(model, `Hm.</think>${answer}`);
    await Reply.of(first.events);
    delete model.engine.generate;
    await vi.waitUntil(
      () => model.engine.currentLoad().cachedTokens > 200 && model.engine.currentLoad().running === 0,
    );
    const messages = [user("Hi"), { role: "assistant", content: answer, reasoning: "Hm." }, user("More")];
    const { usage } = (await Reply.of((await model.chat({ ...settings, messages, maxTokens: 1 })).events))
      .done;
    expect(usage.promptTokens - usage.cachedTokens).toBeLessThan(32);
    await model.close();
  },
);
