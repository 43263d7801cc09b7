import type { ChatEvent, ChatRequest, CompletionRequest, Done } from "../chat/types.js";
import type { LlamaloopError } from "../errors.js";

/** One JSON object on the wire. */
export type Frame = Record<string, unknown>;

/** What is known about a reply before its first token. */
export interface ReplyContext {
  model: string;
  fingerprint: string;
  promptTokens: number;
  loadMs: number;
}

/** Spells one request's events. A whole reply is made by writing them all and then calling `whole`. */
export interface ReplyWriter {
  open(): Frame[];
  write(event: ChatEvent, choice: number): Frame[];
  close(): Frame[];
  fail(error: LlamaloopError): Frame[];
  whole(): Frame;
  /** What a silent stream sends, for clients that count only events. It changes nothing. */
  heartbeat?(): Frame;
}

/** A request body, translated. */
export interface Translation {
  model: string | undefined;
  stream: boolean;
  /** One for each choice. Those of a chat differ only in their sampling. */
  requests: (ChatRequest | CompletionRequest)[];
  keepAliveMs?: number | undefined;
  /** Refuse a model that cannot reason, where other requests would just get no reasoning. */
  needsReasoning?: boolean;
  /** A prompt over the context fails the stream, where other faults of a request get a status. */
  streamsOverflow?: boolean;
  writer(context: ReplyContext): ReplyWriter;
}

/** What a vendor's API has in common across its routes. */
export interface Protocol {
  name: string;
  /** "events" is SSE whose `event:` line repeats each frame's type; "data" is SSE that ends in `[DONE]`. */
  framing: "data" | "events" | "ndjson";
  errorBody(error: LlamaloopError): Frame;
  statusOf?(error: LlamaloopError): number;
}

/** What every API's reply says of a request that was not followed to the letter. */
export function remarkFields({ truncatedMessages, warnings }: Done): Frame {
  return {
    ...(truncatedMessages && { truncated_messages: truncatedMessages }),
    ...(warnings && { warnings }),
  };
}

export function unixTime(): number {
  return Math.floor(Date.now() / 1000);
}
