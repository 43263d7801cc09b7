import type { Vocabulary } from "../engine/vocabulary.js";
import { type CallForm, callForms, callLeads, triggerOf } from "./dialects/dialect.js";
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
  readonly #trigger: string | undefined;
  readonly #forms: CallForm[];
  readonly #arguments: string[];

  constructor(
    private readonly plan: Plan,
    vocabulary: Vocabulary,
  ) {
    this.#lark = new Lark(vocabulary);
    this.#trigger = triggerOf(plan.dialect);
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
    if (tools.length > 0 && this.#trigger) endings.push(this.#callsAfterText(this.#trigger));
    if (reasoning.state === "open") return lark.finish(either(endings));
    return lark.finish(`${gap} ${lark.markup(reasoning.style.open)} ${either(endings)} | ${body}`);
  }

  #body(): string {
    const lark = this.#lark;
    const { answer, tools, dialect } = this.plan;
    const options: string[] = [];
    if (tools.length > 0)
      options.push(answer === "text" && this.#trigger ? this.#callsAfterText(this.#trigger) : this.#calls(0));
    if (answer !== "none") options.push(`${lark.markup(dialect.answerOpen ?? "")} ${this.#answer(answer)}`);
    return options.join(" | ");
  }

  #answer(answer: Exclude<Plan["answer"], "none">): string {
    const lark = this.#lark;
    if (answer !== "text") {
      if ("grammar" in answer) return embeddedGrammar(lark, answer.grammar);
      return jsonRule(lark, answer.schema.loosened(), answer.schema.loosened());
    }
    // A marker that is a token is already outside any text. One that is not must be ruled out,
    // unless the shortest match of `callsAfterText` takes over at that point.
    const isWatched = this.#trigger !== undefined && this.plan.tools.length > 0;
    const markers = (this.#trigger ? [this.#trigger] : callLeads(this.plan.dialect)).filter((marker) =>
      lark.isPlain(marker),
    );
    if (isWatched || markers.length === 0 || this.plan.dialect.answerOpen) return lark.terminal(ANY_TEXT);
    const before = this.#trigger ? ANY_TEXT : "/\\s*/";
    return lark.terminal(`${ANY_TEXT} & ~(${before} ${either(markers.map(quote))} ${ANY_TEXT})`);
  }

  #callsAfterText(trigger: string): string {
    return `${this.#lark.textUntil(trigger)} ${this.#calls(trigger.length)}`;
  }

  /** All the calls, without their first `skipped` characters. */
  #calls(skipped: number): string {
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
