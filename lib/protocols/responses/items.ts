import { z } from "zod";
import type { Message } from "../../chat/types.js";
import { isObject } from "../../json.js";
import { Content, lacking, optional } from "../fields.js";
import { qualifiedName } from "../openai/messages.js";

const text = optional(z.string());
const CallFields = { call_id: text, name: z.string(), namespace: text };
const KNOWN = [
  "message",
  "reasoning",
  "function_call",
  "custom_tool_call",
  "function_call_output",
  "custom_tool_call_output",
];

/** An item of input or of earlier output, as a message. Neighbours from the assistant are merged later. */
export const ItemField = z
  .preprocess(
    (item, context) => {
      if (!isObject(item)) return item;
      const type = item.type ?? "message";
      return KNOWN.includes(String(type))
        ? { ...item, type }
        : lacking(context, `items of type ${type} are not supported`);
    },
    z.discriminatedUnion("type", [
      z.object({
        type: z.literal("message"),
        role: z.enum(["system", "developer", "user", "assistant"]),
        content: Content,
      }),
      z.object({ type: z.literal("reasoning"), content: Content, summary: Content }),
      z.object({ type: z.literal("function_call"), ...CallFields, arguments: z.unknown() }),
      z.object({ type: z.literal("custom_tool_call"), ...CallFields, input: z.string() }),
      z.object({
        type: z.enum(["function_call_output", "custom_tool_call_output"]),
        call_id: text,
        output: Content,
      }),
    ]),
  )
  .transform((item): Message => {
    switch (item.type) {
      case "message":
        return { role: item.role === "developer" ? "system" : item.role, content: item.content };
      case "reasoning":
        return { role: "assistant", content: "", reasoning: item.content || item.summary };
      case "function_call":
      case "custom_tool_call": {
        const values = item.type === "function_call" ? item.arguments : { input: item.input };
        const call = { id: item.call_id, name: qualifiedName(item.namespace, item.name), arguments: values };
        return { role: "assistant", content: "", calls: [call] };
      }
      default:
        return { role: "tool", callId: item.call_id, content: item.output };
    }
  });
