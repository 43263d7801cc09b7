import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { LlamaloopError, messageOf } from "../errors.js";

/** What the process computes on. */
export interface Runtime {
  llamaCpp: string;
  cpu: string;
  /** Our CPU kernels' instruction set, or "" when they are off. */
  kernels: string;
  gpus: string[];
  gpuFailures: string[];
}

export interface ModelFacts {
  kind: "text" | "embedding" | "rerank";
  metadata: Record<string, string>;
  pieceBytes: Uint8Array;
  pieceOffsets: Uint32Array;
  tokenAttributes: Uint32Array;
  bos: number;
  eos: number;
  /** The tokens that the model expects before and after a text. */
  opening: Int32Array;
  closing: Int32Array;
  /** The tokens before a prefix, a suffix and the middle; -1 where the model has none. */
  infill: Int32Array;
  contextTokens: number;
  poolTokens: number;
  gpuLayers: number;
  parameters: number;
  quantization: string;
  /** The size of its file, or of all its parts. */
  weightBytes: number;
  /** The weights and the cache, with the draft model's. */
  memoryBytes: number;
  /** What guesses for it, besides earlier text and the grammar. */
  drafter: "model" | "head" | undefined;
}

export interface Sampling {
  temperature: number;
  topK: number;
  topP: number;
  minP: number;
  typicalP: number;
  repeatPenalty: number;
  repeatWindow: number;
  presencePenalty: number;
  frequencyPenalty: number;
  logitBias: { token: number; bias: number }[];
  seed: number;
  /** The client chose the seed. */
  isSeeded: boolean;
}

declare const compiled: unique symbol;
/** A compiled grammar. It is valid only for the model that compiled it. */
export type Grammar = { readonly [compiled]: true };

/** Whether tokens are a whole sentence of a grammar, the start of one, or neither. */
export type GrammarFit = "whole" | "prefix" | "none";

/** A token id that the template asked for, or text that never yields a reserved token. */
export type Span = number | string;

/** A part of a prompt, which ends after `end` tokens. A stable one holds nothing of a conversation. */
export interface Chunk {
  end: number;
  isStable: boolean;
}

export type MissReason = "changed" | "evicted" | "no_checkpoint";

export interface NativeImage {
  file: Uint8Array;
  hash: Uint32Array;
}

/** native/engine/request.h explains the fields of this and of `Update`. */
export interface NativeRequest {
  id: number;
  scope: string;
  cacheKey: string;
  prompt: Int32Array;
  chunks: Chunk[];
  maxTokens: number;
  sampling: Sampling;
  avoidedFirst: Int32Array;
  topLogprobs: number;
  grammar: Grammar | undefined;
  replayed: number;
  draftHints: Int32Array;
  images: (NativeImage & { start: number })[];
  /** A scale for each adapter; empty for none. */
  adapters: Float32Array;
}

export interface Tally {
  cached: number;
  miss?: MissReason;
  missedAt: number;
  forced: number;
  drafted: number;
  accepted: number;
  passes: number;
  queueMs: number;
  promptMs: number;
  predictedMs: number;
}

export interface NativeLogprobs {
  logprob: number;
  top: { token: number; logprob: number }[];
}

export interface Update {
  id: number;
  tokens: number[];
  logprobs?: NativeLogprobs[];
  finish?: "stop" | "length" | "cancelled" | "error";
  error?: string;
  grammarIsAtFault?: boolean;
  tally?: Tally;
}

export interface EngineLoad {
  running: number;
  waiting: number;
  cachedTokens: number;
  ramBytes: number;
}

export interface Levers {
  /** "own" lets a request continue an idle sequence; "shared" adds sharing, RAM and disk. */
  reuse: "none" | "own" | "shared";
  forcedTokens: boolean;
  drafts: boolean;
  ramBytes: number;
}

export interface DiskOptions {
  diskFolder: string;
  diskBytes: number;
  keepsConversations: boolean;
}

