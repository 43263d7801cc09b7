import { createHash } from "node:crypto";
import { stat } from "node:fs/promises";
import type { ChatModel } from "../chat/model.js";
import type { LocalModel } from "./resolve.js";

export type Capability = "completion" | "tools" | "thinking" | "vision" | "insert" | "embedding" | "rerank";

/** What listings say about a model. */
export interface ModelCard {
  name: string;
  bytes: number;
  modified: Date;
  /** Stands for the file's identity; it is not a hash of its bytes. */
  digest: string;
  architecture: string;
  parameters: number;
  quantization: string;
  width: number;
  contextTokens: number;
  capabilities: Capability[];
  toolSupport: "native" | "generic" | "none";
  dialect: string | undefined;
  /** Their names. One that is part of an Ollama model has none. */
  adapters: string[];
}

export async function modelCard(
  { name, path }: LocalModel,
  { engine, template }: ChatModel,
): Promise<ModelCard> {
  const { metadata, parameters, quantization, contextTokens, kind, infill, weightBytes } = engine.facts;
  const { mtime } = await stat(path);
  const architecture = metadata["general.architecture"] ?? "";
  const has: Record<Capability, unknown> = {
    completion: kind === "text",
    tools: template,
    thinking: template?.traits.reasoning,
    vision: kind === "text" && engine.projectorFingerprint,
    insert: kind === "text" && !infill.includes(-1),
    embedding: kind === "embedding",
    rerank: kind === "rerank",
  };
  return {
    name,
    bytes: weightBytes,
    modified: mtime,
    digest: createHash("sha256").update(engine.fingerprint).digest("hex"),
    architecture,
    parameters,
    // llama.cpp says "Q4_K - Medium".
    quantization: quantization.replace(/ - (\w)\w+/, "_$1").replace(/^all /, ""),
    width: Number(metadata[`${architecture}.embedding_length`]),
    contextTokens,
    capabilities: (Object.keys(has) as Capability[]).filter((capability) => has[capability]),
    toolSupport: template?.traits.toolSupport ?? "none",
    adapters: engine.adapters.map((adapter) => adapter.name),
    dialect: template?.traits.dialect.name,
  };
}
