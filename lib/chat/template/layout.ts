// Most templates put the system text before the tools. Where that text changes from one run to the next,
// the tools would be evaluated again each time, so there they go first.

/** Less than this is evaluated in no time, and the template's own order is kept. */
const LEAST_TOOL_CHARACTERS = 1000;
const MONTH = String.raw`\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?`;
const PATH_OR_DATE = new RegExp(
  [
    String.raw`(^|[\s"'\x60(=:>])(~?/(?!(no_)?think\b)[\p{L}\d_.]|[a-z]:[\\/][^/]|\\\\\w)`,
    String.raw`\b(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})`,
    String.raw`${MONTH} \d\d?(st|nd|rd|th)?,? \d{4}|\d ${MONTH},? \d{4}|\d{4}年`,
  ].join("|"),
  "iu",
);

/** Where a template lists the tools after the system text: in that turn, which `turnEnd` closes, or in a later one. */
export interface ToolsAfterSystem {
  turnEnd: string | undefined;
}

export function wantsToolsFirst(system: string, toolCharacters: number): boolean {
  return toolCharacters >= LEAST_TOOL_CHARACTERS && PATH_OR_DATE.test(system);
}

/** Reads a prompt that was rendered with the given system text, tool description and question. */
export function findToolsAfterSystem(
  prompt: string,
  [system, description, question]: [string, string, string],
): ToolsAfterSystem | undefined {
  const [systemAt, toolAt] = [prompt.indexOf(system), prompt.indexOf(description)];
  if (systemAt < 0 || toolAt < systemAt) return undefined;
  const questionAt = prompt.indexOf(question);
  const turnEnd = /^\s*(<[^<>]+>)/.exec(prompt.slice(questionAt + question.length))?.[1];
  const endAt = turnEnd ? prompt.indexOf(turnEnd, systemAt) : -1;
  return { turnEnd: endAt > toolAt && endAt < questionAt ? turnEnd : undefined };
}

/** Moves the system text to the end of its turn, unless the template has rewritten it. */
export function withSystemLast(prompt: string, system: string, turnEnd: string): string {
  const text = system.trim();
  const start = prompt.indexOf(text);
  const end = prompt.indexOf(turnEnd, start + text.length);
  if (start < 0 || end < 0) return prompt;
  const tools = prompt.slice(start + text.length, end).trim();
  return `${prompt.slice(0, start)}${tools}\n\n${text}${prompt.slice(end)}`;
}
