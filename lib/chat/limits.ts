import { invalidField } from "../errors.js";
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
} as const;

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
  const names = new Set<string>();
  for (const [i, { name }] of tools.entries()) {
    // A name is written without escapes between each dialect's own punctuation.
    if (!/^[^\p{C}"\\<>]+$/u.test(name) || name.length > LIMITS.toolName) {
      throw invalidField(
        `tools[${i}].name`,
        `must be 1 to ${LIMITS.toolName} characters, without control characters or " \\ < >`,
      );
    }
    if (names.has(name)) throw invalidField(`tools[${i}].name`, `"${name}" is declared twice`);
    names.add(name);
  }
}
