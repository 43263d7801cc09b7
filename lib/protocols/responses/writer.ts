import type { ChatEvent, Done, Logprob } from "../../chat/types.js";
import type { LlamaloopError } from "../../errors.js";
import { doneFields } from "../openai/choices.js";
import { customInput } from "../openai/messages.js";
import type { Frame, ReplyWriter } from "../protocol.js";
import { itemId } from "./store.js";
import type { DeclaredTool } from "./tools.js";

export interface ResponseStyle {
  /** By the name under which the model sees them. */
  tools: Map<string, DeclaredTool["declared"]>;
  onlyWarms: boolean;
  /** Reasoning is written as its own summary, which is all that some clients show. */
  summarizes: boolean;
}

const IN_CONTENT = { list: "content", events: "content_part", index: { content_index: 0 } };
const TEXT_KINDS = {
  reasoning: {
    ...IN_CONTENT,
    prefix: "rs",
    item: { type: "reasoning", summary: [] },
    part: { type: "reasoning_text" },
    deltas: "reasoning_text",
  },
  summary: {
    list: "summary",
    events: "reasoning_summary_part",
    index: { summary_index: 0 },
    prefix: "rs",
    item: { type: "reasoning" },
    part: { type: "summary_text" },
    deltas: "reasoning_summary_text",
  },
  text: {
    ...IN_CONTENT,
    prefix: "msg",
    item: { type: "message", role: "assistant" },
    part: { type: "output_text", annotations: [] },
    deltas: "output_text",
  },
};
type TextKind = keyof typeof TEXT_KINDS;

/** The item being written. Frames are never changed after they are handed out. */
interface OpenItem {
  kind: TextKind | DeclaredTool["declared"]["kind"];
  item: Frame;
  text: string;
  logprobs: Logprob[];
}

/** The Responses API's events, the same over SSE and WebSocket. */
export class ResponseWriter implements ReplyWriter {
  readonly #output: Frame[] = [];
  #state: Frame = { status: "in_progress", error: null, incomplete_details: null, usage: null };
  #open: OpenItem | undefined;
  #sequence = 0;

  /** `onEnd` runs before the last event is handed out, so that a client can continue at once. */
  constructor(
    private readonly base: Frame & { id: string },
    private readonly style: ResponseStyle,
    private readonly onEnd: () => void,
  ) {}

