import { z } from "zod";
import type { ModelCard } from "../../models/card.js";
import type { Progress } from "../../models/progress.js";
import { list, ModelName, optional } from "../fields.js";
import type { Frame } from "../protocol.js";
import { KeepAlive } from "./generate.js";

/** Clients switch features on by version; this is the one whose API is spoken here. */
export const OLLAMA_VERSION = "0.24.0";

export const NameFields = z
  .object({ model: ModelName, name: ModelName, stream: optional(z.boolean()) })
  .transform(({ model, name, stream }) => ({ model: model ?? name, stream }));

export const EmbedFields = z.object({
  model: ModelName,
  input: optional(
    z.union(
      [z.string().transform((text) => (text ? [text] : [])), list(z.string())],
      "expected a string or strings",
    ),
  ),
  truncate: optional(z.boolean()),
  dimensions: optional(z.int().min(0)),
  keep_alive: KeepAlive,
});
export const LegacyEmbedFields = z.object({
  model: ModelName,
  prompt: optional(z.string()),
  truncate: optional(z.boolean()),
  keep_alive: KeepAlive,
});

function details({ architecture, parameters, quantization, contextTokens }: ModelCard): Frame {
  const size = parameters >= 1e9 ? `${(parameters / 1e9).toFixed(1)}B` : `${Math.round(parameters / 1e6)}M`;
  return {
    parent_model: "",
    format: "gguf",
    family: architecture,
    families: [architecture],
    parameter_size: size,
    quantization_level: quantization,
    context_length: contextTokens,
  };
}

export function tagFrame(card: ModelCard): Frame {
  const name = card.name.includes(":") ? card.name : `${card.name}:latest`;
  return {
    name,
    model: name,
    modified_at: card.modified.toISOString(),
    size: card.bytes,
    digest: card.digest,
    details: details(card),
    capabilities: card.capabilities,
  };
}

export function runningFrame(card: ModelCard, expires: number, usesGpu: boolean): Frame {
  const expiry = new Date(Math.min(expires, Date.UTC(9999, 0)));
  return {
    ...tagFrame(card),
    expires_at: expiry.toISOString(),
    size_vram: usesGpu ? card.bytes : 0,
    context_length: card.contextTokens,
  };
}

export function showFrame(card: ModelCard): Frame {
  const { architecture, capabilities } = card;
  return {
    // Clients look in a Go template for what a model can do, and never run it.
    template: `{{ .Prompt }}${capabilities.includes("insert") ? "{{ .Suffix }}" : ""}${capabilities.includes("tools") ? "{{ .Tools }}" : ""}`,
    parameters: `num_ctx ${card.contextTokens}`,
    modelfile: "",
    details: details(card),
    model_info: {
      "general.architecture": architecture,
      "general.basename": card.name,
      "general.parameter_count": card.parameters,
      [`${architecture}.context_length`]: card.contextTokens,
      [`${architecture}.embedding_length`]: card.width,
    },
    capabilities,
    modified_at: card.modified.toISOString(),
  };
}

export function pullFrame({ stage, digest, completed, total }: Progress): Frame {
  if (stage !== "download" || !digest) return { status: stage === "convert" ? "converting" : "quantizing" };
  return { status: `pulling ${digest.slice(0, 12)}`, digest: `sha256:${digest}`, completed, total };
}
