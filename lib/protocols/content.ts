// What a message holds, as text. Content that the model cannot take becomes a note, so that one image in a
// tool's result does not end a conversation for good.

import { z } from "zod";
import type { Message } from "../chat/types.js";
import { unsupportedField } from "../errors.js";
import { isObject, jsonText } from "../json.js";

const TEXT_PARTS = new Set([
  "text",
  "input_text",
  "output_text",
  "reasoning_text",
  "summary_text",
  "refusal",
]);
/** These are read elsewhere, or a framework has left them beside the fields that say the same. */
const ECHOES = new Set([
  "thinking",
  "reasoning",
  "redacted_thinking",
  "tool_use",
  "tool_call",
  "tool_result",
  "tool_reference",
]);
/** Claude Code starts its system prompt with a line that changes at every request. */
const BILLING_HEADER = /^x-anthropic-billing-header:(?: *[\w-]+=[^;\n]*;)*.*\n*/;

export interface ReadContent {
  text: string;
  /** The first part that became a note: its type, and its path from the message. */
  omitted?: { type: string; path: string } | undefined;
}

export type WireMessage = Message & Pick<ReadContent, "omitted">;

export function noteFor(type: string): string {
  const kind = /image|audio|video|file|document/.exec(type)?.[0] ?? type.slice(0, 40);
  return `[${kind} omitted: this model cannot read it]`;
}

/** The text of a document, a search result or an MCP resource, if that is what it holds. */
function enclosedText({
  source,
  content,
  resource,
  file,
  file_data,
}: Record<string, unknown>): string | undefined {
  const data = /^data:text\/[^,]*;base64,(.*)$/s.exec(
    String((isObject(file) && file.file_data) || file_data),
  )?.[1];
  if (data !== undefined) return Buffer.from(data, "base64").toString();
  if (isObject(resource) && typeof resource.text === "string") return resource.text;
  if (isObject(source) && source.type === "text") return String(source.data);
  const inner = isObject(source) ? source.content : content;
  return inner == null ? undefined : readContent(inner)?.text;
}

/** Undefined if it is neither a string nor parts. */
export function readContent(content: unknown): ReadContent | undefined {
  if (content == null || typeof content === "string") return { text: content ?? "" };
  const texts: string[] = [];
  let omitted: ReadContent["omitted"];
  for (const [i, given] of [content].flat().entries()) {
    const part = isObject(given) ? given : { text: given };
    const type = String(part.type ?? "text");
    if (ECHOES.has(type)) continue;
    const text = TEXT_PARTS.has(type) ? (part.text ?? part.refusal) : enclosedText(part);
    if (TEXT_PARTS.has(type) && typeof text !== "string") return undefined;
    if (text === undefined) omitted ??= { type, path: `content[${i}]` };
    texts.push(String(text ?? noteFor(type)));
  }
  return { text: texts.join("\n"), omitted };
}

export const Parts = z
  .unknown()
  .optional()
  .transform((content, context): ReadContent => {
    const read = readContent(content);
    if (!read) context.addIssue({ code: "custom", message: "expected a string, or parts with text" });
    return read ?? z.NEVER;
  });
export const Content = Parts.transform(({ text }) => text);

/** A tool's result, which some clients give as the JSON value itself. */
export const ResultContent = z
  .unknown()
  .optional()
  .transform(
    (content) =>
      (isObject(content) && !content.type ? undefined : readContent(content)?.text) ?? jsonText(content),
  );

export const systemMessage = (text: string): Message => ({
  role: "system",
  content: text.replace(BILLING_HEADER, ""),
});

/**
 * The messages that each entry of `field` gave. What the user has only just attached is refused instead: an
 * answer without it would be wrong. Agents also pass a tool's images on in a user's message.
 */
export function historyOf(field: string, entries: WireMessage[][]): Message[] {
  const messages = entries.flat();
  const [before, newest] = [undefined, undefined, ...messages.filter(({ role }) => role !== "system")].slice(
    -2,
  );
  if (newest?.role === "user" && newest.omitted && before?.role !== "tool") {
    const param = `${field}[${entries.findLastIndex((entry) => entry.includes(newest))}].${newest.omitted.path}`;
    throw unsupportedField(
      param,
      `${newest.omitted.type} content is not supported; this model reads text only`,
    );
  }
  return messages.map(({ omitted: _, ...message }) => message);
}
