import { invalidField, LlamaloopError } from "../errors.js";
import type { GenerationRequest, Tool } from "./types.js";

export const LIMITS = {
  tools: 1024,
  stopStrings: 64,
  stopLength: 1024,
  toolName: 256,
  topLogprobs: 20,
  choices: 16,
  prompts: 64,
  embeddingInputs: 2048,
  images: 100,
  imageBytes: 32 << 20,
} as const;

/** No tokenizer averages more characters a token than this on text that is worth sending. */
export const MOST_CHARACTERS_PER_TOKEN = 32;
const USUAL_CHARACTERS_PER_TOKEN = 4;
/** Up to here, an exact count of tokens is quick. */
const COUNTED = { characters: 1 << 20, texts: 4096 };

export function contextExceeded(promptTokens: number, contextTokens: number, about = ""): LlamaloopError {
  const message = `the prompt has ${about}${promptTokens} tokens, which exceeds the available context size: this model's maximum context length is ${contextTokens} tokens, reply included`;
  return new LlamaloopError("context_length_exceeded", message, {
    param: "messages",
    promptTokens,
    contextTokens,
  });
}

/** Refuses, with an estimate, a large prompt that cannot fit however it is rendered and tokenized. */
export function refuseFarPastContext(texts: Iterable<string>, contextTokens: number): void {
  let [count, characters, fewestTokens] = [0, 0, 0];
  for (const { length } of texts) {
    if (length === 0) continue;
    count++;
    characters += length;
    // One more for whatever separates it from the next.
    fewestTokens += Math.ceil(length / MOST_CHARACTERS_PER_TOKEN) + 1;
  }
  if (fewestTokens <= contextTokens || (characters <= COUNTED.characters && count <= COUNTED.texts)) return;
  const estimate = Math.max(fewestTokens, Math.round(characters / USUAL_CHARACTERS_PER_TOKEN));
  throw contextExceeded(estimate, contextTokens, "about ");
}

export function checkGeneration({ stop = [], topLogprobs = 0, maxTokens = 0 }: GenerationRequest): void {
  if (stop.length > LIMITS.stopStrings)
    throw invalidField("stop", `the limit is ${LIMITS.stopStrings} strings`);
  if (stop.some(({ length }) => length > LIMITS.stopLength)) {
    throw invalidField("stop", `the limit is ${LIMITS.stopLength} characters for each string`);
  }
  if (topLogprobs > LIMITS.topLogprobs)
    throw invalidField("top_logprobs", `the limit is ${LIMITS.topLogprobs}`);
  if (!(maxTokens >= 0)) throw invalidField("max_tokens", "must not be negative");
}

export function checkTools(tools: Tool[]): void {
  if (tools.length > LIMITS.tools) throw invalidField("tools", `the limit is ${LIMITS.tools} tools`);
  for (const [i, { name }] of tools.entries()) {
    // A name is written without escapes between each dialect's own punctuation.
    if (!/^[^\p{C}"\\<>]+$/u.test(name) || name.length > LIMITS.toolName) {
      throw invalidField(
        `tools[${i}].name`,
        `must be 1 to ${LIMITS.toolName} characters, without control characters or " \\ < >`,
      );
    }
  }
}
