// A small decoder as the transformers library would save it, and a plain forward pass to check it by.

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { scratchFolder } from "./files.js";

const [WIDTH, HIDDEN, HEADS, KEY_HEADS, LAYERS, VOCABULARY, THETA, EPSILON] = [
  64, 96, 4, 2, 2, 100, 500, 1e-5,
];

export function randomDecoder(architecture, { tied = false } = {}) {
  const headSize = architecture === "Qwen3ForCausalLM" ? 32 : WIDTH / HEADS;
  let state = 1;
  const random = () => {
    state = (state * 48271) % 2147483647;
    return state / 2147483647 - 0.5;
  };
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
  for (let i = 0; i < LAYERS; i++) {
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
    for (const name of ["gate", "up"]) add(`${layer}mlp.${name}_proj.weight`, [HIDDEN, WIDTH]);
    add(`${layer}mlp.down_proj.weight`, [WIDTH, HIDDEN]);
  }
  const config = {
    architectures: [architecture],
    vocab_size: VOCABULARY,
    hidden_size: WIDTH,
    intermediate_size: HIDDEN,
    num_hidden_layers: LAYERS,
    num_attention_heads: HEADS,
    num_key_value_heads: KEY_HEADS,
    head_dim: headSize,
    max_position_embeddings: 256,
    rms_norm_eps: EPSILON,
    rope_theta: THETA,
    tie_word_embeddings: tied,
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
  const text = Buffer.from(JSON.stringify(header));
  return Buffer.concat([
    Buffer.from(BigUint64Array.of(BigInt(text.length)).buffer),
    text,
    ...entries.map(([, { values }]) => Buffer.from(values.buffer)),
  ]);
}

/** Writes it in two shards. */
export function saveDecoder({ tensors, config, tokenizer }, folder = scratchFolder()) {
  const shardOf = (i) => `model-0000${1 + (i % 2)}-of-00002.safetensors`;
  const entries = Object.entries(tensors);
  for (const shard of [0, 1])
    writeFileSync(join(folder, shardOf(shard)), safetensors(entries.filter((_, i) => i % 2 === shard)));
  const index = { weight_map: Object.fromEntries(entries.map(([name], i) => [name, shardOf(i)])) };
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

const dot = (a, b) => a.reduce((sum, value, i) => sum + value * b[i], 0);
const plus = (a, b) => a.map((value, i) => value + b[i]);
const chunks = (values, size) =>
  Array.from({ length: values.length / size }, (_, i) => [...values.slice(i * size, (i + 1) * size)]);

function logSoftmax(scores) {
  const most = Math.max(...scores);
  const total = Math.log(scores.reduce((sum, score) => sum + Math.exp(score - most), 0));
  return scores.map((score) => score - most - total);
}

/** The log probability of each token after `tokens`. */
export function referenceLogprobs({ tensors, config }, tokens) {
  const size = config.head_dim;
  const linear = (name, x) =>
    chunks(tensors[`${name}.weight`].values, x.length).map(
      (row, i) => dot(row, x) + (tensors[`${name}.bias`]?.values[i] ?? 0),
    );
  const norm = (name, x) => {
    const weights = tensors[`${name}.weight`]?.values;
    return weights
      ? x.map((value, i) => (value * weights[i]) / Math.sqrt(dot(x, x) / x.length + EPSILON))
      : x;
  };
  const rotate = (head, position) =>
    head.map((value, i) => {
      const angle = position * THETA ** ((-2 * (i % (size / 2))) / size);
      return (
        value * Math.cos(angle) + (i < size / 2 ? -head[i + size / 2] : head[i - size / 2]) * Math.sin(angle)
      );
    });

  let states = tokens.map((token) => chunks(tensors["model.embed_tokens.weight"].values, WIDTH)[token]);
  for (let i = 0; i < LAYERS; i++) {
    const layer = `model.layers.${i}.`;
    const project = (name) =>
      states.map((x) =>
        chunks(linear(`${layer}self_attn.${name}_proj`, norm(`${layer}input_layernorm`, x)), size),
      );
    const [queries, keys] = ["q", "k"].map((name) =>
      project(name).map((heads, at) =>
        heads.map((head) => rotate(norm(`${layer}self_attn.${name}_norm`, head), at)),
      ),
    );
    const values = project("v");
    states = states.map((x, at) => {
      const attended = queries[at].flatMap((query, head) => {
        const group = Math.floor(head / (HEADS / KEY_HEADS));
        const weights = logSoftmax(
          keys.slice(0, at + 1).map((key) => dot(query, key[group]) / Math.sqrt(size)),
        ).map(Math.exp);
        return weights.map((weight, past) => values[past][group].map((value) => value * weight)).reduce(plus);
      });
      const mixed = plus(x, linear(`${layer}self_attn.o_proj`, attended));
      const [gate, up] = ["gate", "up"].map((name) =>
        linear(`${layer}mlp.${name}_proj`, norm(`${layer}post_attention_layernorm`, mixed)),
      );
      return plus(
        mixed,
        linear(
          `${layer}mlp.down_proj`,
          gate.map((value, j) => (value / (1 + Math.exp(-value))) * up[j]),
        ),
      );
    });
  }
  return logSoftmax(
    linear(config.tie_word_embeddings ? "model.embed_tokens" : "lm_head", norm("model.norm", states.at(-1))),
  );
}
