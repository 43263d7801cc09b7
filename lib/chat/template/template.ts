import { randomBytes } from "node:crypto";
import type { Span } from "../../engine/addon.js";
import type { Vocabulary } from "../../engine/vocabulary.js";
import { invalidField, messageOf } from "../../errors.js";
import { type Exact, mapStrings, toExact } from "../../json.js";
import { dialectAt, dialectIndex } from "../dialects/catalog.js";
import { markupOf } from "../dialects/dialect.js";
import { type History, mapHistory } from "../history.js";
import { type Abilities, markedResult, NO_ABILITIES, templateInput } from "./conversation.js";
import { effortLevels } from "./effort.js";
import { withImageParts } from "./image-parts.js";
import { Jinja } from "./jinja.js";
import { withSystemLast } from "./layout.js";
import { probeTemplate, type TemplateTraits } from "./probe.js";

/**
 * Put inside any reserved token's text that a client wrote, and taken out after the prompt has been
 * split on reserved tokens. Digits survive `trim`, `upper` and `tojson`, and no client can guess them.
 */
const GUARD = randomBytes(8).readBigUInt64LE().toString().padStart(20, "0");

export function guarded(vocabulary: Vocabulary, text: string): string {
  if (!vocabulary.mayHoldReserved(text)) return text;
  const cuts = Array.from(
    vocabulary.findReserved(text),
    ({ at }) => at + ((text.codePointAt(at) ?? 0) > 0xffff ? 2 : 1),
  );
  return [0, ...cuts].map((start, i) => text.slice(start, cuts[i])).join(GUARD);
}

export function unguarded(text: string): string {
  return text.replaceAll(GUARD, "");
}

export interface SpecialTokens {
  bos_token: string;
  eos_token: string;
}

/** A template that has been probed, as plain data: the arguments that build it again. */
export type TemplateSeed = [string, SpecialTokens, Omit<TemplateTraits, "dialect"> & { dialect: number }];

/** A model's chat template, with what probing found out about it. */
export class ChatTemplate {
  readonly traits: TemplateTraits;
  readonly efforts: string[];
  readonly #jinja: Jinja;

  constructor(
    readonly source: string,
    private readonly specialTokens: SpecialTokens,
    probed?: TemplateSeed[2],
  ) {
    this.#jinja = new Jinja(source);
    this.efforts = effortLevels(source);
    this.traits = probed
      ? { ...probed, dialect: dialectAt(probed.dialect) }
      : probeTemplate(source, (input) => this.#render(input));
  }

  get seed(): TemplateSeed {
    return [this.source, this.specialTokens, { ...this.traits, dialect: dialectIndex(this.traits.dialect) }];
  }

  /** All text in which a token counts as markup. */
  get markup(): string {
    const { dialect, reasoning, abilities } = this.traits;
    return this.source + markupOf(dialect, reasoning) + (abilities.marksResults ? "" : markedResult(""));
  }

  /** Renders histories under one set of tools. Clients' text is still guarded; `promptSpans` takes it from there. */
  renderer(
    vocabulary: Vocabulary,
    tools: Exact[],
    variables: Record<string, unknown>,
    toolsFirst = false,
    imageMarks: string[] = [],
  ): (history: History) => string {
    const guard = (text: string): string => guarded(vocabulary, text);
    const safeTools = tools.map((tool) => mapStrings(tool, guard));
    const safeVariables = Object.fromEntries(
      Object.entries(variables).flatMap(([name, value]) =>
        value === undefined ? [] : [[name, mapStrings(toExact(value), guard)]],
      ),
    );
    const render = withImageParts((input) => this.#render(input), vocabulary, imageMarks);
    return (history) =>
      this.#renderSomehow(render, mapHistory(history, guard), safeTools, safeVariables, toolsFirst);
  }

  #renderSomehow(
    render: (input: Record<string, unknown>) => string,
    history: History,
    tools: Exact[],
    variables: Record<string, Exact>,
    toolsFirst: boolean,
  ): string {
    const { dialect, abilities, toolsAfterSystem } = this.traits;
    const renderWith = (can: Abilities): string =>
      render({ ...variables, ...templateInput(history, tools, dialect, can, toolsFirst) });
    const laidOut = (can: Abilities): string => {
      if (!toolsFirst || !can.listsTools || !toolsAfterSystem) return renderWith(can);
      const { turnEnd } = toolsAfterSystem;
      // Where the tools have a turn of their own, the system text leads the user's first.
      return turnEnd
        ? withSystemLast(renderWith(can), history.system, turnEnd)
        : renderWith({ ...can, system: false });
    };
    // Where the template raises on an odd schema or order of turns, more is written out for it.
    const attempts = [
      abilities,
      { ...abilities, listsTools: false },
      { ...NO_ABILITIES, readsStrings: abilities.readsStrings, system: abilities.system },
      { ...NO_ABILITIES, readsStrings: abilities.readsStrings },
    ];
    let failure: unknown;
    for (const attempt of attempts) {
      try {
        return laidOut(attempt);
      } catch (error) {
        failure ??= error;
      }
    }
    throw invalidField(
      "messages",
      `the model's chat template refused them: ${unguarded(messageOf(failure))}`,
    );
  }

  #render(input: Record<string, unknown>): string {
    return this.#jinja.render({ add_generation_prompt: true, ...input, ...this.specialTokens });
  }
}

/** Reserved tokens where the template wrote them, and text everywhere else. */
export function promptSpans(vocabulary: Vocabulary, rendered: string): Span[] {
  return vocabulary.splitPrompt(rendered).map((span) => (typeof span === "string" ? unguarded(span) : span));
}
