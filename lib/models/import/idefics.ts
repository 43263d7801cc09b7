import { z } from "zod";
import type { SourceTensor } from "../../engine/addon.js";
import { convertDecoder } from "./decoder.js";
import { type Conversion, checked, readSettings, renamer, size } from "./folder.js";

const Config = z.object({
  scale_factor: size.default(2),
  tie_word_embeddings: z.boolean().default(false),
  text_config: z.looseObject({ model_type: z.literal("llama"), hidden_size: size }),
  // The defaults are those of its class in transformers.
  vision_config: z.object({
    hidden_size: size.default(1152),
    intermediate_size: size.default(3072),
    num_hidden_layers: size.default(12),
    num_attention_heads: size.default(16),
    image_size: size.default(224),
    patch_size: size.default(32),
    layer_norm_eps: z.number().default(1e-6),
    hidden_act: z.literal("gelu_pytorch_tanh").optional(),
  }),
});
const colour = z.array(z.number()).length(3);
const Preprocessor = z.object({
  image_mean: colour,
  image_std: colour,
  size: z.object({ longest_edge: size }),
});

const projectorName = renamer(
  /^model\.(?:vision_model\.encoder\.layers\.(\d+)\.)?(.+)\.(weight|bias)$/,
  {
    "vision_model.embeddings.patch_embedding": "v.patch_embd",
    "vision_model.embeddings.position_embedding": "v.position_embd",
    "vision_model.post_layernorm": "v.post_ln",
    "connector.modality_projection.proj": "mm.model.fc",
  },
  {
    layer_norm1: "ln1",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    layer_norm2: "ln2",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
  },
);

const isText = ({ name }: SourceTensor): boolean => /^(model\.text_model|lm_head)\./.test(name);

function projectorTensor(stored: SourceTensor, quantization: string): SourceTensor {
  const name = projectorName(stored.name);
  // Only the layers' matrices are multiplied in a form that may be quantized.
  return name.startsWith("blk.")
    ? { ...stored, name: `v.${name}`, asQ8: quantization === "Q8_0", asF32: quantization === "F32" }
    : { ...stored, name, asF32: true };
}

/** Idefics3 and SmolVLM: a Llama, and a SigLIP encoder whose output it reads. */
export async function convertIdefics(folder: string, settings: unknown): Promise<Conversion> {
  const config = checked("config.json", Config, settings);
  const { vision_config: vision, text_config: text, tie_word_embeddings } = config;
  const images = await readSettings(folder, "preprocessor_config.json", Preprocessor);
  const decoder = await convertDecoder("llama", folder, { ...text, tie_word_embeddings });
  const asDecoder = (tensor: SourceTensor): SourceTensor => ({
    ...tensor,
    name: tensor.name.replace(".text_model", ""),
  });
  return {
    metadata: decoder.metadata,
    tensors: (stored, scratchFile) => decoder.tensors(stored.filter(isText).map(asDecoder), scratchFile),
    projector: (quantization) => ({
      metadata: {
        "general.architecture": "clip",
        "clip.projector_type": "idefics3",
        "clip.has_vision_encoder": true,
        "clip.use_gelu": true,
        "clip.vision.embedding_length": vision.hidden_size,
        "clip.vision.feed_forward_length": vision.intermediate_size,
        "clip.vision.block_count": vision.num_hidden_layers,
        "clip.vision.attention.head_count": vision.num_attention_heads,
        "clip.vision.attention.layer_norm_epsilon": { float: vision.layer_norm_eps },
        "clip.vision.projection_dim": text.hidden_size,
        "clip.vision.projector.scale_factor": config.scale_factor,
        "clip.vision.image_size": vision.image_size,
        "clip.vision.patch_size": vision.patch_size,
        "clip.vision.preproc_image_size": images.size.longest_edge,
        "clip.vision.image_mean": Float32Array.from(images.image_mean),
        "clip.vision.image_std": Float32Array.from(images.image_std),
      },
      tensors: async (stored) =>
        stored.filter((tensor) => !isText(tensor)).map((tensor) => projectorTensor(tensor, quantization)),
    }),
  };
}
