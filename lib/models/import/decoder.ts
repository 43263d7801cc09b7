import { z } from "zod";
import { bpeTokenizer } from "./bpe.js";
import { type Conversion, checked, type Metadata, renamer, Sizes, size } from "./folder.js";

const Rope = z
  .object({
    rope_type: z.string().optional(),
    type: z.string().optional(),
    rope_theta: z.number().optional(),
  })
  .nullish();
const Config = Sizes.extend({
  num_key_value_heads: size.nullish(),
  head_dim: size.nullish(),
  rms_norm_eps: z.number(),
  hidden_act: z.string().default("silu"),
  rope_theta: z.number().default(10_000),
  rope_scaling: Rope,
  rope_parameters: Rope,
  rope_interleaved: z.boolean().optional(),
  use_sliding_window: z.boolean().optional(),
  tie_word_embeddings: z.boolean().optional(),
  quantization_config: z.unknown().optional(),
});

const NAMES: Record<string, string> = {
  "model.embed_tokens": "token_embd",
  "model.norm": "output_norm",
  lm_head: "output",
};
const LAYER_NAMES: Record<string, string> = {
  input_layernorm: "attn_norm",
  "self_attn.q_proj": "attn_q",
  "self_attn.k_proj": "attn_k",
  "self_attn.v_proj": "attn_v",
  "self_attn.o_proj": "attn_output",
  "self_attn.q_norm": "attn_q_norm",
  "self_attn.k_norm": "attn_k_norm",
  post_attention_layernorm: "ffn_norm",
  "mlp.gate_proj": "ffn_gate",
  "mlp.up_proj": "ffn_up",
  "mlp.down_proj": "ffn_down",
};

const ggufName = renamer(/^(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)$/, NAMES, LAYER_NAMES);

/** Llama and the Qwen architectures, which differ from it in a few tensors. */
export async function convertDecoder(
  architecture: string,
  folder: string,
  settings: unknown,
): Promise<Conversion> {
  const config = checked("config.json", Config, settings);
  for (const rope of [config.rope_scaling, config.rope_parameters]) {
    const type = rope?.rope_type ?? rope?.type ?? "default";
    if (type !== "default") throw new Error(`RoPE scaling of type "${type}" is not supported`);
  }
  if (config.hidden_act !== "silu") throw new Error(`the activation "${config.hidden_act}" is not supported`);
  for (const setting of ["rope_interleaved", "use_sliding_window", "quantization_config"] as const) {
    if (config[setting]) throw new Error(`${setting} is not supported`);
  }

  const heads = config.num_attention_heads;
  const keyHeads = config.num_key_value_heads ?? heads;
  const headSize = config.head_dim ?? config.hidden_size / heads;
  const sizes: Metadata = {
    vocab_size: config.vocab_size,
    context_length: config.max_position_embeddings,
    embedding_length: config.hidden_size,
    feed_forward_length: config.intermediate_size,
    block_count: config.num_hidden_layers,
    "attention.head_count": heads,
    "attention.head_count_kv": keyHeads,
    "attention.key_length": headSize,
    "attention.value_length": headSize,
    "attention.layer_norm_rms_epsilon": { float: config.rms_norm_eps },
    "rope.dimension_count": headSize,
    "rope.freq_base": { float: config.rope_parameters?.rope_theta ?? config.rope_theta },
  };
  // llama.cpp rotates adjacent pairs for llama, and the two halves of a head for Qwen.
  const rotaryHeads = (name: string): number =>
    architecture !== "llama"
      ? 0
      : name.includes(".q_proj.")
        ? heads
        : name.includes(".k_proj.")
          ? keyHeads
          : 0;
  const isDerived = (name: string): boolean =>
    name.endsWith(".rotary_emb.inv_freq") ||
    (name === "lm_head.weight" && config.tie_word_embeddings === true);

  return {
    metadata: {
      "general.architecture": architecture,
      ...Object.fromEntries(Object.entries(sizes).map(([key, value]) => [`${architecture}.${key}`, value])),
      ...(await bpeTokenizer(folder, config.vocab_size)),
    },
    async tensors(stored) {
      if (config.tie_word_embeddings === false && !stored.some(({ name }) => name === "lm_head.weight")) {
        throw new Error("the tensor lm_head.weight is missing");
      }
      return stored
        .filter(({ name }) => !isDerived(name))
        .map((tensor) => ({ ...tensor, name: ggufName(tensor.name), rotaryHeads: rotaryHeads(tensor.name) }));
    },
  };
}
