import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { z } from "zod";
import type { GgufValue, SourceTensor } from "../../engine/addon.js";
import { messageOf } from "../../errors.js";
import { decodeText } from "../../text.js";

export const size = z.int().positive();

/** What every transformer's config.json has. */
export const Sizes = z.object({
  vocab_size: size,
  hidden_size: size,
  intermediate_size: size,
  num_hidden_layers: size,
  num_attention_heads: size,
  max_position_embeddings: size,
});

export type Metadata = Record<string, GgufValue | undefined>;

/** How one model's settings and tensors are spelled in GGUF. */
export interface Conversion {
  metadata: Metadata;
  /** `scratchFile` may hold tensors that have to be computed. */
  tensors(stored: SourceTensor[], scratchFile: string): Promise<SourceTensor[]>;
  /** The second file of a model that can see. */
  projector?(quantization: string): Conversion;
}

/** Gives tensors their GGUF names. `pattern` captures the layer, the part, and "weight" or "bias". */
export function renamer(
  pattern: RegExp,
  names: Record<string, string>,
  layerNames: Record<string, string>,
): (name: string) => string {
  return (name) => {
    const [, layer, part = "", kind] = pattern.exec(name) ?? [];
    const known = (layer ? layerNames : names)[part];
    if (!known) throw new Error(`the tensor ${name} is not understood`);
    return `${layer ? `blk.${layer}.` : ""}${known}.${kind}`;
  };
}

export async function readText(folder: string, name: string): Promise<string | undefined> {
  const path = join(folder, name);
  return existsSync(path) ? decodeText(await readFile(path)) : undefined;
}

/** Checks the settings that came from the file `name`. */
export function checked<T>(name: string, shape: z.ZodType<T>, value: unknown): T {
  const result = shape.safeParse(value);
  if (result.success) return result.data;
  const [issue] = result.error.issues;
  throw new Error(
    value === undefined ? `${name} is missing` : `${name}: ${issue?.path.join(".")}: ${issue?.message}`,
  );
}

export async function readSettings<T>(folder: string, name: string, shape: z.ZodType<T>): Promise<T> {
  const text = await readText(folder, name);
  let value: unknown;
  try {
    value = text === undefined ? undefined : JSON.parse(text);
  } catch (cause) {
    throw new Error(`${name} is not JSON: ${messageOf(cause)}`);
  }
  return checked(name, shape, value);
}
