import { z } from "zod";
import { Reply } from "../../chat/fold.js";
import type { ChatRequest, Done, Format, Message, ToolCall } from "../../chat/types.js";
import { invalidField, unsupportedField } from "../../errors.js";
import { isObject, parseJson } from "../../json.js";
import { parseDuration } from "../../models/duration.js";
import { systemMessage, withListedImages } from "../content.js";
import {
  CONSTRAINT_FIELDS,
  formatOf,
  JsonObject,
  list,
  ModelName,
  optional,
  parseFields,
  reasoningOf,
  SAMPLING_FIELDS,
  Stop,
  samplingOf,
  TEMPLATE_FIELDS,
  TokenLimit,
  TRUNCATION_FIELDS,
  truncates,
  unsupported,
} from "../fields.js";
import { chatHistory, MessageField, ToolChoiceField, ToolField } from "../openai/messages.js";
import {
  type Frame,
  type Protocol,
  type ReplyContext,
  type ReplyWriter,
  remarkFields,
  type Translation,
} from "../protocol.js";
import { listedTools } from "../tools.js";
import { ContextField, contextOf } from "./context.js";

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

/** Ollama ignores the samplers that it has dropped, and rounds counts down. */
function asOllamaReads(options: unknown): unknown {
  if (!isObject(options)) return options;
  const { mirostat: _, tfs_z: __, ...rest } = options;
  for (const name of ["top_k", "num_predict", "repeat_last_n", "seed"])
    if (typeof rest[name] === "number") rest[name] = Math.trunc(rest[name]);
  return rest;
}

const CommonFields = z.object({
  ...TEMPLATE_FIELDS,
  ...CONSTRAINT_FIELDS,
  ...TRUNCATION_FIELDS,
  model: ModelName,
  stream: optional(z.boolean()),
  format: optional(z.union([z.enum(["json", ""]), JsonObject], 'expected "json" or a JSON Schema')),
  options: optional(
    z.preprocess(asOllamaReads, z.object({ ...SAMPLING_FIELDS, num_predict: TokenLimit, stop: Stop })),
  ),
  keep_alive: KeepAlive,
  logprobs: optional(z.boolean()),
  top_logprobs: optional(z.int().min(0)),
});
const ChatFields = CommonFields.extend({
  messages: optional(list(MessageField)),
  tool_choice: optional(ToolChoiceField),
  tools: optional(list(ToolField)),
});
const GenerateFields = CommonFields.extend({
  prompt: optional(z.string()),
  system: optional(z.string()),
  suffix: optional(z.string()),
  raw: optional(z.boolean()),
  images: optional(z.array(z.unknown())),
  template: unsupported("Go templates are not supported; use raw, or start the server with --chat-template"),
  context: optional(ContextField),
});

function settingsOf(fields: z.output<typeof CommonFields>): Omit<ChatRequest, "messages"> {
  const { format, options } = fields;
  const json: Format = { type: "json", schema: typeof format === "object" ? format : undefined };
  return {
    format: formatOf(format ? json : undefined, fields),
    truncate: truncates(fields),
    maxTokens: options?.num_predict,
    stop: options?.stop,
    sampling: options && samplingOf(options),
    topLogprobs: fields.logprobs ? (fields.top_logprobs ?? 0) : undefined,
    reasoning: reasoningOf(fields),
    templateVariables: fields.chat_template_kwargs,
  };
}

export function nanoseconds(ms: number): number {
  return Math.round(ms * 1e6);
}

function summary(done: Done, loadMs: number): Frame {
  const { reason, usage, timings } = done;
  return {
    ...remarkFields(done),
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
  ending: ((reply: Reply) => Frame) | undefined,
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
      if (event.type === "done")
        return [line({ ...payload(""), ...summary(event, loadMs), ...ending?.(reply) }, logprobs)];
      return logprobs ? [line(payload(""), logprobs)] : [];
    },
    close: () => [],
    fail: (error) => [OLLAMA.errorBody(error)],
    whole: () =>
      line(
        {
          ...payload(reply.text, reply.reasoning, reply.calls.map(callFrame)),
          ...(onlyLoads ?? { ...summary(reply.done, loadMs), ...ending?.(reply) }),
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
  ending?: (reply: Reply) => Frame,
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
    needsReasoning: Boolean(fields.think) && reasoningOf(fields).enabled === true,
    writer: (context) => lineWriter(context, payload, onlyLoads, ending),
  };
}

export function translateOllamaChat(body: unknown): Translation {
  const fields = parseFields(ChatFields, body);
  const { messages = [], tool_choice: toolChoice } = fields;
  const request = {
    ...settingsOf(fields),
    messages: chatHistory(messages),
    tools: listedTools(fields.tools, toolChoice),
    toolChoice,
    parallelCalls: !toolChoice?.isSingle,
  };
  return translation(fields, messages.length > 0 ? [request] : [], chatPayload);
}

export function translateOllamaGenerate(body: unknown): Translation {
  const fields = parseFields(GenerateFields, body);
  const { prompt = "", suffix, raw, context = [] } = fields;
  const { content, images, omitted } = withListedImages({ content: prompt, images: [] }, fields.images);
  if (omitted) throw unsupportedField(omitted.path, omitted.reason);
  if (raw || suffix) {
    if (images.length > 0) throw invalidField("images", "cannot be used with raw or suffix");
    if (context.length > 0) throw invalidField("context", "cannot be used with raw or suffix");
    return translation(
      fields,
      prompt || suffix ? [{ ...settingsOf(fields), prompt, suffix }] : [],
      generatePayload,
    );
  }
  const [earlier = { content: "" }, ...turns] = context;
  const history = [systemMessage(fields.system || earlier.content), ...turns];
  const messages: Message[] = [
    ...history,
    { role: "user", content, images: images.map((image) => ({ ...image, isNeeded: true })) },
  ];
  const ending = ({ text }: Reply): Frame => ({
    context: contextOf([...history, { role: "user", content: prompt }, { role: "assistant", content: text }]),
  });
  return translation(fields, content ? [{ ...settingsOf(fields), messages }] : [], generatePayload, ending);
}
