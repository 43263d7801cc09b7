import { randomUUID } from "node:crypto";
import type { Span } from "../../engine/addon.js";
import type { Vocabulary } from "../../engine/vocabulary.js";
import { invalidField, messageOf, unsupportedField } from "../../errors.js";
import { type Exact, escapeJson, parseExact, SPACED_JSON, toExact, writeValue } from "../../json.js";
import { type BegunTurn, begunTurn, writeBegunTurn } from "../begun-turn.js";
import { type History, normalizeHistory, paragraphs, type Turn, userTurn } from "../history.js";
import { splitAtImages, withoutMarks } from "../image-marks.js";
import { refuseFarPastContext } from "../limits.js";
import type { ReplyPlan } from "../plan.js";
import { type CallText, justAnswered } from "../repeats.js";
import { nearestEffort } from "../template/effort.js";
import { wantsToolsFirst } from "../template/layout.js";
import { type ChatTemplate, guarded, promptSpans, unguarded } from "../template/template.js";
import type { Message, Reasoning } from "../types.js";
import { type Landmark, outline } from "./outline.js";

const HINT_CHARACTERS = 32_768;
const STAND_IN = randomUUID();

/** What a request's prompt is made from. Schemas, arguments and variables are JSON text. */
export interface PromptSource {
  messages: Message[];
  tools: { name: string; description: string; parameters: string }[];
  /** Set when the answer must be JSON. */
  answer: { schema: string | undefined } | undefined;
  reasoning: Reasoning | undefined;
  variables: string;
  /** What stands for each image in the messages' text. */
  imageMarks?: string[];
  /** For messages that have no system text. */
  defaultSystem?: string | undefined;
  /** A last message from the assistant is finished, and the reply is a turn of its own. */
  startsNewTurn?: boolean;
}

export interface WrittenTurn {
  content: string;
  reasoning: string;
  calls: CallText[];
}

/** Text that is ready for the tokenizer. */
export interface SplitText {
  text: string;
  spans: Span[];
}

export interface RenderedPrompt extends SplitText {
  /** The start of the reply, if the last message was the assistant's. */
  prefill: SplitText;
  /** The calls that the history ends with the results of. */
  answered: CallText[];
  reasoning: ReplyPlan["reasoning"];
  hasCalls: boolean;
  /** Empty unless the prompt is to be shared. */
  landmarks: Landmark[];
  /** Likewise: what the system text and the tools alone make a prompt start with. */
  opening: string;
  /** Recent input as it would look inside a JSON string, where an edit or a quotation repeats it. */
  escapedInput: string;
}

function parseField(param: string, json: string): Exact {
  try {
    return parseExact(json);
  } catch (error) {
    throw invalidField(param, messageOf(error));
  }
}

/** A model that has not seen the schema writes worse values under it, and is prone to loop. */
function answerInstruction({ answer }: PromptSource): string {
  if (!answer) return "";
  if (answer.schema === undefined) return "Give your answer as a JSON object.";
  const schema = writeValue(parseField("response_format", answer.schema), SPACED_JSON);
  return `Give your answer as JSON that matches this schema:\n${schema}`;
}

