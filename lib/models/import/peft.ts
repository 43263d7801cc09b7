import { z } from "zod";
import type { SourceTensor } from "../../engine/addon.js";
import { namedTensor } from "./decoder.js";
import { type Conversion, readSettings, size } from "./folder.js";

const Config = z.looseObject({
  peft_type: z.literal("LORA"),
  r: size,
  lora_alpha: z.number().positive(),
  use_rslora: z.boolean().nullish(),
});
/** Each makes an adapter more than pairs of matrices with one scale. */
const UNSUPPORTED = [
  "use_dora",
  "fan_in_fan_out",
  "modules_to_save",
  "rank_pattern",
  "alpha_pattern",
  "alora_invocation_tokens",
];

/** A LoRA adapter as PEFT saves it, for the model that has this GGUF metadata. */
export async function convertPeft(folder: string, base: Record<string, string>): Promise<Conversion> {
  const config = await readSettings(folder, "adapter_config.json", Config);
  const used = UNSUPPORTED.find(
    (name) => config[name] === true || Object.keys(config[name] || {}).length > 0,
  );
  if (used) throw new Error(`${used} is not supported`);
  const architecture = base["general.architecture"] ?? "";
  const heads = Number(base[`${architecture}.attention.head_count`]);
  const keyHeads = Number(base[`${architecture}.attention.head_count_kv`] ?? heads);

  const converted = (stored: SourceTensor): SourceTensor => {
    const [, module, half] = /^base_model\.model\.(.+)\.lora_([AB])\.weight$/.exec(stored.name) ?? [];
    if (!half) throw new Error(`the tensor ${stored.name} is not understood`);
    const { name, rotaryHeads } = namedTensor(
      { ...stored, name: `${module}.weight` },
      architecture,
      heads,
      keyHeads,
    );
    // B has the rows of the matrix that it adapts.
    return {
      ...stored,
      name: `${name}.lora_${half.toLowerCase()}`,
      rotaryHeads: half === "B" ? rotaryHeads : 0,
    };
  };
  return {
    metadata: {
      "general.type": "adapter",
      "general.architecture": architecture,
      "adapter.type": "lora",
      // llama.cpp divides it by the rank.
      "adapter.lora.alpha": { float: config.lora_alpha * (config.use_rslora ? Math.sqrt(config.r) : 1) },
    },
    tensors: async (stored) => stored.map(converted),
  };
}
