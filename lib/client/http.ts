import { EventSourceParserStream } from "eventsource-parser/stream";
import type { ToolCall } from "../chat/types.js";
import { isErrorCode, LlamaloopError, messageOf } from "../errors.js";
import type { StepEvent } from "./types.js";

export interface WireError {
  code?: unknown;
  message?: string;
  param?: string | null;
  n_prompt_tokens?: number;
  n_ctx?: number;
}

/** The server's error, as the same type that the library throws. */
export function errorFrom(wire: WireError | undefined, status = 500): LlamaloopError {
  // A proxy's own error page has no code.
  const code = isErrorCode(wire?.code) ? wire.code : status === 503 ? "unavailable" : "internal";
  const details = {
    param: wire?.param ?? undefined,
    promptTokens: wire?.n_prompt_tokens,
    contextTokens: wire?.n_ctx,
  };
  return new LlamaloopError(code, wire?.message ?? `the server answered ${status}`, details);
}

export function connectionFailure(cause: unknown, signal: AbortSignal): unknown {
  if (signal.aborted || cause instanceof LlamaloopError) return signal.reason ?? cause;
  return new LlamaloopError(
    "connection_failed",
    `the connection failed: ${messageOf((cause as Error).cause ?? cause)}`,
    { cause },
  );
}

export async function send(
  url: string,
  apiKey: string | undefined,
  body: unknown,
  signal: AbortSignal,
): Promise<Response> {
  const response = await fetch(url, {
    method: body === undefined ? "GET" : "POST",
    headers: { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) },
    body: JSON.stringify(body),
    signal,
  }).catch((cause) => {
    throw connectionFailure(cause, signal);
  });
  if (response.ok) return response;
  const refusal = (await response.json().catch(() => ({}))) as { error?: WireError };
  throw errorFrom(refusal.error, response.status);
}

interface Chunk {
  error?: WireError;
  new_turn?: boolean;
  choices: {
    finish_reason: "stop" | "length" | "tool_calls" | null;
    delta: {
      content?: string;
      reasoning_content?: string;
      tool_calls?: { index: number; id?: string; function: { name?: string; arguments: string } }[];
    };
  }[];
  usage?: {
    prompt_tokens: number;
    completion_tokens: number;
    prompt_tokens_details: { cached_tokens: number };
    completion_tokens_details: { reasoning_tokens: number };
  };
}

/** The stream does not mark where a call ends, but arguments are an object, which ends itself. */
function isWholeObject(json: string): boolean {
  try {
    return json.endsWith("}") && Boolean(JSON.parse(json));
  } catch {
    return false;
  }
}

/** A streamed chat completion, back as the events that it was written from. */
export async function* readChunks(response: Response, signal: AbortSignal): AsyncGenerator<StepEvent> {
  const reader = response.body
    ?.pipeThrough(new TextDecoderStream())
    .pipeThrough(new EventSourceParserStream(), { signal })
    .getReader();
  let call: ToolCall = { id: "", name: "", arguments: "" };
  let reason: Chunk["choices"][number]["finish_reason"] = null;
  for (;;) {
    const next = await reader?.read().catch((cause) => {
      throw connectionFailure(cause, signal);
    });
    if (!next?.value) return;
    if (next.value.data === "[DONE]") continue;
    const { error, choices, usage, new_turn }: Chunk = JSON.parse(next.value.data);
    if (error) throw errorFrom(error);
    const { content, reasoning_content, tool_calls = [] } = choices[0]?.delta ?? {};
    if (reasoning_content) yield { type: "reasoning", text: reasoning_content };
    if (content) yield { type: "text", text: content };
    for (const { index, id, function: part } of tool_calls) {
      if (id) {
        call = { id, name: part.name ?? "", arguments: "" };
        yield { type: "call-start", index, id, name: call.name };
      }
      call.arguments += part.arguments;
      if (part.arguments) yield { type: "call-arguments", index, text: part.arguments };
      if (isWholeObject(call.arguments)) yield { type: "call-end", index, call };
    }
    reason ??= choices[0]?.finish_reason ?? null;
    if (!usage || !reason) continue;
    yield {
      type: "done",
      reason,
      isNewTurn: new_turn,
      usage: {
        promptTokens: usage.prompt_tokens,
        cachedTokens: usage.prompt_tokens_details.cached_tokens,
        completionTokens: usage.completion_tokens,
        reasoningTokens: usage.completion_tokens_details.reasoning_tokens,
      },
    };
  }
}