function escapedInput({ turns }: History): string {
  const texts = turns.flatMap((turn) =>
    turn.role === "user" ? [turn.content] : turn.calls.map(({ result }) => result ?? ""),
  );
  const changed = texts.slice(-16).filter((text) => /["\\\n\t]/.test(text));
  return escapeJson(changed.join("\n").slice(-HINT_CHARACTERS));
}

/** One request under a template. Its texts are still guarded; see `ChatTemplate.renderer`. */
class Conversation {
  readonly history: History;
  readonly begun: BegunTurn | undefined;
  readonly isReasoningOff: boolean;
  readonly render: (history: History) => string;

  constructor(template: ChatTemplate, vocabulary: Vocabulary, source: PromptSource) {
    const history = normalizeHistory(source.messages, template.traits.reasoning);
    history.system ||= source.defaultSystem ?? "";
    const toolCharacters = source.tools.reduce(
      (sum, tool) => sum + tool.description.length + tool.parameters.length,
      0,
    );
    const toolsFirst = wantsToolsFirst(history.system, toolCharacters);
    history.system = paragraphs(history.system, answerInstruction(source));
    const { reasoning: style } = template.traits;
    const begun = source.startsNewTurn
      ? undefined
      : begunTurn(history.turns.at(-1), source.messages.at(-1), style);
    if (begun) history.turns.pop();
    this.begun = begun;
    this.history = history;

    const { effort, budgetTokens } = source.reasoning ?? {};
    // A turn that has begun shows whether it reasons.
    const shown =
      begun &&
      (begun.reasoningState !== "none" || (begun.content || begun.calls.length > 0 ? false : undefined));
    const enabled = shown ?? (budgetTokens === 0 ? false : source.reasoning?.enabled);
    const level = effort ?? (enabled === false ? "low" : undefined);
    const variables = {
      enable_thinking: enabled,
      thinking: enabled,
      reasoning_effort: level && nearestEffort(level, template.efforts),
      ...Object.fromEntries(parseField("chat_template_kwargs", source.variables) as Map<string, Exact>),
      ...(shown && { enable_thinking: true, thinking: true }),
    };
    this.isReasoningOff = enabled === false || variables.enable_thinking === false;
    const tools = source.tools.map((tool) =>
      toExact({ type: "function", function: { ...tool, parameters: parseField("tools", tool.parameters) } }),
    );
    this.render = template.renderer(vocabulary, tools, variables, toolsFirst, source.imageMarks);
  }

  /** The prompt with these turns instead, up to where `STAND_IN` is in them. */
  upToStandIn(turns: Turn[]): string {
    const probe = this.render({ system: this.history.system, turns });
    return probe.slice(0, Math.max(0, probe.indexOf(STAND_IN)));
  }
}

/** Turns requests into text for one model's tokenizer. */
export class Renderer {
  constructor(
    protected readonly vocabulary: Vocabulary,
    private readonly contextTokens: number,
    private readonly chatTemplate: ChatTemplate | undefined,
  ) {}

  /** To be counted or shown, a prompt is given whole however long it is. A `knownOpening` saves a second rendering. */
  prompt(
    source: PromptSource,
    use: "generate" | "generate-and-share" | "inspect",
    knownOpening = "",
  ): RenderedPrompt {
    const { traits } = this.#template();
    const { reasoning: style, dialect } = traits;
    const conversation = new Conversation(this.#template(), this.vocabulary, source);
    const { history, begun, isReasoningOff } = conversation;
    const { imageMarks = [] } = source;
    let text = conversation.render(history);

    let reasoning: ReplyPlan["reasoning"];
    if (style && text.trimEnd().endsWith(style.open)) {
      if (isReasoningOff) text += style.close;
      else reasoning = { style, state: "open" };
    } else if (
      style &&
      !isReasoningOff &&
      !text.trimEnd().endsWith(dialect.answerOpen ? style.open : style.close)
    ) {
      reasoning = { style, state: "optional" };
    }
    const split = this.split(text, use === "inspect", imageMarks);
    const guard = (given: string): string => guarded(this.vocabulary, given);
    const prefill = begun ? writeBegunTurn(begun, traits, reasoning?.state === "open", guard) : "";
    const isShared = use === "generate-and-share";
    // It may hold the date.
    let opening = split.text.startsWith(knownOpening) ? knownOpening : "";
    if (isShared && !opening && (history.system || source.tools.length > 0))
      opening = unguarded(conversation.upToStandIn([userTurn(STAND_IN)]));
    const landmarks = (): Landmark[] => {
      const messages = source.messages.map((message) => ({
        ...message,
        content: withoutMarks(message.content, imageMarks),
      }));
      return outline(split.text, opening, { ...source, system: history.system, messages }, this.vocabulary);
    };
    return {
      ...split,
      prefill: this.split(prefill, use === "inspect"),
      answered: justAnswered(history).map((call) => ({
        name: call.name,
        arguments: writeValue(call.arguments, SPACED_JSON),
      })),
      reasoning,
      hasCalls: history.turns.some(({ calls }) => calls.length > 0),
      landmarks: isShared ? landmarks() : [],
      opening,
      escapedInput: escapedInput(history),
    };
  }

  /** The next prompt after the model has written this, up to the user's text or the first result. */
  nextTurn(source: PromptSource, { content, reasoning, calls }: WrittenTurn): SplitText {
    const last = source.messages.at(-1);
    const begun = last?.role === "assistant" && !source.startsNewTurn ? last : undefined;
    const messages: Message[] = [
      ...source.messages.slice(0, begun && -1),
      {
        role: "assistant",
        content: (begun?.content ?? "") + content,
        reasoning: (begun?.reasoning ?? "") + reasoning,
        calls,
      },
      { role: calls.length > 0 ? "tool" : "user", content: STAND_IN },
    ];
    const conversation = new Conversation(this.#template(), this.vocabulary, { ...source, messages });
    return this.split(conversation.upToStandIn(conversation.history.turns), false, source.imageMarks);
  }

  /** Trusted text: reserved tokens' text becomes those tokens. */
  split(text: string, isWhole = false, imageMarks: string[] = []): SplitText {
    if (!isWhole) refuseFarPastContext([text], this.contextTokens);
    const spans = promptSpans(this.vocabulary, text).flatMap((span) =>
      typeof span === "string" ? splitAtImages(span, imageMarks) : span,
    );
    return { text: withoutMarks(unguarded(text), imageMarks), spans };
  }

  #template(): ChatTemplate {
    if (this.chatTemplate) return this.chatTemplate;
    throw unsupportedField(
      "model",
      "its file has no chat template, and Ollama's Go templates are not run; give one with --chat-template, or use /v1/completions",
    );
  }
}