  whole(): Frame & { output: Frame[] } {
    return { ...this.base, ...this.#state, output: [...this.#output] };
  }

  open(): Frame[] {
    return ["created", "in_progress"].map((name) => this.#event(name, { response: this.whole() }));
  }

  write(event: ChatEvent): Frame[] {
    switch (event.type) {
      case "reasoning":
      case "text": {
        const kind = event.type === "reasoning" && this.style.summarizes ? "summary" : event.type;
        return [...this.#beginText(kind), this.#textDelta(kind, event.text, event.logprobs ?? [])];
      }
      case "call-start":
        return this.#beginCall(event.id, event.name);
      case "call-arguments":
        return this.#open?.kind === "function"
          ? [this.#inner("function_call_arguments.delta", { delta: event.text })]
          : [];
      case "call-end":
        if (this.#open?.kind === "function") {
          const done = { arguments: event.call.arguments };
          return [
            this.#inner("function_call_arguments.done", { ...done, name: this.#open.item.name }),
            this.#endItem(done),
          ];
        }
        if (this.#open?.kind === "search")
          return [this.#endItem({ arguments: JSON.parse(event.call.arguments) })];
        return this.#endCustomCall(customInput(event.call));
      case "done":
        return this.#finish(event);
    }
  }

  heartbeat(): Frame {
    return { type: "keepalive", sequence_number: this.#sequence++ };
  }

  close(): Frame[] {
    this.onEnd();
    return [this.#event(String(this.#state.status), { response: this.whole() })];
  }

  fail({ code, message, details }: LlamaloopError): Frame[] {
    const isCancelled = code === "cancelled";
    const frames = this.#endText("incomplete");
    this.#state = {
      ...this.#state,
      ...(isCancelled ? { status: "cancelled" } : { status: "failed", error: { code, message } }),
    };
    this.onEnd();
    // The SDKs know no other event that ends a response early without calling it an error.
    if (isCancelled) return [...frames, this.#event("incomplete", { response: this.whole() })];
    const failed = this.#event("failed", { response: this.whole() });
    return [
      ...frames,
      failed,
      { type: "error", sequence_number: this.#sequence++, code, message, param: details.param ?? null },
    ];
  }

  #event(name: string, fields: Frame): Frame {
    return { type: `response.${name}`, sequence_number: this.#sequence++, ...fields };
  }

  #inner(name: string, fields: Frame): Frame {
    return this.#event(name, { item_id: this.#open?.item.id, output_index: this.#output.length, ...fields });
  }

  #beginItem(kind: OpenItem["kind"], prefix: string, fields: Frame): Frame {
    const item = { id: itemId(prefix, this.base.id, this.#output.length), ...fields, status: "in_progress" };
    this.#open = { kind, item, text: "", logprobs: [] };
    return this.#event("output_item.added", { output_index: this.#output.length, item });
  }

  #endItem(fields: Frame, status = "completed"): Frame {
    const item = { ...this.#open?.item, ...fields, status };
    this.#open = undefined;
    return this.#event("output_item.done", { output_index: this.#output.push(item) - 1, item });
  }

  #beginText(kind: TextKind): Frame[] {
    if (this.#open?.kind === kind) return [];
    const { prefix, item, part, list, events, index } = TEXT_KINDS[kind];
    return [
      ...this.#endText(),
      this.#beginItem(kind, prefix, { ...item, [list]: [] }),
      this.#inner(`${events}.added`, { ...index, part: { ...part, text: "" } }),
    ];
  }

  #textDelta(kind: TextKind, delta: string, logprobs: Logprob[]): Frame {
    if (this.#open) this.#open.text += delta;
    this.#open?.logprobs.push(...logprobs);
    const { deltas, index } = TEXT_KINDS[kind];
    return this.#inner(`${deltas}.delta`, { ...index, delta, logprobs });
  }

  #endText(status?: string): Frame[] {
    const open = this.#open;
    if (open?.kind !== "reasoning" && open?.kind !== "summary" && open?.kind !== "text") return [];
    const { text, logprobs } = open;
    const { list, events, index, deltas, part: start } = TEXT_KINDS[open.kind];
    const part = { ...start, text, ...(open.kind === "text" && { logprobs }) };
    return [
      this.#inner(`${deltas}.done`, { ...index, text, logprobs }),
      this.#inner(`${events}.done`, { ...index, part }),
      this.#endItem({ [list]: [part] }, status),
    ];
  }

  #beginCall(call_id: string, shownName: string): Frame[] {
    const { kind, ...names } = this.style.tools.get(shownName) ?? { kind: "function", name: shownName };
    const [prefix, fields] = (
      {
        function: ["fc", { type: "function_call", ...names, arguments: "" }],
        custom: ["ctc", { type: "custom_tool_call", ...names, input: "" }],
        search: ["tsc", { type: "tool_search_call", execution: "client", arguments: {} }],
      } as const
    )[kind];
    return [...this.#endText(), this.#beginItem(kind, prefix, { ...fields, call_id })];
  }

  #endCustomCall(input: string): Frame[] {
    return [
      this.#inner("custom_tool_call_input.delta", { delta: input }),
      this.#inner("custom_tool_call_input.done", { input }),
      this.#endItem({ input }),
    ];
  }

  /** A call that was cut short never gets `output_item.done`, on which agents would run it. */
  #finish(done: Done): Frame[] {
    const { promptTokens, cachedTokens, completionTokens, reasoningTokens } = done.usage;
    const isCut = done.reason === "length" && !this.style.onlyWarms;
    this.#state = {
      status: isCut ? "incomplete" : "completed",
      error: null,
      incomplete_details: isCut ? { reason: "max_output_tokens" } : null,
      usage: {
        input_tokens: promptTokens,
        input_tokens_details: { cached_tokens: cachedTokens, cache_write_tokens: 0 },
        output_tokens: completionTokens,
        output_tokens_details: { reasoning_tokens: reasoningTokens },
        total_tokens: promptTokens + completionTokens,
      },
      ...doneFields(done),
    };
    return this.#endText(isCut ? "incomplete" : "completed");
  }
}
