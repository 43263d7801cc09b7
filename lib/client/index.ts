import { LlamaloopError } from "../errors.js";
import { runChat } from "./agent.js";
import { readChunks, send } from "./http.js";
import { Connection } from "./socket.js";
import type { LanguageModel, StepEvent, StepRequest } from "./types.js";

export { type ErrorCode, LlamaloopError } from "../errors.js";
export * from "./types.js";

const FIRST_BACKOFF_MS = 250;
const LONGEST_BACKOFF_MS = 8000;

export interface ConnectOptions {
  apiKey?: string | undefined;
  model?: string | undefined;
  /** With "websocket", call `close` when done: an open socket keeps Node running. */
  transport?: "sse" | "websocket" | undefined;
  /** For one reply, retries included. By default there is none. */
  timeoutMs?: number | undefined;
  /** While the server is loading or its queue is full; 5 by default. A reply that has begun is never repeated. */
  maxRetries?: number | undefined;
}

function pause(ms: number, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const wake = (): void => {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, ms);
    signal.addEventListener("abort", wake);
  });
}

/** A llamaloop server, through the same interface as a local model. */
export function connect(url = "http://127.0.0.1:8080", options: ConnectOptions = {}): LanguageModel {
  const { apiKey, model, timeoutMs, maxRetries = 5 } = options;
  const base = `${url.replace(/(\/v1)?\/*$/, "")}/v1`;
  let connections: Connection[] = [];

  async function* attempted<T>(
    given: AbortSignal | undefined,
    attempt: (signal: AbortSignal) => AsyncIterable<T>,
  ): AsyncGenerator<T> {
    const deadline = new AbortController();
    const expire = (): void =>
      deadline.abort(new LlamaloopError("timeout", `no complete reply came within ${timeoutMs} ms`));
    const timer = timeoutMs === undefined ? undefined : setTimeout(expire, timeoutMs);
    const signal = given ? AbortSignal.any([given, deadline.signal]) : deadline.signal;
    let hasBegun = false;
    try {
      for (let retries = 0; ; retries++) {
        try {
          for await (const item of attempt(signal)) {
            hasBegun = true;
            yield item;
          }
          return;
        } catch (error) {
          signal.throwIfAborted();
          const isBusy =
            error instanceof LlamaloopError && (error.code === "unavailable" || error.code === "queue_full");
          if (hasBegun || !isBusy || retries >= maxRetries) throw error;
          await pause(
            Math.min(FIRST_BACKOFF_MS * 2 ** retries, LONGEST_BACKOFF_MS) * (0.75 + Math.random() / 2),
            signal,
          );
        }
      }
    } finally {
      clearTimeout(timer);
    }
  }

  async function* overSse(request: StepRequest, signal: AbortSignal): AsyncGenerator<StepEvent> {
    const body = { ...request, stream: true, stream_options: { include_usage: true } };
    yield* readChunks(await send(`${base}/chat/completions`, apiKey, body, signal), signal);
  }

  async function* overSocket(request: StepRequest, signal: AbortSignal): AsyncGenerator<StepEvent> {
    connections = connections.filter(({ isClosed }) => !isClosed);
    const connection =
      connections.find(({ hasRoom }) => hasRoom) ?? new Connection(`${base}/responses`, apiKey);
    if (!connections.includes(connection)) connections.push(connection);
    try {
      yield* connection.step(request, signal);
    } catch (error) {
      // A browser hides why an upgrade was refused; a plain request is refused for the same reason.
      if (!signal.aborted)
        await connection.opened.catch(() => send(`${base}/models`, apiKey, undefined, signal));
      throw error;
    }
  }

  async function post<T>(path: string, body: object, given: AbortSignal | undefined): Promise<T> {
    const replies = attempted(given, async function* (signal) {
      yield (await send(base + path, apiKey, { model, ...body }, signal)).json();
    });
    for await (const reply of replies) return reply as T;
    throw new LlamaloopError("connection_failed", "the server sent no reply");
  }

  const step = options.transport === "websocket" ? overSocket : overSse;
  return {
    chat: (chat) =>
      runChat((request, given) => attempted(given, (signal) => step({ model, ...request }, signal)), chat),
    async embed(input, { signal, ...rest } = {}) {
      if (input.length === 0) return [];
      const { data } = await post<{ data: { embedding: number[] }[] }>(
        "/embeddings",
        { input, ...rest },
        signal,
      );
      return data.map(({ embedding }) => Float32Array.from(embedding));
    },
    async rerank(query, documents, { signal, ...rest } = {}) {
      const { results } = await post<{ results: { index: number; relevance_score: number }[] }>(
        "/rerank",
        { query, documents, ...rest },
        signal,
      );
      return results.sort((a, b) => a.index - b.index).map((result) => result.relevance_score);
    },
    async close() {
      for (const connection of connections.splice(0)) connection.close();
    },
  };
}
