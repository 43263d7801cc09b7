import { randomUUID } from "node:crypto";
import type { Span } from "../engine/addon.js";
import type { Engine } from "../engine/engine.js";
import { LlamaloopError } from "../errors.js";
import { type Exact, escapeJson, SPACED_JSON, toExact, writeValue } from "../json.js";
import { parametersOf } from "./grammars.js";
import { type History, normalizeHistory, paragraphs, type Turn, userTurn } from "./history.js";
import type { ReplyPlan } from "./plan.js";
import { type ChatTemplate, promptSpans, unguarded } from "./template/template.js";
import type { ChatRequest, Format, Tool } from "./types.js";

/** No tokenizer averages more characters a token than this on text that is worth sending. */
const CHARACTERS_PER_TOKEN = 32;
const HINT_CHARACTERS = 32_768;
const STAND_IN = randomUUID();

export interface RenderedPrompt {
  /** Still guarded; see `ChatTemplate.renderer`. */
  text: string;
  history: History;
  /** The start of the reply, if the last message was the assistant's. */
  prefill: string;
  reasoning: ReplyPlan["reasoning"];
  /** The prompt with these turns instead, up to where the user's next message would stand. */
  beforeUserText(turns: Turn[]): string;
}

export function contextExceeded(promptTokens: number, contextTokens: number, about = ""): LlamaloopError {
  const message = `the prompt has ${about}${promptTokens} tokens, which exceeds the available context size: this model's maximum context length is ${contextTokens} tokens, reply included`;
  return new LlamaloopError("context_length_exceeded", message, {
    param: "messages",
    promptTokens,
    contextTokens,
  });
}

function describeTool(tool: Tool): Exact {
  const grammar = tool.custom?.grammar;
  const description = paragraphs(
    tool.description ?? "",
    grammar ? `The input must match this ${grammar.syntax} grammar:\n${grammar.definition}` : "",
  );
  return toExact({
    type: "function",
    function: { name: tool.name, description, parameters: parametersOf(tool) },
  });
}

/** A model that has not seen the schema writes worse values under it, and is prone to loop. */
function formatInstruction(format: Format | undefined): string {
  if (format?.type !== "json") return "";
  if (format.schema === undefined) return "Give your answer as a JSON object.";
  return `Give your answer as JSON that matches this schema:\n${writeValue(toExact(format.schema), SPACED_JSON)}`;
}

/** Turns requests into tokens for one model. */
export class Prompts {
  constructor(private readonly engine: Engine) {}

  render(template: ChatTemplate, request: ChatRequest): RenderedPrompt {
    const { reasoning: style, dialect } = template.traits;
    const history = normalizeHistory(request.messages, style);
    history.system = paragraphs(history.system, formatInstruction(request.format));
    const last = history.turns.at(-1);
    const prefill =
      last?.role === "assistant" && last.calls.length === 0 ? (history.turns.pop()?.content ?? "") : "";

    const { effort, budgetTokens } = request.reasoning ?? {};
    const enabled = prefill || budgetTokens === 0 ? false : request.reasoning?.enabled;
    const variables = {
      enable_thinking: enabled,
      thinking: enabled,
      reasoning_effort: effort ?? (enabled === false ? "low" : undefined),
      ...request.templateVariables,
    };
    // Shown tools that it may not call, a model writes its call out as prose.
    const tools = request.toolChoice?.mode === "none" ? [] : (request.tools ?? []).map(describeTool);
    const render = template.renderer(this.engine.vocabulary, tools, variables);
    const beforeUserText = (turns: Turn[]): string => {
      const probe = render({ system: history.system, turns: [...turns, userTurn(STAND_IN)] });
      return probe.slice(0, Math.max(0, probe.indexOf(STAND_IN)));
    };
    let text = render(history);

    let reasoning: ReplyPlan["reasoning"];
    const isOff = enabled === false || variables.enable_thinking === false;
    if (style && text.trimEnd().endsWith(style.open)) {
      if (isOff) text += style.close;
      else reasoning = { style, state: "open" };
    } else if (style && !isOff && !text.trimEnd().endsWith(dialect.answerOpen ? style.open : style.close)) {
      reasoning = { style, state: "optional" };
    }
    return { text, history, prefill, reasoning, beforeUserText };
  }

  /** Trusted text: reserved tokens' text becomes those tokens. A first token is added if the model wants one. */
  async tokenize(text: string): Promise<Int32Array> {
    const { vocabulary, facts } = this.engine;
    const spans = promptSpans(vocabulary, text);
    return this.engine.tokenize(spans[0] === facts.opening[0] ? spans : [...facts.opening, ...spans]);
  }

  /** Like `tokenize`, but a prompt far past the context is refused without tokenizing all of it. */
  async tokenizeWithinReason(text: string): Promise<Int32Array> {
    const { contextTokens } = this.engine.facts;
    const sample = contextTokens * CHARACTERS_PER_TOKEN;
    if (text.length > Math.max(sample, 1 << 20)) {
      const { length } = await this.tokenize(text.slice(0, sample / 4));
      const estimate = Math.round((length * text.length * 4) / sample);
      throw contextExceeded(Math.max(estimate, contextTokens), contextTokens, "about ");
    }
    return this.tokenize(text);
  }

  /** How many of `tokens` come from the system message and the tools alone. */
  async stablePrefix(prompt: RenderedPrompt, tokenizing: Promise<Int32Array>): Promise<number> {
    const { vocabulary, facts } = this.engine;
    const text = unguarded(prompt.beforeUserText([]));
    const opening = Array.from(facts.opening, (token) => vocabulary.text(token)).join("");
    const tokens = await tokenizing;
    return vocabulary.tokensWithin(text.startsWith(opening) ? text : opening + text, tokens.subarray(0, -1));
  }

  /** Recent input as it would look inside a JSON string, where an edit or a quotation repeats it. */
  draftHints({ turns }: History): Promise<Int32Array> {
    const texts = turns.flatMap((turn) =>
      turn.role === "user" ? [turn.content] : turn.calls.map(({ result }) => result ?? ""),
    );
    const changed = texts.slice(-16).filter((text) => /["\\\n\t]/.test(text));
    const spans: Span[] = [escapeJson(changed.join("\n").slice(-HINT_CHARACTERS))];
    return changed.length > 0 ? this.engine.tokenize(spans) : Promise.resolve(new Int32Array());
  }
}
