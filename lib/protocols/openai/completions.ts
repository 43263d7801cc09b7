import { z } from "zod";
import { LIMITS } from "../../chat/limits.js";
import type { Logprob } from "../../chat/types.js";
import { invalidField } from "../../errors.js";
import { list, optional, parseFields, unsupported } from "../fields.js";
import type { Frame, Translation } from "../protocol.js";
import { CommonFields, choiceRequests, choicesWriter } from "./choices.js";

const Tokens = list(z.int(), 1);

/** Text or tokens, alone or in a list. */
export const Inputs = z.union(
  [z.union([z.string(), Tokens]).transform((one) => [one]), list(z.union([z.string(), Tokens]), 1)],
  "expected a string, token ids, or a list of either",
);

const Fields = CommonFields.extend({
  prompt: Inputs,
  suffix: optional(z.string()),
  logprobs: optional(z.int().min(0)),
  echo: unsupported("echo is not supported"),
  best_of: unsupported("best_of is not supported", 1),
});

function logprobsFrame(logprobs: Logprob[]): Frame {
  return {
    tokens: logprobs.map(({ token }) => token),
    token_logprobs: logprobs.map(({ logprob }) => logprob),
    top_logprobs: logprobs.map(({ top_logprobs }) =>
      Object.fromEntries(top_logprobs.map(({ token, logprob }) => [token, logprob])),
    ),
  };
}

export function translateCompletion(body: unknown): Translation {
  const fields = parseFields(Fields, body);
  const { suffix, logprobs: topLogprobs } = fields;
  const count = fields.prompt.length * (fields.n ?? 1);
  if (count > LIMITS.prompts) throw invalidField("prompt", `the limit is ${LIMITS.prompts} choices in all`);
  return {
    model: fields.model,
    stream: fields.stream ?? false,
    requests: fields.prompt.flatMap((prompt) =>
      choiceRequests(fields).map((request) => ({ ...request, prompt, suffix, topLogprobs })),
    ),
    writer: (context) =>
      choicesWriter(fields, count, context, {
        idPrefix: "cmpl-",
        object: "text_completion",
        chunkObject: "text_completion",
        opening: undefined,
        silence: { text: "" },
        chunk: (event) => ({
          text: event.type === "text" ? event.text : "",
          logprobs: event.logprobs ? logprobsFrame(event.logprobs) : null,
        }),
        whole: ({ text, logprobs }) => ({
          text,
          logprobs: topLogprobs === undefined ? null : logprobsFrame(logprobs),
        }),
      }),
  };
}
