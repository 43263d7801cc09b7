import type { Span } from "../engine/addon.js";
import type { Engine } from "../engine/engine.js";
import { invalidField, LlamaloopError, unsupportedField } from "../errors.js";
import { LIMITS } from "./limits.js";

/** Between batches of this many tokens, a cancellation is noticed and other requests get a turn. */
const BATCH_TOKENS = 2048;
const CHARACTERS_PER_TOKEN = 64;

export interface Embeddings {
  /** Of unit length. */
  vectors: Float32Array[];
  tokens: number;
}

export interface Scores {
  /** The model's own logits or, from a decoder, probabilities: higher is more relevant. */
  scores: number[];
  tokens: number;
}

export interface EncodeOptions {
  /** Cut an input that is too long, which is otherwise refused. */
  truncate?: boolean | undefined;
  dimensions?: number | undefined;
  signal?: AbortSignal | undefined;
}

interface Frame {
  before: number[];
  after: number[];
  /** Text that is tokenized with each input. */
  lead?: string;
  /** Added to the tokens from the input on. */
  offset: number;
}

/** Runs the model on each input, between the tokens `before` and `after`. */
async function encode(
  engine: Engine,
  param: string,
  inputs: string[],
  frame: Frame,
  { truncate, signal }: EncodeOptions,
): Promise<{ outputs: Float32Array[]; tokens: number }> {
  if (inputs.length > LIMITS.embeddingInputs)
    throw invalidField(param, `the limit is ${LIMITS.embeddingInputs} inputs`);
  const { contextTokens } = engine.facts;
  const { before, after, lead = "", offset } = frame;
  const room = contextTokens - before.length - after.length;
  const batches: Int32Array[][] = [];
  let tokens = 0;
  for (const [i, input] of inputs.entries()) {
    const ids = await engine.tokenize([lead + input.slice(0, contextTokens * CHARACTERS_PER_TOKEN)]);
    const isTooLong = ids.length > room || input.length > contextTokens * CHARACTERS_PER_TOKEN;
    if (room < 1 || (isTooLong && !truncate)) {
      const promptTokens = contextTokens - room + ids.length;
      const message = `${param}[${i}] makes ${promptTokens} tokens, and this model's maximum context length is ${contextTokens}; shorten it, or set truncate to true`;
      throw new LlamaloopError("context_length_exceeded", message, { param, promptTokens, contextTokens });
    }
    const sequence = Int32Array.from([
      ...before,
      ...[...ids.slice(0, room), ...after].map((id) => id + offset),
    ]);
    if (sequence.length === 0) throw invalidField(`${param}[${i}]`, "must not be empty");
    if (tokens >= batches.length * BATCH_TOKENS) batches.push([]);
    batches.at(-1)?.push(sequence);
    tokens += sequence.length;
  }
  const outputs: Float32Array[] = [];
  for (const batch of batches) {
    signal?.throwIfAborted();
    outputs.push(...(await engine.encode(batch)));
  }
  return { outputs, tokens };
}

function unitLength(vector: Float32Array): Float32Array {
  const length = Math.hypot(...vector) || 1;
  return vector.map((value) => value / length);
}

export async function embed(
  engine: Engine,
  inputs: string[],
  options: EncodeOptions = {},
): Promise<Embeddings> {
  const { kind, opening, closing, metadata } = engine.facts;
  if (kind !== "embedding") throw unsupportedField("model", "it is not an embedding model");
  const width = Number(metadata[`${metadata["general.architecture"]}.embedding_length`]);
  if ((options.dimensions ?? 0) > width) throw invalidField("dimensions", `this model has ${width}`);
  const { outputs, tokens } = await encode(
    engine,
    "input",
    inputs,
    { before: [...opening], after: [...closing], offset: 0 },
    options,
  );
  return {
    vectors: outputs.map((vector) => unitLength(vector.subarray(0, options.dimensions || undefined))),
    tokens,
  };
}

async function pairFrame(engine: Engine, query: string): Promise<Frame> {
  const { opening, closing, metadata } = engine.facts;
  const architecture = metadata["general.architecture"];
  if (!architecture?.includes("bert"))
    throw unsupportedField("model", `its file has no rerank template, which ${architecture} needs`);
  // RoBERTa's pairs have two separators between them; BERT's have one.
  const separators = metadata["tokenizer.ggml.model"] === "bert" ? [...closing] : [...closing, ...closing];
  return {
    before: [...opening, ...(await engine.tokenize([query])), ...separators],
    after: [...closing],
    offset: Number(metadata["llamaloop.second_segment_offset"] ?? 0),
  };
}

/** A decoder, such as Qwen3's, is asked in a prompt that its file has. */
async function templateFrame(engine: Engine, template: string, query: string): Promise<Frame> {
  const spansOf = (text: string): Span[] =>
    engine.vocabulary
      .split(text)
      .map((span) => (typeof span === "string" ? span.replace("{query}", () => query) : span));
  const [head = "", tail = ""] = template.split("{document}");
  // The space before a document is part of its first token.
  const lead = / ?$/.exec(head)?.[0] ?? "";
  const [before, after] = await Promise.all(
    [head.slice(0, head.length - lead.length), tail].map((text) => engine.tokenize(spansOf(text))),
  );
  return { before: [...(before ?? [])], after: [...(after ?? [])], lead, offset: 0 };
}

export async function rerank(
  engine: Engine,
  query: string,
  documents: string[],
  options: EncodeOptions = {},
): Promise<Scores> {
  const { kind, metadata, contextTokens } = engine.facts;
  if (kind !== "rerank") throw unsupportedField("model", "it is not a reranking model");
  const asked = query.slice(0, contextTokens * CHARACTERS_PER_TOKEN);
  const template = metadata["tokenizer.chat_template.rerank"];
  const frame = await (template ? templateFrame(engine, template, asked) : pairFrame(engine, asked));
  const { outputs, tokens } = await encode(engine, "documents", documents, frame, options);
  return { scores: outputs.map(([score = 0]) => score), tokens };
}
