import type { Vocabulary } from "../engine/vocabulary.js";
import { type CallForm, callForms, callLeads, triggerOf } from "./dialects/dialect.js";
import { type Opener, openersOf } from "./dialects/openers.js";
import { ANY_TEXT, either, Lark, quote, regex } from "./lark.js";
import type { ReplyPlan } from "./plan.js";
import type { ValueSchema } from "./schema/schema.js";
import { embeddedGrammar } from "./schema/string-grammar.js";
import { jsonRule } from "./schema/value-grammar.js";

type Plan = ReplyPlan<ValueSchema>;

const SPACE = "/[ \\n]{1,3}/";
const JSON_LEXEMES = /"[^"]*"|[:,] |[{}]/g;

class ReplyGrammar {
  readonly #lark: Lark;
  readonly #openers: Opener[];
  readonly #forms: CallForm[];
  readonly #arguments: string[];

  constructor(
    private readonly plan: Plan,
    private readonly vocabulary: Vocabulary,
  ) {
    this.#lark = new Lark(vocabulary);
    this.#openers = openersOf(plan, vocabulary);
    this.#forms = callForms(plan.dialect);
    this.#arguments = plan.tools.map(({ schema }) =>
      this.#lark.rule(plan.dialect.codec.grammar(this.#lark, schema).trim() || '""'),
    );
  }

  build(): string {
    const lark = this.#lark;
    const { reasoning, tools, dialect } = this.plan;
    const body = lark.rule(this.#body());
    if (!reasoning) return lark.finish(body);
    const gap = dialect.answerOpen ? "" : `${lark.terminal(SPACE)}?`;
    const endings = [`${lark.textUntil(reasoning.style.close)} ${gap} ${body}`];
    // Models sometimes start a call without closing their reasoning.
    if (tools.length > 0)
      endings.push(...this.#callsAfterText(this.#openers.filter(({ followsText }) => followsText)));
    if (reasoning.state === "open") return lark.finish(either(endings));
    return lark.finish(`${gap} ${lark.markup(reasoning.style.open)} ${either(endings)} | ${body}`);
  }

  #body(): string {
    const lark = this.#lark;
    const { answer, tools, dialect } = this.plan;
    const options = answer === "text" ? this.#callsAfterText(this.#openers) : [];
    if (tools.length > 0 && (answer !== "text" || !triggerOf(dialect))) options.push(this.#calls(""));
    if (tools.length > 0 && typeof answer === "object") {
      // The first is the trigger, with which the calls above start.
      for (const { parts, means } of this.#openers.slice(1))
        options.push(`${lark.spelled(parts)} ${this.#calls(means)}`);
    }
    if (answer !== "none") options.push(`${lark.markup(dialect.answerOpen ?? "")} ${this.#answer(answer)}`);
    return options.join(" | ");
  }

  #answer(answer: Exclude<Plan["answer"], "none">): string {
    const lark = this.#lark;
    if (answer !== "text") {
      if ("grammar" in answer) return embeddedGrammar(lark, answer.grammar);
      return jsonRule(lark, answer.schema.loosened(), answer.schema.loosened());
    }
    // Openers take over from free text wherever they match. A dialect's leads do so only if it has a trigger.
    const { dialect, tools, barred } = this.plan;
    const hasLeads = (tools.length > 0 || barred) && !triggerOf(dialect) && !dialect.answerOpen;
    const leads = hasLeads ? callLeads(dialect).filter((lead) => lark.isPlain(lead)) : [];
    if (leads.length === 0) return lark.terminal(ANY_TEXT);
    return lark.terminal(`${ANY_TEXT} & ~(/\\s*/ ${either(leads.map(quote))} ${ANY_TEXT})`);
  }

  /** Text up to one of `openers`, and the calls. Plain openers that mean the same share a lexeme. */
  #callsAfterText(openers: Opener[]): string[] {
    const lark = this.#lark;
    return Array.from(new Set(openers.map(({ means }) => means)), (means) => {
      const textOf = (parts: Opener["parts"]): string =>
        parts.map((part) => (typeof part === "number" ? this.vocabulary.text(part) : part)).join("");
      const alike = openers.filter((opener) => opener.means === means);
      const isPlain = ({ parts }: Opener): boolean => parts.every((part) => typeof part === "string");
      const plain = (before: string, followsText: boolean): string[] => {
        const markers = alike.filter((opener) => isPlain(opener) && opener.followsText === followsText);
        return markers.length > 0
          ? [`${before} ${either(markers.map(({ parts }) => quote(parts.join(""))))}`]
          : [];
      };
      const texts = [...plain(ANY_TEXT, true), ...plain("/[ \\n]*/", false)];
      const heads = alike
        .filter((opener) => !isPlain(opener))
        .map(({ parts, followsText }) => (followsText ? lark.textUntil(textOf(parts)) : lark.spelled(parts)));
      if (texts.length > 0) heads.push(lark.shortest(lark.terminal(texts.join(" | "))));
      const goesOn = this.plan.tools.length > 0 && alike[0]?.tool === undefined;
      return `${either(heads)} ${goesOn ? this.#calls(means) : ""}`;
    });
  }

  /** All the calls, or an empty list of them, without the start that `written` stands for. */
  #calls(written: string): string {
    const { open = "", close } = this.plan.dialect;
    const mayBeEmpty = close && this.plan.answer !== "none" && open.startsWith(written);
    const empty = mayBeEmpty ? [this.#lark.markup((open + close).slice(written.length))] : [];
    return this.#lark.rule([this.#someCalls(written.length), ...empty].join(" | "));
  }

  #someCalls(skipped: number): string {
    const lark = this.#lark;
    const { open = "", separator, close = "" } = this.plan.dialect;
    const first = either(this.#forms.map((form) => this.#call((open + form.lead).slice(skipped), form)));
    if (!this.plan.parallelCalls || separator === undefined) return `${first} ${lark.markup(close)}`;
    const next = either(this.#forms.map((form) => this.#call(separator + form.lead, form)));
    // A model that ends its last call with a line break must not be forced into another.
    return `${first} (${next})* ${close ? lark.markup(close) : separator && `${quote(separator)}?`}`;
  }

  #call(lead: string, { afterName, rest }: CallForm): string {
    const lark = this.#lark;
    const { tools, answer, dialect } = this.plan;
    // A bare call starts as a JSON answer does, so both must be cut into the same lexemes.
    const rivalsJson = typeof answer === "object" && lead.startsWith("{");
    const options = tools.map(({ name }, i) => {
      const head = rivalsJson
        ? ((lead + name + afterName).match(JSON_LEXEMES) ?? []).map(quote).join(" ")
        : lark.markup("", name, afterName);
      const slots = rest.map(({ slot, after }) => {
        return `${slot === "ID" ? lark.terminal(regex(dialect.id ?? "")) : this.#arguments[i]} ${lark.markup(after)}`;
      });
      return `${head} ${slots.join(" ")}`;
    });
    return `${rivalsJson ? "" : lark.markup(lead)} ${lark.rule(options.join("\n  | "))}`;
  }
}

/** The Lark grammar that allows exactly the replies that `plan` describes. */
export function replyGrammar(plan: Plan, vocabulary: Vocabulary): string {
  return new ReplyGrammar(plan, vocabulary).build();
}
