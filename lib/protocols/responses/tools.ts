import { z } from "zod";
import { isObject } from "../../json.js";
import { list, optional, Parameters } from "../fields.js";
import { CustomFields, customTool, FunctionFields, qualifiedName } from "../openai/messages.js";
import type { DeferrableTool, HostedTool } from "../tools.js";

/** The name under which the model sees the client's search for tools. */
export const SEARCH_TOOL = "tool_search";

/** A tool that remembers how it was declared, which decides how its calls are written. */
export interface DeclaredTool extends DeferrableTool {
  declared: { kind: "function" | "custom" | "search"; name: string; namespace?: string | undefined };
}

const deferral = { defer_loading: optional(z.boolean()) };
const OwnTool = z.discriminatedUnion("type", [
  FunctionFields.extend({ type: z.literal("function"), ...deferral }),
  CustomFields.extend({ type: z.literal("custom"), ...deferral }),
]);

function declaredTool(tool: z.output<typeof OwnTool>, namespace?: string): DeclaredTool {
  const name = qualifiedName(namespace, tool.name);
  return {
    ...(tool.type === "custom"
      ? customTool({ ...tool, name })
      : { name, description: tool.description, parameters: tool.parameters }),
    isDeferred: tool.defer_loading,
    declared: { kind: tool.type, name: tool.name, namespace },
  };
}

function withKnownType(tool: unknown): unknown {
  if (!isObject(tool)) return tool;
  // Some clients wrap a function as chat completions do.
  if (isObject(tool.function)) return { ...tool.function, type: "function" };
  const { type = "function" } = tool;
  const isOwn =
    ["function", "custom", "namespace"].includes(String(type)) ||
    (type === "tool_search" && tool.execution === "client");
  return isOwn ? { ...tool, type } : { type: "hosted", hosted: type };
}

const ToolField = z
  .preprocess(
    withKnownType,
    z.discriminatedUnion("type", [
      ...OwnTool.options,
      z.object({ type: z.literal("namespace"), name: z.string(), tools: list(OwnTool) }),
      z.object({ type: z.literal("tool_search"), description: optional(z.string()), parameters: Parameters }),
      z.object({ type: z.literal("hosted"), hosted: z.string() }),
    ]),
  )
  .transform((tool): (DeclaredTool | HostedTool)[] => {
    if (tool.type === "hosted") return [{ hosted: tool.hosted }];
    if (tool.type === "namespace") return tool.tools.map((inner) => declaredTool(inner, tool.name));
    if (tool.type !== "tool_search") return [declaredTool(tool)];
    const { description, parameters } = tool;
    return [{ name: SEARCH_TOOL, description, parameters, declared: { kind: "search", name: SEARCH_TOOL } }];
  });

export const ToolsField = list(ToolField).transform((groups) => groups.flat());

export const isDeclared = (tool: object): tool is DeclaredTool => "declared" in tool;
