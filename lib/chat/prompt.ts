import type { Chunk, Span } from "../engine/addon.js";
import type { Engine } from "../engine/engine.js";
import { jsonText } from "../json.js";
import type { Landmark } from "./compose/outline.js";
import type { PromptSource, RenderedPrompt, SplitText } from "./compose/renderer.js";
import { paragraphs } from "./history.js";
import type { PromptImages } from "./images.js";
import type { OfferedTool, Toolbox } from "./tools.js";
import type { ChatRequest, Message, PromptPart } from "./types.js";

function shownTool(tool: OfferedTool): PromptSource["tools"][number] {
  const grammar = tool.custom?.grammar;
  const description = paragraphs(
    tool.description ?? "",
    grammar ? `The input must match this ${grammar.syntax} grammar:\n${grammar.definition}` : "",
  );
  return { name: tool.name, description, parameters: tool.schema.json };
}

function withArgumentsAsText(message: Message): Message {
  if (message.role !== "assistant" || !message.calls) return message;
  const calls = message.calls.map((call) =>
    typeof call.arguments === "string" ? call : { ...call, arguments: jsonText(call.arguments) },
  );
  return { ...message, calls };
}

/** The message as plain data, with the tools that it loads written out. */
function shownMessage({ loads, ...message }: Message, loaded: OfferedTool[] | undefined): Message {
  if (!loads?.length) return withArgumentsAsText(message);
  const signatures = (loaded ?? [])
    .map(shownTool)
    .map(
      ({ name, description, parameters }) =>
        `{"name": ${jsonText(name)}, "description": ${jsonText(description)}, "parameters": ${parameters}}`,
    );
  const note = `These tools can now be called: ${loads.map(({ name }) => name).join(", ")}`;
  return withArgumentsAsText({
    ...message,
    content: paragraphs(message.content, [...(loaded ? [note] : []), ...signatures].join("\n")),
  });
}

export function promptSource(request: ChatRequest, toolbox: Toolbox): PromptSource {
  const { messages, format, reasoning, templateVariables = {} } = request;
  const schema = format?.type === "json" && format.schema !== undefined ? jsonText(format.schema) : undefined;
  return {
    messages: messages.map((message, i) => shownMessage(message, toolbox.loaded.get(i))),
    tools: toolbox.listed.map(shownTool),
    answer: format?.type === "json" ? { schema } : undefined,
    reasoning,
    variables: jsonText(templateVariables),
  };
}

/** The texts that any template shows in some form. */
export function* textsOf({ messages, tools, answer }: PromptSource): Generator<string> {
  for (const { description, parameters } of tools) yield* [description, parameters];
  yield answer?.schema ?? "";
  for (const message of messages) yield* textsOfMessage(message);
}

export function textsOfMessage(message: Message): string[] {
  const calls = (message.role === "assistant" && message.calls) || [];
  return [
    message.content,
    ...calls.flatMap(({ name, arguments: given }) => [
      name,
      typeof given === "string" ? given : jsonText(given),
    ]),
  ];
}

/** A first token is added if the model wants one. */
export function framedSpans({ facts: { opening } }: Engine, { spans }: SplitText): Span[] {
  return spans[0] === opening[0] ? spans : [...opening, ...spans];
}

export function tokenizePrompt(engine: Engine, prompt: SplitText): Promise<Int32Array> {
  return engine.tokenize(framedSpans(engine, prompt));
}

/** A rendered prompt's landmarks, counted in its tokens. */
export class Layout {
  readonly #landmarks: Landmark[];

  constructor(
    { vocabulary, facts }: Engine,
    { text, landmarks }: RenderedPrompt,
    tokens: Int32Array,
    images: PromptImages,
  ) {
    const opening = Array.from(facts.opening, (token) => vocabulary.text(token)).join("");
    const added = text.startsWith(opening) ? "" : opening;
    const offsets = landmarks.map(({ at }) => added.length + at);
    const counts = vocabulary.tokensBefore(
      added + text,
      tokens.filter((token) => token >= 0),
      offsets,
    );
    // An image that stands at a landmark comes after it, so that no image is part of a stable chunk.
    let [index, words, at] = [0, 0, 0];
    this.#landmarks = landmarks.map((landmark, i) => {
      while (words < (counts[i] ?? 0)) {
        const token = tokens[index++] ?? 0;
        words += Number(token >= 0);
        at += images.sizeOf(token);
      }
      return { ...landmark, at };
    });
  }

  get chunks(): Chunk[] {
    return this.#landmarks.flatMap(({ at, chunk }) =>
      chunk ? { end: at, isStable: chunk === "stable" } : [],
    );
  }

  partAt(token: number): PromptPart {
    return this.#landmarks.findLast(({ at, part }) => part && at <= token)?.part ?? { part: "template" };
  }
}
