import { LlamaloopError } from "../errors.js";
import type { ChatEvent, Done, Logprob, ToolCall } from "./types.js";

/** A whole reply, as a fold over its events. It holds only calls that were completed. */
export class Reply {
  text = "";
  reasoning = "";
  readonly calls: ToolCall[] = [];
  readonly logprobs: Logprob[] = [];
  #done: Done | undefined;

  static async of(events: AsyncIterable<ChatEvent>): Promise<Reply> {
    const reply = new Reply();
    for await (const event of events) reply.add(event);
    return reply;
  }

  add(event: ChatEvent): void {
    if (event.logprobs) this.logprobs.push(...event.logprobs);
    if (event.type === "text" || event.type === "reasoning") this[event.type] += event.text;
    else if (event.type === "call-end") this.calls.push(event.call);
    else if (event.type === "done") this.#done = event;
  }

  get done(): Done {
    if (!this.#done) throw new LlamaloopError("internal", "the reply has not ended");
    return this.#done;
  }
}
