import { readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { Reply } from "../lib/chat/fold.js";
import { ChatModel } from "../lib/chat/model.js";
import { native } from "../lib/engine/addon.js";
import { load } from "../lib/model.js";
import { policy, shopRequest, TOOLS } from "../scripts/bench/shop.js";
import { hubModel, MODELS } from "./support/files.js";
import { startHub } from "./support/hub.js";
import { user } from "./support/requests.js";
import { cli } from "./support/server.js";

const { runtime } = await native();

async function drafterOf(name, options) {
  const model = await load(name, { context: 256, ...options });
  await model.close();
  return model.core.model.engine.facts.drafter;
}

test("a draft model of another vocabulary is refused by name", async () => {
  const { status, stderr } = await cli(["run", "-m", MODELS.small, "--draft", MODELS.hybrid, "Hello."])
    .exited;
  expect(status).toBe(1);
  expect(stderr).toContain(`its draft model ${MODELS.hybrid} cannot be used: it has another vocabulary`);
});

test("a prediction head is used unless drafts are off, or a draft model is named", async () => {
  expect(await drafterOf(MODELS.withHead)).toBe("head");
  expect(await drafterOf(MODELS.withHead, { draft: "off" })).toBeUndefined();
  expect(await drafterOf(MODELS.withHead, { levers: "stock" })).toBeUndefined();
  expect(await drafterOf(MODELS.withHead, { draft: MODELS.hybrid })).toBe("model");
});

test("a profile's draft model is pulled with it, and the model runs without it too", async () => {
  const repositories = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": { "m-Q8_0.gguf": readFileSync(MODELS.hybrid) },
  };
  const hub = await startHub(repositories);
  expect(await drafterOf("smollm2-1.7b")).toBeUndefined();
  repositories["HuggingFaceTB/SmolLM2-135M-Instruct"] = { "d-Q4_0.gguf": readFileSync(MODELS.recurrent) };
  expect((await cli(["pull", "smollm2-1.7b"]).exited).status).toBe(0);
  hub.close();
  expect(await drafterOf("smollm2-1.7b")).toBe("model");
  expect(await drafterOf("smollm2-1.7b", { draft: "off" })).toBeUndefined();
});

describe.runIf(runtime.kernels)("on trained weights", () => {
  test("replies are the same with drafts and without, at any temperature", { timeout: 900_000 }, async () => {
    const system = { role: "system", content: policy(0, "Drafts") };
    const code = "def total(items):\n    return sum(item.price * item.count for item in items)\n";
    const requests = [0, 0.9].flatMap((temperature) =>
      [
        { messages: [user("Explain how a sailing boat goes against the wind.")] },
        { messages: [user(`${code}\nWrite this again, with "items" renamed to "rows".`)] },
        ...[0, 1, 3].map((i) => ({
          messages: [system, user(shopRequest(i + temperature * 80).content)],
          tools: TOOLS.map((tool) => tool.function),
        })),
      ].map((request) => ({ ...request, maxTokens: 40, sampling: { temperature, seed: 5 } })),
    );
    const path = await hubModel("smollm2-1.7b");
    const run = async (options) => {
      const model = await ChatModel.load(path, { context: 4096, gpu: "off", ...options });
      const replies = [];
      for (const request of requests) replies.push(await Reply.of((await model.chat(request)).events));
      await model.close();
      return {
        written: replies.map(({ text, calls }) => [
          text,
          calls.map(({ name, arguments: json }) => name + json),
        ]),
        guessed: replies.map(({ done }) => done.timings.acceptedTokens),
      };
    };
    const plain = await run({ levers: { drafts: false } });
    const drafted = await run({ draft: MODELS.small });
    expect(drafted.written).toEqual(plain.written);
    expect(plain.written[2][1]).toEqual(['track_order{"order_id": 1000}']);
    expect(Math.max(...plain.guessed)).toBe(0);
    expect(drafted.guessed.reduce((a, b) => a + b)).toBeGreaterThan(40);
  });
});
