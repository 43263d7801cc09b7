import { WebSocket } from "#websocket";
import { LlamaloopError } from "../errors.js";
import { Queue } from "../queue.js";
import { errorFrom, type WireError } from "./http.js";
import type { ChatMessage, StepEvent, StepRequest } from "./types.js";

/** As many as the server runs at once on a connection. */
const LANES = 16;

interface ServerEvent {
  type: string;
  stream_id?: string;
  delta: string;
  status?: number;
  error?: WireError;
  item: { type: string; call_id: string; name: string; arguments: string };
  response: {
    status: string;
    new_turn?: boolean;
    usage: {
      input_tokens: number;
      output_tokens: number;
      input_tokens_details: { cached_tokens: number };
      output_tokens_details: { reasoning_tokens: number };
    };
  };
}

function itemsOf({
  role,
  content,
  reasoning_content,
  tool_calls = [],
  tool_call_id,
}: ChatMessage): unknown[] {
  if (role === "tool") return [{ type: "function_call_output", call_id: tool_call_id, output: content }];
  return [
    ...(reasoning_content ? [{ type: "reasoning", content: reasoning_content }] : []),
    { role, content },
    ...tool_calls.map((call) => ({ type: "function_call", call_id: call.id, ...call.function })),
  ];
}

function createEvent({
  messages,
  tools,
  response_format,
  max_tokens,
  reasoning_effort,
  ...rest
}: StepRequest): object {
  return {
    ...rest,
    type: "response.create",
    store: false,
    input: messages.flatMap(itemsOf),
    tools: tools.map((tool) => ({ type: "function", ...tool.function })),
    text: { format: response_format },
    max_output_tokens: max_tokens,
    reasoning: { effort: reasoning_effort },
  };
}

/** One WebSocket, on which each request has a lane to itself. */
export class Connection {
  readonly opened: Promise<void>;
  isClosed = false;
  readonly #socket: InstanceType<typeof WebSocket>;
  /** A lane is busy until the server has ended its response, also after a cancellation. */
  readonly #lanes = new Map<string, Queue<ServerEvent>>();

  constructor(url: string, apiKey: string | undefined) {
    const encoded = btoa(String.fromCharCode(...new TextEncoder().encode(apiKey))).replace(/=+$/, "");
    const key = `llamaloop.key.${encoded.replaceAll("+", "-").replaceAll("/", "_")}`;
    this.#socket = new WebSocket(url.replace(/^http/, "ws"), ["llamaloop", ...(apiKey ? [key] : [])]);
    this.opened = new Promise((resolve, reject) => {
      this.#socket.addEventListener("open", () => resolve());
      this.#socket.addEventListener("error", () => {});
      this.#socket.addEventListener("close", ({ code }) => {
        this.isClosed = true;
        const error = new LlamaloopError(
          code === 1009 ? "request_too_large" : "connection_failed",
          `the WebSocket closed with code ${code}`,
        );
        for (const events of this.#lanes.values()) events.end(error);
        reject(error);
      });
    });
    this.#socket.addEventListener("message", ({ data }) => this.#receive(JSON.parse(String(data))));
  }

  get hasRoom(): boolean {
    return !this.isClosed && this.#lanes.size < LANES;
  }

  close(): void {
    this.isClosed = true;
    this.#socket.close();
  }

  async *step(request: StepRequest, signal: AbortSignal): AsyncGenerator<StepEvent> {
    signal.throwIfAborted();
    let stream_id = "0";
    while (this.#lanes.has(stream_id)) stream_id = String(Number(stream_id) + 1);
    const events = new Queue<ServerEvent>();
    this.#lanes.set(stream_id, events);
    const abort = (): void => events.end(signal.reason);
    signal.addEventListener("abort", abort);
    const send = (event: object): void => this.#socket.send(JSON.stringify({ ...event, stream_id }));
    // In order, and only once the socket is open.
    const whenOpen = (event: object): void =>
      void this.opened.then(
        () => send(event),
        () => {},
      );
    try {
      whenOpen(createEvent(request));
      yield* translate(events);
    } finally {
      signal.removeEventListener("abort", abort);
      if (this.#lanes.get(stream_id) === events) whenOpen({ type: "response.cancel" });
    }
  }

  #receive(event: ServerEvent): void {
    const lane = event.stream_id ?? "";
    const events = this.#lanes.get(lane);
    events?.push(event);
    if (!["error", "response.completed", "response.incomplete"].includes(event.type)) return;
    events?.end();
    this.#lanes.delete(lane);
  }
}

async function* translate(events: AsyncIterable<ServerEvent>): AsyncGenerator<StepEvent> {
  let index = 0;
  for await (const { type, delta: text, item, response, error, status } of events) {
    if (type === "error") throw errorFrom(error, status);
    if (type === "response.output_text.delta") yield { type: "text", text };
    if (type === "response.reasoning_text.delta") yield { type: "reasoning", text };
    if (type === "response.function_call_arguments.delta") yield { type: "call-arguments", index, text };
    if (item?.type === "function_call") {
      const call = { id: item.call_id, name: item.name, arguments: item.arguments };
      yield type.endsWith("added")
        ? { type: "call-start", index, ...call }
        : { type: "call-end", index: index++, call };
    }
    if (!response?.usage) continue;
    const { usage } = response;
    yield {
      type: "done",
      reason: response.status === "incomplete" ? "length" : index > 0 ? "tool_calls" : "stop",
      isNewTurn: response.new_turn,
      usage: {
        promptTokens: usage.input_tokens,
        cachedTokens: usage.input_tokens_details.cached_tokens,
        completionTokens: usage.output_tokens,
        reasoningTokens: usage.output_tokens_details.reasoning_tokens,
      },
    };
  }
}
