// Messages and tools in the shape of chat completions, which Ollama's API and the library share.

import { z } from "zod";
import type { Message, PastCall, Tool, ToolCall, ToolChoice } from "../../chat/types.js";
import { Content, JsonSchema, list, optional, TextGrammarFields, unsupported } from "../fields.js";
import type { Frame } from "../protocol.js";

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

export const MessageField = z
  .object({
    role: z.preprocess(
      (role) => (typeof role === "string" ? role.toLowerCase() : role),
      z.enum(["system", "developer", "user", "assistant", "tool", "function"]),
    ),
    content: Content,
    reasoning_content: text,
    reasoning: text,
    thinking: text,
    tool_calls: optional(list(Call)),
    function_call: optional(FunctionCall),
    tool_call_id: text,
    name: text,
    tool_name: text,
    images: unsupported("images are not supported; send text only"),
  })
  .transform(({ role, content, function_call, ...rest }): Message => {
    if (role === "tool" || role === "function") {
      return { role: "tool", content, callId: rest.tool_call_id, name: rest.tool_name ?? rest.name };
    }
    if (role !== "assistant") return { role: role === "user" ? role : "system", content };
    const calls =
      rest.tool_calls ??
      (function_call && [{ name: function_call.name, arguments: function_call.arguments }]);
    return { role, content, calls, reasoning: rest.reasoning_content || rest.reasoning || rest.thinking };
  });

export const FunctionFields = z.object({
  name: z.string(),
  description: text,
  parameters: optional(JsonSchema),
});

const CustomFormat = z.union([
  z.object({ type: z.literal("text") }).transform(() => undefined),
  z.object({ grammar: TextGrammarFields }).transform(({ grammar }) => grammar),
  TextGrammarFields,
]);
export const CustomFields = z.object({ name: z.string(), description: text, format: optional(CustomFormat) });

export function customTool({ name, description, format }: z.output<typeof CustomFields>): Tool {
  return { name, description, custom: { grammar: format } };
}

export const ToolField = z
  .object({
    type: optional(z.enum(["function", "custom", ""])),
    function: optional(FunctionFields),
    custom: optional(CustomFields),
  })
  .refine((tool) => tool.function ?? tool.custom, { message: "expected a function", path: ["function"] })
  .transform((tool): Tool => (tool.custom ? customTool(tool.custom) : (tool.function ?? z.NEVER)));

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

/** `isSingle` marks a named tool, which is called exactly once. */
export const ToolChoiceField: z.ZodType<ToolChoice & { isSingle?: boolean }> = z.union(
  [
    z
      .enum(["auto", "none", "required", "any"])
      .transform((mode) => ({ mode: mode === "any" ? ("required" as const) : mode })),
    NamedTool.transform((name) => ({ mode: "required" as const, names: [name], isSingle: true })),
    z.object({ allowed_tools: Allowed }).transform((choice) => choice.allowed_tools),
    Allowed,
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
