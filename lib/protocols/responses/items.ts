import { z } from "zod";
import { noteFor, withoutImages } from "../../chat/images.js";
import { isObject } from "../../json.js";
import { Content, Parts, readResult, systemMessage, type WireMessage } from "../content.js";
import { optional } from "../fields.js";
import { qualifiedName } from "../openai/messages.js";
import { isDeclared, SEARCH_TOOL, ToolsField } from "./tools.js";

const text = optional(z.string());
const CallFields = { call_id: text, name: z.string(), namespace: text };
const KNOWN =
  /^(message|reasoning|(function|custom_tool)_call(_output)?|tool_search_(call|output)|additional_tools)$/;

/** An item of input or of earlier output, as a message. Neighbours from the assistant are merged later. */
export const ItemField = z
  .preprocess(
    (item) => {
      if (!isObject(item)) return item;
      const type = String(item.type ?? "message");
      // Such as the work of a hosted tool, in a conversation that began elsewhere.
      return KNOWN.test(type)
        ? { ...item, type }
        : { type: "message", role: "system", content: noteFor(type) };
    },
    z.discriminatedUnion("type", [
      z.object({
        type: z.literal("message"),
        role: z.enum(["system", "developer", "user", "assistant"]),
        content: Parts,
      }),
      z.object({ type: z.literal("reasoning"), content: Content, summary: Content }),
      z.object({ type: z.literal("function_call"), ...CallFields, arguments: z.unknown() }),
      z.object({ type: z.literal("custom_tool_call"), ...CallFields, input: z.string() }),
      z.object({ type: z.literal("tool_search_call"), call_id: text, arguments: z.unknown() }),
      z.object({ type: z.literal("tool_search_output"), call_id: text, tools: ToolsField }),
      z.object({ type: z.literal("additional_tools"), tools: ToolsField }),
      z.object({
        type: z.enum(["function_call_output", "custom_tool_call_output"]),
        call_id: text,
        output: z.unknown().optional(),
      }),
    ]),
  )
  .transform((item): WireMessage => {
    switch (item.type) {
      case "message":
        return item.role === "user" || item.role === "assistant"
          ? { role: item.role, ...item.content }
          : systemMessage(withoutImages(item.content));
      case "reasoning":
        return { role: "assistant", content: "", reasoning: item.content || item.summary };
      case "function_call":
      case "custom_tool_call":
      case "tool_search_call": {
        const name =
          item.type === "tool_search_call" ? SEARCH_TOOL : qualifiedName(item.namespace, item.name);
        const values = item.type === "custom_tool_call" ? { input: item.input } : item.arguments;
        return { role: "assistant", content: "", calls: [{ id: item.call_id, name, arguments: values }] };
      }
      case "tool_search_output": {
        const loads = item.tools.filter(isDeclared);
        return {
          role: "tool",
          callId: item.call_id,
          content: loads.length > 0 ? "" : "No tool was found.",
          loads,
        };
      }
      case "additional_tools":
        return { role: "system", content: "", loads: item.tools.filter(isDeclared) };
      default:
        return { role: "tool", callId: item.call_id, ...readResult(item.output, "output") };
    }
  });
