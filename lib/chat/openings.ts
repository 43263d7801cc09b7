import { LRUCache } from "lru-cache";
import type { Span } from "../engine/addon.js";
import type { Engine } from "../engine/engine.js";
import type { Jobs } from "./compose/jobs.js";
import type { PromptSource, RenderedPrompt } from "./compose/renderer.js";
import { framedSpans } from "./prompt.js";

/** The start of a prompt that holds only the system text and the tools. */
interface Opening {
  text: string;
  /** Those that lie wholly within it. Each span is tokenized by itself. */
  spans: Span[];
  tokens: Promise<Int32Array>;
}

/** Renders and tokenizes prompts, remembering their openings within each scope. An agent repeats its own in every turn. */
export class Openings {
  readonly #known = new LRUCache<string, Opening>({
    max: 64,
    maxSize: 4 << 20,
    sizeCalculation: ({ text }, key) => key.length + text.length,
  });

  constructor(
    private readonly engine: Engine,
    private readonly jobs: Jobs,
  ) {}

  async render(
    scope: string,
    source: PromptSource,
    signal: AbortSignal | undefined,
  ): Promise<{ prompt: RenderedPrompt; tokenizing: Promise<Int32Array> }> {
    const { messages } = source;
    const first = messages.findIndex(({ role }) => role !== "system");
    const key = JSON.stringify([
      scope,
      { ...source, imageMarks: [], messages: first < 0 ? messages : messages.slice(0, first) },
    ]);
    let opening = this.#known.get(key);
    const use = this.engine.levers.reuse === "shared" ? "generate-and-share" : "generate";
    const prompt = await this.jobs.run("prompt", [source, use, opening?.text], signal);
    const spans = framedSpans(this.engine, prompt);
    if (opening?.text !== prompt.opening || opening.spans.some((span, i) => span !== spans[i])) {
      opening = this.#openingOf(prompt.opening, spans);
      this.#known.set(key, opening);
    }
    const parts = Promise.all([opening.tokens, this.engine.tokenize(spans.slice(opening.spans.length))]);
    return { prompt, tokenizing: parts.then(([head, rest]) => joined(head, rest)) };
  }

  #openingOf(text: string, all: Span[]): Opening {
    let length = 0;
    const outside = all.findIndex((span) => {
      length += (typeof span === "string" ? span : this.engine.vocabulary.text(span)).length;
      return length > text.length;
    });
    // These are slices of the whole prompt, all of which the cache would keep alive.
    const copies = structuredClone({ text, spans: all.slice(0, Math.max(0, outside)) });
    return { ...copies, tokens: this.engine.tokenize(copies.spans) };
  }
}

function joined(head: Int32Array, rest: Int32Array): Int32Array {
  const tokens = new Int32Array(head.length + rest.length);
  tokens.set(head);
  tokens.set(rest, head.length);
  return tokens;
}
