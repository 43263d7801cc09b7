// A template is asked, with sample conversations, what it can do and which dialect it speaks.

import { messageOf } from "../../errors.js";
import { parseExact, stringifyExact } from "../../json.js";
import { DIALECTS, GENERIC, REASONING_STYLES } from "../dialects/catalog.js";
import { callLeads, type Dialect, type ReasoningStyle } from "../dialects/dialect.js";
import { type History, resultAsText, type TurnCall, userTurn } from "../history.js";
import { readCallsFrom } from "../parser.js";
import { ValueSchema } from "../schema/schema.js";
import { toolSchema } from "../schema/source.js";
import { type Abilities, NO_ABILITIES, templateInput } from "./conversation.js";

import { findToolsAfterSystem, type ToolsAfterSystem } from "./layout.js";

export interface TemplateTraits {
  dialect: Dialect;
  /** "generic" when the model was not trained on tools, as far as its template shows. */
  toolSupport: "native" | "generic";
  abilities: Abilities;
  reasoning: ReasoningStyle | undefined;
  toolsAfterSystem?: ToolsAfterSystem | undefined;
}

const PARAMETERS = {
  type: "object",
  properties: {
    place: { type: "string", description: "Where." },
    size: { type: "integer", description: "Which." },
  },
  required: ["place"],
};
const TOOL = {
  type: "function",
  function: { name: "probe_tool", description: "ProbeAbout", parameters: PARAMETERS },
};
const EVERYTHING: Abilities = {
  ...NO_ABILITIES,
  system: true,
  listsTools: true,
  writesCalls: true,
  showsResults: true,
};

function call(n: number): TurnCall {
  const values = parseExact(`{"place": "ProbePlace${n}", "size": ${n}}`) as TurnCall["arguments"];
  return { id: `call0000${n}`, name: "probe_tool", arguments: values, result: `ProbeResult${n}` };
}

function exchange(calls: TurnCall[], content = ""): History {
  const reasoning = content && "ProbeThought";
  return { system: "", turns: [userTurn("ProbeQuestion"), { role: "assistant", content, reasoning, calls }] };
}

/** Whether `dialect` reads `calls` back from the text that follows the question. */
function readsBack(dialect: Dialect, rendered: string, calls: TurnCall[]): boolean {
  const reply = rendered.slice(rendered.lastIndexOf("ProbeQuestion"));
  const types = dialect.codec.argumentTypes?.(new ValueSchema(toolSchema(TOOL.function)).loosened());
  const tools = [{ name: "probe_tool", schema: { types } }];
  const expected = calls.map((sample) => stringifyExact(sample.arguments)).join();
  return callLeads(dialect).some((lead) => {
    const start = reply.lastIndexOf(lead, reply.indexOf("probe_tool"));
    return start >= 0 && readCallsFrom(reply.slice(start), dialect, tools).join() === expected;
  });
}

/** Whether the template shows a question that is a string. If not, it must show one that is a list of parts. */
function probeContentForm(renderQuestion: (readsStrings: boolean) => string): boolean {
  let cause: unknown;
  for (const readsStrings of [true, false]) {
    try {
      if (renderQuestion(readsStrings).includes("ProbeQuestion")) return readsStrings;
      throw new Error("it leaves out the user's message");
    } catch (error) {
      cause ??= error;
    }
  }
  throw new Error(`the chat template cannot render a plain question: ${messageOf(cause)}`, { cause });
}

export function probeTemplate(
  source: string,
  render: (input: Record<string, unknown>) => string,
): TemplateTraits {
  const question: History = { system: "ProbeSystem", turns: [userTurn("ProbeQuestion")] };
  const readsStrings = probeContentForm((form) =>
    render(templateInput(question, [], GENERIC, { ...NO_ABILITIES, readsStrings: form })),
  );
  const show = (history: History, changes: Partial<Abilities>, dialect = GENERIC): string => {
    try {
      return render(
        templateInput(history, [parseExact(JSON.stringify(TOOL))], dialect, {
          ...EVERYTHING,
          readsStrings,
          ...changes,
        }),
      );
    } catch {
      return "";
    }
  };

  // Mistral Nemo's template shows the system message only while the last message is the user's.
  const answered: History = { ...exchange([], "ProbeText"), system: question.system };
  const system = [question, answered].every((history) =>
    show(history, { listsTools: false }).includes("ProbeSystem"),
  );
  const listsTools = show(question, { system }).includes("ProbeAbout");
  const base = { system, listsTools, readsStrings };
  const [one, two] = [[call(1)], [call(1), call(2)]];
  const [single, double] = [show(exchange(one), base), show(exchange(two), base)];
  const readers = DIALECTS.filter((dialect) => readsBack(dialect, single, one));
  const spoken = readers.find((dialect) => readsBack(dialect, double, two)) ?? readers[0];
  // Some templates describe their calls, or mention their markers, but drop past ones.
  const named = DIALECTS.find(({ hint }) => hint?.test(source));
  const dialect = spoken ?? named ?? GENERIC;
  const reasoning = REASONING_STYLES.find(({ close, hint }) => source.includes(hint ?? close));
  const writesCalls = spoken !== undefined;
  const [asResult = "", asUserText = ""] = [true, false].map((showsResults) =>
    show(exchange(one), { ...base, writesCalls, showsResults }, dialect).replace(
      resultAsText("probe_tool", ""),
      "",
    ),
  );
  if (!spoken && !named) {
    // Many templates print any role's name. Whatever else one does with a result belongs to a format that we lack.
    const asOneRole = (text: string): string => text.replaceAll("tool", "user");
    const showsResults = asResult !== asUserText && asOneRole(asResult) === asOneRole(asUserText);
    const abilities = { ...NO_ABILITIES, readsStrings, system, showsResults, knowsLoops: false };
    return { dialect, toolSupport: "generic", abilities, reasoning };
  }

  const withText = show(exchange(one, "ProbeText"), { ...base, writesCalls }, dialect);
  const abilities: Abilities = {
    ...base,
    writesCalls,
    knowsLoops: true,
    showsResults: asResult.includes("ProbeResult1"),
    marksResults: asResult !== asUserText,
    parallelCalls: dialect.separator !== undefined && (!writesCalls || double.includes("ProbePlace2")),
    textWithCalls: withText !== "" && withText.indexOf("ProbeText") < withText.lastIndexOf("ProbePlace1"),
  };
  const toolsAfterSystem = findToolsAfterSystem(show(question, base), [
    "ProbeSystem",
    "ProbeAbout",
    "ProbeQuestion",
  ]);
  return { dialect, toolSupport: "native", abilities, reasoning, toolsAfterSystem };
}
