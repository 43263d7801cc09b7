// What chat completions and text completions share: choices, chunks, usage.

import { z } from "zod";
import { randomId } from "../../chat/assembler.js";
import { Reply } from "../../chat/fold.js";
import { LIMITS } from "../../chat/limits.js";
import type { ChatEvent, Done, GenerationRequest } from "../../chat/types.js";
import {
  CONSTRAINT_FIELDS,
  FormatField,
  formatOf,
  ModelName,
  optional,
  SAMPLING_FIELDS,
  Stop,
  samplingOf,
  TokenLimit,
} from "../fields.js";
import { type Frame, type ReplyContext, type ReplyWriter, remarkFields, unixTime } from "../protocol.js";
import { OPENAI } from "./errors.js";

export const CommonFields = z.object({
  ...SAMPLING_FIELDS,
  model: ModelName,
  stream: optional(z.boolean()),
  stream_options: optional(z.object({ include_usage: optional(z.boolean()) })),
  n: optional(z.int().min(1).max(LIMITS.choices, `the limit is ${LIMITS.choices}`)),
  max_tokens: TokenLimit,
  max_completion_tokens: TokenLimit,
  n_predict: TokenLimit,
  max_output_tokens: TokenLimit,
  max_new_tokens: TokenLimit,
  stop: Stop,
  stop_sequences: Stop,
  response_format: optional(FormatField),
  ...CONSTRAINT_FIELDS,
});

/** One request for each of `n` choices. With a seed they are repeatable, and still differ. */
export function choiceRequests(fields: z.output<typeof CommonFields>): GenerationRequest[] {
  const sampling = samplingOf(fields);
  const format = formatOf(fields.response_format, fields);
  return Array.from({ length: fields.n ?? 1 }, (_, i) => ({
    maxTokens:
      fields.max_completion_tokens ??
      fields.max_tokens ??
      fields.n_predict ??
      fields.max_output_tokens ??
      fields.max_new_tokens,
    stop: fields.stop ?? fields.stop_sequences,
    format,
    sampling:
      sampling.seed === undefined || sampling.seed === -1
        ? sampling
        : { ...sampling, seed: sampling.seed + i * 1000 },
  }));
}

/** llama-server's `timings`, and the share of each way of saving work. */
function timingsFrame({ usage, timings }: Done): Frame {
  const evaluated = usage.promptTokens - usage.cachedTokens;
  const phase = (name: string, count: number, ms: number): Frame => ({
    [`${name}_n`]: count,
    [`${name}_ms`]: ms,
    [`${name}_per_token_ms`]: count > 0 ? ms / count : 0,
    [`${name}_per_second`]: ms > 0 ? (count * 1000) / ms : 0,
  });
  return {
    cache_n: usage.cachedTokens,
    ...phase("prompt", evaluated, timings.promptMs),
    ...phase("predicted", usage.completionTokens, timings.predictedMs),
    queue_ms: timings.queueMs,
    forced_n: timings.forcedTokens,
    draft_n: timings.draftedTokens,
    draft_n_accepted: timings.acceptedTokens,
    passes_n: timings.passes,
    retry_n: timings.retries,
    ...(timings.cacheMiss && { cache_miss: timings.cacheMiss }),
  };
}

/** What we add to the end of a reply in OpenAI's APIs. */
export function doneFields(done: Done): Frame {
  return { timings: timingsFrame(done), ...(done.isNewTurn && { new_turn: true }), ...remarkFields(done) };
}

export interface ChoiceStyle {
  idPrefix: string;
  object: string;
  chunkObject: string;
  opening: Frame | undefined;
  /** A choice's fields in a chunk that says nothing. */
  silence: Frame;
  /** A choice's fields in the chunk for `event`, if it makes one. */
  chunk(event: ChatEvent, choice: number): Frame | undefined;
  whole(reply: Reply, choice: number): Frame;
}

export function choicesWriter(
  fields: z.output<typeof CommonFields>,
  count: number,
  context: ReplyContext,
  style: ChoiceStyle,
): ReplyWriter {
  const replies = Array.from({ length: count }, () => new Reply());
  const isDone = replies.map(() => false);
  const id = randomId(style.idPrefix);
  const created = unixTime();
  const { model, fingerprint } = context;
  const envelope = (object: string, choices: Frame[]): Frame => ({
    id,
    object,
    created,
    model,
    system_fingerprint: fingerprint,
    choices,
  });
  const chunk = (index: number, choice: Frame, reason: string | null): Frame =>
    envelope(style.chunkObject, [{ index, logprobs: null, ...choice, finish_reason: reason }]);

  function totals(): Frame {
    const all = replies.map(({ done }) => done);
    // The choices of one prompt count it once.
    const prompts = all.filter((_, i) => i % (fields.n ?? 1) === 0);
    const sum = (of: Done[], key: keyof Done["usage"]): number =>
      of.reduce((total, { usage }) => total + usage[key], 0);
    const usage = {
      prompt_tokens: sum(prompts, "promptTokens"),
      completion_tokens: sum(all, "completionTokens"),
      total_tokens: sum(prompts, "promptTokens") + sum(all, "completionTokens"),
      prompt_tokens_details: { cached_tokens: sum(prompts, "cachedTokens") },
      completion_tokens_details: { reasoning_tokens: sum(all, "reasoningTokens") },
    };
    return { usage, ...(all[0] && doneFields(all[0])) };
  }

  const { opening } = style;
  return {
    open: () => (opening ? replies.map((_, index) => chunk(index, opening, null)) : []),
    write(event, index) {
      replies[index]?.add(event);
      isDone[index] = event.type === "done";
      const choice = style.chunk(event, index);
      if (!choice) return [];
      return [
        event.type === "done"
          ? { ...chunk(index, choice, event.reason), ...doneFields(event) }
          : chunk(index, choice, null),
      ];
    },
    close: () =>
      fields.stream_options?.include_usage ? [{ ...envelope(style.chunkObject, []), ...totals() }] : [],
    heartbeat: () => chunk(Math.max(0, isDone.indexOf(false)), style.silence, null),
    fail: (error) => [OPENAI.errorBody(error)],
    whole() {
      const choices = replies.map((reply, index) => ({
        index,
        ...style.whole(reply, index),
        finish_reason: reply.done.reason,
      }));
      return { ...envelope(style.object, choices), ...totals() };
    },
  };
}
