// A small decoder as the transformers library would save it. After a change, run record-logprobs.js.

import { writeFileSync } from "node:fs";
import { join } from "node:path";

const [WIDTH, HIDDEN, HEADS, KEY_HEADS, EXPERTS, VOCABULARY, THETA, EPSILON] = [
  64, 96, 4, 2, 4, 100, 500, 1e-5,
];
const GRANITE = {
  attention_multiplier: 0.1,
  embedding_multiplier: 3,
  residual_multiplier: 0.4,
  logits_scaling: 0.7,
};
const OWN_SETTINGS = {
  // The fourth layer is the first without RoPE.
  SmolLM3ForCausalLM: { num_hidden_layers: 4, pad_token_id: null },
  GraniteForCausalLM: GRANITE,
  GraniteMoeForCausalLM: { ...GRANITE, num_local_experts: EXPERTS, num_experts_per_tok: 2 },
};

function randomNumbers(seed) {
  let state = seed;
  return () => {
    state = (state * 48271) % 2147483647;
    return state / 2147483647 - 0.5;
  };
}

export function randomDecoder(architecture, { tied = false, settings = {} } = {}) {
  const own = { num_hidden_layers: 2, ...OWN_SETTINGS[architecture], ...settings };
  const headSize = architecture === "Qwen3ForCausalLM" ? 32 : WIDTH / HEADS;
  const random = randomNumbers(1);
  const tensors = {};
  const add = (name, shape, mean = 0) => {
    tensors[name] = {
      shape,
      values: Float32Array.from({ length: shape.reduce((a, b) => a * b) }, () => mean + random() * 0.5),
    };
  };
  add("model.embed_tokens.weight", [VOCABULARY, WIDTH]);
  add("model.norm.weight", [WIDTH], 1);
  if (!tied) add("lm_head.weight", [VOCABULARY, WIDTH]);
  for (let i = 0; i < own.num_hidden_layers; i++) {
    const layer = `model.layers.${i}.`;
    for (const name of ["input", "post_attention"]) add(`${layer}${name}_layernorm.weight`, [WIDTH], 1);
    for (const [name, heads] of [
      ["q", HEADS],
      ["k", KEY_HEADS],
      ["v", KEY_HEADS],
    ]) {
      add(`${layer}self_attn.${name}_proj.weight`, [heads * headSize, WIDTH]);
      if (architecture === "Qwen2ForCausalLM") add(`${layer}self_attn.${name}_proj.bias`, [heads * headSize]);
      if (architecture === "Qwen3ForCausalLM" && name !== "v")
        add(`${layer}self_attn.${name}_norm.weight`, [headSize], 1);
    }
    add(`${layer}self_attn.o_proj.weight`, [WIDTH, HEADS * headSize]);
    if (own.num_local_experts) {
      add(`${layer}block_sparse_moe.router.layer.weight`, [EXPERTS, WIDTH]);
      add(`${layer}block_sparse_moe.input_linear.weight`, [EXPERTS, 2 * HIDDEN, WIDTH]);
      add(`${layer}block_sparse_moe.output_linear.weight`, [EXPERTS, WIDTH, HIDDEN]);
    } else {
      for (const name of ["gate", "up"]) add(`${layer}mlp.${name}_proj.weight`, [HIDDEN, WIDTH]);
      add(`${layer}mlp.down_proj.weight`, [WIDTH, HIDDEN]);
    }
  }
  const config = {
    architectures: [architecture],
    model_type: architecture.replace("ForCausalLM", "").toLowerCase(),
    vocab_size: VOCABULARY,
    hidden_size: WIDTH,
    intermediate_size: HIDDEN,
    num_attention_heads: HEADS,
    num_key_value_heads: KEY_HEADS,
    head_dim: headSize,
    max_position_embeddings: 256,
    rms_norm_eps: EPSILON,
    rope_theta: THETA,
    tie_word_embeddings: tied,
    ...own,
  };
  const vocab = Object.fromEntries(Array.from({ length: 94 }, (_, id) => [String.fromCharCode(33 + id), id]));
  const tokenizer = {
    added_tokens: [{ id: 95, content: "<|endoftext|>", special: true }],
    pre_tokenizer: { type: "ByteLevel", add_prefix_space: false },
    model: { type: "BPE", vocab: { ...vocab, ab: 94 }, merges: [["a", "b"]] },
  };
  return { tensors, config, tokenizer };
}

function safetensors(entries) {
  let offset = 0;
  const header = { __metadata__: { format: "pt" } };
  for (const [name, { shape, values, dtype = "F32" }] of entries) {
    header[name] = { dtype, shape, data_offsets: [offset, offset + values.byteLength] };
    offset += values.byteLength;
  }
  const text = Buffer.from(JSON.stringify(header).padEnd(4096));
  return Buffer.concat([
    Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer),
    text,
    ...entries.map(([, { values }]) => Buffer.from(values.buffer)),
  ]);
}

/** Writes a LoRA adapter for every matrix of a decoder's layers, as PEFT would. */
export function saveAdapter({ tensors }, settings, folder) {
  const random = randomNumbers(settings.r);
  const entries = Object.entries(tensors).flatMap(
    ([
      name,
      {
        shape: [rows, columns],
      },
    ]) =>
      Object.entries(
        name.endsWith("_proj.weight") ? { A: [settings.r, columns], B: [rows, settings.r] } : {},
      ).map(([half, shape]) => [
        `base_model.model.${name.replace(/weight$/, `lora_${half}.weight`)}`,
        { shape, values: Float32Array.from({ length: shape[0] * shape[1] }, () => random() * 0.3) },
      ]),
  );
  const target_modules = ["q", "k", "v", "o", "gate", "up", "down"].map((name) => `${name}_proj`);
  writeFileSync(join(folder, "adapter_model.safetensors"), safetensors(entries));
  writeFileSync(
    join(folder, "adapter_config.json"),
    JSON.stringify({ peft_type: "LORA", target_modules, ...settings }),
  );
  return folder;
}

/** Writes it in two shards. */
export function saveDecoder({ tensors, config, tokenizer }, folder) {
  const shardOf = (i) => `model-0000${1 + (i % 2)}-of-00002.safetensors`;
  const entries = Object.entries(tensors);
  for (const shard of [0, 1])
    writeFileSync(join(folder, shardOf(shard)), safetensors(entries.filter((_, i) => i % 2 === shard)));
  const index = {
    metadata: {},
    weight_map: Object.fromEntries(entries.map(([name], i) => [name, shardOf(i)])),
  };
  const settings = {
    config,
    tokenizer,
    tokenizer_config: { eos_token: "<|endoftext|>" },
    "model.safetensors.index": index,
  };
  for (const [name, value] of Object.entries(settings))
    writeFileSync(join(folder, `${name}.json`), JSON.stringify(value));
  return folder;
}