export interface NativeModelOptions {
  path: string;
  context: number;
  pool: number;
  threads: number;
  useGpu: boolean;
  hostBytes: number;
  describeOnly: boolean;
  draftPath: string;
  useHead: boolean;
  adapterPaths: string[];
  projectorPath: string;
}

export interface NativeModel {
  load(options: NativeModelOptions, onProgress?: (fraction: number) => void): Promise<ModelFacts>;
  start(
    options: Levers & DiskOptions & { reserved: Int32Array },
    listener: (updates: Update[], diskFailure?: string) => void,
  ): void;
  tokenize(spans: Span[], continues: boolean): Promise<Int32Array>;
  encode(inputs: Int32Array[]): Promise<Float32Array[]>;
  /** The tokens that stand for an image, or what is wrong with it. */
  layOut(image: NativeImage): Promise<Int32Array | string>;
  compile(lark: string): Promise<Grammar>;
  fit(grammar: Grammar, tokens: Int32Array): Promise<GrammarFit>;
  submit(request: NativeRequest): void;
  cancel(id: number): void;
  acknowledge(id: number, tokensRead: number): void;
  keepAlive(on: boolean): void;
  currentLoad(): EngineLoad;
  close(): Promise<void>;
  /** Blocks for what is left of the current step, for the disk cache, and while the memory is freed. */
  closeNow(): void;
}

/** A plain number is written as uint32. */
export type GgufValue = boolean | number | { float: number } | string | string[] | Int32Array | Float32Array;

/** native/import/gguf_writer.h explains the fields. */
export interface SourceTensor {
  name: string;
  shape: number[];
  type: string;
  file: string;
  offset: number;
  rotaryHeads?: number;
  part?: number;
  parts?: number;
  asF32?: boolean;
  asQ8?: boolean;
}

interface Addon {
  startRuntime(folder: string, useKernels: boolean, gpusUnused: boolean): Promise<Runtime>;
  encodesImages(projectorPath: string): Promise<boolean>;
  Model: new () => NativeModel;
  writeGguf(
    path: string,
    metadata: [string, GgufValue][],
    tensors: SourceTensor[],
    onProgress?: (fraction: number) => void,
  ): Promise<void>;
  quantize(from: string, to: string, quantization: string, threads: number): Promise<void>;
  quantizations: string[];
}

const require = createRequire(import.meta.url);

/** A build in this checkout, or else the best prebuilt package that is installed. */
function nativeFolder(): string {
  if (process.env.LLAMALOOP_NATIVE_DIR) return resolve(process.env.LLAMALOOP_NATIVE_DIR);
  const built = fileURLToPath(new URL("../../build/Release", import.meta.url));
  if (existsSync(join(built, "llamaloop.node"))) return built;
  const prebuilt = `llamaloop-${process.platform}-${process.arch}`;
  for (const name of [`${prebuilt}-cuda`, `${prebuilt}-vulkan`, prebuilt]) {
    try {
      return dirname(require.resolve(`${name}/package.json`));
    } catch {}
  }
  throw new Error(`install the package ${prebuilt}, or build from source with \`npm run build\``);
}

export type Kernels = "auto" | "stock";

let loading: Promise<{ addon: Addon; runtime: Runtime }> | undefined;

let gpusUnused = false;

/** Promises that every model will load with `gpu: "off"`. Our kernels can then run although there is a GPU. */
export function forgoGpus(): void {
  gpusUnused = true;
}

/** Loads the binary on first use. The first call in a process decides the kernels. */
export function native(kernels?: Kernels): Promise<{ addon: Addon; runtime: Runtime }> {
  loading ??= (async () => {
    try {
      const folder = nativeFolder();
      const addon: Addon = require(join(folder, "llamaloop.node"));
      const useKernels = (kernels ?? process.env.LLAMALOOP_KERNELS) !== "stock";
      return { addon, runtime: await addon.startRuntime(folder, useKernels, gpusUnused) };
    } catch (cause) {
      const reason = messageOf(cause).split("\n")[0];
      throw new LlamaloopError("model_unusable", `cannot load the native addon: ${reason}`, { cause });
    }
  })();
  return loading;
}
