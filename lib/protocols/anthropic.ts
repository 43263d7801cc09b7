import { z } from "zod";
import { randomId } from "../chat/assembler.js";
import { Reply } from "../chat/fold.js";
import type { ChatEvent, ChatRequest, Done, Message, ToolChoice } from "../chat/types.js";
import type { LlamaloopError } from "../errors.js";
import { isObject, parseJson } from "../json.js";
import { Content, historyOf, Parts, readResult, systemMessage, type WireMessage } from "./content.js";
import {
  CONSTRAINT_FIELDS,
  FormatField,
  formatOf,
  list,
  ModelName,
  optional,
  Parameters,
  parseFields,
  reasoningOf,
  SAMPLING_FIELDS,
  samplingOf,
  TEMPLATE_FIELDS,
  TRUNCATION_FIELDS,
  truncates,
  unsupported,
} from "./fields.js";
import {
  type Frame,
  type Protocol,
  type ReplyContext,
  type ReplyWriter,
  remarkFields,
  type Translation,
} from "./protocol.js";
import { type DeferrableTool, type HostedTool, listedTools } from "./tools.js";

const ERROR_TYPES: Record<number, string> = {
  401: "authentication_error",
  403: "permission_error",
  404: "not_found_error",
  413: "request_too_large",
  429: "rate_limit_error",
  503: "overloaded_error",
};

function errorBody({ status, message, details }: LlamaloopError): Frame {
  const { promptTokens, contextTokens, param } = details;
  const error = {
    type: ERROR_TYPES[status] ?? (status < 500 ? "invalid_request_error" : "api_error"),
    // Agents match this wording, and compact their history.
    message: promptTokens ? `prompt is too long: ${promptTokens} tokens > ${contextTokens} maximum` : message,
    // On this code the SDK's tool runner sends whole histories instead.
    ...(param === "thread" && { details: { error_code: "thread_unsupported_request" } }),
  };
  return { type: "error", error };
}

export const ANTHROPIC: Protocol = { name: "anthropic", framing: "events", errorBody };

const OWN_BLOCKS = ["thinking", "tool_use", "tool_result"];

/** Any other block is content. */
const Block = z.preprocess(
  (block) => (isObject(block) && OWN_BLOCKS.includes(String(block.type)) ? block : { type: "content" }),
  z.discriminatedUnion("type", [
    z.object({ type: z.literal("content") }),
    z.object({ type: z.literal("thinking"), thinking: z.string() }),
    z.object({ type: z.literal("tool_use"), id: z.string(), name: z.string(), input: z.unknown() }),
    z.object({
      type: z.literal("tool_result"),
      tool_use_id: z.string(),
      content: z.unknown().optional(),
      is_error: optional(z.boolean()),
      status: optional(z.string()),
    }),
  ]),
);

/** `references` are the names of tools that a search found. */
type TurnMessage = WireMessage & { references?: string[] };

function resultOf(
  block: Extract<z.output<typeof Block>, { type: "tool_result" }>,
  index: number,
): TurnMessage {
  const { content, images } = readResult(block.content, `content[${index}].content`);
  const hasFailed = block.is_error || block.status === "failed";
  return {
    role: "tool",
    callId: block.tool_use_id,
    content: (hasFailed ? "Error: " : "") + content,
    images,
    references: [block.content]
      .flat()
      .flatMap((part) => (isObject(part) && part.type === "tool_reference" ? String(part.tool_name) : [])),
  };
}

