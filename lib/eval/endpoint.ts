// Any server that speaks chat completions. It is asked for whole replies, on which servers differ least.

import { Agent, fetch } from "undici";
import { z } from "zod";
import { randomId } from "../chat/assembler.js";
import { runChat } from "../client/agent.js";
import { connectionFailure } from "../client/http.js";
import type { LanguageModel, StepEvent, StepRequest } from "../client/types.js";
import { type ErrorCode, LlamaloopError } from "../errors.js";
import { jsonText, stringifyExact } from "../json.js";
import { optional } from "../protocols/fields.js";
import { MessageField } from "../protocols/openai/messages.js";

const CODES: Record<number, ErrorCode> = {
  401: "invalid_api_key",
  403: "forbidden",
  404: "not_found",
  503: "unavailable",
};
const count = z.number().catch(0);
const Choice = z.object({ finish_reason: optional(z.string()), message: MessageField });
const Completion = z.object({
  choices: z.tuple([Choice], Choice),
  usage: optional(
    z.object({
      prompt_tokens: count,
      completion_tokens: count,
      prompt_tokens_details: optional(z.object({ cached_tokens: count })),
    }),
  ),
});

export interface Endpoint {
  url: string;
  model?: string | undefined;
  apiKey?: string | undefined;
}

function* eventsOf({
  choices: [{ finish_reason, message }],
  usage,
}: z.output<typeof Completion>): Generator<StepEvent> {
  const { reasoning, calls = [] } = message.role === "assistant" ? message : {};
  if (reasoning) yield { type: "reasoning", text: reasoning };
  yield { type: "text", text: message.content };
  for (const [index, { id, name, arguments: given }] of calls.entries()) {
    const json = typeof given === "string" ? given : jsonText(given ?? {});
    yield { type: "call-end", index, call: { id: id || randomId("call_"), name, arguments: json || "{}" } };
  }
  yield {
    type: "done",
    reason: finish_reason === "length" ? "length" : calls.length > 0 ? "tool_calls" : "stop",
    usage: {
      promptTokens: usage?.prompt_tokens ?? 0,
      cachedTokens: usage?.prompt_tokens_details?.cached_tokens ?? 0,
      completionTokens: usage?.completion_tokens ?? 0,
      reasoningTokens: 0,
    },
  };
}

export function endpointModel({ url, model, apiKey }: Endpoint): Pick<LanguageModel, "chat"> {
  const route = new URL(url);
  const base = route.pathname.replace(/(\/chat\/completions)?\/*$/, "");
  route.pathname = `${base || "/v1"}/chat/completions`;
  // A whole reply from a CPU can take longer than fetch waits by default.
  const dispatcher = new Agent({ headersTimeout: 0 });

  async function* step(request: StepRequest, signal: AbortSignal): AsyncGenerator<StepEvent> {
    // OpenAI refuses an empty list of tools, and a choice among none.
    const tools = request.tools.length > 0 ? {} : { tools: undefined, tool_choice: undefined };
    const response = await fetch(route, {
      method: "POST",
      headers: { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) },
      body: stringifyExact({ model, ...request, ...tools }),
      dispatcher,
      signal,
    }).catch((cause) => {
      throw connectionFailure(cause, signal);
    });
    const text = await response.text();
    if (!response.ok) {
      const problem = `${route.pathname} answered ${response.status}: ${text.slice(0, 200)}`;
      throw new LlamaloopError(CODES[response.status] ?? "internal", problem);
    }
    const completion = text.trimStart().startsWith("{")
      ? Completion.safeParse(JSON.parse(text)).data
      : undefined;
    if (!completion)
      throw new LlamaloopError("not_found", `${route.pathname} did not answer with a chat completion`);
    yield* eventsOf(completion);
  }
  return { chat: (options) => runChat(step, options) };
}
