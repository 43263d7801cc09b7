export interface Profile {
  source: string;
  about: string;
  /** The profile that drafts for it, in the quantization that pays best. */
  drafter?: string;
}

export const PROFILES: ReadonlyMap<string, Profile> = new Map([
  ["qwen2.5-1.5b", { source: "Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M", about: "1.1 GB; the default" }],
  [
    "qwen2.5-3b",
    { source: "Qwen/Qwen2.5-3B-Instruct-GGUF:Q4_K_M", about: "2.1 GB; licensed for non-commercial use only" },
  ],
  ["qwen3-4b", { source: "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", about: "2.5 GB" }],
  [
    "smollm3-3b",
    { source: "HuggingFaceTB/SmolLM3-3B:Q4_K_M", about: "6.2 GB, converted to 1.9 GB; reasons" },
  ],
  [
    "granite3.3-2b",
    { source: "ibm-granite/granite-3.3-2b-instruct:Q8_0", about: "5.1 GB, converted to 2.7 GB" },
  ],
  [
    "granite3.1-1b",
    {
      source: "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0",
      about: "2.7 GB, converted to 1.4 GB; a mixture of experts",
    },
  ],
  [
    "smollm2-1.7b",
    {
      source: "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0",
      about: "3.4 GB, converted to 1.8 GB",
      drafter: "smollm2-135m:Q4_0",
    },
  ],
  [
    "smollm2-135m",
    { source: "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", about: "0.3 GB; for trying things, often wrong" },
  ],
]);

export const DEFAULT_PROFILE = "qwen2.5-1.5b";
/** Served when no model was named and the hub will not give the default. */
export const FALLBACK_PROFILE = "smollm2-1.7b";