const Turn = z
  .preprocess(
    (turn) => (isObject(turn) ? { ...turn, blocks: Array.isArray(turn.content) ? turn.content : [] } : turn),
    z.object({ role: z.enum(["user", "assistant", "system"]), content: Parts, blocks: list(Block) }),
  )
  .transform(({ role, content: { content, images, omitted }, blocks }): TurnMessage[] => {
    if (role === "assistant") {
      const reasoning = blocks
        .flatMap((block) => (block.type === "thinking" ? [block.thinking] : []))
        .join("\n");
      const calls = blocks.flatMap((block) =>
        block.type === "tool_use" ? [{ id: block.id, name: block.name, arguments: block.input }] : [],
      );
      return [{ role, content, images, reasoning, calls }];
    }
    const results = blocks.flatMap((block, i) => (block.type === "tool_result" ? resultOf(block, i) : []));
    return content || results.length === 0 ? [...results, { role, content, images, omitted }] : results;
  });

const ToolField = z
  .object({
    type: optional(z.string()),
    name: optional(z.string()),
    description: optional(z.string()),
    input_schema: Parameters,
    defer_loading: optional(z.boolean()),
  })
  .transform(
    ({
      type = "custom",
      name = "",
      description,
      input_schema,
      defer_loading,
    }): DeferrableTool | HostedTool =>
      type === "custom" || input_schema
        ? { name, description, parameters: input_schema, isDeferred: defer_loading }
        : { hosted: type, name },
  );

const CountFields = z.object({
  thread: unsupported("threads are not supported; send the whole history"),
  ...SAMPLING_FIELDS,
  ...TEMPLATE_FIELDS,
  ...CONSTRAINT_FIELDS,
  ...TRUNCATION_FIELDS,
  model: ModelName,
  system: Content,
  messages: list(Turn, 1),
  tools: optional(list(ToolField)),
  tool_choice: optional(
    z
      .object({
        type: z.enum(["auto", "any", "tool", "none"]),
        name: optional(z.string()),
        disable_parallel_tool_use: optional(z.boolean()),
      })
      .refine(({ type, name }) => type !== "tool" || name, {
        message: "expected a tool's name",
        path: ["name"],
      }),
  ),
  output_config: optional(z.object({ format: optional(FormatField), effort: optional(z.string()) })),
  output_format: optional(FormatField),
  stop_sequences: optional(list(z.string())),
  stream: optional(z.boolean()),
  mcp_servers: unsupported("MCP servers are not supported; declare their tools"),
});
const Fields = CountFields.extend({ max_tokens: z.int().min(0) });

function messagesOf({ system, messages, tools = [] }: z.output<typeof CountFields>): Message[] {
  const byName = new Map(tools.flatMap((tool) => ("hosted" in tool ? [] : [[tool.name, tool]])));
  const withLoads = ({ references, ...message }: TurnMessage): WireMessage =>
    references?.length
      ? { ...message, loads: references.flatMap((name) => byName.get(name) ?? []) }
      : message;
  return [
    systemMessage(system),
    ...historyOf(
      "messages",
      messages.map((turn) => turn.map(withLoads)),
    ),
  ];
}

function requestOf(fields: z.output<typeof CountFields>): ChatRequest {
  const choice = fields.tool_choice;
  const named = choice?.type === "tool" && choice.name ? [choice.name] : undefined;
  const toolChoice: ToolChoice | undefined = choice && {
    mode: choice.type === "any" || choice.type === "tool" ? "required" : choice.type,
    names: named,
  };
  const reasoning = reasoningOf(fields);
  return {
    messages: messagesOf(fields),
    tools: listedTools(fields.tools, toolChoice),
    toolChoice,
    truncate: truncates(fields),
    parallelCalls: !named && !choice?.disable_parallel_tool_use,
    format: formatOf(fields.output_config?.format ?? fields.output_format, fields),
    // This API reasons only when asked to.
    reasoning: {
      ...reasoning,
      enabled: reasoning.enabled ?? false,
      effort: reasoning.enabled ? (fields.output_config?.effort ?? reasoning.effort) : undefined,
    },
    templateVariables: fields.chat_template_kwargs,
    sampling: samplingOf(fields),
    stop: fields.stop_sequences,
  };
}

