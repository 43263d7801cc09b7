import { writeFile } from "node:fs/promises";
import { z } from "zod";
import type { SourceTensor } from "../../engine/addon.js";
import { checked, size } from "./folder.js";

const Parameters = z
  .looseObject({
    rope_type: z.string().optional(),
    type: z.string().optional(),
    rope_theta: z.number().optional(),
  })
  .nullish();
/** transformers 5 writes `rope_parameters` in place of the other two. */
export const RopeSettings = z.object({
  rope_theta: z.number().default(10_000),
  rope_scaling: Parameters,
  rope_parameters: Parameters,
});
const Llama3Scaling = z.object({
  factor: z.number().positive(),
  low_freq_factor: z.number().positive(),
  high_freq_factor: z.number().positive(),
  original_max_position_embeddings: size,
});

export interface Rope {
  base: number;
  /** What each pair's frequency is divided by. */
  divisors?: Float32Array;
}

/** Pairs that turn often within the original context keep their frequency, slow ones are scaled, and the rest blend. */
function llama3Divisors(
  scaling: z.infer<typeof Llama3Scaling>,
  base: number,
  headSize: number,
): Float32Array {
  const { factor, low_freq_factor: low, high_freq_factor: high } = scaling;
  return Float32Array.from({ length: headSize / 2 }, (_, pair) => {
    const turns = scaling.original_max_position_embeddings / (2 * Math.PI * base ** ((2 * pair) / headSize));
    const kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
    return 1 / (kept + (1 - kept) / factor);
  });
}

export function ropeOf(config: z.infer<typeof RopeSettings>, headSize: number, mayScale: boolean): Rope {
  const rope: Rope = { base: config.rope_parameters?.rope_theta ?? config.rope_theta };
  for (const given of [config.rope_scaling, config.rope_parameters]) {
    const type = given?.rope_type ?? given?.type ?? "default";
    if (type === "default") continue;
    if (type !== "llama3" || !mayScale) throw new Error(`RoPE scaling of type "${type}" is not supported`);
    rope.divisors = llama3Divisors(
      checked("config.json's RoPE scaling", Llama3Scaling, given),
      rope.base,
      headSize,
    );
  }
  return rope;
}

export async function ropeTensors({ divisors }: Rope, file: string): Promise<SourceTensor[]> {
  if (!divisors) return [];
  await writeFile(file, divisors);
  return [{ name: "rope_freqs.weight", shape: [divisors.length], type: "F32", file, offset: 0 }];
}
