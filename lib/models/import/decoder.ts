import { z } from "zod";
import type { SourceTensor } from "../../engine/addon.js";
import { bpeTokenizer } from "./bpe.js";
import { type Conversion, checked, type Metadata, renamer, Sizes, size } from "./folder.js";
import { RopeSettings, ropeOf, ropeTensors } from "./rope.js";

const Config = Sizes.extend({
  ...RopeSettings.shape,
  num_key_value_heads: size.nullish(),
  head_dim: size.nullish(),
  rms_norm_eps: z.number(),
  hidden_act: z.string().default("silu"),
  rope_interleaved: z.boolean().optional(),
  use_sliding_window: z.boolean().optional(),
  tie_word_embeddings: z.boolean().optional(),
  quantization_config: z.unknown().optional(),
});

const GraniteConfig = z.object({
  attention_multiplier: z.number().default(1),
  embedding_multiplier: z.number().default(1),
  residual_multiplier: z.number().default(1),
  logits_scaling: z.number().default(1),
});
const ExpertsConfig = z.object({ num_local_experts: size, num_experts_per_tok: size });
const SmolLm3Config = z.object({
  no_rope_layers: z.array(z.int()).nullish(),
  no_rope_layer_interval: size.default(4),
});

function graniteScales(settings: unknown): Metadata {
  const config = checked("config.json", GraniteConfig, settings);
  return {
    "attention.scale": { float: config.attention_multiplier },
    embedding_scale: { float: config.embedding_multiplier },
    residual_scale: { float: config.residual_multiplier },
    logit_scale: { float: config.logits_scaling },
  };
}

function expertCounts(settings: unknown): Metadata {
  const config = checked("config.json", ExpertsConfig, settings);
  return { expert_count: config.num_local_experts, expert_used_count: config.num_experts_per_tok };
}

/** GGUF has no key for the layers without RoPE: llama.cpp takes every fourth. */
function checkRopeLayers(settings: unknown): Metadata {
  const config = checked("config.json", SmolLm3Config, settings);
  const isUsual =
    config.no_rope_layers?.every((hasRope, layer) => Boolean(hasRope) === (layer % 4 !== 3)) ??
    config.no_rope_layer_interval === 4;
  if (!isUsual) throw new Error("no_rope_layers other than every fourth is not supported");
  return {};
}

/** How an architecture differs from Llama's, beyond the tensors that it has. */
interface Family {
  /** llama.cpp rotates the two halves of a head, as the stored weights expect, and not adjacent pairs. */
  rotatesHalves?: boolean;
  /** llama.cpp reads the tensor that holds Llama 3's RoPE scaling. */
  scalesRope?: boolean;
  metadata?(settings: unknown): Metadata;
}

const FAMILIES = {
  llama: { scalesRope: true },
  qwen2: { rotatesHalves: true },
  qwen3: { rotatesHalves: true },
  smollm3: { metadata: checkRopeLayers },
  granite: { metadata: graniteScales },
  granitemoe: { metadata: (settings) => ({ ...graniteScales(settings), ...expertCounts(settings) }) },
} satisfies Record<string, Family>;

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
  "block_sparse_moe.router.layer": "ffn_gate_inp",
  "block_sparse_moe.input_linear": "ffn_gate_up_exps",
  "block_sparse_moe.output_linear": "ffn_down_exps",
};

const ggufName = renamer(/^(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)$/, NAMES, LAYER_NAMES);

/** A stored tensor under its GGUF name, in a model of this architecture and so many heads. */
export function namedTensor(
  stored: SourceTensor,
  architecture: string,
  heads: number,
  keyHeads: number,
): SourceTensor {
  const family = (FAMILIES as Record<string, Family>)[architecture];
  if (!family)
    throw new Error(`the architecture ${architecture} is not one of ${Object.keys(FAMILIES).join(", ")}`);
  const name = ggufName(stored.name);
  const rotated = /\.attn_q\./.test(name) ? heads : /\.attn_k\./.test(name) ? keyHeads : 0;
  return { ...stored, name, rotaryHeads: family.rotatesHalves ? 0 : rotated };
}

/** Each expert's gate and up matrices are stored as one, the gate's rows first. */
function gateAndUp(fused: SourceTensor): SourceTensor[] {
  const [experts = 0, rows = 0, columns = 0] = fused.shape;
  return ["gate", "up"].map((kind, part) => ({
    ...fused,
    name: fused.name.replace("gate_up", kind),
    shape: [experts, rows / 2, columns],
    part,
    parts: 2,
  }));
}

/** Llama, and the architectures that differ from it in a few tensors and settings. */
export async function convertDecoder(
  architecture: keyof typeof FAMILIES,
  folder: string,
  settings: unknown,
): Promise<Conversion> {
  const family: Family = FAMILIES[architecture];
  const config = checked("config.json", Config, settings);
  if (config.hidden_act !== "silu") throw new Error(`the activation "${config.hidden_act}" is not supported`);
  for (const setting of ["rope_interleaved", "use_sliding_window", "quantization_config"] as const) {
    if (config[setting]) throw new Error(`${setting} is not supported`);
  }

  const heads = config.num_attention_heads;
  const keyHeads = config.num_key_value_heads ?? heads;
  const headSize = config.head_dim ?? config.hidden_size / heads;
  const rope = ropeOf(config, headSize, family.scalesRope ?? false);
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
    "rope.freq_base": { float: rope.base },
    ...family.metadata?.(settings),
  };
  const isDerived = (name: string): boolean =>
    name.endsWith(".rotary_emb.inv_freq") ||
    (name === "lm_head.weight" && config.tie_word_embeddings === true);
  const converted = (stored: SourceTensor): SourceTensor[] => {
    const tensor = namedTensor(stored, architecture, heads, keyHeads);
    switch (tensor.name.split(".").at(-2)) {
      case "ffn_gate_up_exps":
        return gateAndUp(tensor);
      // ggml rounds inputs to their matrix's type, which in a router would change the choice of experts.
      case "ffn_gate_inp":
        return [{ ...tensor, asF32: true }];
      default:
        return [tensor];
    }
  };

  return {
    metadata: {
      "general.architecture": architecture,
      ...Object.fromEntries(Object.entries(sizes).map(([key, value]) => [`${architecture}.${key}`, value])),
      ...(await bpeTokenizer(folder, config.vocab_size)),
    },
    async tensors(stored, scratchFile) {
      if (config.tie_word_embeddings === false && !stored.some(({ name }) => name === "lm_head.weight")) {
        throw new Error("the tensor lm_head.weight is missing");
      }
      const own = stored.filter(({ name }) => !isDerived(name)).flatMap(converted);
      return [...own, ...(await ropeTensors(rope, scratchFile))];
    },
  };
}
