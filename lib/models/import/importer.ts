import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { readdir, rm, stat } from "node:fs/promises";
import { basename, join } from "node:path";
import { z } from "zod";
import { type GgufValue, native, type SourceTensor } from "../../engine/addon.js";
import { Engine } from "../../engine/engine.js";
import { modelFingerprint } from "../../engine/fingerprint.js";
import { defaultThreads } from "../../engine/machine.js";
import { LlamaloopError, messageOf } from "../../errors.js";
import { inHome, writeWhole } from "../../home.js";
import { exclusively } from "../lock.js";
import type { FetchOptions } from "../progress.js";
import { convertBert } from "./bert.js";
import { convertDecoder } from "./decoder.js";
import { type Conversion, readSettings } from "./folder.js";
import { convertIdefics } from "./idefics.js";
import { convertPeft } from "./peft.js";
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
  ["Idefics3ForConditionalGeneration", convertIdefics],
  ["BertModel", (folder, config) => convertBert(false, folder, config)],
  ["BertForSequenceClassification", (folder, config) => convertBert(true, folder, config)],
]);

/** Below 8 bits a projector loses much, and saves little. */
const projectorQuantization = (model: string): string => (/F(16|32)$/.test(model) ? model : "Q8_0");

export function isWeightsFile(path: string): boolean {
  return /^model(-\d+-of-\d+)?\.safetensors$/.test(path);
}

export function isSettingsFile(path: string): boolean {
  return /^((generation_|tokenizer_|preprocessor_|adapter_)?config|1_Pooling\/config|modules|tokenizer|model\.safetensors\.index)\.json$|^chat_template\.jinja$/.test(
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
  throw new Error(
    `the architecture ${architecture} is not one of ${known}; use a GGUF file of it, which a repository with -GGUF in its name usually has`,
  );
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
async function folderKey(folder: string, base = ""): Promise<string> {
  const hash = createHash("sha256").update(`${IMPORT_VERSION} ${folder}${base}`);
  for (const name of (await readdir(folder)).sort()) {
    if (!isSettingsFile(name) && !name.endsWith(".safetensors")) continue;
    const { size, mtimeMs } = await stat(join(folder, name));
    hash.update(`\0${name} ${size} ${mtimeMs}`);
  }
  return hash.digest("hex").slice(0, 12);
}

async function write(
  file: string,
  name: string,
  conversion: Conversion,
  stored: SourceTensor[],
  options: FetchOptions,
): Promise<void> {
  const metadata = Object.entries({
    ...conversion.metadata,
    "general.name": name,
  } as Conversion["metadata"]).filter((entry): entry is [string, GgufValue] => entry[1] !== undefined);
  const scratch = `${file}.scratch`;
  try {
    await (await native()).addon.writeGguf(
      file,
      metadata,
      await conversion.tensors(stored, scratch),
      (completed) => options.onProgress?.({ stage: "convert", name, completed, total: 1 }),
    );
  } finally {
    await rm(scratch, { force: true });
  }
}

async function convert(
  folder: string,
  name: string,
  quantization: string,
  target: string,
  projectorTarget: string,
  options: FetchOptions,
): Promise<void> {
  const { addon } = await native();
  const conversion = await plan(folder, quantization);
  const shards = await Promise.all((await shardNames(folder)).map((shard) => listTensors(folder, shard)));
  const projector = conversion.projector?.(projectorQuantization(quantization));
  if (projector)
    await writeWhole(
      projectorTarget,
      (file) => write(file, name, projector, shards.flat(), options),
      `${target}.partial`,
    );
  // The lock makes fixed names safe, and those are overwritten if a killed process left them.
  const unquantized = `${target}.unquantized`;
  try {
    await write(unquantized, name, conversion, shards.flat(), options);
    options.signal?.throwIfAborted();
    options.onProgress?.({ stage: "quantize", name, completed: 0, total: 1 });
    await writeWhole(
      target,
      (file) => addon.quantize(unquantized, file, quantization, defaultThreads()),
      `${target}.partial`,
    );
    options.onProgress?.({ stage: "quantize", name, completed: 1, total: 1 });
  } finally {
    await rm(unquantized, { force: true });
  }
}

/** Converts a folder of safetensors, once, and returns the cached GGUF file. */
export async function importFolder(
  folder: string,
  name: string,
  quantization = DEFAULT_QUANTIZATION,
  options: FetchOptions = {},
): Promise<string> {
  const key = await explained(name, folderKey(folder));
  const fileOf = (kind: string): string => inHome("models", `${name}-${kind}-${key}.gguf`);
  return madeOnce(fileOf(quantization), name, options, (target) =>
    convert(
      folder,
      name,
      quantization,
      target,
      fileOf(`mmproj-${projectorQuantization(quantization)}`),
      options,
    ),
  );
}

/** Converts a PEFT folder for the model in the file `base`, once, and returns the cached GGUF file. */
export async function importAdapter(
  folder: string,
  base: string,
  options: FetchOptions = {},
): Promise<string> {
  const name = basename(folder);
  const key = await explained(name, folderKey(folder, await modelFingerprint(base)));
  return madeOnce(inHome("models", `${name}-lora-${key}.gguf`), name, options, async (target) => {
    const model = await Engine.load(base, { describeOnly: true });
    await model.close();
    const conversion = await convertPeft(folder, model.facts.metadata);
    const stored = await listTensors(folder, "adapter_model.safetensors");
    await writeWhole(target, (file) => write(file, name, conversion, stored, options), `${target}.partial`);
  });
}

async function madeOnce(
  target: string,
  name: string,
  { signal }: FetchOptions,
  make: (target: string) => Promise<void>,
): Promise<string> {
  if (existsSync(target)) return target;
  await exclusively(target, signal, async () => {
    if (!existsSync(target)) await explained(name, make(target));
  });
  return target;
}
