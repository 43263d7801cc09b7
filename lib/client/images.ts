import { isObject } from "../json.js";
import type { ChatMessage, ContentPart } from "./types.js";

/** `String.fromCharCode` takes only so many arguments. */
const PIECE_BYTES = 3 * 4096;

async function bytesOf(image: Uint8Array | Blob | URL): Promise<Uint8Array> {
  if (image instanceof URL) return process.getBuiltinModule("node:fs/promises").readFile(image);
  return image instanceof Blob ? new Uint8Array(await image.arrayBuffer()) : image;
}

/** Only a `URL` object names a file, so that JSON from elsewhere cannot. */
async function inlinePart(part: ContentPart): Promise<ContentPart> {
  if (part.type !== "image" || typeof part.image === "string" || !part.image) return part;
  if (part.image instanceof URL && part.image.protocol !== "file:")
    return { type: "image", image: part.image.href };
  const bytes = await bytesOf(part.image);
  let image = "";
  for (let at = 0; at < bytes.length; at += PIECE_BYTES)
    image += btoa(String.fromCharCode(...bytes.subarray(at, at + PIECE_BYTES)));
  return { type: "image", image };
}

/** The message as JSON can carry it. */
export async function withInlineImages(message: ChatMessage): Promise<ChatMessage> {
  const { content } = message;
  return Array.isArray(content)
    ? { ...message, content: await Promise.all(content.map(inlinePart)) }
    : message;
}

/** A tool's output as parts, if it is an image or has one among texts. */
export function partsOf(output: unknown): ContentPart[] | undefined {
  const parts: unknown[] = [output].flat();
  const isImage = (part: unknown): boolean =>
    isObject(part) &&
    ((part.type === "image" && Boolean(part.image ?? part.data)) || part.type === "image_url");
  const isPart = (part: unknown): part is ContentPart =>
    isImage(part) || (isObject(part) && part.type === "text");
  return parts.some(isImage) && parts.every(isPart) ? parts : undefined;
}
