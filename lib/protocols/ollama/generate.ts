import { z } from "zod";
import { Reply } from "../../chat/fold.js";
import type { ChatRequest, Done, Format, Message, ToolCall } from "../../chat/types.js";
import { parseJson } from "../../json.js";
import { parseDuration } from "../../models/duration.js";
import {
  effortOf,
  GBNF,
  JsonObject,
  list,
  ModelName,
  optional,
  parseFields,
  SAMPLING_FIELDS,
  Stop,
  samplingOf,
  TEMPLATE_FIELDS,
  TokenLimit,
  unsupported,
} from "../fields.js";
import { MessageField, ToolField } from "../openai/messages.js";
import type { Frame, Protocol, ReplyContext, ReplyWriter, Translation } from "../protocol.js";

export const OLLAMA: Protocol = {
  name: "ollama",
  framing: "ndjson",
  errorBody: ({ message }) => ({ error: message }),
  statusOf: ({ code, status }) => (code === "queue_full" ? 503 : status),
};

export const KeepAlive = optional(
  z.union([z.number(), z.string()]).transform((value, context) => {
    const ms = value === "" ? undefined : parseDuration(String(value));
    if (Number.isNaN(ms))
      context.addIssue({ code: "custom", message: 'expected seconds, or a duration such as "5m"' });
    return ms;
  }),
);

const CommonFields = z.object({
  ...TEMPLATE_FIELDS,
  model: ModelName,
  stream: optional(z.boolean()),
  format: optional(z.union([z.enum(["json", ""]), JsonObject], 'expected "json" or a JSON Schema')),
  think: optional(
    z.union([z.boolean(), z.enum(["low", "medium", "high", "max"])], "expected a boolean or a level"),
  ),
  options: optional(z.object({ ...SAMPLING_FIELDS, num_predict: TokenLimit, stop: Stop })),
  keep_alive: KeepAlive,
  logprobs: optional(z.boolean()),
  top_logprobs: optional(z.int().min(0)),
  grammar: GBNF,
});
const ChatFields = CommonFields.extend({
  messages: optional(list(MessageField)),
  tools: optional(list(ToolField)),
});
const GenerateFields = CommonFields.extend({
  prompt: optional(z.string()),
  system: optional(z.string()),
  suffix: optional(z.string()),
  raw: optional(z.boolean()),
  images: unsupported("images are not supported; send text only"),
  template: unsupported("Go templates are not supported; use raw, or start the server with --chat-template"),
  context: unsupported("token contexts are not supported; use /api/chat"),
});

function settingsOf(fields: z.output<typeof CommonFields>): Omit<ChatRequest, "messages"> {
  const { format, think, options } = fields;
  const json: Format = { type: "json", schema: typeof format === "object" ? format : undefined };
  return {
    format: format ? json : undefined,
    maxTokens: options?.num_predict,
    stop: options?.stop,
    sampling: options && samplingOf(options),
    topLogprobs: fields.logprobs ? (fields.top_logprobs ?? 0) : undefined,
    reasoning: {
      ...(typeof think === "string" ? effortOf(think) : { enabled: think }),
      budgetTokens: fields.reasoning_budget_tokens,
    },
    templateVariables: fields.chat_template_kwargs,
  };
}

export function nanoseconds(ms: number): number {
  return Math.round(ms * 1e6);
}

function summary({ reason, usage, timings }: Done, loadMs: number): Frame {
  return {
    done: true,
    done_reason: reason === "length" ? "length" : "stop",
    total_duration: nanoseconds(loadMs + timings.queueMs + timings.promptMs + timings.predictedMs),
    load_duration: nanoseconds(loadMs),
    prompt_eval_count: usage.promptTokens,
    prompt_eval_cached_count: usage.cachedTokens,
    prompt_eval_duration: nanoseconds(timings.promptMs),
    eval_count: usage.completionTokens,
    eval_duration: nanoseconds(timings.predictedMs),
  };
}

/** The fields in which a route puts the model's output. */
type Payload = (content: string, thinking?: string, calls?: Frame[]) => Frame;

const chatPayload: Payload = (content, thinking, calls) => ({
  message: {
    role: "assistant",
    content,
    thinking: thinking || undefined,
    tool_calls: calls?.length ? calls : undefined,
  },
});
const generatePayload: Payload = (response, thinking) => ({ response, thinking: thinking || undefined });

function callFrame(call: ToolCall, index: number): Frame {
  return { id: call.id, function: { index, name: call.name, arguments: parseJson(call.arguments) } };
}

function lineWriter(
  { model, loadMs }: ReplyContext,
  payload: Payload,
  onlyLoads: Frame | undefined,
): ReplyWriter {
  const reply = new Reply();
  const line = (fields: Frame, logprobs?: unknown[]): Frame => ({
    model,
    created_at: new Date().toISOString(),
    done: false,
    ...fields,
    ...(logprobs?.length && { logprobs }),
  });
  return {
    open: () => [],
    write(event) {
      reply.add(event);
      const { logprobs } = event;
      if (event.type === "text") return [line(payload(event.text), logprobs)];
      if (event.type === "reasoning") return [line(payload("", event.text))];
      if (event.type === "call-end")
        return [line(payload("", "", [callFrame(event.call, event.index)]), logprobs)];
      if (event.type === "done") return [line({ ...payload(""), ...summary(event, loadMs) }, logprobs)];
      return logprobs ? [line(payload(""), logprobs)] : [];
    },
    close: () => [],
    fail: (error) => [OLLAMA.errorBody(error)],
    whole: () =>
      line(
        {
          ...payload(reply.text, reply.reasoning, reply.calls.map(callFrame)),
          ...(onlyLoads ?? summary(reply.done, loadMs)),
        },
        reply.logprobs,
      ),
  };
}

/** Without a request, the call only loads the model, or unloads it if `keep_alive` is zero. */
function translation(
  fields: z.output<typeof CommonFields>,
  requests: Translation["requests"],
  payload: Payload,
): Translation {
  const onlyLoads =
    requests.length === 0
      ? { done: true, done_reason: fields.keep_alive === 0 ? "unload" : "load" }
      : undefined;
  return {
    model: fields.model,
    stream: !onlyLoads && (fields.stream ?? true),
    requests,
    keepAliveMs: fields.keep_alive,
    needsReasoning: Boolean(fields.think),
    writer: (context) => lineWriter(context, payload, onlyLoads),
  };
}

export function translateOllamaChat(body: unknown): Translation {
  const fields = parseFields(ChatFields, body);
  const { messages = [], tools } = fields;
  return translation(
    fields,
    messages.length > 0 ? [{ ...settingsOf(fields), messages, tools }] : [],
    chatPayload,
  );
}

export function translateOllamaGenerate(body: unknown): Translation {
  const fields = parseFields(GenerateFields, body);
  const { prompt = "", system = "", suffix, raw } = fields;
  const messages: Message[] = [
    { role: "system", content: system },
    { role: "user", content: prompt },
  ];
  const request = { ...settingsOf(fields), ...(raw || suffix ? { prompt, suffix } : { messages }) };
  return translation(fields, prompt || suffix ? [request] : [], generatePayload);
}
