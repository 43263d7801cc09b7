import { type Exact, SPACED_JSON, toExact, writeValue } from "../../json.js";
import { GENERIC } from "../dialects/catalog.js";
import { type Dialect, writeCalls } from "../dialects/dialect.js";
import { type History, paragraphs, resultAsText, type Turn, type TurnCall, userTurn } from "../history.js";
import { EXAMPLES_NOTE, exampleTurns } from "./examples.js";

/** What a template does by itself. Whatever it does not is written into the messages' text. */
export interface Abilities {
  system: boolean;
  listsTools: boolean;
  writesCalls: boolean;
  showsResults: boolean;
  /** A result that it shows can be told from a message of the user's. */
  marksResults: boolean;
  /** Its model has been trained on whole loops. Others are shown examples, and each result's name. */
  knowsLoops: boolean;
  parallelCalls: boolean;
  /** It keeps the text of a turn that has calls, or drops it; it does not choke on it. */
  textWithCalls: boolean;
  /** Otherwise it reads content only as a list of typed parts. */
  readsStrings: boolean;
}

export const NO_ABILITIES: Abilities = {
  system: false,
  listsTools: false,
  writesCalls: false,
  showsResults: false,
  marksResults: true,
  knowsLoops: true,
  parallelCalls: true,
  textWithCalls: true,
  readsStrings: true,
};

type TemplateMessage = { role: string; content: string } & Record<string, unknown>;

function toolInstructions(dialect: Dialect, tools: Exact[]): string {
  const example = {
    id: "call00000",
    name: "function_name",
    arguments: new Map([["argument_name", "value"]]),
  };
  return paragraphs(
    "# Tools",
    "You can call functions to help the user. These are their signatures:",
    `<tools>\n${tools.map((tool) => writeValue(tool, SPACED_JSON)).join("\n")}\n</tools>`,
    `To call a function, reply with its name and arguments in exactly this form:\n${writeCalls(dialect, [example])}`,
  );
}

export function markedResult(result: string): string {
  return `<tool_response>\n${result}\n</tool_response>`;
}

function shownResult(name: string, result: string, can: Abilities): string {
  if (!can.knowsLoops) return resultAsText(name, result);
  return can.marksResults ? result : markedResult(result);
}

function nameOf(tool: Exact): string {
  const declared = tool instanceof Map && tool.get("function");
  return declared instanceof Map ? String(declared.get("name")) : "";
}

/** One turn for each call, for templates that take no more. */
function oneCallEach(turn: Turn): Turn[] {
  if (turn.calls.length < 2) return [turn];
  return turn.calls.map((call, i) => ({
    ...turn,
    ...(i > 0 && { content: "", reasoning: "" }),
    calls: [call],
  }));
}

/** Without tools, a model that was not trained on them takes past calls for the way to talk, and repeats them. */
function callsAsProse(calls: TurnCall[]): string {
  return calls
    .map(({ name, arguments: values }) => `I used ${name} with ${writeValue(values, SPACED_JSON)}.`)
    .join("\n");
}

function assistantMessage(turn: Turn, write: (calls: TurnCall[]) => string, can: Abilities): TemplateMessage {
  let { content, reasoning } = turn;
  const hasCalls = turn.calls.length > 0;
  if (hasCalls && !can.textWithCalls) [content, reasoning] = ["", paragraphs(reasoning, content)];
  if (hasCalls && !can.writesCalls) content = [content, write(turn.calls)].filter(Boolean).join("\n");
  const toolCall = ({ id, name, arguments: values }: TurnCall): unknown => ({
    id,
    type: "function",
    function: { name, arguments: values },
  });
  return {
    role: "assistant",
    content,
    // Templates disagree on the name, and some test whether a key exists.
    ...(reasoning && { reasoning_content: reasoning, reasoning, thinking: reasoning }),
    ...(hasCalls && can.writesCalls && { tool_calls: turn.calls.map(toolCall) }),
  };
}

/** The `messages` and `tools` that a template with these abilities needs to show the whole history. */
export function templateInput(
  history: History,
  tools: Exact[],
  dialect: Dialect,
  can: Abilities,
  toolsFirst = false,
): Record<string, unknown> {
  const needsExamples = tools.length > 0 && !can.knowsLoops;
  const parts = [history.system, tools.length > 0 && !can.listsTools ? toolInstructions(dialect, tools) : ""];
  const system = paragraphs(...(toolsFirst ? parts.reverse() : parts), needsExamples ? EXAMPLES_NOTE : "");
  const messages: TemplateMessage[] = [];
  const addUserText = (content: string): void => {
    const last = messages.at(-1);
    if (last?.role === "user") last.content = paragraphs(last.content, content);
    else messages.push({ role: "user", content });
  };
  if (system && can.system) messages.push({ role: "system", content: system });
  else if (system) addUserText(system);

  const write =
    dialect === GENERIC && tools.length === 0
      ? callsAsProse
      : (calls: TurnCall[]) => writeCalls(dialect, calls);
  // Many templates insist that the user speaks first.
  const opening = history.turns[0]?.role === "user" ? [] : [userTurn("")];
  const turns = [...(needsExamples ? exampleTurns(tools.map(nameOf)) : []), ...opening, ...history.turns];
  for (const turn of can.parallelCalls ? turns : turns.flatMap(oneCallEach)) {
    if (turn.role === "user") addUserText(turn.content);
    else messages.push(assistantMessage(turn, write, can));
    // A call that got no result still needs one, or later results pair up with the wrong calls.
    for (const { id, name, result = "" } of turn.calls) {
      if (can.showsResults)
        messages.push({ role: "tool", content: shownResult(name, result, can), name, tool_call_id: id });
      else addUserText(resultAsText(name, result));
    }
  }
  const shown = can.readsStrings
    ? messages
    : messages.map((message) => ({ ...message, content: [{ type: "text", text: message.content }] }));
  if (tools.length === 0 || !can.listsTools) return { messages: shown };
  // SmolLM3's template has its own name for the list.
  return { messages: shown, tools: toExact(tools), xml_tools: toExact(tools) };
}
