import { readdirSync, readFileSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { Tokenizer } from "@huggingface/tokenizers";
import fc from "fast-check";
import { expect, test } from "vitest";
import { Reply } from "../lib/chat/fold.js";
import { ChatModel } from "../lib/chat/model.js";
import { native } from "../lib/engine/addon.js";
import { inHome } from "../lib/home.js";
import { resolveModel } from "../lib/models/resolve.js";
import RECORDED from "./fixtures/decoder-logprobs.json";
import { MODELS, scratchFolder } from "./support/files.js";
import { user } from "./support/requests.js";
import { randomDecoder, saveDecoder } from "./support/transformer.js";

const saved = (decoder) => saveDecoder(decoder, scratchFolder());

test.each(RECORDED)("%#: a sharded $architecture, tied $tied, gives the logprobs of $by", async (record) => {
  const { architecture, tied, settings, prompt, logprobs: expected } = record;
  const model = await ChatModel.load(
    (await resolveModel(`${saved(randomDecoder(architecture, { tied, settings }))}:f32`)).path,
  );
  const request = {
    prompt,
    maxTokens: 1,
    topLogprobs: 20,
    sampling: { logitBias: [{ token: 0, bias: 100 }] },
  };
  const [{ top_logprobs }] = (await Reply.of((await model.complete(request)).events)).logprobs;
  for (const [rank, { logprob }] of top_logprobs.entries())
    expect(Math.abs(logprob - expected[rank])).toBeLessThan(0.02);
  expect(top_logprobs).toHaveLength(20);
  await model.close();
});

test("a folder is converted once, to Q8_0, and again when its weights change", async () => {
  const decoder = randomDecoder("LlamaForCausalLM");
  const folder = saved(decoder);
  const stages = [];
  const convert = async () =>
    (await resolveModel(folder, { onProgress: ({ stage }) => stages.push(stage) })).path;
  const path = await convert();
  expect([path, stages.splice(0).at(-1)]).toEqual([expect.stringContaining("-Q8_0-"), "quantize"]);
  expect([await convert(), stages]).toEqual([path, []]);
  saveDecoder(decoder, folder);
  expect(await convert()).not.toBe(path);
});

test.each([
  [
    "the architecture MixtralForCausalLM",
    ({ config }) => Object.assign(config, { architectures: ["MixtralForCausalLM"] }),
  ],
  ["RoPE scaling: factor", ({ config }) => Object.assign(config, { rope_scaling: { rope_type: "llama3" } })],
  [
    'RoPE scaling of type "yarn"',
    ({ config }) => Object.assign(config, { rope_parameters: { rope_type: "yarn" } }),
  ],
  [
    "no_rope_layers",
    ({ config }) => Object.assign(config, { architectures: ["SmolLM3ForCausalLM"], no_rope_layers: [1, 0] }),
  ],
  ["quantization_config", ({ config }) => Object.assign(config, { quantization_config: {} })],
  ["config.json: hidden_size", ({ config }) => Object.assign(config, { hidden_size: undefined })],
  [
    'the pre-tokenizer "Metaspace"',
    ({ tokenizer }) => Object.assign(tokenizer, { pre_tokenizer: { type: "Metaspace" } }),
  ],
  [
    'the pre-tokenizer "Lowercase ByteLevel',
    ({ tokenizer }) => Object.assign(tokenizer, { normalizer: { type: "Lowercase" } }),
  ],
  ["SentencePiece", ({ tokenizer }) => Object.assign(tokenizer.model, { byte_fallback: true })],
  [
    "the tensor model.extra.weight",
    ({ tensors }) => Object.assign(tensors, { "model.extra.weight": tensors["model.norm.weight"] }),
  ],
  ["the unsupported type I32", ({ tensors }) => Object.assign(tensors["lm_head.weight"], { dtype: "I32" })],
])("it refuses by name: %s", async (reason, change) => {
  const decoder = randomDecoder("LlamaForCausalLM");
  change(decoder);
  await expect(resolveModel(saved(decoder))).rejects.toThrow(reason);
  expect(readdirSync(inHome("models")).filter((name) => !name.endsWith(".gguf"))).toEqual([]);
});

test("a truncated shard and an unknown quantisation are named", async () => {
  const folder = saved(randomDecoder("LlamaForCausalLM"));
  await expect(resolveModel(`${folder}:Q9_Z`)).rejects.toThrow(/Q9_Z is not one of/);
  truncateSync(join(folder, "model-00002-of-00002.safetensors"), 9000);
  await expect(resolveModel(folder)).rejects.toThrow(/00002-of-00002.safetensors is truncated/);
});

test("an imported model's tokens equal those of @huggingface/tokenizers", async () => {
  const read = async (name) =>
    (
      await fetch(
        `${process.env.HF_ENDPOINT ?? "https://huggingface.co"}/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/${name}.json`,
      )
    ).json();
  const reference = new Tokenizer(await read("tokenizer"), await read("tokenizer_config"));
  const { engine } = await ChatModel.load(MODELS.small, { describeOnly: true });
  const expectSame = async (text) => {
    expect([...(await engine.tokenize(engine.vocabulary.splitPrompt(text)))]).toEqual(
      reference.encode(text).ids,
    );
  };
  for (const file of [
    "lib/chat/parser.ts",
    "native/engine/sampler.cpp",
    "test/fixtures/templates/thinking-tools.jinja",
  ])
    await expectSame(readFileSync(file, "utf8"));
  // Long stretches without an ASCII letter or sign, which must not be cut inside a word.
  for (const sentence of [
    "今日は良い天気です、散歩に行きましょう。",
    "我们的目标很简单，就是把事情做好。",
    "очень длинный текст ",
  ])
    await expectSame(sentence.repeat(400));
  const parts = [
    "Hello",
    "don't",
    "WE'LL",
    " ",
    "   ",
    "\n",
    "\r\n",
    "\t",
    "1234567",
    "3.14",
    "naïve",
    "e\u0301",
    "日本語",
    "Привет",
    "مرحبا",
    "🦩",
    "👩‍👩‍👧",
    "\u00a0",
    "{}",
    "<|im_end|>",
  ];
  await fc.assert(
    fc.asyncProperty(
      fc.array(fc.constantFrom(...parts)).map((all) => all.join("")),
      expectSame,
    ),
    { seed: 6, numRuns: 500 },
  );
  await engine.close();
});

test("a continued message gains no space from a SentencePiece vocabulary", async () => {
  const bytes = Array.from(
    { length: 256 },
    (_, byte) => `<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`,
  );
  const tokens = ["<unk>", "<s>", "</s>", ...bytes, "▁"];
  const path = join(scratchFolder(), "pieces.gguf");
  const metadata = {
    "general.architecture": "llama",
    "llama.context_length": 512,
    "llama.embedding_length": 64,
    "llama.block_count": 1,
    "llama.attention.head_count": 1,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": tokens,
    "tokenizer.ggml.token_type": Int32Array.of(2, 3, 3, ...bytes.map(() => 6), 1),
    "tokenizer.chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
  };
  await (await native()).addon.writeGguf(path, Object.entries(metadata), []);
  const model = await ChatModel.load(path, { describeOnly: true });
  const messages = [user("Hi"), { role: "assistant", content: "{" }];
  const text = (await model.explain({ messages })).tokens.map((token) => model.engine.vocabulary.text(token));
  expect(text.join("")).toBe("<s> user: Hi\nassistant:{");
  await model.close();
});
