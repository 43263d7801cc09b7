import { createHash, randomBytes } from "node:crypto";
import { LRUCache } from "lru-cache";
import type { NativeImage, NativeRequest } from "../engine/addon.js";
import type { Engine } from "../engine/engine.js";
import { invalidField, unsupportedField } from "../errors.js";
import { imageSpan } from "./image-marks.js";
import { LIMITS } from "./limits.js";
import type { Image, Message } from "./types.js";

/** Digits survive a template's filters, and no client can guess these. */
const MARK = randomBytes(8).readBigUInt64LE().toString().padStart(20, "0");
let marked = 0;

export function newImage(data: Image["data"], param: string): Image {
  return { mark: MARK + String(marked++).padStart(16, "0"), data, param };
}

export function noteFor(type: string): string {
  const kind = /image|audio|video|file|document/.exec(type)?.[0] ?? type.slice(0, 40);
  return `[${kind} omitted: this model cannot read it]`;
}

/** With a note, on a line of its own, in the place of each image. */
export function withoutImages({ content, images = [] }: Pick<Message, "content" | "images">): string {
  if (images.length === 0) return content;
  const parts = content.split(new RegExp(`(${MARK})\\d{16}`)).filter(Boolean);
  return parts.map((part) => (part === MARK ? noteFor("image") : part)).join("\n");
}

/** A request's images, in order, each with the tokens that its model reads it as. */
export class PromptImages {
  constructor(
    readonly marks: string[] = [],
    private readonly laidOut: (NativeImage & { tokens: Int32Array })[] = [],
  ) {}

  /** How many tokens `token` becomes. */
  sizeOf(token: number): number {
    return token < 0 ? (this.laidOut[imageSpan(token)]?.tokens.length ?? 0) : 1;
  }

  expand(tokens: Int32Array): Pick<NativeRequest, "prompt" | "images"> {
    if (this.marks.length === 0) return { prompt: tokens, images: [] };
    const prompt = new Int32Array(tokens.reduce((sum, token) => sum + this.sizeOf(token), 0));
    const images: NativeRequest["images"] = [];
    let start = 0;
    for (const token of tokens) {
      const image = token < 0 ? this.laidOut[imageSpan(token)] : undefined;
      if (image) images.push({ ...image, start });
      prompt.set(image?.tokens ?? [token], start);
      start += this.sizeOf(token);
    }
    return { prompt, images };
  }
}

/** Lays images out for one model, remembering them within each scope, so that a later turn decodes nothing. */
export class ImageLayouts {
  readonly #known = new LRUCache<string, Int32Array>({
    maxSize: 1 << 22,
    sizeCalculation: ({ length }) => length,
  });

  constructor(private readonly engine: Engine) {}

  /** For a model that cannot see, the messages come back with notes, so that one image does not end a conversation. */
  async read(
    messages: Message[],
    scope: string,
    signal?: AbortSignal,
  ): Promise<{ messages: Message[]; images: PromptImages }> {
    const all = messages.flatMap(({ images = [] }) => images);
    if (all.length === 0) return { messages, images: new PromptImages() };
    const plain = ({ images: _, ...message }: Message): Message => message;
    if (this.engine.projectorFingerprint === undefined) {
      const needed = all.find(({ isNeeded }) => isNeeded);
      if (needed)
        throw unsupportedField(needed.param, "image content is not supported; this model reads text only");
      return {
        messages: messages.map((message) => ({ ...plain(message), content: withoutImages(message) })),
        images: new PromptImages(),
      };
    }
    const excess = all[LIMITS.images];
    if (excess) throw invalidField(excess.param, `the limit is ${LIMITS.images} images`);
    const laidOut = [];
    for (const image of all) {
      signal?.throwIfAborted();
      laidOut.push(await this.#layOut(image, scope));
    }
    return {
      messages: messages.map(plain),
      images: new PromptImages(
        all.map(({ mark }) => mark),
        laidOut,
      ),
    };
  }

  async #layOut({ data, param }: Image, scope: string): Promise<NativeImage & { tokens: Int32Array }> {
    if (Buffer.byteLength(data, "base64") > LIMITS.imageBytes)
      throw invalidField(param, `the limit is ${LIMITS.imageBytes >> 20} MiB for each image`);
    const file = typeof data === "string" ? Buffer.from(data, "base64") : data;
    const digest = createHash("sha256").update(`${this.engine.projectorFingerprint}`).update(file).digest();
    const image = { file, hash: new Uint32Array(Uint8Array.from(digest).buffer) };
    const key = digest.toString("hex") + scope;
    const tokens = this.#known.get(key) ?? (await this.engine.layOut(image));
    if (typeof tokens === "string")
      throw invalidField(param, `it is not a usable PNG, JPEG, GIF or WebP image: ${tokens}`);
    this.#known.set(key, tokens);
    return { ...image, tokens };
  }
}
