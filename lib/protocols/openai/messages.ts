// Messages and tools in the shape of chat completions, which Ollama's API and the library share.

import { z } from "zod";
import { withoutImages } from "../../chat/images.js";
import type { Message, PastCall, Tool, ToolCall, ToolChoice } from "../../chat/types.js";
import {
  historyOf,
  readContent,
  readResult,
  systemMessage,
  type WireMessage,
  withListedImages,
} from "../content.js";
import { lacking, list, optional, Parameters, TextGrammarFields } from "../fields.js";
import type { Frame } from "../protocol.js";
import type { HostedTool } from "../tools.js";

const text = optional(z.string());
const FunctionCall = z.object({ name: z.string(), arguments: z.unknown().optional() });

const Call = z
  .object({
    id: text,
    function: optional(FunctionCall),
    custom: optional(z.object({ name: z.string(), input: z.string() })),
  })
  .refine((call) => call.function ?? call.custom, { message: "expected a function call", path: ["function"] })
  .transform(
    ({ id, function: called, custom }): PastCall => ({
      id,
      name: called?.name ?? custom?.name ?? "",
      arguments: custom ? { input: custom.input } : called?.arguments,
    }),
  );

const ROLES: Record<string, string> = {
  developer: "system",
  human: "user",
  ai: "assistant",
  bot: "assistant",
  model: "assistant",
  function: "tool",
  ipython: "tool",
  observation: "tool",
  reasoning: "thinking",
};

export const MessageField = z
  .object({
    role: z.preprocess(
      (role) => (typeof role === "string" ? (ROLES[role.toLowerCase()] ?? role.toLowerCase()) : role),
      z.enum(["system", "user", "assistant", "tool", "thinking"]),
    ),
    content: z.unknown().optional(),
    reasoning_content: text,
    reasoning: text,
    thinking: text,
    tool_calls: optional(list(Call)),
    function_call: optional(FunctionCall),
    tool_call_id: text,
    name: text,
    tool_name: text,
    images: optional(z.array(z.unknown())),
  })
  .transform(
    ({ role, function_call, name, ...rest }, context): WireMessage & { name?: string | undefined } => {
      const read = role === "tool" ? readResult(rest.content) : readContent(rest.content);
      if (!read)
        context.addIssue({
          code: "custom",
          message: "expected a string, or parts with text",
          path: ["content"],
        });
      const whole = withListedImages(read ?? { content: "", images: [] }, rest.images);
      if (role === "tool") return { role, ...whole, callId: rest.tool_call_id, name: rest.tool_name ?? name };
      if (role === "user") return { role, ...whole, name };
      const content = withoutImages(whole);
      if (role === "thinking") return { role: "assistant", content: "", reasoning: content };
      if (role === "system") return systemMessage(content);
      const calls =
        rest.tool_calls ??
        (function_call && [{ name: function_call.name, arguments: function_call.arguments }]);
      return {
        role,
        content,
        calls,
        name,
        reasoning: rest.reasoning_content || rest.reasoning || rest.thinking,
      };
    },
  );

/** Few templates show who speaks. A lone assistant's name is left out, or the model would write it too. */
export function chatHistory(messages: z.output<typeof MessageField>[]): Message[] {
  const assistants = new Set(messages.flatMap(({ role, name }) => (role === "assistant" && name) || []));
  const named = messages.map((message) => {
    const { role, name, content } = message;
    const isShown = name && content && (role === "user" || (role === "assistant" && assistants.size > 1));
    return [isShown ? { ...message, content: `${name}: ${content}` } : message];
  });
  return historyOf("messages", named);
}

export const FunctionFields = z.object({ name: z.string(), description: text, parameters: Parameters });

const CustomFormat = z.union([
  z.object({ type: z.literal("text") }).transform(() => undefined),
  z.object({ grammar: TextGrammarFields }).transform(({ grammar }) => grammar),
  TextGrammarFields,
]);
export const CustomFields = z.object({ name: z.string(), description: text, format: optional(CustomFormat) });

export function customTool({ name, description, format }: z.output<typeof CustomFields>): Tool {
  return { name, description, custom: { grammar: format } };
}

/** Editors also send a function's fields unwrapped, as Responses and Anthropic have them. */
export const ToolField = z
  .object({
    type: text,
    function: optional(FunctionFields),
    custom: optional(CustomFields),
    ...FunctionFields.partial().shape,
    input_schema: Parameters,
  })
  .transform(({ type, name, description, ...tool }, context): Tool | HostedTool => {
    if (type && type !== "function" && type !== "custom")
      return { hosted: type, name: name ?? tool.function?.name };
    const own = tool.custom ? customTool(tool.custom) : tool.function;
    if (own) return own;
    if (name !== undefined) return { name, description, parameters: tool.parameters ?? tool.input_schema };
    context.addIssue({ code: "custom", message: "expected a function", path: ["function"] });
    return z.NEVER;
  });

/** Chat completions nest a tool's name under its type; Responses does not. */
const NamedTool = z.union(
  [
    z.object({ function: z.object({ name: z.string() }) }).transform((tool) => tool.function.name),
    z.object({ custom: z.object({ name: z.string() }) }).transform((tool) => tool.custom.name),
    z
      .object({ name: z.string(), namespace: text })
      .transform(({ name, namespace }) => qualifiedName(namespace, name)),
  ],
  "expected a tool's name",
);
const Allowed = z
  .object({ mode: z.enum(["auto", "required"]), tools: list(NamedTool) })
  .transform(({ mode, tools }) => ({ mode, names: tools }));

const Mode = z
  .enum(["", "auto", "none", "required", "any"])
  .transform((mode): ToolChoice => ({ mode: mode === "any" ? "required" : mode || "auto" }));

/** `isSingle` marks a named tool, which is called exactly once. */
export const ToolChoiceField: z.ZodType<ToolChoice & { isSingle?: boolean }> = z.union(
  [
    Mode,
    NamedTool.transform((name) => ({ mode: "required" as const, names: [name], isSingle: true })),
    z.object({ allowed_tools: Allowed }).transform((choice) => choice.allowed_tools),
    Allowed,
    z.object({ type: Mode }).transform(({ type }) => type),
    z
      .object({ type: z.string().regex(/^(?!function$|custom$|tool$|allowed_tools$)/) })
      .transform(({ type }, context) => lacking(context, `the hosted tool ${type} is not supported`)),
  ],
  'expected "auto", "none", "required", a named tool or allowed_tools',
);

/** The name under which the model sees a tool of a namespace. */
export function qualifiedName(namespace: string | undefined, name: string): string {
  return namespace ? `${namespace.replace(/__$/, "")}__${name}` : name;
}

export function customInput(call: ToolCall): string {
  return JSON.parse(call.arguments).input;
}

export function callFrame(call: ToolCall, isCustom = false): Frame {
  const { id, name } = call;
  if (isCustom) return { id, type: "custom", custom: { name, input: customInput(call) } };
  return { id, type: "function", function: { name, arguments: call.arguments } };
}
