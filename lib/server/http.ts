// Carries calls and replies over HTTP: whole, as SSE, or as NDJSON.

import { once } from "node:events";
import type { IncomingMessage, ServerResponse } from "node:http";
import { randomId } from "../chat/assembler.js";
import type { LlamaloopError } from "../errors.js";
import { stringifyExact } from "../json.js";
import type { Frame, Protocol, ReplyWriter, Translation } from "../protocols/protocol.js";
import { Pacer } from "./pacer.js";
import type { Call, Service } from "./service.js";

/** Node's fetch gives up after 300 s without headers, so a whole reply starts to arrive before that. */
const HEARTBEATS_BEFORE_HEADERS = 24;

/** Only frames that hold a call's arguments as an object need the slower, exact writer. */
function serialize(frame: Frame): string {
  const text = JSON.stringify(frame);
  return text.includes('"arguments":{') || text.includes('"input":{') ? stringifyExact(frame) : text;
}

const SSE = "text/event-stream; charset=utf-8";
const FRAMINGS = {
  data: {
    contentType: SSE,
    line: (frame: Frame) => `data: ${JSON.stringify(frame)}\n\n`,
    end: "data: [DONE]\n\n",
  },
  events: {
    contentType: SSE,
    line: (frame: Frame) => `event: ${frame.type}\ndata: ${JSON.stringify(frame)}\n\n`,
    end: "",
  },
  ndjson: { contentType: "application/x-ndjson", line: (frame: Frame) => `${serialize(frame)}\n`, end: "" },
};

export function requestId({ headers }: IncomingMessage): string {
  const given = headers["x-request-id"];
  return typeof given === "string" && /^[\w.:-]{1,128}$/.test(given) ? given : randomId("req_");
}

export function sendJson(response: ServerResponse, body: Frame, status = 200): void {
  if (!response.headersSent) {
    response.statusCode = status;
    response.setHeader("content-type", "application/json; charset=utf-8");
  }
  response.end(serialize(body));
}

export function errorHeaders({ status }: LlamaloopError): Record<string, string> {
  if (status === 401) return { "www-authenticate": "Bearer" };
  return status === 429 || status === 503 ? { "retry-after": "1" } : {};
}

export function sendError(response: ServerResponse, protocol: Protocol, error: LlamaloopError): void {
  if (response.writableEnded) return;
  // The status is gone; only a broken connection still tells the client that this is no answer.
  if (response.headersSent) return void response.destroy();
  response.setHeaders(new Map(Object.entries(errorHeaders(error))));
  sendJson(response, protocol.errorBody(error), protocol.statusOf?.(error) ?? error.status);
}

/** A stream of frames, kept alive while it is silent. */
export class FrameStream {
  readonly #framing: (typeof FRAMINGS)[Protocol["framing"]];
  readonly #heartbeat: NodeJS.Timeout;
  readonly #pacer = new Pacer((lines) => {
    this.#heartbeat.refresh();
    this.response.write(lines.join(""));
  });
  #drained: Promise<void> | undefined;

  constructor(
    private readonly response: ServerResponse,
    private readonly call: Call,
    heartbeatMs: number,
    writer?: ReplyWriter,
  ) {
    this.#framing = FRAMINGS[call.protocol.framing];
    response.writeHead(200, {
      "content-type": this.#framing.contentType,
      "cache-control": "no-cache, no-transform",
      "x-accel-buffering": "no",
    });
    response.flushHeaders();
    // Clients ignore SSE's comments in their time-outs, or choke on them. NDJSON can take a space.
    this.#heartbeat = setInterval(() => {
      if (response.writableNeedDrain) return;
      const frame = writer?.heartbeat?.();
      this.#pacer.push([frame ? this.#framing.line(frame) : " "], true);
    }, heartbeatMs);
  }

  send(frames: Frame[], canWait = false): Promise<void> | undefined {
    if (this.response.writableEnded) return undefined;
    this.#pacer.push(frames.map(this.#framing.line), !canWait);
    if (!this.response.writableNeedDrain) return undefined;
    this.#drained ??= once(this.response, "drain", { signal: this.call.controller.signal }).then(() => {
      this.#drained = undefined;
    });
    return this.#drained;
  }

  end(isComplete: boolean): void {
    this.#pacer.flush();
    clearInterval(this.#heartbeat);
    this.response.end(isComplete ? this.#framing.end : "");
  }
}

export async function sendReply(
  service: Service,
  call: Call,
  translation: Translation,
  response: ServerResponse,
): Promise<void> {
  if (!translation.stream) {
    let beats = 0;
    const heartbeat = setInterval(() => {
      if (++beats < HEARTBEATS_BEFORE_HEADERS) return;
      if (!response.headersSent)
        response.writeHead(200, { "content-type": "application/json; charset=utf-8" });
      response.write(" ");
    }, service.heartbeatMs);
    const replying = service.reply(call, translation, { begin() {}, send: () => undefined });
    return sendJson(response, (await replying.finally(() => clearInterval(heartbeat))).whole());
  }
  let stream: FrameStream | undefined;
  const begin = (writer: ReplyWriter): void => {
    stream = new FrameStream(response, call, service.heartbeatMs, writer);
  };
  try {
    await service.reply(call, translation, {
      begin,
      send: (frames, canWait) => stream?.send(frames, canWait),
    });
    stream?.end(true);
  } catch (error) {
    if (!stream) throw error;
    stream.end(false);
  }
}
