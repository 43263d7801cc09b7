import { randomInt } from "node:crypto";
import type { ModelFacts, Sampling } from "../engine/addon.js";
import { invalidField } from "../errors.js";
import type { SamplingOptions } from "./types.js";

/** A request's settings, then those that the model's makers put in its file, then ours. */
export function resolveSampling(
  given: SamplingOptions = {},
  { metadata, tokenAttributes }: ModelFacts,
): Sampling {
  const advised = (key: string, otherwise: number): number =>
    Number(metadata[`general.sampling.${key}`] ?? otherwise);
  const size = tokenAttributes.length;
  const stranger = given.logitBias?.find(({ token }) => !(token >= 0 && token < size));
  if (stranger)
    throw invalidField("logit_bias", `the token ${stranger.token} is outside the vocabulary of ${size}`);
  const seed = given.seed === -1 ? undefined : given.seed;
  const repeatWindow = given.repeatWindow ?? 64;
  return {
    temperature: given.temperature ?? advised("temp", 0.7),
    // Clients write 0 or -1 for no limit.
    topK: Math.min(Math.max(given.topK ?? advised("top_k", 40), 0), size),
    topP: given.topP ?? advised("top_p", 0.95),
    minP: given.minP ?? advised("min_p", 0.05),
    typicalP: given.typicalP || 1,
    repeatPenalty: given.repeatPenalty || 1,
    repeatWindow: repeatWindow < 0 ? 2 ** 30 : Math.min(repeatWindow, 2 ** 30),
    presencePenalty: given.presencePenalty ?? 0,
    frequencyPenalty: given.frequencyPenalty ?? 0,
    logitBias: given.logitBias ?? [],
    seed: seed ?? randomInt(2 ** 47),
    isSeeded: seed !== undefined,
  };
}