function ending({ reason, stopString, usage }: Done, maxTokens: number): { delta: Frame; usage: Frame } {
  const cutBy = usage.completionTokens < maxTokens ? "model_context_window_exceeded" : "max_tokens";
  const reasons = {
    stop: stopString === undefined ? "end_turn" : "stop_sequence",
    length: cutBy,
    tool_calls: "tool_use",
  };
  return {
    delta: { stop_reason: reasons[reason], stop_sequence: stopString ?? null },
    usage: {
      input_tokens: usage.promptTokens - usage.cachedTokens,
      cache_read_input_tokens: usage.cachedTokens,
      cache_creation_input_tokens: 0,
      output_tokens: usage.completionTokens,
    },
  };
}

/** Clients drop reasoning that has none from their history. It is never checked. */
const SIGNATURE = "bGxhbWFsb29w";

function messageWriter({ model, promptTokens }: ReplyContext, maxTokens: number): ReplyWriter {
  const message = { id: randomId("msg_"), type: "message", role: "assistant", model };
  const reply = new Reply();
  let index = -1;
  let openType: unknown;

  function stop(): Frame[] {
    const signature =
      openType === "thinking" ? [delta({ type: "signature_delta", signature: SIGNATURE })] : [];
    const frames = openType ? [...signature, { type: "content_block_stop", index }] : [];
    openType = undefined;
    return frames;
  }
  function start(block: Frame): Frame[] {
    if (openType === block.type) return [];
    const frames = [...stop(), { type: "content_block_start", index: ++index, content_block: block }];
    openType = block.type;
    return frames;
  }
  const delta = (change: Frame): Frame => ({ type: "content_block_delta", index, delta: change });

  function write(event: ChatEvent): Frame[] {
    reply.add(event);
    switch (event.type) {
      case "reasoning":
        return [
          ...start({ type: "thinking", thinking: "", signature: "" }),
          delta({ type: "thinking_delta", thinking: event.text }),
        ];
      case "text":
        return [...start({ type: "text", text: "" }), delta({ type: "text_delta", text: event.text })];
      case "call-start":
        return start({ type: "tool_use", id: event.id, name: event.name, input: {} });
      case "call-arguments":
        return [delta({ type: "input_json_delta", partial_json: event.text })];
      case "call-end":
        return stop();
      case "done":
        return [...stop(), { type: "message_delta", ...ending(event, maxTokens), ...remarkFields(event) }];
    }
  }

  const empty = {
    content: [],
    stop_reason: null,
    stop_sequence: null,
    usage: { input_tokens: promptTokens, output_tokens: 0 },
  };
  return {
    open: () => [{ type: "message_start", message: { ...message, ...empty } }],
    write,
    close: () => [{ type: "message_stop" }],
    heartbeat: () => ({ type: "ping" }),
    fail: (error) => [errorBody(error)],
    whole() {
      const { delta: reasons, usage } = ending(reply.done, maxTokens);
      const content = [
        ...(reply.reasoning ? [{ type: "thinking", thinking: reply.reasoning, signature: SIGNATURE }] : []),
        ...(reply.text ? [{ type: "text", text: reply.text }] : []),
        ...reply.calls.map((call) => ({
          type: "tool_use",
          id: call.id,
          name: call.name,
          input: parseJson(call.arguments),
        })),
      ];
      return { ...message, content, ...reasons, usage, ...remarkFields(reply.done) };
    },
  };
}

export function translateMessages(body: unknown): Translation {
  const fields = parseFields(Fields, body);
  return {
    model: fields.model,
    stream: fields.stream ?? false,
    requests: [{ ...requestOf(fields), maxTokens: fields.max_tokens }],
    writer: (context) => messageWriter(context, fields.max_tokens),
  };
}

export function translateCount(body: unknown): { model: string | undefined; request: ChatRequest } {
  const fields = parseFields(CountFields, body);
  return { model: fields.model, request: requestOf(fields) };
}
