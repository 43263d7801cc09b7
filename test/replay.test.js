import { describe, expect, test } from "vitest";
import { Reply } from "../lib/chat/fold.js";
import { ChatModel } from "../lib/chat/model.js";
import { native } from "../lib/engine/addon.js";
import { policy, shopRequest, TOOLS } from "../scripts/bench/shop.js";
import { MODELS } from "./support/files.js";
import { user } from "./support/requests.js";

const { runtime } = await native();
const tools = TOOLS.map((tool) => tool.function);
const system = { role: "system", content: policy(200, "Replay") };
const REQUESTS = [0, 0.8, 1.5].flatMap((temperature, seed) =>
  [
    { messages: [system, user("Describe the store in Lyon, aisle by aisle.")], topLogprobs: 1 },
    { messages: [system, user(shopRequest(seed).content)], tools, toolChoice: { mode: "required" } },
  ].map((request) => ({ ...request, maxTokens: 48, sampling: { temperature, seed } })),
);

async function replyTo(model, request) {
  const { text, calls, logprobs } = await Reply.of((await model.chat(request)).events);
  return { text, logprobs, calls: calls.map(({ name, arguments: json }) => [name, json]) };
}

async function inTurn(model) {
  const replies = [];
  for (const request of REQUESTS) replies.push(await replyTo(model, request));
  return replies;
}

describe.runIf(runtime.kernels)("on trained weights", () => {
  test("a seed repeats a reply cold or warm, alone or under load, and after a restart", async () => {
    const options = { context: 4096, gpu: "off" };
    const plain = await ChatModel.load(MODELS.small, { ...options, levers: "stock", threads: 1 });
    const expected = await inTurn(plain);
    await plain.close();
    expect(expected[0].logprobs.length).toBeGreaterThan(10);
    expect(expected[1].calls).not.toEqual([]);

    for (const _start of ["first", "from disk"]) {
      const model = await ChatModel.load(MODELS.small, { ...options, threads: 2 });
      expect(await Promise.all(REQUESTS.map((request) => replyTo(model, request)))).toEqual(expected);
      expect(await inTurn(model)).toEqual(expected);
      await model.close();
    }
  });
});
