// What a message holds: text, with a mark for each image. Content that no model can take becomes a note, so
// that it does not end a conversation for good.

import { z } from "zod";
import { newImage, noteFor, withoutImages } from "../chat/images.js";
import type { Image, Message } from "../chat/types.js";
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
  content: string;
  /** Their `param` is a path from the message. */
  images: Image[];
  /** The first part that became a note: its path from the message, and why. */
  omitted?: { path: string; reason: string } | undefined;
}

export type WireMessage = Message & Pick<ReadContent, "omitted">;

/** An image part's data or address, as each API and framework spells it. */
function imageOf(part: Record<string, unknown>): string | Uint8Array | undefined {
  const { type, image_url: url, source, file, resource } = part;
  const fields = { ...part, ...[url, source, file, resource].find(isObject) };
  const data = [
    fields.url,
    url,
    fields.image,
    fields.data,
    fields.base64,
    fields.blob,
    fields.file_data,
    fields.file_id,
  ]
    .map((value) => (value instanceof URL ? value.href : value))
    .find((value) => typeof value === "string" || value instanceof Uint8Array);
  const mediaType =
    fields.mediaType ?? fields.mimeType ?? (typeof data === "string" && data.slice("data:".length, 20));
  return /image/.test(String(type)) || String(mediaType).startsWith("image/") ? data : undefined;
}

/** Undefined for an address. */
function inlineImage(data: string | Uint8Array, path: string): Image | undefined {
  if (typeof data !== "string") return newImage(data, path);
  if (data.startsWith("data:")) return newImage(data.slice(data.indexOf(",") + 1), path);
  return /^(\w+:|file[-_])/.test(data.slice(0, 12)) ? undefined : newImage(data, path);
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
  const read = inner == null ? undefined : readContent(inner);
  return read && withoutImages(read);
}

/** Undefined if it is neither a string nor parts. */
export function readContent(given: unknown, field = "content"): ReadContent | undefined {
  if (given == null || typeof given === "string") return { content: given ?? "", images: [] };
  const read: ReadContent = { content: "", images: [] };
  let separator = "";
  for (const [i, entry] of [given].flat().entries()) {
    const part = isObject(entry) ? entry : { text: entry };
    const [type, path] = [String(part.type ?? "text"), `${field}[${i}]`];
    if (ECHOES.has(type)) continue;
    const data = TEXT_PARTS.has(type) ? undefined : imageOf(part);
    const image = data === undefined ? undefined : inlineImage(data, path);
    if (image) {
      read.images.push(image);
      read.content += image.mark;
      separator = "";
      continue;
    }
    const text = TEXT_PARTS.has(type) ? (part.text ?? part.refusal) : enclosedText(part);
    if (TEXT_PARTS.has(type) && typeof text !== "string") return undefined;
    const reason =
      data === undefined
        ? `${type} content is not supported`
        : "an image must be sent inline, as base64; no URL is fetched";
    if (text === undefined) read.omitted ??= { path, reason };
    read.content += separator + String(text ?? noteFor(type));
    separator = "\n";
  }
  return read;
}

/** Ollama lists a message's images beside its text, and shows them first. */
export function withListedImages(read: ReadContent, listed: unknown[] = []): ReadContent {
  const first = readContent(
    listed.map((image) => ({ type: "image", image })),
    "images",
  );
  if (!first?.content) return read;
  const separator = first.omitted && read.content ? "\n" : "";
  return {
    content: first.content + separator + read.content,
    images: [...first.images, ...read.images],
    omitted: first.omitted ?? read.omitted,
  };
}

export const Parts = z
  .unknown()
  .optional()
  .transform((content, context): ReadContent => {
    const read = readContent(content);
    if (!read) context.addIssue({ code: "custom", message: "expected a string, or parts with text" });
    return read ?? z.NEVER;
  });
export const Content = Parts.transform(withoutImages);

/** A tool's result, which some clients give as the JSON value itself. */
export function readResult(given: unknown, field = "content"): Pick<ReadContent, "content" | "images"> {
  const read = isObject(given) && !given.type ? undefined : readContent(given, field);
  return { content: read?.content ?? jsonText(given), images: read?.images ?? [] };
}

export const systemMessage = (text: string): Message => ({
  role: "system",
  content: text.replace(BILLING_HEADER, ""),
});

/**
 * The messages that each entry of `field` gave. What the user has only just attached is never left out: an
 * answer without it would be wrong. Agents also pass a tool's images on in a user's message.
 */
export function historyOf(field: string, entries: WireMessage[][]): Message[] {
  const messages = entries.flat();
  const [before, newest] = [undefined, undefined, ...messages.filter(({ role }) => role !== "system")].slice(
    -2,
  );
  const attached = newest?.role === "user" && before?.role !== "tool" ? newest : undefined;
  return entries.flatMap((entry, i) =>
    entry.map((wire) => {
      const { omitted, images = [], ...message } = wire;
      const isNeeded = wire === attached;
      if (isNeeded && omitted) throw unsupportedField(`${field}[${i}].${omitted.path}`, omitted.reason);
      if (images.length === 0) return message;
      if (message.role === "system" || message.role === "assistant")
        return { ...message, content: withoutImages(wire) };
      return {
        ...message,
        images: images.map((image) => ({ ...image, param: `${field}[${i}].${image.param}`, isNeeded })),
      };
    }),
  );
}
