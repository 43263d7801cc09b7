import { z } from "zod";
import { randomId } from "../chat/assembler.js";
import { LlamaloopError, toLlamaloopError } from "../errors.js";
import { isObject } from "../json.js";
import { optional, parseBody, parseFields } from "../protocols/fields.js";
import { openAiError } from "../protocols/openai/errors.js";
import type { Frame } from "../protocols/protocol.js";
import { RESPONSES, type ResponseMemory, translateResponse } from "../protocols/responses/request.js";
import type { StoredResponse } from "../protocols/responses/store.js";
import { storedMemory } from "./responses-routes.js";
import type { Call, Service, Sink } from "./service.js";

const WEBSOCKET = { ...RESPONSES, name: "websocket" };
export const SOCKET_LIMITS = { running: 16, lanes: 32, waiting: 256 } as const;

const Envelope = z.object({
  type: z.enum(["response.create", "response.cancel", "response.steer"]),
  response_id: optional(z.string()),
});

/** Requests on one lane run in order; lanes run side by side. */
interface Lane {
  id: string | undefined;
  waiting: { body: Frame; bytes: number }[];
  running?: Call | undefined;
  /** Can be continued or forked even if it was not stored. */
  latest?: StoredResponse | undefined;
}

/** The Responses protocol on one WebSocket. It knows frames, not the socket. */
export class SocketSession {
  readonly #lanes = new Map<string | undefined, Lane>();
  #received = Promise.resolve();
  #isClosed = false;

  constructor(
    private readonly service: Service,
    private readonly scope: string,
    private readonly send: (
      frames: Frame[],
      signal?: AbortSignal,
      canWait?: boolean,
    ) => ReturnType<Sink["send"]>,
  ) {}

  /** Frames take effect in order, although a large one is read over several turns of the event loop. */
  receive(bytes: Uint8Array): Promise<void> {
    this.#received = this.#received.then(() => this.#read(bytes));
    return this.#received;
  }

  async #read(bytes: Uint8Array): Promise<void> {
    let laneId: string | undefined;
    try {
      const body = await parseBody(bytes);
      laneId = laneIdOf(body);
      const { type, response_id } = parseFields(Envelope, body);
      if (type === "response.cancel") {
        this.#cancel(laneId, response_id);
      } else if (type === "response.steer") {
        const error = {
          type: "invalid_request_error",
          code: "steering_not_supported",
          message: "steering is not supported",
        };
        void this.send([{ type: "response.steer.failed", stream_id: laneId, error }]);
      } else {
        this.#checkBacklog(bytes.length);
        this.#lane(laneId).waiting.push({ body: body as Frame, bytes: bytes.length });
        this.#startWaiting();
      }
    } catch (error) {
      this.#sendError(laneId, error, this.#newCall());
    }
  }

  close(): void {
    this.#isClosed = true;
    for (const { running } of this.#lanes.values()) running?.controller.abort();
  }

  #newCall(): Call {
    return {
      id: randomId("req_"),
      protocol: WEBSOCKET,
      scope: this.scope,
      controller: new AbortController(),
    };
  }

  #lane(id: string | undefined): Lane {
    const named = [...this.#lanes.keys()].filter((key) => key !== undefined);
    if (id !== undefined && !named.includes(id) && named.length >= SOCKET_LIMITS.lanes) {
      const message = `the limit is ${SOCKET_LIMITS.lanes} stream ids on one connection`;
      throw new LlamaloopError("websocket_stream_limit_reached", message, { param: "stream_id" });
    }
    const lane = this.#lanes.get(id) ?? { id, waiting: [] };
    this.#lanes.set(id, lane);
    return lane;
  }

  #checkBacklog(added: number): void {
    const waiting = [...this.#lanes.values()].flatMap((lane) => lane.waiting);
    const bytes = waiting.reduce((sum, request) => sum + request.bytes, added);
    if (waiting.length < SOCKET_LIMITS.waiting && bytes <= this.service.maxBodyBytes) return;
    const limit = `${SOCKET_LIMITS.waiting} requests or ${this.service.maxBodyBytes} bytes`;
    throw new LlamaloopError("queue_full", `the limit of ${limit} waiting on one connection is reached`);
  }

  /** Cancelling what has already ended is no error: the client cannot know. */
  #cancel(laneId: string | undefined, responseId: string | undefined): void {
    const lanes = [...this.#lanes.values()];
    const lane = lanes.find(({ id, running }) =>
      responseId ? running?.responseId === responseId : id === laneId,
    );
    lane?.running?.controller.abort(new LlamaloopError("cancelled", "the response was cancelled"));
  }

  #startWaiting(): void {
    const lanes = [...this.#lanes.values()];
    let room = this.#isClosed ? 0 : SOCKET_LIMITS.running - lanes.filter(({ running }) => running).length;
    for (const lane of lanes) {
      const next = room > 0 && !lane.running ? lane.waiting.shift() : undefined;
      if (!next) continue;
      room--;
      // To the back of the line, so that busy lanes do not starve the others.
      this.#lanes.delete(lane.id);
      this.#lanes.set(lane.id, lane);
      lane.running = this.#newCall();
      void this.#run(lane, lane.running, next.body).then(() => {
        lane.running = undefined;
        this.#startWaiting();
      });
    }
  }

  async #run(lane: Lane, call: Call, body: Frame): Promise<void> {
    const stored = storedMemory(this.service, this.scope);
    const memory: ResponseMemory = {
      newId: stored.newId,
      find: (id) =>
        [...this.#lanes.values()].find(({ latest }) => latest?.id === id)?.latest ?? stored.find(id),
      keep(response, isStored) {
        stored.keep(response, isStored);
        if (!response.isRunning && response.snapshot().status !== "failed") lane.latest = response;
      },
    };
    let hasBegun = false;
    // Errors are nested here, so SSE's flat one is left out.
    const onLane = (frames: Frame[]): Frame[] =>
      frames.filter(({ type }) => type !== "error").map((frame) => ({ ...frame, stream_id: lane.id }));
    const sink: Sink = {
      begin() {
        hasBegun = true;
      },
      send: (frames, canWait) => this.send(onLane(frames), call.controller.signal, canWait),
    };
    try {
      const translation = translateResponse(body, memory);
      call.responseId = translation.id;
      await this.service.reply(call, translation, sink);
    } catch (error) {
      if (toLlamaloopError(error).code === "cancelled" && hasBegun) return;
      if (body.previous_response_id === lane.latest?.id) lane.latest = undefined;
      this.#sendError(lane.id, error, call);
    }
  }

  #sendError(laneId: string | undefined, cause: unknown, call: Call): void {
    const error = toLlamaloopError(cause);
    this.service.record(call, error);
    void this.send([{ type: "error", status: error.status, stream_id: laneId, error: openAiError(error) }]);
  }
}

function laneIdOf(body: unknown): string | undefined {
  const id = isObject(body) ? (body.stream_id ?? undefined) : undefined;
  if (id === undefined || (typeof id === "string" && /^[\w.-]{1,256}$/.test(id))) return id;
  const message = "stream_id: expected 1 to 256 letters, digits, underscores, hyphens or dots";
  throw new LlamaloopError("invalid_stream_id", message, { param: "stream_id" });
}
