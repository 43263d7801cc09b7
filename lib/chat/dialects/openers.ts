// The ways in which a model starts its calls. The grammar and the parser both take them from here.

import type { Spelling, Vocabulary } from "../../engine/vocabulary.js";
import type { ReplyPlan } from "../plan.js";
import { DIALECTS } from "./catalog.js";
import { callLeads, triggerOf } from "./dialect.js";

export interface Opener {
  /** As the model writes it: reserved tokens and plain text. */
  parts: (number | string)[];
  /** The start of the dialect's own first call that it stands for. */
  means: string;
  /** Otherwise it counts only where the answer begins, so that a reply can still quote it. */
  followsText: boolean;
  /** It already names this tool. The grammar ends after it, and the call is begun again in the dialect. */
  tool?: string;
}

/** What any dialect opens with, and tags that small models make up. */
const SIBLINGS = [
  ...new Set([
    ...DIALECTS.flatMap((dialect) => triggerOf(dialect) ?? []),
    ...["<|python_tag|>", "<function_call>", "<function_calls>"],
  ]),
];

/** The dialect's own trigger comes first, if it has one. */
export function openersOf(
  { dialect, tools, answer, barred }: Pick<ReplyPlan<unknown>, "dialect" | "answer" | "tools" | "barred">,
  vocabulary: Spelling,
): Opener[] {
  // Where every answer has a marker of its own, no text can be mistaken for a call.
  if ((tools.length === 0 && !barred) || dialect.answerOpen) return [];
  const trigger = triggerOf(dialect);
  const leads = callLeads(dialect);
  const openers = new Map<string, Opener>();
  const add = (marker: string, parts: Opener["parts"], followsText: boolean): void => {
    // A marker from further inside the lead says that the model left out what comes before.
    const at = leads[0]?.indexOf(marker) ?? -1;
    const means = at > 0 ? (leads[0]?.slice(0, at + marker.length) ?? "") : (trigger ?? "");
    const key = JSON.stringify(parts);
    if (!openers.has(key)) openers.set(key, { parts, means, followsText });
  };

  if (trigger) add(trigger, vocabulary.split(trigger), true);
  for (const marker of dialect.otherOpeners ?? []) {
    add(marker, vocabulary.split(marker), true);
    add(marker, [marker], true);
  }
  // Beside a schema, the model takes whatever the grammar leaves it, so only its own habits are safe.
  if (answer !== "text") return [...openers.values()];
  for (const marker of SIBLINGS) {
    const parts = vocabulary.split(marker);
    // The dialect's own leads have their place in the grammar already.
    const isOwn = leads.some((lead) => lead.startsWith(marker));
    if (!isOwn && typeof parts[0] === "number") add(marker, parts, false);
    if (!isOwn || parts.some((part) => typeof part === "number")) add(marker, [marker], false);
  }
  // A bare object is a call only if it names a tool, since an answer can start like one too.
  const names = trigger ? [...tools.map(({ name }) => name), ...(barred ?? [])] : [];
  const bare = names.flatMap((tool) =>
    ["arguments", "parameters"].map((key) => ({
      parts: [`{"name": "${tool}", "${key}"`],
      means: "",
      followsText: false,
      tool,
    })),
  );
  return [...openers.values(), ...bare];
}

/** The tokens with which a model would start a call again, or something that looks like one. */
export function callLikeTokens(plan: ReplyPlan<unknown>, vocabulary: Vocabulary): number[] {
  const markers = [
    ...openersOf(plan, vocabulary).map(({ parts }) => parts),
    ...callLeads(plan.dialect).map((lead) => vocabulary.split(lead)),
  ];
  const reserved = markers.flatMap(([first]) => (typeof first === "number" ? first : []));
  const plain = vocabulary.plainTokens(plan.answer === "text" ? /^[ \t\r\n]*([<[{`]|$)/ : /^</);
  return [...new Set(reserved), ...plain];
}
