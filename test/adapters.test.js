import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { expect, onTestFinished, test } from "vitest";
import { native } from "../lib/engine/addon.js";
import { load } from "../lib/model.js";
import { resolveModel } from "../lib/models/resolve.js";
import RECORDED from "./fixtures/adapter-logprobs.json";
import { MODELS, scratchFolder } from "./support/files.js";
import { startServer } from "./support/server.js";
import { randomDecoder, saveAdapter, saveDecoder } from "./support/transformer.js";

const { runtime } = await native();

function adapterFolder(decoder, name, settings) {
  const folder = join(scratchFolder(), name);
  mkdirSync(folder);
  return saveAdapter(decoder, settings, folder);
}

async function serve(decoder, quantization, lora) {
  const { path } = await resolveModel(`${saveDecoder(decoder, scratchFolder())}:${quantization}`);
  const server = await startServer({ models: { base: path }, lora, context: 256 });
  onTestFinished(() => server.close());
  const complete = (body) =>
    server.json("/v1/completions", { temperature: 0, logit_bias: { 95: -100 }, logprobs: 20, ...body });
  return { ...server, complete };
}

test.each(RECORDED)("a PEFT folder for $architecture gives PEFT's logprobs: $adapter", async (record) => {
  const decoder = randomDecoder(record.architecture);
  const server = await serve(decoder, "F32", [adapterFolder(decoder, "tuned", record.adapter)]);
  const { events } = await server.model.complete({
    prompt: record.prompt,
    maxTokens: 1,
    topLogprobs: 20,
    sampling: { temperature: 0 },
  });
  const logprobs = [];
  for await (const event of events) logprobs.push(...(event.logprobs ?? []));
  expect(logprobs[0].top_logprobs).toHaveLength(20);
  for (const [i, { logprob }] of logprobs[0].top_logprobs.entries())
    expect(Math.abs(logprob - record.logprobs[i])).toBeLessThan(0.02);
});

test.runIf(runtime.kernels)(
  "two adapters and the base answer side by side, each as it does alone",
  async () => {
    const decoder = randomDecoder("LlamaForCausalLM");
    const folders = [
      adapterFolder(decoder, "terse", RECORDED[0].adapter),
      `${adapterFolder(decoder, "florid", RECORDED[1].adapter)}:0.5`,
    ];
    const prompt = Array.from({ length: 90 }, (_, i) => (i * 7) % 90);
    const reply = async (server, more) => {
      const { choices } = await server.complete({ prompt, max_tokens: 100, ...more });
      return choices[0].logprobs.token_logprobs;
    };
    const alone = [];
    for (const lora of [[], [folders[0]], [folders[1]]])
      alone.push(await reply(await serve(decoder, "Q8_0", lora)));
    expect(new Set(alone.map(String)).size).toBe(3);

    const server = await serve(decoder, "Q8_0", folders);
    const names = ["base", "terse", "florid"];
    expect((await server.json("/v1/models")).data.map(({ id }) => id)).toEqual(names);
    expect((await server.json("/api/tags")).models.map(({ name }) => name)).toEqual(
      names.map((name) => `${name}:latest`),
    );
    for (const _cache of ["cold", "warm"])
      expect(await Promise.all(names.map((model) => reply(server, { model })))).toEqual(alone);
    expect((await server.complete({ model: "florid", prompt, max_tokens: 1 })).model).toBe("florid");

    expect(await reply(server, { lora: [{ id: 1, scale: 0.5 }] })).toEqual(alone[2]);
    expect(await reply(server, { model: "terse", lora: [{ id: 0, scale: 0 }] })).toEqual(alone[0]);
    expect(await server.complete({ prompt, lora: [{ id: 2, scale: 1 }] })).toMatchObject({
      status: 400,
      error: { param: "lora" },
    });

    const gguf = await serve(decoder, "Q8_0", [server.model.engine.adapters[0].path]);
    expect(await reply(gguf)).toEqual(alone[1]);
  },
);

test("deleting an adapter's name leaves its model", async () => {
  const decoder = randomDecoder("LlamaForCausalLM");
  const { path } = await resolveModel(saveDecoder(decoder, scratchFolder()));
  const server = await startServer({
    models: { "acme/base": path },
    lora: [adapterFolder(decoder, "terse", RECORDED[0].adapter)],
    context: 256,
  });
  onTestFinished(() => server.close());
  const { status, error } = await server.json("/api/delete", { model: "terse" }, { method: "DELETE" });
  expect([status, error]).toEqual([400, expect.stringContaining("the operator's own file")]);
  expect(server.pool.models).toHaveLength(1);
});

test("an adapter that cannot be used is refused by name", async () => {
  const decoder = randomDecoder("LlamaForCausalLM");
  const refusal = (lora) => load(MODELS.marked, { lora: [lora], context: 256 });
  await expect(refusal("absent.gguf:2")).rejects.toThrow(/absent.gguf: no such file/);
  await expect(refusal(MODELS.hybrid)).rejects.toThrow(/its adapter .* cannot be used/);
  await expect(refusal(adapterFolder(decoder, "other", RECORDED[0].adapter))).rejects.toThrow(
    /incorrect shape/,
  );
  await expect(
    refusal(adapterFolder(decoder, "dora", { ...RECORDED[0].adapter, use_dora: true })),
  ).rejects.toThrow(/use_dora is not supported/);
});
