import { type Exact, NumberText, parseExact } from "../json.js";
import type { History, TurnCall } from "./history.js";

/** Up to this length, arguments may be an earlier call's in another order. Longer ones are worth streaming. */
const SHORT_ARGUMENTS = 256;
/** How clients and tools report a failure: `Error: …`, `{"error": …}`, `<tool_use_error>`. */
const FAILURE = /^\W{0,8}(tool_use_)?error\b/i;

/** Arguments are JSON text. */
export interface CallText {
  name: string;
  arguments: string;
}

/** Equal for values that differ only in the order of their keys, or in how a number is written. */
function canonical(value: Exact): unknown {
  if (value instanceof NumberText)
    return { number: value.text.length > 15 ? value.text : Number(value.text) };
  if (value instanceof Map)
    return { members: [...value.keys()].sort().map((key) => [key, canonical(value.get(key) ?? null)]) };
  return Array.isArray(value) ? value.map(canonical) : value;
}

const identity = (name: string, values: Exact): string => JSON.stringify([name, canonical(values)]);

/** Calls that a reply must not make again. */
export class CallSet {
  readonly #identities = new Set<string>();
  readonly #texts = new Map<string, string[]>();

  constructor(calls: CallText[] = []) {
    for (const call of calls) this.add(call);
  }

  add(call: CallText): void {
    this.#identities.add(identity(call.name, parseExact(call.arguments)));
    this.#texts.set(call.name, [...(this.#texts.get(call.name) ?? []), call.arguments]);
  }

  has(call: CallText): boolean {
    return (
      this.#texts.has(call.name) && this.#identities.has(identity(call.name, parseExact(call.arguments)))
    );
  }

  /** Whether a call whose arguments start like this could turn out to be one of them. */
  mayHave({ name, arguments: start }: CallText): boolean {
    const isShort = (text: string): boolean => start.length <= Math.min(text.length, SHORT_ARGUMENTS);
    return this.#texts.get(name)?.some((text) => isShort(text) || text.startsWith(start)) ?? false;
  }
}

/** The calls whose results the history ends with. One that failed gets a second try. */
export function justAnswered({ turns }: History): TurnCall[] {
  const [previous, last] = [turns.at(-2), turns.at(-1)];
  const tried = new Set(previous?.calls.map((call) => identity(call.name, call.arguments)));
  return (last?.calls ?? []).filter(
    ({ name, arguments: values, result }) =>
      result !== undefined && (!FAILURE.test(result) || tried.has(identity(name, values))),
  );
}
