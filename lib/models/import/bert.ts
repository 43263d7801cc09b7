import { open, writeFile } from "node:fs/promises";
import { z } from "zod";
import type { SourceTensor } from "../../engine/addon.js";
import { TokenType } from "./bpe.js";
import { type Conversion, checked, readSettings, renamer, Sizes } from "./folder.js";

const Config = Sizes.extend({
  layer_norm_eps: z.number(),
  hidden_act: z.literal("gelu", 'only "gelu" is supported'),
  position_embedding_type: z.literal("absolute", 'only "absolute" is supported').optional(),
  id2label: z.record(z.string(), z.string()).optional(),
});
const Tokenizer = z.object({
  added_tokens: z.array(z.object({ id: z.int(), content: z.string() })),
  normalizer: z.object({
    type: z.literal("BertNormalizer"),
    lowercase: z.boolean(),
    strip_accents: z.boolean().nullish(),
    handle_chinese_chars: z.literal(true),
  }),
  pre_tokenizer: z.object({ type: z.literal("BertPreTokenizer") }),
  model: z.object({ continuing_subword_prefix: z.literal("##"), vocab: z.custom<Record<string, number>>() }),
});
const Modules = z.array(z.object({ type: z.string() })).optional();
const PoolingConfig = z.record(z.string(), z.unknown()).optional();

/** Values of llama.cpp's `llama_pooling_type`. */
const POOLING: Record<string, number> = { pooling_mode_mean_tokens: 1, pooling_mode_cls_token: 2 };
const RANK_POOLING = 4;

const ggufName = renamer(
  /^(?:bert\.)?(?:encoder\.layer\.(\d+)\.)?(.+)\.(weight|bias)$/,
  {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "pooler.dense": "cls",
    classifier: "cls.output",
  },
  {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
  },
);

async function embeddingPooling(folder: string): Promise<number> {
  const modules = (await readSettings(folder, "modules.json", Modules)) ?? [];
  const foreign = modules.find(({ type }) => !/\.(Transformer|Pooling|Normalize)$/.test(type));
  if (foreign) throw new Error(`the module ${foreign.type} is not supported`);
  const settings = await readSettings(folder, "1_Pooling/config.json", PoolingConfig);
  if (!settings) throw new Error("1_Pooling/config.json is missing, so how to pool is not known");
  const mode = Object.keys(settings)
    .filter((key) => key.startsWith("pooling_mode") && settings[key])
    .join(" and ");
  const pooling = POOLING[mode];
  if (!pooling) throw new Error(`the pooling "${mode}" is not supported`);
  return pooling;
}

async function readFloats({ file, offset, shape, type, name }: SourceTensor): Promise<Float32Array> {
  if (type !== "F32") throw new Error(`a reranker's ${name} must be F32, not ${type}`);
  const values = new Float32Array(shape.reduce((a, b) => a * b));
  const handle = await open(file);
  await handle.read(values, 0, values.byteLength, offset).finally(() => handle.close());
  return values;
}

/**
 * llama.cpp gives every token the first segment's embedding, but a reranker was trained with the
 * second on its documents. So the vocabulary is written twice, the copy with the difference added.
 */
async function withSecondSegment(
  words: SourceTensor,
  segments: SourceTensor,
  file: string,
): Promise<SourceTensor> {
  const [first, types] = await Promise.all([readFloats(words), readFloats(segments)]);
  const [count = 0, width = 1] = words.shape;
  const second = first.map((value, i) => value + (types[width + (i % width)] ?? 0) - (types[i % width] ?? 0));
  await writeFile(file, [first, second]);
  return { ...words, shape: [2 * count, width], file, offset: 0 };
}

export async function convertBert(
  isReranker: boolean,
  folder: string,
  settings: unknown,
): Promise<Conversion> {
  const config = checked("config.json", Config, settings);
  if (isReranker && Object.keys(config.id2label ?? {}).length !== 1)
    throw new Error("a classifier of several labels is not a reranker");
  const { model, added_tokens, normalizer } = await readSettings(folder, "tokenizer.json", Tokenizer);
  const count = config.vocab_size * (isReranker ? 2 : 1);
  const tokens = Array.from({ length: count }, (_, id) => `[PAD${id}]`);
  const types = new Int32Array(count).fill(TokenType.unused);
  // llama.cpp marks where a word starts, and WordPiece where it goes on.
  for (const [text, id] of Object.entries(model.vocab)) {
    [tokens[id], types[id]] = [text.startsWith("##") ? text.slice(2) : `▁${text}`, TokenType.normal];
  }
  for (const { id, content } of added_tokens) [tokens[id], types[id]] = [content, TokenType.control];

  return {
    metadata: {
      "general.architecture": "bert",
      "bert.context_length": config.max_position_embeddings,
      "bert.embedding_length": config.hidden_size,
      "bert.feed_forward_length": config.intermediate_size,
      "bert.block_count": config.num_hidden_layers,
      "bert.attention.head_count": config.num_attention_heads,
      "bert.attention.layer_norm_epsilon": { float: config.layer_norm_eps },
      "bert.attention.causal": false,
      "bert.pooling_type": isReranker ? RANK_POOLING : await embeddingPooling(folder),
      "llamaloop.second_segment_offset": isReranker ? config.vocab_size : undefined,
      "tokenizer.ggml.model": "bert",
      "tokenizer.ggml.tokens": tokens,
      "tokenizer.ggml.token_type": types,
      "tokenizer.ggml.token_type_count": 1,
      "tokenizer.ggml.normalizer.lowercase": normalizer.lowercase,
      "tokenizer.ggml.normalizer.strip_accents": normalizer.strip_accents ?? normalizer.lowercase,
      "tokenizer.ggml.bos_token_id": model.vocab["[CLS]"],
      "tokenizer.ggml.seperator_token_id": model.vocab["[SEP]"],
      "tokenizer.ggml.unknown_token_id": model.vocab["[UNK]"],
    },
    async tensors(stored: SourceTensor[], scratchFile: string) {
      const all = stored
        .filter(({ name }) => !name.endsWith("position_ids") && (isReranker || !name.includes("pooler.")))
        .map((tensor) => ({ ...tensor, name: ggufName(tensor.name) }));
      const segments = all.find(({ name }) => name === "token_types.weight");
      const adapt = (tensor: SourceTensor): SourceTensor | Promise<SourceTensor> => {
        if (tensor === segments) return { ...tensor, shape: [config.hidden_size] };
        return isReranker && segments && tensor.name === "token_embd.weight"
          ? withSecondSegment(tensor, segments, scratchFile)
          : tensor;
      };
      return Promise.all(all.map(adapt));
    },
  };
}
