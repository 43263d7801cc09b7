import type { SamplingOptions } from "../chat/types.js";

export interface Profile {
  /** Its projector, if it has one, comes from the same repository. */
  source: string;
  /** Of the weights that are loaded. */
  gigabytes: number;
  about?: string;
  /** The profile that drafts for it, in the quantization that pays best. */
  drafter?: string;
  /** What its maker advises, in its default mode. */
  sampling?: SamplingOptions;
  /** It has been run with this project. */
  isTried?: boolean;
}

const QWEN_INSTRUCT = { temperature: 0.7, topP: 0.8, topK: 20, minP: 0 };
const QWEN_REASONING = { temperature: 1, topP: 0.95, topK: 20, minP: 0 };

export const PROFILES: ReadonlyMap<string, Profile> = new Map<string, Profile>([
  [
    "qwen2.5-1.5b",
    {
      source: "Qwen/Qwen2.5-1.5B-Instruct-GGUF:Q4_K_M",
      gigabytes: 1.1,
      about: "the default",
      sampling: QWEN_INSTRUCT,
    },
  ],
  [
    "qwen2.5-3b",
    {
      source: "Qwen/Qwen2.5-3B-Instruct-GGUF:Q4_K_M",
      gigabytes: 2.1,
      about: "licensed for non-commercial use only",
      sampling: QWEN_INSTRUCT,
    },
  ],
  [
    "qwen3-4b",
    { source: "unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", gigabytes: 2.5, sampling: QWEN_INSTRUCT },
  ],
  [
    "qwen3.5-4b",
    {
      source: "unsloth/Qwen3.5-4B-MTP-GGUF:Q4_K_M",
      gigabytes: 3.5,
      about: "sees and reasons; has a prediction head",
      sampling: { ...QWEN_REASONING, presencePenalty: 1.5 },
    },
  ],
  [
    "qwen3.6-35b",
    {
      source: "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_XL",
      gigabytes: 24,
      about: "sees and reasons; a mixture of experts with a prediction head",
      sampling: QWEN_REASONING,
    },
  ],
  [
    "qwen3.8-27b",
    {
      source: "unsloth/Qwen3.8-27B-GGUF:UD-Q4_K_XL",
      gigabytes: 19,
      about: "sees and reasons",
      sampling: QWEN_REASONING,
    },
  ],
  [
    "gemma4-12b",
    {
      source: "unsloth/gemma-4-12b-it-GGUF:Q4_K_M",
      gigabytes: 7.3,
      about: "sees",
      sampling: { temperature: 1, topP: 0.95, topK: 64, minP: 0 },
    },
  ],
  [
    "gpt-oss-20b",
    {
      source: "ggml-org/gpt-oss-20b-GGUF:MXFP4",
      gigabytes: 12,
      about: "reasons; a mixture of experts",
      sampling: { temperature: 1, topP: 1, topK: 0, minP: 0 },
    },
  ],
  ["minicpm5-2b", { source: "openbmb/MiniCPM5-2B-GGUF:Q4_K_M", gigabytes: 1.6 }],
  [
    "smollm3-3b",
    {
      source: "HuggingFaceTB/SmolLM3-3B:Q4_K_M",
      gigabytes: 1.9,
      about: "converted from 6.2 GB; reasons",
      sampling: { temperature: 0.6, topP: 0.95 },
      isTried: true,
    },
  ],
  [
    "granite3.3-2b",
    { source: "ibm-granite/granite-3.3-2b-instruct:Q8_0", gigabytes: 2.7, about: "converted from 5.1 GB" },
  ],
  [
    "granite3.1-1b",
    {
      source: "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0",
      gigabytes: 1.4,
      about: "converted from 2.7 GB; a mixture of experts",
      isTried: true,
    },
  ],
  [
    "smollm2-1.7b",
    {
      source: "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0",
      gigabytes: 1.8,
      about: "converted from 3.4 GB",
      drafter: "smollm2-135m:Q4_0",
      isTried: true,
    },
  ],
  [
    "smollm2-135m",
    {
      source: "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0",
      gigabytes: 0.15,
      about: "for trying things, often wrong",
      isTried: true,
    },
  ],
  [
    "smolvlm-256m",
    {
      source: "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0",
      gigabytes: 0.3,
      about: "sees; for trying things",
      isTried: true,
    },
  ],
]);

export function describeProfile({ gigabytes, about, isTried }: Profile): string {
  return [`${gigabytes} GB`, about, !isTried && "untried"].filter(Boolean).join("; ");
}

export const DEFAULT_PROFILE = "qwen2.5-1.5b";
/** Served when no model was named and the hub will not give the default. */
export const FALLBACK_PROFILE = "smollm2-1.7b";
