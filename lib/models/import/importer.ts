import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { readdir, rm, stat } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import { type GgufValue, native } from "../../engine/addon.js";
import { defaultThreads } from "../../engine/machine.js";
import { LlamaloopError, messageOf } from "../../errors.js";
import { inHome, writeWhole } from "../../home.js";
import { exclusively } from "../lock.js";
import type { FetchOptions } from "../progress.js";
import { convertBert } from "./bert.js";
import { convertDecoder } from "./decoder.js";
import { type Conversion, readSettings } from "./folder.js";
import { listTensors, shardNames } from "./safetensors.js";

/** Part of each converted file's name: raising it makes folders convert again. */
const IMPORT_VERSION = 1;
/** Lower precisions cost a small model real accuracy unless they have an importance matrix. */
const DEFAULT_QUANTIZATION = "Q8_0";

const ARCHITECTURES = new Map<string, (folder: string, config: unknown) => Promise<Conversion>>([
  ["LlamaForCausalLM", (folder, config) => convertDecoder("llama", folder, config)],
  ["Qwen2ForCausalLM", (folder, config) => convertDecoder("qwen2", folder, config)],
  ["Qwen3ForCausalLM", (folder, config) => convertDecoder("qwen3", folder, config)],
  ["SmolLM3ForCausalLM", (folder, config) => convertDecoder("smollm3", folder, config)],
  ["GraniteForCausalLM", (folder, config) => convertDecoder("granite", folder, config)],
  ["GraniteMoeForCausalLM", (folder, config) => convertDecoder("granitemoe", folder, config)],
  ["BertModel", (folder, config) => convertBert(false, folder, config)],
  ["BertForSequenceClassification", (folder, config) => convertBert(true, folder, config)],
]);

export function isWeightsFile(path: string): boolean {
  return /^model(-\d+-of-\d+)?\.safetensors$/.test(path);
}

export function isSettingsFile(path: string): boolean {
  return /^((generation_|tokenizer_)?config|1_Pooling\/config|modules|tokenizer|model\.safetensors\.index)\.json$|^chat_template\.jinja$/.test(
    path,
  );
}

function explained<T>(name: string, work: Promise<T>): Promise<T> {
  return work.catch((cause: Error) => {
    if (cause instanceof LlamaloopError || cause.name === "AbortError") throw cause;
    throw new LlamaloopError("model_unusable", `cannot convert ${name}: ${messageOf(cause)}`, { cause });
  });
}

async function plan(folder: string, quantization: string): Promise<Conversion> {
  const { quantizations } = (await native()).addon;
  if (!quantizations.includes(quantization)) {
    throw new Error(`the quantisation ${quantization} is not one of ${quantizations.join(", ")}`);
  }
  const config = await readSettings(
    folder,
    "config.json",
    z.looseObject({ architectures: z.array(z.string()) }),
  );
  const architecture = config.architectures.join(", ");
  const convert = ARCHITECTURES.get(architecture);
  if (convert) return convert(folder, config);
  const known = [...ARCHITECTURES.keys()].join(", ");
  throw new Error(`the architecture ${architecture} is not one of ${known}; use a GGUF file of this model`);
}

/** Refuses a model that cannot be converted, from its small files alone. */
export async function checkImportable(
  folder: string,
  name: string,
  quantization = DEFAULT_QUANTIZATION,
): Promise<void> {
  await explained(name, plan(folder, quantization));
}

/** Changes when the folder's files do, so a model that was trained further is converted again. */
async function folderKey(folder: string): Promise<string> {
  const hash = createHash("sha256").update(`${IMPORT_VERSION} ${folder}`);
  for (const name of (await readdir(folder)).sort()) {
    if (!isSettingsFile(name) && !name.endsWith(".safetensors")) continue;
    const { size, mtimeMs } = await stat(join(folder, name));
    hash.update(`\0${name} ${size} ${mtimeMs}`);
  }
  return hash.digest("hex").slice(0, 12);
}

async function convert(
  folder: string,
  name: string,
  quantization: string,
  target: string,
  options: FetchOptions,
): Promise<void> {
  const { addon } = await native();
  const conversion = await plan(folder, quantization);
  const shards = await Promise.all((await shardNames(folder)).map((shard) => listTensors(folder, shard)));
  const metadata = Object.entries({
    ...conversion.metadata,
    "general.name": name,
  } as Conversion["metadata"]).filter((entry): entry is [string, GgufValue] => entry[1] !== undefined);
  // The lock makes fixed names safe, and those are overwritten if a killed process left them.
  const [unquantized, scratch] = [`${target}.unquantized`, `${target}.scratch`];
  try {
    await addon.writeGguf(
      unquantized,
      metadata,
      await conversion.tensors(shards.flat(), scratch),
      (completed) => options.onProgress?.({ stage: "convert", name, completed, total: 1 }),
    );
    options.signal?.throwIfAborted();
    options.onProgress?.({ stage: "quantize", name, completed: 0, total: 1 });
    await writeWhole(
      target,
      (file) => addon.quantize(unquantized, file, quantization, defaultThreads()),
      `${target}.partial`,
    );
    options.onProgress?.({ stage: "quantize", name, completed: 1, total: 1 });
  } finally {
    await Promise.all([unquantized, scratch].map((file) => rm(file, { force: true })));
  }
}

/** Converts a folder of safetensors, once, and returns the cached GGUF file. */
export async function importFolder(
  folder: string,
  name: string,
  quantization = DEFAULT_QUANTIZATION,
  options: FetchOptions = {},
): Promise<string> {
  const target = inHome("models", `${name}-${quantization}-${await explained(name, folderKey(folder))}.gguf`);
  if (existsSync(target)) return target;
  await exclusively(target, options.signal, async () => {
    if (!existsSync(target)) await explained(name, convert(folder, name, quantization, target, options));
  });
  return target;
}
