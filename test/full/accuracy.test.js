import { isDeepStrictEqual } from "node:util";
import { expect, test } from "vitest";
import { z } from "zod";
import { Reply } from "../../lib/chat/fold.js";
import { ChatModel } from "../../lib/chat/model.js";
import { shopRequest, TOOLS } from "../../scripts/bench/shop.js";
import { hubModel, MODELS } from "../support/files.js";
import { user } from "../support/requests.js";

const ask = async (model, request) =>
  Reply.of((await model.chat({ parallelCalls: false, ...request })).events);
const word = z.string().max(12);
const Tree = z.object({
  label: word,
  get children() {
    return z.array(Tree).max(1).optional();
  },
});

/** zod checks the results, so that the judge is not our own validator. */
const SHAPES = [
  { city: z.string() },
  { count: z.int().min(1).max(5), unit: z.enum(["kg", "lb"]).optional() },
  { ratio: z.number().gt(0).lt(1), exact: z.boolean() },
  { code: z.string().regex(/^[A-Z]{2}-\d{3}$/) },
  { slug: word.regex(/[a-z]/) },
  { to: z.email().max(40) },
  { when: z.iso.datetime() },
  { day: z.iso.date(), note: word.nullable() },
  { id: z.uuid() },
  { host: z.ipv4() },
  { point: z.tuple([z.number(), z.number()]) },
  { tags: z.array(word).min(1).max(3) },
  { step: z.int().multipleOf(5).min(0).max(100) },
  { value: z.union([word, z.int(), z.null()]) },
  {
    shape: z.discriminatedUnion("kind", [
      z.object({ kind: z.literal("dot") }),
      z.object({ kind: z.literal("box"), side: z.int() }),
    ]),
  },
  { scores: z.record(word, z.int()) },
  { tree: Tree },
  {
    owner: z.object({ name: word, age: z.int().min(0).max(120).optional() }),
    rows: z.array(z.object({ on: z.boolean() })).max(2),
  },
  { 'odd "key"': z.literal('a "quoted"\nline 🦩'), 2: z.boolean() },
  {},
];

test("500 forced calls at temperature 1 over varied schemas are all valid, unless cut", {
  timeout: 1_800_000,
}, async () => {
  const model = await ChatModel.load(MODELS.small);
  const count = { valid: 0, cut: 0, retries: 0 };
  for (const shape of SHAPES.map((fields) => z.strictObject(fields))) {
    const request = {
      messages: [user("Use the tool with any example.")],
      tools: [{ name: "act", parameters: z.toJSONSchema(shape) }],
      toolChoice: { mode: "required" },
      maxTokens: 90,
    };
    const sampled = (seed) =>
      ask(model, { ...request, sampling: { temperature: 1, topK: 0, topP: 1, minP: 0, seed } });
    for (const { calls, done } of await Promise.all(Array.from({ length: 25 }, (_, i) => sampled(i * 100)))) {
      if (done.reason !== "length")
        expect(shape.safeParse(JSON.parse(calls[0].arguments)).error, calls[0].arguments).toBeUndefined();
      count[done.reason === "length" ? "cut" : "valid"]++;
      count.retries += done.timings.retries;
    }
  }
  console.log(count);
  expect(count.valid).toBeGreaterThan(400);
  await model.close();
});

test("on 100 model-labelled requests, forced tokens and drafts cost no accuracy", {
  timeout: 3_600_000,
}, async () => {
  const path = await hubModel("smollm2-1.7b:Q4_K_M");
  const tools = TOOLS.map((tool) => tool.function);
  async function rightCalls(levers) {
    const model = await ChatModel.load(path, { levers, context: 2048 });
    const isRight = async ({ content, name, expected }) => {
      const [call] = (
        await ask(model, { messages: [user(content)], tools, maxTokens: 60, sampling: { temperature: 0 } })
      ).calls;
      return call?.name === name && isDeepStrictEqual(JSON.parse(call.arguments), expected);
    };
    const verdicts = await Promise.all(Array.from({ length: 100 }, (_, i) => isRight(shopRequest(i))));
    await model.close();
    return verdicts.filter(Boolean).length;
  }
  const [withLevers, without] = [
    await rightCalls("auto"),
    await rightCalls({ forcedTokens: false, drafts: false }),
  ];
  console.log({ withLevers, without });
  expect(without).toBeGreaterThan(50);
  expect(withLevers).toBeGreaterThanOrEqual(without - 3);
});
