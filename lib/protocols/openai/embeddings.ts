import { z } from "zod";
import type { Embeddings, Scores } from "../../chat/embeddings.js";
import { lacking, list, ModelName, optional } from "../fields.js";
import type { Frame } from "../protocol.js";
import { Inputs } from "./completions.js";

export const EmbeddingFields = z.object({
  model: ModelName,
  input: Inputs.transform((inputs, context) =>
    inputs.every((input) => typeof input === "string")
      ? inputs
      : lacking(
          context,
          "send text, not token ids, which clients take from another vocabulary; in LangChain, set check_embedding_ctx_length=False",
        ),
  ),
  encoding_format: optional(z.enum(["float", "base64"])),
  dimensions: optional(z.int().min(1)),
  truncate: optional(z.boolean()),
});

export function embeddingsFrame(
  fields: z.output<typeof EmbeddingFields>,
  model: string,
  { vectors, tokens }: Embeddings,
): Frame {
  const encode = (vector: Float32Array): unknown =>
    fields.encoding_format === "base64"
      ? Buffer.from(vector.buffer, vector.byteOffset, vector.byteLength).toString("base64")
      : [...vector];
  return {
    object: "list",
    model,
    data: vectors.map((vector, index) => ({ object: "embedding", index, embedding: encode(vector) })),
    usage: { prompt_tokens: tokens, total_tokens: tokens },
  };
}

export const RerankFields = z.object({
  model: ModelName,
  query: z.string(),
  documents: list(z.union([z.string(), z.object({ text: z.string() }).transform(({ text }) => text)])),
  top_n: optional(z.int().min(1)),
  return_documents: optional(z.boolean()),
  truncate: optional(z.boolean()),
});

export function rerankFrame(
  fields: z.output<typeof RerankFields>,
  model: string,
  { scores, tokens }: Scores,
): Frame {
  const results = scores.map((relevance_score, index) => ({
    index,
    relevance_score,
    ...(fields.return_documents && { document: { text: fields.documents[index] } }),
  }));
  results.sort((a, b) => b.relevance_score - a.relevance_score);
  return {
    object: "list",
    model,
    results: results.slice(0, fields.top_n),
    usage: { prompt_tokens: tokens, total_tokens: tokens },
  };
}
