import type { ChatEvent, Done, Logprob } from "../../chat/types.js";
import type { LlamaloopError } from "../../errors.js";
import { doneFields } from "../openai/choices.js";
import { customInput } from "../openai/messages.js";
import type { Frame, ReplyWriter } from "../protocol.js";
import { itemId } from "./store.js";

/** How a tool was declared, by the name under which the model sees it. */
export type DeclaredTools = Map<string, { name: string; namespace?: string | undefined; isCustom: boolean }>;

const TEXT_KINDS = {
  reasoning: { prefix: "rs", item: { type: "reasoning", summary: [] }, part: { type: "reasoning_text" } },
  text: {
    prefix: "msg",
    item: { type: "message", role: "assistant" },
    part: { type: "output_text", annotations: [] },
  },
};

/** The item being written. Frames are never changed after they are handed out. */
interface OpenItem {
  kind: "reasoning" | "text" | "function" | "custom";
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
    private readonly tools: DeclaredTools,
    private readonly onlyWarms: boolean,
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
      case "text":
        return [
          ...this.#beginText(event.type),
          this.#textDelta(event.type, event.text, event.logprobs ?? []),
        ];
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
        return this.#endCustomCall(customInput(event.call));
      case "done":
        return this.#finish(event);
    }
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

  #beginText(kind: "reasoning" | "text"): Frame[] {
    if (this.#open?.kind === kind) return [];
    const { prefix, item, part } = TEXT_KINDS[kind];
    return [
      ...this.#endText(),
      this.#beginItem(kind, prefix, { ...item, content: [] }),
      this.#inner("content_part.added", { content_index: 0, part: { ...part, text: "" } }),
    ];
  }

  #textDelta(kind: "reasoning" | "text", delta: string, logprobs: Logprob[]): Frame {
    if (this.#open) this.#open.text += delta;
    this.#open?.logprobs.push(...logprobs);
    return this.#inner(`${TEXT_KINDS[kind].part.type}.delta`, { content_index: 0, delta, logprobs });
  }

  #endText(status?: string): Frame[] {
    const open = this.#open;
    if (open?.kind !== "reasoning" && open?.kind !== "text") return [];
    const { text, logprobs } = open;
    const part = { ...TEXT_KINDS[open.kind].part, text, ...(open.kind === "text" && { logprobs }) };
    return [
      this.#inner(`${part.type}.done`, { content_index: 0, text, logprobs }),
      this.#inner("content_part.done", { content_index: 0, part }),
      this.#endItem({ content: [part] }, status),
    ];
  }

  #beginCall(call_id: string, shownName: string): Frame[] {
    const { isCustom, ...names } = this.tools.get(shownName) ?? { name: shownName, isCustom: false };
    return [
      ...this.#endText(),
      isCustom
        ? this.#beginItem("custom", "ctc", { type: "custom_tool_call", call_id, ...names, input: "" })
        : this.#beginItem("function", "fc", { type: "function_call", call_id, ...names, arguments: "" }),
    ];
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
    const isCut = done.reason === "length" && !this.onlyWarms;
    this.#state = {
      status: isCut ? "incomplete" : "completed",
      error: null,
      incomplete_details: isCut ? { reason: "max_output_tokens" } : null,
      usage: {
        input_tokens: promptTokens,
        input_tokens_details: { cached_tokens: cachedTokens },
        output_tokens: completionTokens,
        output_tokens_details: { reasoning_tokens: reasoningTokens },
        total_tokens: promptTokens + completionTokens,
      },
      ...doneFields(done),
    };
    return this.#endText(isCut ? "incomplete" : "completed");
  }
}
